"""What `memferry info` reports."""

from importlib import metadata
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

import memferry as mf
from memferry.backends.discovery import cuda_survey
from memferry.configuration import NAMES
from memferry.settings import setting
from memferry.sizes import format_size
from memferry.system import limits

HUGE_PAGE_SWITCH = Path("/sys/kernel/mm/transparent_hugepage/enabled")
LIBRARIES = (
    "numpy",
    "torch",
    "cupy",
    "jax",
    "pyarrow",
    "triton",
    "rmm",
    "safetensors",
    "fastsafetensors",
    "kvikio",
)


def library_versions() -> dict[str, str]:
    """Of the libraries that are installed. None is imported."""
    providers = metadata.packages_distributions()
    return {name: metadata.version(providers[name][0]) for name in LIBRARIES if name in providers}


def gather() -> dict[str, Any]:
    default = mf.device()
    return {
        "version": mf.__version__,
        "default_device": default.name,
        "devices": [_describe_device(device) for device in mf.devices()],
        "resources": {
            kind: _describe_stack(mf.get_resource(default, kind)) for kind in ("device", "pinned", "host")
        },
        "settings": {
            name: str(value) for name in NAMES if (value := setting(name, default.name)) is not None
        },
        "cpus": limits.cpu_share(),
        "lanes": limits.lane_count(),
        "local_ranks": limits.local_ranks(),
        "memory_limit_bytes": limits.memory_bytes(),
        "libraries": library_versions(),
        "slower_paths": _slower_paths(),
    }


def _describe_device(device: mf.Device) -> dict[str, Any]:
    facts = {"name": device.name, "model": device.model}
    try:
        return {**facts, "total_bytes": device.total_bytes, "free_bytes": device.free_bytes}
    except mf.Error as error:  # another process may have filled or claimed the card
        return {**facts, "error": str(error)}


def _describe_stack(resource: mf.Resource) -> str:
    parts = [] if resource.upstream is None else [_describe_stack(resource.upstream)]
    if isinstance(rounding := getattr(resource, "rounding", None), str):
        parts.append(f"rounding={rounding}")
    for limit in ("max_bytes", "max_idle_bytes"):
        if (nbytes := getattr(resource, limit, None)) is not None:
            parts.append(f"{limit}={format_size(nbytes)}")
    return f"{type(resource).__name__}({', '.join(parts)})"


def _slower_paths() -> list[str]:
    reasons = []
    if no_cuda := cuda_survey()[1]:
        reasons.append(f"No CUDA device: {no_cuda}.")
    if not HUGE_PAGE_SWITCH.exists() or "[never]" in HUGE_PAGE_SWITCH.read_text():
        reasons.append("Transparent huge pages are off: pinning and first downloads are slower.")
    if limits.lane_count() < 6:
        reasons.append("Fewer than 6 lanes may not fill a PCIe 5 link from pageable memory.")
    return reasons


def show(facts: dict[str, Any]) -> None:
    rows = [("memferry", facts["version"])]
    for device in facts["devices"]:
        memory = (
            device.get("error")
            or f"{format_size(device['free_bytes'])} free of {format_size(device['total_bytes'])}"
        )
        default = " (default)" if device["name"] == facts["default_device"] else ""
        rows.append((device["name"], f"{device['model']}, {memory}{default}"))
    rows += [(f"{kind} memory", stack) for kind, stack in facts["resources"].items()]
    rows += [
        *(("setting", f"{name}={value}") for name, value in facts["settings"].items()),
        (
            "threads",
            f"lanes: {facts['lanes']}, CPUs: {facts['cpus']}, ranks on this machine: {facts['local_ranks']}",
        ),
        ("memory limit", format_size(facts["memory_limit_bytes"])),
        ("libraries", ", ".join(f"{name} {version}" for name, version in facts["libraries"].items())),
        *(("slower path", reason) for reason in facts["slower_paths"]),
    ]
    table = Table.grid(padding=(0, 2))
    for label, value in rows:
        table.add_row(Text(label, style="bold"), Text(value))
    Console().print(table)
