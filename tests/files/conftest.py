import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle final.SafeTensors"


@pytest.fixture
def npy(tmp_path):
    return tmp_path / "données brutes.NPY"


@pytest.fixture
def place(device):
    """The device, as PyTorch names it."""
    return "cpu" if device.kind == "cpu" else device.name
