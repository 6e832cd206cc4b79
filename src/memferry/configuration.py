"""`configure`."""

from typing import Any

from memferry import settings
from memferry.backends import discovery
from memferry.sizes import parse_size

_NAMES = ("default_device", "threads", "cpu_devices", "cpu_capacity")


def configure(**options: Any) -> None:
    """Change settings for the whole process. None puts a setting back; an error changes nothing.

    * `default_device`: what `device=None` means.
    * `threads`: how many lanes copy between pageable and pinned memory.
    * `cpu_devices`: how many CPU devices there are.
    * `cpu_capacity`: the size of each CPU device's memory.

    Each also has an environment variable, such as `MEMFERRY_DEFAULT_DEVICE`.
    """
    if unknown := options.keys() - set(_NAMES):
        raise TypeError(f"unknown setting {min(unknown)!r}; the settings are {', '.join(_NAMES)}")
    previous = settings.chosen
    settings.chosen = {name: value for name, value in (previous | options).items() if value is not None}
    try:
        discovery.follow_settings()
        settings.count_setting("cpu_devices")
        parse_size(settings.setting("cpu_capacity") or 0, 0)
        if settings.setting("default_device") is not None:
            discovery.device()
    except Exception:
        settings.chosen = previous
        discovery.follow_settings()
        raise
