import importlib
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from flytekit import current_context, task
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from flytekitplugins.distributed import Distributed, DistributedError, Keep, get_context
from flytekitplugins.distributed.context import checkpoints_of
from flytekitplugins.distributed.integrations import LightningCallback
from flytekitplugins.distributed.testing import fake_context
from tests.integrations.lightning_setups import QUIET, pl
from tests.integrations.mishaps import befall, job, run_through, saves_due_at

pytestmark = pytest.mark.slow
PRELOAD = [pl.__name__]
ModelCheckpoint = pl.callbacks.ModelCheckpoint

#: What runs stored that were stopped at step 10. They stand for users' checkpoints, so they are never made again.
SAMPLES = [Path(__file__).with_name(f"lightning-format-{number}") for number in (1, 2)]
#: By epoch, each of four steps. The best is early, so that only a disk that is gone has its file.
LOSSES = [2.0, 1.0, 3.0, 4.0, 5.0]


class Regression(pl.LightningModule):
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
        trainer = pl.Trainer(
            strategy="ddp",
            num_nodes=ctx.nnodes,
            devices=1,
            max_epochs=len(LOSSES),
            callbacks=[callback, saver, ModelCheckpoint(saver.dirpath)],
            **QUIET,
        )
        loaders = DataLoader(data, batch_size=2, shuffle=True), DataLoader(data, batch_size=2)
        with saves_due_at([False]):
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


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda each: each.name)
def test_each_format_resumes_and_brings_back_the_best_model(sample, tmp_path, capsys):
    trainer_task(shutil.copytree(sample, tmp_path / "checkpoints"))(mishaps={})
    assert re.findall(r"Found the checkpoint of step (\d+)", capsys.readouterr().err)[0] == "10"


class Level(pl.LightningModule):
    """Learns the value of its samples, and writes down each that it trains on."""

    def __init__(self, moments=None, log=None, label="", config=None):
        super().__init__()
        self.save_hyperparameters("config")
        self.level, self.moments, self.file, self.label = nn.Parameter(torch.zeros(())), moments, log, label

    def training_step(self, batch):
        if self.moments:
            self.moments.at(f"{self.label}step {self.global_step + 1}")
        if self.file:
            with self.file.open("a") as file:
                file.write("".join(f"{self.current_epoch} {int(each)}\n" for each in batch))
        self.log("loss", loss := (self.level - batch).square().mean(), on_epoch=True, sync_dist=True)
        return loss

    def test_step(self, batch):
        self.log("level", self.level)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer_for(*callbacks, library=pl, **options):
    ctx = get_context()
    shape = {"strategy": "ddp", "num_nodes": ctx.nnodes} if ctx.world_size > 1 else {}
    options = {"max_epochs": 2, "default_root_dir": ctx.log_dir, **shape, **QUIET, **options}
    return library.Trainer(callbacks=list(callbacks), devices=1, **options)


def fit(callback, *others, model=None, loader=None, **options):
    trainer = trainer_for(callback, *others, **options)
    trainer.fit(
        model or Level(), DataLoader(torch.ones(8), 2) if loader is None else loader, ckpt_path=callback.resume_path
    )
    return trainer


def folds(moments):
    results = []
    for fold in (1, 2, 3):
        model = Level(moments, label=f"fold {fold}, ")
        nn.init.uniform_(model.level)
        loader = DataLoader(torch.full((8,), float(fold)), 2)
        fit(LightningCallback(f"fold {fold}"), model=model, loader=loader, enable_checkpointing=fold != 1)
        results.append(model.level.item())
    names = [(each.name, each.step) for each in get_context().list_checkpoints()]
    return results, names, get_context().load_checkpoint()


def seeded(function, *arguments):
    torch.manual_seed(0)
    return function(*arguments)


def test_each_fold_trains_its_own_model_and_a_retry_goes_on_in_the_one_that_was_interrupted(tmp_path):
    expected, _ = job(partial(seeded, folds), tmp_path / "undisturbed")({})
    levels, stored, unnamed = expected
    assert levels == sorted(levels) and levels[0] > 0.6 and levels[2] > 1.8
    assert stored == [["fold 1", 4], ["fold 2", 4], ["fold 3", 4]] and unnamed is None

    train = job(partial(seeded, folds), tmp_path / "disturbed")
    with pytest.raises(DistributedError, match="SIGTERM"):
        train({"fold 2, step 3": "stop"})
    result, passed = train({})
    assert result == expected
    assert passed == ["fold 2, step 4", *(f"fold 3, step {step}" for step in (1, 2, 3, 4)), "the end"]


