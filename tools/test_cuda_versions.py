"""CUDA 12 and 13, as far as headers and bindings tell with no driver. `make check-installs` runs this."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from environments import ROOT, Environment

pytestmark = pytest.mark.timeout(900)

SOURCE = ROOT / "src" / "memferry"
HEADERS = {
    "12.4": "nvidia-cuda-runtime-cu12==12.4.*",
    "12.5": "nvidia-cuda-runtime-cu12==12.5.*",
    "12.9": "nvidia-cuda-runtime-cu12==12.9.*",
    "13.0": "nvidia-cuda-runtime==13.0.*",
}
SUPPORTED = ["12.5", "12.9", "13.0"]
CONSTANTS = {
    "STREAM_NON_BLOCKING": "CU_STREAM_NON_BLOCKING",
    "EVENT_DISABLE_TIMING": "CU_EVENT_DISABLE_TIMING",
    "REGISTER_PORTABLE_AND_MAPPED": "CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP",
    "ATTACH_GLOBAL": "CU_MEM_ATTACH_GLOBAL",
    "DEVICE_CPU": "CU_DEVICE_CPU",
    "CAPTURE_MODE_RELAXED": "CU_STREAM_CAPTURE_MODE_RELAXED",
    "SOURCE_ORDER_STREAM": "SOURCE_ORDER_STREAM",
    "POOL_RELEASE_THRESHOLD": "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD",
    "MEMORY_TYPE_HOST": "CU_MEMORYTYPE_HOST",
    "MEMORY_TYPE_DEVICE": "CU_MEMORYTYPE_DEVICE",
    "ERROR_INVALID_CONTEXT": "CUDA_ERROR_INVALID_CONTEXT",
    "ERROR_CAPTURE_IMPLICIT": "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
}
REGION = ["MEMORY_TYPE", "RANGE_START_ADDR", "RANGE_SIZE", "DEVICE_ORDINAL"]
# Two function types agree if their arguments, and what those point to, have the same sizes.
PRELUDE = """
#include <cudaTypedefs.h>
#include <cstdint>
#include <type_traits>
using Word = uintptr_t;
#if CUDA_VERSION >= 13000
#define SOURCE_ORDER_STREAM CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
#else
#define SOURCE_ORDER_STREAM 1
#endif
struct CopyAttributes { int source_order; int location_hints[4]; unsigned flags; };
template <class A, class B> constexpr bool agree() {
    if constexpr (std::is_pointer_v<A> && !std::is_void_v<std::remove_pointer_t<A>>)
        return sizeof(std::remove_pointer_t<A>) == sizeof(std::remove_pointer_t<B>) && std::is_pointer_v<B>;
    return sizeof(A) == sizeof(B);
}
template <class... A, class... B> constexpr bool same(int (*)(A...), CUresult (*)(B...)) {
    return (agree<A, B>() && ...);
}
"""


@pytest.fixture(scope="module")
def fetched(tmp_path_factory):
    """A function from a requirement to a folder that holds it."""
    pip = Environment(tmp_path_factory.mktemp("pip"), "pip")

    @functools.cache
    def fetch(requirement):
        pip.install("--target", folder := tmp_path_factory.mktemp("package"), requirement)
        return folder

    return fetch


@pytest.fixture
def run(fetched, tmp_path):
    def run(driver, *packages):
        (header,) = fetched(HEADERS[driver]).rglob("cudaTypedefs.h")
        path = os.pathsep.join(
            map(str, [ROOT / "src", *map(fetched, [*packages, "numpy", "pyarrow", "ml_dtypes"])])
        )
        program = [sys.executable, "-S", Path(__file__).with_name("stand_in_driver.py"), header.parent]
        environment = {**os.environ, "PYTHONPATH": path}
        finished = subprocess.run(program, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return header.parent, finished

    return run


@pytest.mark.parametrize(
    "bindings", ["==12.9.3", "==12.9.*", "==13.0.*", ""], ids=lambda pin: pin or "newest"
)
@pytest.mark.parametrize("driver", SUPPORTED)
def test_every_call_passes_through_the_bindings(run, driver, bindings):
    _, finished = run(driver, f"cuda-bindings{bindings}")
    assert finished.returncode == 0, finished.stderr
    modules = [path for path in SOURCE.rglob("*.py") if "bench" not in path.parts and path.name != "cuda.py"]
    used = {name for path in modules for name in re.findall(r"\.(cu[A-Z]\w+)", path.read_text())}
    assert used - set(json.loads(finished.stdout)["called"]) == set()


@pytest.mark.parametrize("driver", SUPPORTED)
def test_the_compiled_back_end_agrees_with_the_headers(run, driver):
    headers, finished = run(driver, "cuda-bindings")
    types = json.loads(finished.stdout)["looked_up"]
    ours = dict(re.findall(r"int \(\*(cu\w+)\)(\(.*\))", (SOURCE / "backends" / "cuda.pxd").read_text()))
    assert set(ours) - set(types) == (set() if driver == "13.0" else {"cuMemcpyBatchAsync"})
    claims = [f"same((int (*){ours[name]})0, ({theirs})0)" for name, theirs in types.items()]
    declarations = (SOURCE / "backends" / "cuda.py").read_text()
    for name, value in re.findall(
        r"^([A-Z_]+) = cython.declare\(cython.u?int, (-?\d+)\)", declarations, re.M
    ):
        claims.append(f"({CONSTANTS[name]}) == {value}")
    region = json.loads(re.search(r"REGION_ATTRIBUTES = .*, (\[.*\])\)", declarations)[1])
    claims += [f"CU_POINTER_ATTRIBUTE_{name} == {value}" for name, value in zip(REGION, region, strict=True)]
    code = PRELUDE + "".join(f"static_assert({claim});\n" for claim in claims)
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", headers, "-xc++", "-"]
    subprocess.run(command, input=code, text=True, check=True)


def test_an_older_driver_is_refused_and_does_lack_a_function(run):
    headers, finished = run("12.4", "cuda-bindings")
    assert "too old: memferry needs one for CUDA 12.5" in finished.stderr
    assert "cuCtxRecordEvent" not in (headers / "cuda.h").read_text()


@pytest.mark.parametrize(("driver", "is_used"), [("12.9", False), ("13.0", True)])
def test_nvcomp_is_left_out_if_the_driver_is_too_old_for_it(run, driver, is_used):
    _, finished = run(driver, "cuda-bindings", "nvidia-libnvcomp-cu13==6.*")
    assert json.loads(finished.stdout)["uses_nvcomp"] == is_used
