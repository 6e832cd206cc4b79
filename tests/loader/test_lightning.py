import lightning
import pytest
import torch
from loader_support import ids_of, numbered

import memferry as mf

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Recording(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("wrap", [lambda loader: loader, mf.prefetch])
@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}])
def test_a_trainer_resumes_at_the_exact_batch(cpu, tmp_path, when, wrap):
    source = numbered(tmp_path / "data", [7, 5])

    def fit(checkpoint=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / str(bool(checkpoint)), "{step}", save_top_k=-1, **when
        )
        options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer, model = (
            lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=saver, **options),
            Recording(),
        )
        trainer.fit(model, wrap(mf.Loader(source, 4, shuffle=True)), ckpt_path=checkpoint)
        return model.seen

    loader = mf.Loader(source, 4, shuffle=True)
    expected = ids_of(loader) + ids_of(loader) + ids_of(loader)
    assert fit() == expected
    for step in (3, 6) if "every_n_epochs" in when else (2, 3, 4):
        assert fit(tmp_path / "False" / f"step={step}.ckpt") == expected[step:]
