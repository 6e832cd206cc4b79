import gc
import os

# With the default 8 hardware queues, pausing one CUDA stream would also stop others that share its queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["MEMFERRY_CPU_DEVICES"] = "3"

import hypothesis
import pytest
from support import eventually

import memferry as mf

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

GPUS = [device.name for device in mf.devices() if device.kind != "cpu"][:1]


def pytest_collection_finish():
    gc.freeze()  # or each collection walks through all of PyTorch and JAX


@pytest.fixture(params=["cpu:0", *GPUS])
def device(request):
    """Each back end in turn, as the default device, on fresh pools that must end up empty and sound."""
    yield from _isolated(mf.device(request.param))


@pytest.fixture
def cpu():
    yield from _isolated(mf.device("cpu:0"))


@pytest.fixture
def gpu():
    if not GPUS:
        pytest.skip("needs a GPU")
    yield from _isolated(mf.device(GPUS[0]))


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
    mf.configure(default_device=None, cpu_capacity=None, threads=None)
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
