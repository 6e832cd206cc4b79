"""The CUDA calls that are made rarely, through NVIDIA's Python bindings."""

from typing import Any

from cuda.bindings import driver

from memferry.errors import DeviceError

# The oldest driver with everything that the back end calls; cuCtxRecordEvent is the newest of it.
OLDEST_DRIVER = 12050


def call(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed: {explain(status)}")
    return results[0] if results else None


def explain(status: int) -> str:
    try:
        code = driver.CUresult(status)
    except ValueError:
        return f"CUDA error {status}"
    failed, text = driver.cuGetErrorString(code)
    return str(code.name) if failed else f"{text.decode()} ({code.name})"


def start_driver() -> int:
    """Initialise the driver and count its devices. RuntimeError means that no driver is installed."""
    if driver.cuInit(0)[0] == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    call(driver.cuInit, 0)
    if driver_version() < OLDEST_DRIVER:
        raise DeviceError("the NVIDIA driver is too old: memferry needs one for CUDA 12.5 or later")
    return int(call(driver.cuDeviceGetCount))


def driver_version() -> int:
    return int(call(driver.cuDriverGetVersion))


def find_function(name: str, version: int = 12000) -> int:
    """The address of a driver function, with the signature that it had in `version`."""
    flags = driver.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    address = int(call(driver.cuGetProcAddress, name.encode(), version, flags))
    if not address:
        raise DeviceError(f"the NVIDIA driver has no {name}")
    return address


def find_batch_copy() -> int:
    """The address of the batch copy, or 0 before CUDA 13, where it is missing or takes other arguments."""
    return find_function("cuMemcpyBatchAsync", 13000) if driver_version() >= 13000 else 0


def describe(ordinal: int) -> tuple[str, int]:
    """A device's model and memory size. This starts no context."""
    device = call(driver.cuDeviceGet, ordinal)
    name = call(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
    return name, call(driver.cuDeviceTotalMem, device)


def attribute_of(ordinal: int, name: str) -> int:
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(driver.cuDeviceGetAttribute, attribute, call(driver.cuDeviceGet, ordinal)))


def retain_context(ordinal: int) -> int:
    return int(call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, ordinal)))


def open_pool(ordinal: int, private: bool, release_threshold: int | None) -> int:
    if private:
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        pool = call(driver.cuMemPoolCreate, properties)
    else:
        pool = call(driver.cuDeviceGetDefaultMemPool, call(driver.cuDeviceGet, ordinal))
    if release_threshold is not None:
        attribute = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call(driver.cuMemPoolSetAttribute, pool, attribute, driver.cuuint64_t(release_threshold))
    return int(pool)


def trim_pool(pool: int) -> None:
    call(driver.cuMemPoolTrimTo, driver.CUmemoryPool(pool), 0)


def close_pool(pool: int) -> None:
    call(driver.cuMemPoolDestroy, driver.CUmemoryPool(pool))
