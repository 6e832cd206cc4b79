"""NVTX ranges, which Nsight Systems shows in the domain "memferry"."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any, cast


def profiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Under a profiler and with the `nvtx` extra, each call is a range. Otherwise this costs nothing."""
    # A profiler names its library here as it starts the program. NVTX itself looks only once.
    if not os.environ.get("NVTX_INJECTION64_PATH") or not importlib.util.find_spec("nvtx"):
        return function
    import nvtx

    annotation = nvtx.annotate(function.__qualname__, domain="memferry")

    # NVTX's own wrapper would pass for the user's line in a Tracker or a trace.
    @functools.wraps(function)
    def in_range(*arguments: Any, **options: Any) -> Any:
        with annotation:
            return function(*arguments, **options)

    return cast(Function, in_range)
