"""Train a small classifier from Parquet.

    python examples/train.py [FILE]

FILE is a Parquet file or folder. Its column "label", else its last, holds the classes, and its other
columns of numbers are the inputs. Without one, this uses the handwritten digits that ship with scikit-learn
(E. Alpaydin and C. Kaynak, UCI Machine Learning Repository).
"""

import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import torch
from sample_data import write_digits
from torch import nn

import memferry as mf

EPOCHS = 5
MOST_CLASSES = 1000


def columns_of(source: Path) -> dict[str, mf.Feature]:
    dataset = ds.dataset(source, partitioning="hive")
    label = "label" if "label" in dataset.schema.names else dataset.schema.names[-1]
    numbers = [field.name for field in dataset.schema if pa.types.is_primitive(field.type)]
    classes = sorted(pc.unique(dataset.to_table([label])[label]).drop_null().to_pylist())
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise ValueError(f"column {label!r} should hold 2 to {MOST_CLASSES} classes, not {len(classes)}")
    inputs = mf.Feature([name for name in numbers if name != label], dtype="float32", fill=0)
    if isinstance(classes[0], bool):
        return {"inputs": inputs, "label": mf.Feature(label, dtype="int64")}
    return {"inputs": inputs, "label": mf.Feature(label, vocabulary=classes)}


def train(source: Path, held_out: Path) -> None:
    columns = columns_of(source)
    loader = mf.Loader(source, 64, columns=columns, shuffle=True)
    width, class_count = len(columns["inputs"].names), len(columns["label"].vocabulary or (False, True))
    model = nn.Sequential(nn.Linear(width, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, class_count))
    optimizer = torch.optim.Adam(model.to(loader.device.name).parameters(), 3e-3)
    print(f"{loader.num_rows:,} rows of {width} inputs, in {len(loader):,} batches on {loader.device}")
    for epoch in range(EPOCHS):
        total = 0
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["inputs"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")

    checks = mf.Loader(held_out, 1024, columns=columns)
    with torch.no_grad():
        right = sum((model(batch["inputs"]).argmax(1) == batch["label"]).sum() for batch in checks)
    print(
        f"accuracy {right / checks.num_rows:.1%} on {'the same' if held_out == source else 'held-out'} rows"
    )
    print(f"training waited {loader.stats().waited_s:.3f} s for data once an epoch had started")


def main(arguments: list[str]) -> None:
    torch.manual_seed(0)
    if arguments:
        train(Path(arguments[0]), Path(arguments[0]))
        return
    with tempfile.TemporaryDirectory() as folder:
        train(*write_digits(Path(folder)))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (OSError, TypeError, ValueError, mf.Error) as error:
        sys.exit(f"error: {error}")
