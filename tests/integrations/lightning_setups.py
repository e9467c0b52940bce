"""Lightning set-ups that between them use everything that its fit loop holds between steps."""

import random
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
import torchmetrics
from flytekit import current_context
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from flytekitplugins.distributed import get_context
from flytekitplugins.distributed.integrations import LightningCallback

#: One environment of `make test-versions` has only the package of the older name.
pl = import_module("lightning.pytorch" if find_spec("lightning") else "pytorch_lightning")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}

CHOICES = {
    "ranks": [1, 2, 2, 2, 3],
    "name": [None, "a fold"],
    "data": [
        "shuffled",
        "noisy",
        "generator",
        "weighted",
        "stream",
        "stateful",
        "stateful stream",
        "stateful sampler",
        "stream with a state",
        "reloaded",
        "two",
    ],
    "rows": [17, 24, 31],
    "workers": [0, 0, 0, 1, "persistent"],
    "accumulation": [1, 1, 2, 3, "scheduled", "manual"],
    "limit": [{"max_epochs": 4}, {"max_steps": 11}, {"max_epochs": 5, "min_epochs": 3, "limit_train_batches": 3}],
    "validation": [
        {},
        {"val_check_interval": 2},
        {"check_val_every_n_epoch": 2},
        {"val_check_interval": 3, "check_val_every_n_epoch": None},
        {"limit_val_batches": 0},
    ],
    "scheduler": [None, "each step", "each epoch", "plateau", "one cycle"],
    # What the scheduler, early stopping and the best model go by.
    "monitor": ["val_loss", "epoch_loss", "epoch_metric", "listed_loss"],
    "saver": [{}, {"every_n_train_steps": 2}, {"save_last": True}, {"save_top_k": 0}],
    "top": [0, 1, 2],
    "patience": [None, 1, 2],
    "extra": [None, "counter", "average", "swa", "finetuning", "swapping"],
    "normalises": [False, True],
}


def draw(seed):
    draws = random.Random(seed)
    setup = {name: draws.choice(values) for name, values in CHOICES.items()}
    # The rest leaves out what Lightning refuses, and what has no single right result.
    if setup["validation"] == {"limit_val_batches": 0} and setup["monitor"] == "val_loss":
        setup["monitor"] = "epoch_loss"
    if setup["extra"] == "swa" and ("max_epochs" not in setup["limit"] or "stream" in setup["data"]):
        setup["extra"] = None
    if setup["extra"] == "swa" and setup["accumulation"] == "manual":
        setup["accumulation"] = 1
    if setup["extra"] == "finetuning":
        setup["ranks"] = 1  # DDP does not average the gradients of layers that were frozen at first.
        setup["scheduler"] = None
    if setup["workers"] == "persistent" and setup["data"] in ("noisy", "stream"):
        setup["workers"] = 1
    if setup["data"] == "stream with a state" and "limit_train_batches" in setup["limit"]:
        setup["limit"] = {"max_epochs": 4}
    if setup["data"] == "two" and setup["ranks"] == 1:
        setup["data"] = "shuffled"
    return setup


class Rows(Dataset):
    def __init__(self, count, noise=0.0):
        self.rows, self.noise = torch.randn(count, 4, generator=torch.Generator().manual_seed(count)), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + (self.noise * torch.rand(4) if self.noise else 0)


class Stream(IterableDataset):
    """Each rank's equal share of the rows. With noise, their order is random too."""

    def __init__(self, count, noise):
        ctx = get_context()
        self.rows, self.share = Rows(count, noise), range(ctx.rank, count - count % ctx.world_size, ctx.world_size)

    def __iter__(self):
        order = random.sample(self.share, len(self.share)) if self.rows.noise else self.share
        return (self.rows[index] for index in order)


class StreamWithState(Stream):
    """Goes on in its rows from one epoch to the next, and cannot be replayed."""

    position, left = 0, None

    def __iter__(self):
        self.left = len(self.share) if self.left is None else self.left
        while self.left:
            self.position, self.left = self.position + 1, self.left - 1
            yield self.rows[(self.position * 5 + self.share.start) % len(self.rows)]
        self.left = None

    def state_dict(self):
        return {"position": self.position, "left": self.left}

    def load_state_dict(self, state):
        vars(self).update(state)


