import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tripwires
from operations import COMPLAINT

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def relays(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relays")
    (folder / "relays.py").write_text(tripwires.relays_source())
    shutil.copy(HERE / "relays.pxd", folder)
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-3i", "-Xinfer_types=True", "relays.py"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CFLAGS", "-O0 -g0")
        built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert built.returncode == 0, built.stderr
        patch.syspath_prepend(folder)
        return importlib.import_module("relays")


@pytest.fixture
def wires(relays, device):
    with tripwires.laid_for(relays, device) as laid:
        yield laid


@pytest.fixture
def program(tmp_path):
    """Runs a function of programs.py in a fresh process, which must end with no error."""

    def run(name, *arguments, timeout_s=100, **environment):
        folder = tempfile.mkdtemp(dir=tmp_path)
        paths = [str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        finished = subprocess.run(
            [
                sys.executable,
                "-Wignore",
                "-Xfaulthandler",
                HERE / "programs.py",
                name,
                folder,
                *map(str, arguments),
            ],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "0", **environment},
            capture_output=True,
            text=True,
            timeout=timeout_s,
        )
        assert finished.returncode == 0, f"{arguments}: {finished.stderr}"
        assert not COMPLAINT.search(finished.stderr), f"{arguments}: {finished.stderr}"
        return Path(folder)

    return run
