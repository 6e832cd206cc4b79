"""Predict clicks from counts, hashed ids, a string and a list. The last day is held out by a filter.

python examples/click_through.py
"""

import tempfile
from pathlib import Path

import torch
from sample_data import COUNTS, DEVICES, IDS, TOPIC_COUNT, write_clicks
from torch import nn

import memferry as mf

BUCKETS, WIDTH = 4096, 8
COLUMNS = {
    "dense": mf.Feature(COUNTS, fill=0),
    "sparse": mf.Feature(IDS, hash_buckets=BUCKETS),
    "device": mf.Feature("device", vocabulary=DEVICES),
    "topics": "topics",
    "clicked": mf.Feature("clicked", dtype="float32"),
}


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ids = nn.Embedding(BUCKETS, WIDTH)
        self.devices = nn.Embedding(len(DEVICES), WIDTH)
        self.topics = nn.EmbeddingBag(TOPIC_COUNT, WIDTH)
        self.top = nn.Sequential(
            nn.Linear(len(COUNTS) + (len(IDS) + 2) * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1)
        )

    def loss(self, batch: dict) -> torch.Tensor:
        embedded = (
            self.ids(batch["sparse"]).flatten(1),
            self.devices(batch["device"]),
            self.topics(*batch["topics"]),
        )
        logits = self.top(torch.cat([batch["dense"], *embedded], 1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, batch["clicked"])


def squash(batch: dict) -> dict:
    return batch | {"dense": batch["dense"].log1p()}


def main(source: Path) -> None:
    torch.manual_seed(0)
    options = {"columns": COLUMNS, "transform": squash}
    training = mf.Loader(source, 512, shuffle=True, filters=[("day", "<", 3)], **options)
    held_out = mf.Loader(source, 2500, filters=[("day", "=", 3)], **options)
    model = ClickModel().to(training.device.name)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(3):
        with torch.no_grad():
            print(f"held-out loss {sum(map(model.loss, held_out)) / len(held_out):.3f} before epoch {epoch}")
        for batch in training:
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
    print(training.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(write_clicks(Path(folder)))