@pytest.mark.parametrize("name", [None, "fold"])
def test_two_runs_are_refused_one_name(name):
    with fake_context():
        fit(callback := LightningCallback(name))
        with pytest.raises(DistributedError, match=r"already made a callback .* LightningCallback\(name="):
            LightningCallback(name)
        with pytest.raises(DistributedError, match=r"already trained a model.* LightningCallback\(name="):
            fit(callback, model=(model := Level()))
        assert model.level == 0


@pytest.mark.parametrize("name", ["", 3, "n" * 200])
def test_a_name_is_a_short_text(name):
    with fake_context(), pytest.raises(ValueError, match="A callback's name is a short text"):
        LightningCallback(name)


def stopped(callback, **options):
    with pytest.raises(SystemExit):
        fit(callback, **options)


def test_a_trainer_that_ignores_the_checkpoint_is_refused_before_it_trains():
    with fake_context(stop_at=3):
        stopped(LightningCallback())
        with pytest.raises(DistributedError, match=r"the trainer got ckpt_path=None.*callback\.resume_path"):
            trainer_for(LightningCallback()).fit(model := Level(), DataLoader(torch.ones(8), 2))
        assert model.level == 0


def test_the_runs_own_checkpoints_load_with_a_config_among_the_hyperparameters(tmp_path):
    def configured(moments):
        from omegaconf import OmegaConf

        model = Level(moments, config=OmegaConf.create({"sizes": [4, 1]}))
        trainer = fit(LightningCallback(), ModelCheckpoint(save_last=True), model=model)
        trainer.test(model, DataLoader(torch.ones(2)), trainer.checkpoint_callback.last_model_path, verbose=False)
        return trainer.test(model, DataLoader(torch.ones(2)), ckpt_path="best", verbose=False)

    with pytest.raises(DistributedError, match="SIGTERM"):
        job(configured, tmp_path)({"step 1": "stop"})
    [result], passed = job(configured, tmp_path)({})
    assert result["level"] == pytest.approx(1 - 0.8**4) and passed[0] == "step 2"


def test_the_package_of_the_older_name_keeps_its_best_model(tmp_path):
    def best_step(moments):
        import pytorch_lightning

        hooks = {name: each for name, each in vars(Level).items() if name.endswith(("_step", "_optimizers"))}
        model = type("Level", (pytorch_lightning.LightningModule,), hooks)()
        model.level, model.moments, model.file, model.label = nn.Parameter(torch.zeros(())), moments, None, ""
        saver = pytorch_lightning.callbacks.ModelCheckpoint(monitor="loss_epoch", mode="max")
        fit(LightningCallback(), saver, model=model, library=pytorch_lightning, max_epochs=3)
        return torch.load(saver.best_model_path, weights_only=False)["global_step"]

    with pytest.raises(DistributedError, match="SIGTERM"):
        job(best_step, tmp_path, 1)({"step 6": "stop"})
    assert job(best_step, tmp_path, 1)({}) == [4, [*(f"step {step}" for step in range(7, 13)), "the end"]]


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(96.0)[get_context().rank :: get_context().world_size])


def numbered(log, batch, accumulation, moments, *, has_length=True, **options):
    loader = DataLoader(torch.arange(96.0), batch, shuffle=True) if has_length else DataLoader(Numbers(), batch)
    model = Level(moments, log)
    trainer = fit(LightningCallback(), model=model, loader=loader, accumulate_grad_batches=accumulation, **options)
    return trainer.global_step, model.level.item(), trainer.callback_metrics["loss_epoch"].item()


def every_sample_once(log, epochs):
    return sorted(log.read_text().splitlines()) == sorted(f"{epoch} {n}" for epoch in range(epochs) for n in range(96))


