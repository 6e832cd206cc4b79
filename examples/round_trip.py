"""Move real data to the device and back, and check every byte.

    python examples/round_trip.py [FILE]

FILE is a .npy array or any other file. Without one, this uses the handwritten digits and the two
photographs that ship with scikit-learn.
"""

import sys
import time
from pathlib import Path

import numpy as np

import memferry as mf


def read(path: Path) -> dict[str, np.ndarray]:
    if path.suffix.lower() == ".npy":
        return {path.name: np.load(path, mmap_mode="r")}
    return {path.name: np.fromfile(path, np.uint8)}


def sample_data() -> dict[str, np.ndarray]:
    from sklearn import datasets

    digits = datasets.load_digits()
    photographs = np.stack(datasets.load_sample_images().images)
    return {"digits": digits.images, "labels": digits.target, "photographs": photographs}


def main(arguments: list[str]) -> None:
    data = read(Path(arguments[0])) if arguments else sample_data()
    device = mf.device()
    mf.to_host(mf.to_device(data))  # the first transfer starts the device and fills the pools

    started = time.perf_counter()
    on_device = mf.to_device(data)
    device.synchronize()
    uploaded = time.perf_counter()
    back = mf.to_host(on_device)
    finished = time.perf_counter()

    for name, array in data.items():
        if back[name].astype(array.dtype).tobytes() != array.tobytes():
            sys.exit(f"{name} came back changed")
        print(f"{name}: {on_device[name]}")
    nbytes = sum(array.nbytes for array in data.values())
    up, down = nbytes / (uploaded - started) / 1e9, nbytes / (finished - uploaded) / 1e9
    print(
        f"{nbytes:,} bytes went to {device} at {up:.1f} GB/s and came back at {down:.1f} GB/s, all verified."
    )


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (OSError, EOFError, ValueError, mf.Error) as error:
        sys.exit(f"error: {error}")