class Model(pl.LightningModule):
    def __init__(self, setup, moments):
        super().__init__()
        self.choices, self.at = setup, lambda moment: moments.at(moment)
        self.automatic_optimization = setup["accumulation"] != "manual"
        self.backbone = nn.Linear(4, 8)
        norm = nn.GroupNorm(1, 8) if not setup["normalises"] else nn.BatchNorm1d(2)
        self.norm, self.head = norm, nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 1))
        self.mean, self.val_mean, self.best = (
            torchmetrics.MeanMetric(),
            torchmetrics.MeanMetric(),
            torchmetrics.MinMetric(),
        )
        self.losses, self.scale = [], 1.0

    def loss(self, batch):
        batch = torch.cat(list(batch.values())) if isinstance(batch, dict) else batch
        hidden = self.backbone(batch)
        hidden = self.norm(hidden.view(-1, 2, 4) if self.choices["normalises"] else hidden).view(-1, 8)
        return (self.head(hidden) - self.scale * batch.sum(dim=1, keepdim=True)).square().mean()

    def on_train_start(self):
        self.best.reset()

    def on_train_epoch_start(self):
        self.scale = 1 + self.current_epoch / 10

    def training_step(self, batch, index):
        self.at(f"batch {index} of epoch {self.current_epoch}")
        loss = self.loss(batch)
        self.log("epoch_loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=1 + index)
        self.log("worst", loss, on_step=True, on_epoch=True, reduce_fx="max", sync_dist=True)
        self.mean(loss.detach())
        self.log("epoch_metric", self.mean, on_step=False, on_epoch=True)
        self.losses.append(loss.detach())
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def on_train_epoch_end(self):
        self.log("listed_loss", torch.stack(self.losses).mean(), sync_dist=True)
        self.losses.clear()

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            self.at(f"validation after batch {self.trainer.fit_loop.total_batch_idx}")
        self.log("val_loss", loss := self.loss(batch) + torch.rand(()), sync_dist=True)
        self.val_mean(loss)
        self.log("val_metric", self.val_mean)

    def on_validation_epoch_end(self):
        self.best(self.val_mean.compute())
        self.log("best_so_far", self.best.compute(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.05)
        kinds, kind = torch.optim.lr_scheduler, self.choices["scheduler"]
        if kind is None or not self.automatic_optimization:
            return optimizer
        if kind == "plateau":
            scheduler = kinds.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.2)
            config = {"scheduler": scheduler, "monitor": self.choices["monitor"], "strict": False}
        elif kind == "one cycle":
            steps = 100 + min(self.trainer.estimated_stepping_batches, 100)
            config = {"scheduler": kinds.OneCycleLR(optimizer, 0.1, total_steps=steps), "interval": "step"}
        else:
            config = {"scheduler": kinds.ExponentialLR(optimizer, 0.9), "interval": kind.split()[1]}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _loader(self, data, kind=DataLoader, **options):
        workers = self.choices["workers"]
        options |= {"num_workers": int(bool(workers)), "persistent_workers": workers == "persistent"}
        return kind(data, batch_size=2, **options)

    def train_dataloader(self):
        count = self.choices["rows"]
        match self.choices["data"]:
            case "noisy":
                return self._loader(Rows(count, 0.1), shuffle=True)
            case "generator":
                return self._loader(Rows(count), shuffle=True, generator=torch.Generator().manual_seed(1))
            case "weighted":
                sampler = WeightedRandomSampler(range(1, count + 1), count, generator=torch.Generator().manual_seed(1))
                return self._loader(Rows(count), sampler=sampler)
            case "stream":
                return self._loader(Stream(count, 0.1))
            case "stateful":
                return self._loader(Rows(count), StatefulDataLoader, shuffle=True)
            case "stateful stream":
                return self._loader(Stream(count, 0), StatefulDataLoader)
            case "stateful sampler":
                sampler = DistributedSampler(range(count), self.trainer.world_size, self.global_rank)
                return self._loader(Rows(count), StatefulDataLoader, sampler=sampler)
            case "stream with a state":
                # With a shorter last batch, torchdata's worker would start over if its state is from after that batch.
                return self._loader(StreamWithState(count - count % 12, 0), StatefulDataLoader)
            case "reloaded":
                return self._loader(Rows(count + self.current_epoch + random.randrange(3)), shuffle=True)
            case "two":
                return {"many": self._loader(Rows(count), shuffle=True), "few": self._loader(Rows(9), shuffle=True)}
        return self._loader(Rows(count), shuffle=True)

    def val_dataloader(self):
        return self._loader(Rows(12), shuffle=True, generator=torch.Generator().manual_seed(2))


class Counter(pl.Callback):
    """Counts its hooks, and has a total of each rank's own, by which it changes the learning rate."""

    def __init__(self):
        self.counts = {"epochs": 0, "batches": 0, "validations": 0, "total": 0.0}

    def on_train_epoch_start(self, trainer, module):
        self.counts["epochs"] += 1
        trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def on_train_batch_end(self, trainer, module, *_):
        self.counts["batches"] += 1
        self.counts["total"] += module.losses[-1].item()

    def on_validation_batch_end(self, *_):
        self.counts["validations"] += 1

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.counts = dict(state)


class Swapping(pl.Callback):
    """Validates other weights than those that are trained, as a moving average does."""

    def on_validation_start(self, trainer, module):
        module.backbone.weight.data.neg_()

    on_validation_end = on_validation_start


def callbacks_for(setup, folder):
    kinds, monitor = pl.callbacks, setup["monitor"]
    found = [kinds.ModelCheckpoint(folder / "last", **setup["saver"])]
    # Lightning raises if a metric is asked for before it has been logged.
    is_each_epoch = monitor != "val_loss"
    if setup["top"]:
        options = {"save_top_k": setup["top"], "save_on_train_epoch_end": is_each_epoch}
        found.append(kinds.ModelCheckpoint(folder / "best", "best", monitor=monitor, **options))
    if setup["patience"]:
        found.append(kinds.EarlyStopping(monitor, 0.3, setup["patience"], check_on_train_epoch_end=is_each_epoch))
    if setup["accumulation"] == "scheduled":
        found.append(kinds.GradientAccumulationScheduler({1: 2, 3: 3}))
    match setup["extra"]:
        case "counter":
            found.append(Counter())
        case "average" if hasattr(kinds, "WeightAveraging"):
            found.append(kinds.WeightAveraging())
        case "swa":
            found.append(kinds.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2))
        case "finetuning":
            found.append(kinds.BackboneFinetuning(1))
        case "swapping":
            found.append(Swapping())
    return found


