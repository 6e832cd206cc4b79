"""Train with Lightning, which sets the loader's epoch and keeps its position in each checkpoint.

python examples/with_lightning.py
"""

import tempfile
from pathlib import Path

import lightning
import torch
from sample_data import PIXELS, write_digits
from torch import nn

import memferry as mf

COLUMNS = {"pixels": PIXELS, "label": mf.Feature("label", dtype="int64")}


class Digits(lightning.LightningModule):
    def __init__(self, training: Path, held_out: Path) -> None:
        super().__init__()
        self.paths = training, held_out
        self.layer = nn.Linear(len(PIXELS), 10)

    # In these hooks the process group has started, so a loader finds its rank.
    def train_dataloader(self) -> mf.Loader:
        return mf.Loader(self.paths[0], 32, columns=COLUMNS, shuffle=True, device=self.device)

    def val_dataloader(self) -> mf.Loader:
        return mf.Loader(self.paths[1], 128, columns=COLUMNS, device=self.device)

    def training_step(self, batch: dict) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layer(batch["pixels"]), batch["label"])

    def validation_step(self, batch: dict) -> None:
        right = self.layer(batch["pixels"]).argmax(1) == batch["label"]
        self.log("accuracy", right.float().mean(), batch_size=len(right), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 2e-2)


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(max_epochs=3, devices=1, logger=False, default_root_dir=folder)
        trainer.fit(Digits(*write_digits(Path(folder))))
    print(f"accuracy {trainer.callback_metrics['accuracy']:.1%} after {trainer.global_step} steps")
