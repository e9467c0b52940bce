import re
import shutil
from pathlib import Path

import lightning
import pytest
import torch
from flytekit import current_context, task
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from flytekitplugins.distributed import Distributed, DistributedError, Keep, get_context
from flytekitplugins.distributed.integrations import LightningCallback
from flytekitplugins.distributed.testing import fake_context
from tests.integrations.mishaps import befall, run_through

pytestmark = pytest.mark.slow

#: What a run stored that was stopped at step 10. It stands for users' checkpoints, so it is never made again.
FORMAT_1 = Path(__file__).with_name("lightning-format-1")
#: By epoch, each of four steps. The best is early, so that only a disk that is gone has its file.
LOSSES = [2.0, 1.0, 3.0, 4.0, 5.0]


class Regression(lightning.LightningModule):
    def __init__(self, mishaps):
        super().__init__()
        self.layers, self.mishaps = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1)), mishaps

    def training_step(self, batch):
        befall(self.mishaps, f"step {self.global_step + 1}")
        self.log("loss", loss := (self.layers(batch) - batch.sum(dim=1, keepdim=True)).square().mean())
        return loss

    def validation_step(self, batch, index):
        if index == 0 and not self.trainer.sanity_checking:
            befall(self.mishaps, f"validation {self.global_step}")
        self.log("val_loss", LOSSES[self.current_epoch] + 0 * torch.rand(()), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def trainer_task(root):
    keep = Keep(last=1, best="val_loss", mode="max")

    @task(
        task_config=Distributed(
            nnodes=2, checkpoint_dir=root, keep_checkpoints=keep, max_restarts=1, inputs_may_change=True
        )
    )
    def train(mishaps: dict[str, str]) -> str:
        ctx, callback = get_context(), LightningCallback()
        torch.manual_seed(0)
        model, data = Regression(mishaps), torch.randn(16, 4)
        torch.manual_seed(ctx.rank)
        saver = ModelCheckpoint(current_context().working_directory, "best", monitor="val_loss")
        trainer = lightning.Trainer(
            accelerator="cpu",
            strategy="ddp",
            num_nodes=ctx.nnodes,
            devices=1,
            max_epochs=len(LOSSES),
            callbacks=[callback, saver, ModelCheckpoint(saver.dirpath)],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        loaders = DataLoader(data, batch_size=2, shuffle=True), DataLoader(data, batch_size=2)
        trainer.fit(model, *loaders, ckpt_path=callback.resume_path)
        best = torch.load(saver.best_model_path, weights_only=False)
        assert best["global_step"] == 8
        assert ctx.load_checkpoint("best").metrics["val_loss"] == 5
        return str(
            [[each.tolist() for each in weights.values()] for weights in (model.state_dict(), best["state_dict"])]
        )

    return train


def test_a_crash_and_stops_in_training_and_in_validation_change_no_bit_of_the_last_or_the_best_model(tmp_path, capsys):
    undisturbed = trainer_task(tmp_path / "a")(mishaps={})
    attempts = [{"step 6": "crash", "step 10": "stop"}, {"validation 12": "stop"}, {"validation 20": "stop"}]
    capsys.readouterr()
    assert run_through(trainer_task(tmp_path / "b"), attempts) == undisturbed
    found = set(re.findall(r"Found the checkpoint of step (\d+)", capsys.readouterr().err))
    assert found >= {"4", "10", "12", "20"}


def test_format_1_resumes_and_brings_back_the_best_model(tmp_path, capsys):
    trainer_task(shutil.copytree(FORMAT_1, tmp_path / "checkpoints"))(mishaps={})
    assert re.findall(r"Found the checkpoint of step (\d+)", capsys.readouterr().err)[0] == "10"


def test_a_trainer_that_ignores_the_checkpoint_is_refused_before_it_trains():
    def fit():
        trainer = lightning.Trainer(
            accelerator="cpu", max_steps=1, callbacks=[LightningCallback()], logger=False, default_root_dir=ctx.log_dir
        )
        loader = DataLoader(torch.randn(2, 4), batch_size=2)
        trainer.fit(Regression({}), loader, loader)

    with fake_context() as ctx:
        fit()
        with pytest.raises(DistributedError, match=r"the trainer got ckpt_path=None.*callback\.resume_path"):
            fit()