def weights_of(state):
    return {name: each.tolist() for name, each in state.items()}


def fit(setup, moments):
    """Trains a set-up. Returns, for each rank, all that a task might go on to use."""
    ctx, callback = get_context(), LightningCallback(setup["name"])
    pl.seed_everything(0, verbose=False)
    model = Model(setup, moments)
    torch.manual_seed(ctx.rank)
    callbacks = callbacks_for(setup, Path(current_context().working_directory))
    trainer = pl.Trainer(
        strategy="ddp" if ctx.world_size > 1 else "auto",
        num_nodes=ctx.nnodes,
        devices=1,
        callbacks=[callback, *callbacks],
        accumulate_grad_batches=setup["accumulation"] if isinstance(setup["accumulation"], int) else 1,
        reload_dataloaders_every_n_epochs=2 * (setup["data"] == "reloaded"),
        **setup["limit"],
        **setup["validation"],
        **QUIET,
    )
    trainer.fit(model, ckpt_path=callback.resume_path)

    def saved(path):
        checkpoint = torch.load(path, weights_only=False)
        return [Path(path).name, checkpoint["global_step"], weights_of(checkpoint["state_dict"])]

    savers = trainer.checkpoint_callbacks
    result = {
        "weights": weights_of(model.state_dict()),
        "rates": [group["lr"] for group in trainer.optimizers[0].param_groups],
        "step": [trainer.global_step, trainer.current_epoch],
        "metrics": {name: float(each) for name, each in trainer.callback_metrics.items()},
        "best": [saved(each.best_model_path) for each in savers if each.best_model_path],
        "top": [sorted(map(saved, each.best_k_models)) for each in savers if ctx.is_main],
        "counts": [each.counts for each in callbacks if isinstance(each, Counter)],
        "next random numbers": [torch.rand(()).item(), random.random()],
    }
    if ctx.world_size == 1:
        return [result]
    torch.distributed.all_gather_object(results := [None] * ctx.world_size, result)
    return results
