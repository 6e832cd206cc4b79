import errno
import os

import pytest

from memferry.kernels.cache import Binary, recall_or_build

BINARY = Binary("Y3ViaW4=", 16)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "memferry"


def test_a_damaged_entry_is_built_again_and_then_recalled(folder):
    folder.mkdir()
    (folder / "key.json").write_text('{"cubin": "Y3')
    assert recall_or_build("key", lambda: BINARY) == BINARY
    assert recall_or_build("key", pytest.fail) == BINARY


def test_an_entry_is_as_readable_as_any_new_file(folder):
    previous = os.umask(0o022)
    try:
        recall_or_build("key", lambda: BINARY)
    finally:
        os.umask(previous)
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o644]


def test_a_failed_write_leaves_nothing_behind(folder, caplog):
    (folder / "key.json" / "in the way").mkdir(parents=True)
    assert recall_or_build("key", lambda: BINARY) == BINARY
    assert os.listdir(folder) == ["key.json"]
    assert os.strerror(errno.EISDIR) in caplog.text
