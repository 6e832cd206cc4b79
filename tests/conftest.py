import gc
import importlib.util
import os
import signal

# With the default 8 hardware queues, pausing one CUDA stream would also stop others that share its queue.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["MEMFERRY_CPU_DEVICES"] = "3"
os.environ["MEMFERRY_CPU_STAGING"] = "on"  # so that a GPU's pipeline is tested with no GPU

import hypothesis
import pytest
import vulkan_support
from support import eventually

import memferry as mf
from memferry.backends.discovery import vulkan_survey

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

vulkan_support.turn_validation_on()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with Ctrl-C off

GPUS = [device.name for device in mf.devices() if device.kind == "cuda"][:1]
VULKAN = [device.name for device in mf.devices() if device.kind == "vulkan"][:1]
# The CPU device as users have it, for the suites that move bytes.
IN_PLACE, IN_PLACE_SUITES = "cpu:0-in-place", {"files", "transfer"}


def _start_interpreter():
    # Triton chooses its interpreter as it is imported, which PyTorch might do before any kernel is needed.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        from triton.runtime import interpreter
    # It would patch the language anew for each call within a kernel, which takes most of its time.
    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    # It gives a comparison its operands' type, and Triton 3.9 then refuses its broadcast as a mask.
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_as_declared(builder, block_type, scalar):
        return splat(builder, block_type, interpreter.TensorHandle(scalar.data, block_type.scalar))

    interpreter.InterpreterBuilder.create_splat = splat_as_declared


if not GPUS and importlib.util.find_spec("triton"):
    _start_interpreter()


def pytest_configure(config):
    if vulkan_support.IS_REQUIRED and not VULKAN:
        raise pytest.UsageError(f"the Vulkan tests are required, but {vulkan_survey()[1]}")
    config.pluginmanager.register(vulkan_support)


def pytest_collection_finish():
    # A card has queues for only about 20 such contexts, so this one starts now and children get the default.
    for name in GPUS:
        mf.device(name).synchronize()
    del os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
    gc.freeze()  # or each collection walks through all of PyTorch and JAX


def pytest_collection_modifyitems(items):
    items[:] = [
        item for item in items if IN_PLACE not in item.name or item.path.parent.name in IN_PLACE_SUITES
    ]


@pytest.fixture(params=["cpu:0", IN_PLACE, *GPUS, *VULKAN])
def device(request):
    """Each back end in turn, as the default device, on fresh pools that must end up empty and sound."""
    mf.configure(cpu_staging=False if request.param == IN_PLACE else None)
    yield from _isolated(mf.device(request.param.removesuffix("-in-place")))


@pytest.fixture
def cpu():
    yield from _isolated(mf.device("cpu:0"))


@pytest.fixture
def gpu():
    if not GPUS:
        pytest.skip("needs a GPU")
    yield from _isolated(mf.device(GPUS[0]))


@pytest.fixture
def vulkan():
    if not VULKAN:
        pytest.skip(vulkan_survey()[1])
    yield from _isolated(mf.device(VULKAN[0]))


@pytest.fixture
def kernels(monkeypatch):
    """A default device that runs the Triton kernels: the GPU or, failing that, the CPU by the interpreter."""
    if not GPUS:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    yield from _isolated(mf.device(GPUS[0] if GPUS else "cpu:0"))


@pytest.fixture
def stream(device):
    return device.stream()


def _isolated(device):
    pools = [
        mf.Pool(mf.DriverPool(device), max_idle_bytes="256MiB"),
        mf.Pool(mf.PinnedMemory(device)),
        mf.Pool(mf.HostMemory()),
    ]
    previous = [mf.set_resource(pool) for pool in pools]
    mf.configure(default_device=device)
    yield device
    mf.configure(default_device=None, cpu_capacity=None, cpu_staging=None, threads=None, parquet_scratch=None)
    for resource in previous:
        mf.set_resource(resource)

    def all_came_back():
        return not any(pool.stats().live_buffers for pool in pools)

    if not all_came_back():
        gc.collect()
    eventually(all_came_back, "a buffer has leaked", timeout_s=3)
    for pool in pools:
        pool.audit()
        pool.trim()
