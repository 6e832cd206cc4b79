"""`dispatch`."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from memferry.arrays.array import Array
from memferry.backends.device import backend_of
from memferry.memory.buffer import Buffer
from memferry.system.guards import Guarded
from memferry.vulkan import pipelines
from memferry.vulkan.arguments import group_counts, pack_constants, pack_push
from memferry.vulkan.operands import Operands
from memferry.vulkan.spirv import Binding, read_interface

_interface_of = lru_cache(maxsize=pipelines.KEPT_PIPELINES)(read_interface)


def dispatch(
    spirv: bytes | str | os.PathLike[str],
    arrays: Sequence[Array | Buffer],
    *,
    groups: int | Sequence[int],
    push: Any = None,
    constants: Mapping[Any, Any] | Sequence[Any] | None = None,
    stream: Any = None,
) -> None:
    """Queue a compute shader, given as SPIR-V or the path of such a file, over arrays on a Vulkan device.

    `arrays` go to the shader's buffers in the order of their bindings. `groups` counts the work groups on
    up to three axes. `push` is the push constants' numbers in order, or their bytes. `constants` maps the
    ids or names of specialisation constants to values; each distinct set is compiled once.

    The shader runs on `stream`, by default the first array's, after the earlier copies and shaders that
    use its arrays. Later ones wait for it. The arrays may be dropped at once.
    """
    code = _code_of(spirv)
    interface = _interface_of(code)
    if not isinstance(arrays, Sequence):
        raise TypeError(f"arrays must be a list, with one for each binding, not {type(arrays).__name__}")
    if len(arrays) != len(interface.bindings) or not arrays:
        numbers = [binding.number for binding in interface.bindings]
        raise ValueError(f"the shader has the bindings {numbers}, and {len(arrays)} arrays were given")
    operands = Operands(arrays, stream)
    device = operands.stream.device
    backend = backend_of(device)
    counts = group_counts(groups, backend.context.adapter.limits["maxComputeWorkGroupCount"])
    pushed, special = pack_push(interface, push), pack_constants(interface, constants)
    if not all(counts):
        return
    ranges = [
        _range_of(backend, binding, *extent)
        for binding, extent in zip(interface.bindings, operands.extents(), strict=True)
    ]
    operands.claim()
    with Guarded(pipelines.lock):
        pipeline = pipelines.pipeline_for(device, code, interface, special)
        pipeline.launch(operands.stream, ranges, counts, pushed)


def _code_of(spirv: Any) -> bytes:
    if isinstance(spirv, str) and "\n" in spirv:
        return spirv.encode()  # source text, which is refused as such
    if isinstance(spirv, str | os.PathLike):
        return Path(spirv).read_bytes()
    if not isinstance(spirv, bytes | bytearray | memoryview | np.ndarray):
        raise TypeError(f"a shader is SPIR-V as bytes, or the path of a file, not {type(spirv).__name__}")
    return bytes(spirv)


def _range_of(backend: Any, binding: Binding, address: int, nbytes: int) -> tuple[int, int, int]:
    limits, kind = backend.context.adapter.limits, "Uniform" if binding.is_uniform else "Storage"
    name = f"the array for binding {binding.number}"
    if not nbytes:
        raise ValueError(f"{name} is empty, and Vulkan cannot bind that")
    if nbytes > (most_bytes := limits[f"max{kind}BufferRange"]):
        raise ValueError(
            f"{name} has {nbytes:,} bytes, and the device binds up to {most_bytes:,}; pass slices"
        )
    buffer, offset = backend.buffer_at(address, nbytes)
    if offset % (alignment := limits[f"min{kind}BufferOffsetAlignment"]):
        raise ValueError(
            f"{name} is a slice that does not start at a multiple of {alignment} bytes; "
            "copy it with mf.to_device()"
        )
    return buffer, offset, nbytes
