"""Files as other libraries load them."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import memferry as mf
from memferry.cli.bench.disk import flush
from memferry.cli.bench.measure import gpu_cupy, installed, torch_name, torch_on
from memferry.system.limits import cpu_share

TUNED = ", tuned"


def kvikio_settings(device: mf.Device) -> dict[str, dict[str, Any]]:
    """The settings to try, by name. The first are its defaults."""
    kvikio = installed("kvikio") if gpu_cupy(device) else None
    if kvikio is None:
        return {}
    counts = sorted({max(cpu_share() * share // 4, 1) for share in (2, 3, 4, 8)})
    tuned = {"compat_mode": kvikio.CompatMode.ON, "auto_direct_io_read": False}
    return {"KvikIO": {}} | {f"KvikIO, {count} threads": {**tuned, "num_threads": count} for count in counts}


def kvikio_read(path: Path, out: Any) -> Any:
    with installed("kvikio").CuFile(path) as file:
        file.read(out)
    return out


def safetensors_loaders(device: mf.Device) -> dict[str, Callable[[Path], Any]]:
    """Each gives a dict of tensors."""
    loaders: dict[str, Callable[[Path], Any]] = {}
    if torch_on(device) and installed("safetensors"):
        load = partial(installed("safetensors.torch").load_file, device=torch_name(device))
        # On the CPU a mapped file is not read at all.
        loaders = {"safetensors": load if device.kind != "cpu" else partial(load, backend="pread")}
        loaders[f"safetensors{TUNED}"] = partial(load, backend="pread")
    if torch_on(device) and installed("fastsafetensors"):
        loaders["fastsafetensors"] = partial(_fastsafetensors, device, True, 16)
        for size in (16, 64):
            loaders[f"fastsafetensors{TUNED}: cached, {size} MiB"] = partial(
                _fastsafetensors, device, False, size
            )
    return loaders


def _fastsafetensors(device: mf.Device, direct: bool, bounce_mebibytes: int, path: Path) -> Any:
    os.environ["FASTSAFETENSORS_ODIRECT"] = str(int(direct))
    loader = installed("fastsafetensors").SafeTensorsFileLoader(
        None, torch_name(device), bbuf_size_kb=bounce_mebibytes << 10, nogds=True
    )
    loader.add_filenames({0: [str(path)]})
    buffers = loader.copy_files_to_device()
    tensors = dict(buffers.iter_local_tensors(loader.get_keys()))
    buffers.close()
    loader.close()
    return tensors


def save_file(tensors: dict[str, Any], path: Path) -> None:
    installed("safetensors.torch").save_file(tensors, path)
    flush(path)
