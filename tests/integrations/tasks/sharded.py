"""Sharded training with each library. On a first attempt every run is cut short, and the retry resumes them all.

The retry also trains each once more without a break, and returns what the two runs have ended with.
"""

import contextlib
import json
import os
from pathlib import Path

import lightning
import torch
from flytekit import current_context, task
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from flytekitplugins.distributed import Distributed, DistributedError, get_context
from flytekitplugins.distributed.integrations import LightningCallback

STEPS, CUT_AT = 8, 5
#: By the step of each validation. The best is before the cut, so that only a disk that is gone has it.
LOSSES = {2: 1.0, 4: 2.0, 6: 3.0, 8: 4.0}


class Cut(Exception):
    pass


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def batch_of(step):
    ctx = get_context()
    return torch.randn(2, 8, generator=torch.Generator().manual_seed(step * ctx.world_size + ctx.rank)).to(ctx.device)


def outputs_of(model):
    """Stands for the weights, which each library shards in its own way."""
    with torch.no_grad():
        return model(batch_of(0)).tolist()


class Model(lightning.LightningModule):
    def __init__(self, cut_at):
        super().__init__()
        self.network, self.cut_at, self.first_step = network(), cut_at, None

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy) and not hasattr(self.network, "unshard"):
            fully_shard(self.network, mesh=self.device_mesh["data_parallel"])
        # test() would repeat Lightning's own wrapping of the root, and fail on weights that are already sharded.
        if isinstance(strategy := self.trainer.strategy, FSDPStrategy) and not isinstance(self.network, FSDP):
            self.network = FSDP(self.network, use_orig_params=True, device_id=strategy.root_device)

    def training_step(self, batch):
        self.first_step = self.first_step or self.global_step + 1
        if self.global_step + 1 == self.cut_at:
            raise Cut("The run is cut short.")
        return self.network(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", LOSSES[self.global_step])

    def test_step(self, batch):
        self.log("output", self.network(batch).sum(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def with_lightning(name, strategy, cut_at):
    ctx, callback, model = get_context(), LightningCallback(name), Model(cut_at)
    folder = Path(current_context().working_directory, name)
    trainer = lightning.Trainer(
        accelerator=ctx.device.type,
        strategy=strategy,
        num_nodes=ctx.nnodes,
        devices=ctx.local_world_size,
        max_steps=STEPS,
        val_check_interval=2,
        num_sanity_val_steps=0,
        callbacks=[
            callback,
            ModelCheckpoint(folder, "best", "val_loss"),
            ModelCheckpoint(folder, every_n_train_steps=2),
        ],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = DataLoader(torch.randn(64, 8, generator=torch.Generator().manual_seed(0)), batch_size=2)
    trainer.fit(model, rows, DataLoader(rows.dataset[:4], batch_size=2), ckpt_path=callback.resume_path)
    on_disk = sorted(each.name for each in folder.glob("*"))
    last, best = (trainer.test(model, rows, ckpt_path=path, verbose=False) for path in (None, "best"))
    return {"first step": model.first_step, "last": last, "best": best, "on disk": on_disk}


def with_fabric_and_deepspeed(cut_at, checkpoint):
    """The two share each checkpoint, since a task has only one series of its own."""
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # On a CPU it would compile a faster all-reduce, for about a minute.
    ctx, strategy = (
        get_context(),
        FabricStrategy(lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 1),
    )
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, num_nodes=ctx.nnodes, devices=1)
    fabric.launch()
    model = fabric.setup_module(network())
    state = {"model": model, "optimizer": fabric.setup_optimizers(torch.optim.Adam(model.parameters(), lr=0.01))}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2}}
    other = network()
    engine, *_ = deepspeed.initialize(model=other, optimizer=torch.optim.Adam(other.parameters(), 0.01), config=config)
    if checkpoint:
        fabric.load(checkpoint.path / "fabric", state)
        engine.load_checkpoint(checkpoint.path / "deepspeed")

    for step in range(first := checkpoint.step + 1 if checkpoint else 1, STEPS + 1):
        if step == cut_at:
            raise Cut("The run is cut short.")
        fabric.backward(model(batch_of(step)).square().mean())
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        engine.backward(engine(batch_of(step)).square().mean())
        engine.step()
        if step % 2 == 0:
            with ctx.save_checkpoint(step, background=True) as folder:
                fabric.save(folder / "fabric", state)
                engine.save_checkpoint(folder / "deepspeed")
    return {"first step": first, "fabric": outputs_of(model), "deepspeed": outputs_of(engine)}


@task(task_config=Distributed(nnodes=2), retries=1)
def every_library() -> str:
    ctx, is_retry = get_context(), os.environ["FLYTE_ATTEMPT_NUMBER"] != "0"

    def run(library, *, cut_at=None, resumes=True):
        if library == "own loop":
            return with_fabric_and_deepspeed(cut_at, ctx.load_checkpoint() if resumes else None)
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=library == "shards")
        return with_lightning(f"{library}, {resumes}", strategy, cut_at)

    libraries = ("shards", "one file", "own loop")
    if is_retry:
        results = {each: [run(each), run(each, resumes=False)] for each in libraries}
        torch.distributed.all_gather_object(by_rank := [None] * ctx.world_size, results)
        return json.dumps(by_rank)
    for each in libraries:
        with contextlib.suppress(Cut):
            run(each, cut_at=CUT_AT)
    raise DistributedError("Every run has been cut short.", retryable=True)