@pytest.mark.parametrize(
    ("before", "after", "stop"),
    [((4, 2, 1), (2, 2, 2), 16), ((2, 2, 2), (4, 2, 1), 5), ((2, 4, 1), (4, 2, 1), 12), ((2, 4, 1), (2, 2, 2), 16)],
    ids=["fewer ranks", "more ranks", "at an epoch's end", "smaller batches"],
)
def test_with_the_same_global_batch_every_sample_is_trained_on_once(before, after, stop, tmp_path):
    def train(root, ranks, *batching, **mishaps):
        return job(partial(numbered, tmp_path / f"{root}.txt", *batching), tmp_path / root, ranks)(mishaps)[0]

    with pytest.raises(DistributedError, match="SIGTERM"):
        train("resized", *before, **{f"step {stop}": "stop"})
    assert train("resized", *after) == pytest.approx(train("undisturbed", 2, 4, 1), rel=1e-5)
    assert every_sample_once(tmp_path / "resized.txt", 2)


@pytest.mark.parametrize(
    ("has_length", "batch", "message"),
    [
        (True, 2, "global batch of 8 samples on 2 ranks, and this run has 2 on 1 rank.* accumulate_grad_batches=4"),
        (True, 3, "Choose a batch size that keeps it, or resume with the checkpoint's settings, on 2 ranks"),
        (False, 8, "some would be repeated and others skipped"),
    ],
)
def test_another_size_is_refused_if_samples_would_be_repeated_or_skipped(has_length, batch, message, tmp_path):
    run = partial(numbered, log := tmp_path / "log", has_length=has_length)
    with pytest.raises(DistributedError, match="SIGTERM"):
        job(partial(run, 4, 1), tmp_path / "root", 2)({"step 5": "stop"})
    with pytest.raises(DistributedError, match=message):
        job(partial(run, batch, 1), tmp_path / "root", 1)({})
    job(partial(run, 4, 1), tmp_path / "root", 2)({})
    assert every_sample_once(log, 2)


def test_an_epoch_that_max_steps_has_cut_short_goes_on_when_that_is_raised(tmp_path):
    for steps in (5, 5, 12):
        job(partial(numbered, tmp_path / "log", 4, 1, max_steps=steps), tmp_path / "root")({})
    assert every_sample_once(tmp_path / "log", 1)


def test_an_elastic_job_is_refused_a_loader_that_cannot_change_its_size_before_it_trains(tmp_path):
    with pytest.raises(DistributedError, match="This job is elastic"):
        job(partial(numbered, tmp_path / "log", 4, 1, has_length=False), tmp_path / "root", "1:2", max_restarts=1)({})
    assert not (tmp_path / "log").exists()


class Fetching(Level):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("AsyncCheckpointIO", lambda: ([], {"plugins": [pl.plugins.AsyncCheckpointIO()]})),
        ("LearningRateFinder", lambda: ([pl.callbacks.LearningRateFinder(num_training_steps=2)], {})),
        ("ModelPruning", lambda: ([pl.callbacks.ModelPruning("l1_unstructured", use_global_unstructured=False)], {})),
        ("dataloader_iter", lambda: ([], {"model": Fetching()})),
    ],
)
def test_a_set_up_that_cannot_be_resumed_is_refused_before_it_trains(cause, options):
    others, options = options()
    (model := options.pop("model", Level())).lr = 0.1
    with fake_context(), pytest.raises(ValueError, match=f"LightningCallback cannot resume .*{cause}"):
        fit(LightningCallback(), *others, model=model, **options)
    assert model.level == 0


def test_a_strategy_that_accumulates_across_epochs_is_refused_a_shorter_last_step(monkeypatch):
    # DeepSpeed's strategy is the one that says so, and it needs a GPU.
    monkeypatch.setattr(pl.strategies.SingleDeviceStrategy, "handles_gradient_accumulation", True)
    with fake_context(), pytest.raises(ValueError, match=r"An epoch has 4 batches.* Set limit_train_batches=3"):
        fit(LightningCallback(), accumulate_grad_batches=3)


