"""Compiled kernels, kept on disk so that most programs never import Triton."""

import contextlib
import functools
import hashlib
import importlib
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from memferry.errors import report_slow_path


@dataclass(frozen=True)
class Binary:
    cubin: str  # in Base64
    shared_bytes: int


def recall_or_build(key: str, build: Callable[[], Binary]) -> Binary:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(home, "memferry", f"{key}.json")
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Binary(**json.loads(path.read_bytes()))
    binary = build()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A temporary file would be private, and the user who builds an image need not be the one who runs it.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps(asdict(binary)))
            draft.replace(path)
    except OSError as error:
        report_slow_path(f"kernels cannot be kept in {path.parent}: {error.strerror}", warn=True)
    return binary


@functools.cache
def digest_of(package: str) -> str:
    """Of the sources in that package's folder and in this one."""
    folder = Path(importlib.import_module(package).__path__[0])
    sources = sorted([*folder.glob("*.py"), *folder.glob("*.pxd"), *Path(__file__).parent.glob("*.py")])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:24]
