"""Running Triton kernels on memferry's streams, with no framework."""

import base64
import functools
import importlib
import importlib.util
import os
import threading
from typing import Any

from memferry.backends.device import Device, Stream
from memferry.backends.functions import Function, HostFunction
from memferry.errors import report_slow_path
from memferry.kernels.cache import Binary, digest_of, recall_or_build
from memferry.system.guards import Guarded

_loading = threading.Lock()
_interpreting = threading.Lock()  # the interpreter patches Triton's modules while it runs


def obstacle(device: Device) -> str | None:
    """Why kernels cannot run on a device. A CPU device runs them if Triton's interpreter is on."""
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.kind != "cuda" and not (is_interpreted and device.kind == "cpu"):
        return f"{device} is not a CUDA device"
    if device.kind == "cuda" and is_interpreted:
        return "TRITON_INTERPRET is set, and the interpreter cannot read a GPU's memory"
    return None if _has_triton() else "Triton is not installed: install memferry's [parquet-gpu] extra"


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


class Kernel:
    """A `triton.jit` function of 64-bit integers. Its module is imported only to compile it.

    It may depend on nothing but the files in that module's folder and in this one.
    """

    def __init__(self, module: str, name: str, *, warps: int = 4) -> None:
        self.module, self.name, self.warps = module, name, warps
        self._loaded: dict[Device, Function] = {}

    def launch(self, stream: Stream, grid: tuple[int, ...], *arguments: int) -> None:
        self.load(stream.device).launch(stream, grid, arguments)

    def load(self, device: Device) -> Function:
        """Compile it for a CUDA device if need be, which takes seconds."""
        if device not in self._loaded:
            with Guarded(_loading):
                if device not in self._loaded:
                    self._loaded[device] = (
                        self._compiled(device)
                        if device.kind == "cuda"
                        else HostFunction(self._interpret_alone)
                    )
        return self._loaded[device]

    def _compiled(self, device: Device) -> Function:
        from memferry.backends.cuda_kernels import CudaFunction, capability

        binary = self.binary(capability(device.index))
        return CudaFunction(
            device.index, base64.b64decode(binary.cubin), self.name, self.warps, binary.shared_bytes
        )

    def _interpret_alone(self, grid: tuple[int, ...], arguments: list[int]) -> None:
        with Guarded(_interpreting):
            self.interpret(grid, arguments)

    def interpret(self, grid: tuple[int, ...], arguments: list[int]) -> None:
        self._function()[grid](*arguments)

    def compile(self, capability: int) -> Binary:
        """This needs no GPU."""
        import triton
        from triton.backends.compiler import GPUTarget

        function = self._function()
        source = triton.compiler.ASTSource(function, dict.fromkeys(function.arg_names, "i64"))
        source.hash = lambda: self._key(capability)  # Triton's own would miss a change to a table's layout
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": self.warps})
        return Binary(base64.b64encode(compiled.asm["cubin"]).decode(), compiled.metadata.shared)

    def _function(self) -> Any:
        return getattr(importlib.import_module(self.module), self.name)

    def _key(self, capability: int) -> str:
        return f"{self.name}-{self.warps}-sm{capability}-{digest_of(self.module.rpartition('.')[0])}"

    def binary(self, capability: int) -> Binary:
        return recall_or_build(self._key(capability), functools.partial(self.compile, capability))


@functools.cache
def failure_to_build(kernels: tuple[Kernel, ...], device: Device) -> str | None:
    """Load kernels on a device that has no `obstacle`, or say why that failed."""
    try:
        for kernel in kernels:
            kernel.load(device)
    except Exception as error:  # Triton has no one type for a card that it cannot compile for
        report_slow_path(reason := f"the kernels cannot be built for {device.model}: {error}", warn=True)
        return reason
    return None