def test_the_tuner_can_run_before_a_first_and_before_a_resumed_fit(tmp_path):
    def tuned(moments):
        model, callback, loader = Level(), LightningCallback(), DataLoader(torch.ones(8), 2)
        model.lr, trainer = 0.1, trainer_for(callback)
        pl.tuner.Tuner(trainer).lr_find(model, loader, num_training=3, update_attr=False)
        model.moments = moments
        trainer.fit(model, loader, ckpt_path=callback.resume_path)
        return model.level.item(), trainer.global_step

    with pytest.raises(DistributedError, match="SIGTERM"):
        job(tuned, tmp_path / "root", 1)({"step 6": "stop"})
    assert job(tuned, tmp_path / "root", 1)({})[0] == job(tuned, tmp_path / "other", 1)({})[0]


@pytest.mark.parametrize("version", ["2.4.0", "2.7.0rc1", "3.0.0"])
def test_a_version_outside_the_range_is_refused_as_the_callback_is_made(version, monkeypatch):
    monkeypatch.setattr(pl, "__version__", version)
    with fake_context(), pytest.raises(DistributedError, match=rf"lightning {version} is outside.*lightning>=2.5,<2.7"):
        LightningCallback()


def test_so_is_a_version_that_lacks_a_private_name(monkeypatch):
    monkeypatch.delattr(importlib.import_module(f"{pl.__name__}.loops.fit_loop")._FitLoop, "on_advance_start")
    with fake_context(), pytest.raises(DistributedError, match=r"lacks _FitLoop\.on_advance_start.*>=2.5,<2.7"):
        LightningCallback()


class Averaging(Level):
    """Validates other weights than it trains, and swaps them back only after ``ModelCheckpoint`` has saved."""

    def on_validation_start(self):
        self.level.data.neg_()

    on_validation_end = on_validation_start

    def validation_step(self, batch):
        self.log("val_loss", float(self.global_step), sync_dist=True)


def test_a_best_model_with_weights_that_a_hook_had_swapped_in_comes_back_as_it_was_saved(tmp_path):
    def best_level(moments):
        callback, loader = LightningCallback(), DataLoader(torch.ones(8), 2)
        saver = ModelCheckpoint(current_context().working_directory, monitor="val_loss", save_on_train_epoch_end=False)
        trainer_for(callback, saver).fit(Averaging(moments), loader, loader, ckpt_path=callback.resume_path)
        return torch.load(saver.best_model_path, weights_only=False)["state_dict"]["level"].item()

    with pytest.raises(DistributedError, match="SIGTERM"):
        job(best_level, tmp_path)({"step 3": "stop"})
    assert job(best_level, tmp_path)({})[0] == pytest.approx(0.8**2 - 1)


@pytest.mark.parametrize("steps", [12, 15], ids=["an epoch's end", "mid-epoch"])
def test_a_run_that_began_from_another_runs_checkpoint_resumes_exactly(steps, tmp_path):
    def continued(log, moments):
        torch.manual_seed(0)
        callback, loader = LightningCallback(), DataLoader(torch.arange(12.0), shuffle=True)
        saver = ModelCheckpoint(tmp_path / "other", "last", every_n_train_steps=None if steps == 12 else steps)
        if not (other := tmp_path / "other" / "last.ckpt").exists():
            trainer_for(saver, max_steps=steps).fit(Level(), loader)
        torch.manual_seed(1)
        trainer_for(callback, max_epochs=3).fit(Level(moments, log), loader, ckpt_path=callback.resume_path or other)

    job(partial(continued, tmp_path / "undisturbed.txt"), tmp_path / "undisturbed", 1)({})
    train = job(partial(continued, tmp_path / "resumed.txt"), tmp_path / "resumed", 1)
    with pytest.raises(DistributedError, match="SIGTERM"):
        train({"step 18": "stop"})
    train({})
    assert (tmp_path / "resumed.txt").read_text() == (tmp_path / "undisturbed.txt").read_text()


def test_a_run_that_was_out_of_time_goes_on_only_when_max_time_is_raised(tmp_path):
    def steps(seconds):
        run = partial(numbered, tmp_path / "log", 4, 1, max_time={"seconds": seconds})
        return job(run, tmp_path / "root")({})[0][0]

    assert [steps(0.000001), steps(0.000001), steps(1000)] == [1, 1, 24]
    assert every_sample_once(tmp_path / "log", 2)


