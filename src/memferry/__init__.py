"""Arrays, checkpoints and Parquet on and off a GPU at the speed of the link, through pooled memory."""

import importlib.util
from typing import TYPE_CHECKING, Any

from memferry.arrays.array import Array
from memferry.arrays.create import empty, pinned_empty, zeros
from memferry.backends.device import Device, Event, Stream
from memferry.backends.discovery import device, devices
from memferry.configuration import configure
from memferry.errors import DeviceError, Error, FormatError, OutOfMemory
from memferry.memory.adaptors import Aligned, Limit, OnFailure
from memferry.memory.binning import Binning
from memferry.memory.buckets import BucketPool
from memferry.memory.buffer import Buffer
from memferry.memory.callback import CallbackMemory
from memferry.memory.pool import Pool
from memferry.memory.recorder import Recorder
from memferry.memory.registry import get_resource, set_resource, using
from memferry.memory.resource import Resource, trim
from memferry.memory.sources import DeviceMemory, DriverPool, HostMemory, ManagedMemory, PinnedMemory
from memferry.memory.statistics import Statistics
from memferry.memory.stats import Stats
from memferry.memory.tracker import Tracker
from memferry.sharing.numpy import numpy_allocator
from memferry.sharing.summary import MemorySummary, memory_summary
from memferry.transfer import exports as _exports  # noqa: F401 - it lets arrays export copies
from memferry.transfer.api import copy, to_device, to_host
from memferry.transfer.handle import Transfer

if TYPE_CHECKING:
    from memferry import vulkan as vulkan
    from memferry.files.api import inspect as inspect
    from memferry.files.api import load as load
    from memferry.files.api import read as read
    from memferry.files.api import save as save
    from memferry.files.api import write as write
    from memferry.loader.features import Feature as Feature
    from memferry.loader.loader import Loader as Loader
    from memferry.loader.prefetch import prefetch as prefetch
    from memferry.parquet.column import Column as Column
    from memferry.parquet.reader import read_parquet as read_parquet
    from memferry.parquet.table import Table as Table
    from memferry.sharing.api import share as share

__version__ = "0.1.0"

# Imported on first use, as they need an extra or would double the time that importing memferry takes.
_LATE_MODULES = {
    "Column": "memferry.parquet.column",
    "Feature": "memferry.loader.features",
    "Loader": "memferry.loader.loader",
    "prefetch": "memferry.loader.prefetch",
    "Table": "memferry.parquet.table",
    "read_parquet": "memferry.parquet.reader",
    "share": "memferry.sharing.api",
    **dict.fromkeys(("inspect", "load", "read", "save", "write"), "memferry.files.api"),
}
_NEED_PYARROW = ("Column", "Loader", "Table", "read_parquet")

__all__ = [
    "Aligned",
    "Array",
    "Binning",
    "BucketPool",
    "Buffer",
    "CallbackMemory",
    "Device",
    "DeviceError",
    "DeviceMemory",
    "DriverPool",
    "Error",
    "Event",
    "FormatError",
    "HostMemory",
    "Limit",
    "ManagedMemory",
    "MemorySummary",
    "OnFailure",
    "OutOfMemory",
    "PinnedMemory",
    "Pool",
    "Recorder",
    "Resource",
    "Statistics",
    "Stats",
    "Stream",
    "Tracker",
    "Transfer",
    "configure",
    "copy",
    "device",
    "devices",
    "empty",
    "get_resource",
    "memory_summary",
    "numpy_allocator",
    "pinned_empty",
    "set_resource",
    "to_device",
    "to_host",
    "trim",
    "using",
    "zeros",
]


def __getattr__(name: str) -> Any:
    if name == "vulkan":
        return importlib.import_module("memferry.vulkan")
    if name not in _LATE_MODULES:
        raise AttributeError(f"module 'memferry' has no attribute {name!r}")
    if name in _NEED_PYARROW:
        importlib.import_module("memferry.parquet")  # whose error names the extra
    return globals().setdefault(name, getattr(importlib.import_module(_LATE_MODULES[name]), name))


def __dir__() -> list[str]:
    # help() gets every name that is listed here.
    lacking = () if importlib.util.find_spec("pyarrow") else _NEED_PYARROW
    dunders = [name for name in globals() if name.startswith("__")]
    return sorted({*dunders, *__all__, *_LATE_MODULES}.difference(lacking))