class Counting(torch.utils.data.SequentialSampler):
    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_sampler_whose_state_would_be_lost_is_refused_before_it_trains():
    with fake_context(), pytest.raises(ValueError, match="The sampler Counting has a state that its loader does not"):
        fit(LightningCallback(), loader=DataLoader(torch.ones(8), sampler=Counting(range(8))))


def test_a_metric_that_is_no_submodule_is_refused_as_it_is_first_logged():
    class Logging(Level):
        def training_step(self, batch):
            metrics["mean"](batch)
            self.log("mean", metrics["mean"], on_epoch=True, metric_attribute="mean")
            return super().training_step(batch)

    metrics = {"mean": importlib.import_module("torchmetrics").MeanMetric()}
    with fake_context(), pytest.raises(ValueError, match="logged as 'mean' is not the LightningModule's submodule"):
        fit(LightningCallback(), model=Logging())
    assert metrics["mean"].update_count == 1


@pytest.mark.parametrize("changes_weights", [False, True])
def test_the_weights_are_written_once_unless_they_change_after_the_trainers_save(changes_weights, tmp_path):
    class Wide(Regression):
        def __init__(self):
            super().__init__({})
            self.layers = nn.Sequential(nn.Linear(4, 50_000), nn.Linear(50_000, 1))

    class Late(ModelCheckpoint):
        def on_train_epoch_start(self, trainer, module):
            self.links = self.best_model_path and Path(self.best_model_path).stat().st_nlink

        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            module.layers[1].bias.data += changes_weights

    def fit(name, epochs):
        torch.manual_seed(0)
        callback, model, data = LightningCallback(), Wide(), torch.randn(4, 4)
        saver = Late(tmp_path / name, "model", enable_version_counter=False)
        trainer = pl.Trainer(max_epochs=epochs, callbacks=[callback, saver], **QUIET)
        trainer.fit(model, DataLoader(data, batch_size=2), ckpt_path=callback.resume_path)
        return model, saver

    with fake_context():
        undisturbed, _ = fit("undisturbed", 3)
    with fake_context() as ctx:
        _, saver = fit("first", 2)
        own, stored = Path(saver.best_model_path), ctx.load_checkpoint().path
        assert ((stored / "trainer.ckpt").read_bytes() == own.read_bytes()) != changes_weights
        # The file was shared during the second epoch, and may be rewritten now.
        assert (saver.links, own.stat().st_nlink) == (1 if changes_weights else 2, 1)
        assert changes_weights or (stored / "rest.ckpt").stat().st_size < own.stat().st_size / 100
        checkpoints_of(ctx).taken_series.clear()
        resumed, _ = fit("second", 3)
    torch.testing.assert_close(resumed.state_dict(), undisturbed.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("saver", ["default", "none", "with no files"])
def test_the_first_save_is_due_after_one_step_unless_saving_is_turned_off(saver):
    with fake_context(keep_checkpoints=Keep(last=9)) as ctx:
        savers = [ModelCheckpoint(save_top_k=0)] if saver == "with no files" else []
        fit(LightningCallback(), *savers, max_epochs=1, enable_checkpointing=saver != "none")
        assert [each.step for each in ctx.list_checkpoints()][:1] == ([1] if saver == "default" else [])


def test_saves_that_are_due_leave_the_trainers_files_and_best_model_alone():
    def outcome(is_due):
        with fake_context(keep_checkpoints=Keep(last=99)) as ctx, saves_due_at([is_due]):
            fit(LightningCallback(), saver := ModelCheckpoint(monitor="loss", mode="max", save_last=True))
            files = {each.name: torch.load(each)["global_step"] for each in ctx.log_dir.rglob("*.ckpt")}
            return files, Path(saver.best_model_path).name, [each.step for each in ctx.list_checkpoints()]

    (*with_saves, steps), (*without, own_steps) = outcome(True), outcome(False)
    assert with_saves == without and steps == [*range(1, 9)] and set(own_steps) <= {4, 8}


def test_the_plugins_batch_sampler_is_refused():
    with fake_context() as ctx, pytest.raises(ValueError, match="would take it back to its first epoch"):
        fit(LightningCallback(), loader=DataLoader(torch.ones(8), batch_sampler=ctx.batch_sampler(8, 2)))
