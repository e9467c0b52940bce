import contextlib
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from flytekit import current_context, task
from torch import nn

from flytekitplugins.distributed import Distributed, DistributedError, Keep, get_context
from flytekitplugins.distributed.integrations import HuggingFaceCallback, huggingface_loop
from flytekitplugins.distributed.testing import fake_context
from tests.integrations.huggingface_setups import QUIET, Stream, collate, rows
from tests.integrations.mishaps import befall, job, run_through, saves_due_at

pytestmark = pytest.mark.slow
# Accelerate imports DeepSpeed wherever that is installed.
PRELOAD = ["transformers.trainer", "deepspeed"]

#: What runs stored that were stopped at step 10. They stand for users' checkpoints, so they are never made again.
SAMPLES = [Path(__file__).with_name(f"huggingface-format-{number}") for number in (1, 2)]
#: By the step of each evaluation. The best is early, so that only a disk that is gone has its folder.
ERRORS = {3: 2.0, 6: 1.0, 9: 3.0, 12: 4.0, 15: 5.0}


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, inputs, labels):
        outputs = self.layers(inputs)
        return {"loss": (outputs - labels).square().mean(), "logits": outputs}


class Watcher(transformers.TrainerCallback):
    def __init__(self, mishaps, model):
        self.mishaps, self.model, self.last = dict(mishaps), model, None

    def on_step_begin(self, args, state, control, **_):
        befall(self.mishaps, f"step {state.global_step + 1}")

    def on_prediction_step(self, args, state, control, **_):
        befall(self.mishaps, moment := f"validation {state.global_step}")
        self.mishaps.pop(moment, None)

    def on_evaluate(self, args, state, control, **_):
        self.last = weights_of(self.model)


def weights_of(model):
    return [each.tolist() for each in model.parameters()]


def trainer_task(root):
    keep = Keep(last=1, best="eval_error", mode="max")

    @task(
        task_config=Distributed(
            nnodes=2, inputs_may_change=True, checkpoint_dir=root, keep_checkpoints=keep, max_restarts=1
        )
    )
    def train(mishaps: dict[str, str]) -> str:
        torch.manual_seed(0)
        model, callback = Regression(), HuggingFaceCallback()
        data = [{"inputs": each, "labels": each.sum(0, keepdim=True)} for each in torch.randn(16, 4)]
        arguments = transformers.TrainingArguments(
            current_context().working_directory,
            max_steps=15,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            learning_rate=0.01,
            eval_strategy="steps",
            eval_steps=3,
            save_steps=3,
            save_total_limit=1,
            load_best_model_at_end=True,
            metric_for_best_model="error",
            greater_is_better=False,
            **QUIET,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=data,
            eval_dataset=data,
            compute_metrics=lambda _: {"error": ERRORS[trainer.state.global_step]},
            callbacks=[watcher := Watcher(mishaps, model), callback],
        )
        with saves_due_at([False]):
            trainer.train(resume_from_checkpoint=callback.resume_path)
        assert trainer.state.best_global_step == 6 and weights_of(model) != watcher.last
        assert get_context().load_checkpoint("best").metrics["eval_error"] == 5
        return str([watcher.last, weights_of(model)])

    return train


def test_a_crash_and_stops_in_training_and_in_validation_change_no_bit_of_the_last_or_the_best_model(tmp_path, capsys):
    undisturbed = trainer_task(tmp_path / "a")(mishaps={})
    attempts = [{"step 5": "crash", "step 10": "stop"}, {"validation 12": "stop"}, {"validation 15": "stop"}]
    capsys.readouterr()
    assert run_through(trainer_task(tmp_path / "b"), attempts) == undisturbed
    found = set(re.findall(r"Found the checkpoint of step (\d+)", capsys.readouterr().err))
    assert found >= {"3", "10", "12", "15"}


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda each: each.name)
def test_each_format_resumes_and_brings_back_the_best_model(sample, tmp_path, capsys):
    trainer_task(shutil.copytree(sample, tmp_path / "checkpoints"))(mishaps={})
    assert re.findall(r"Found the checkpoint of step (\d+)", capsys.readouterr().err)[0] == "10"


class Level(nn.Module):
    """Learns the value of its samples, and writes down each that it trains on."""

    def __init__(self, log=None):
        super().__init__()
        self.level, self.file = nn.Parameter(torch.rand(())), log

    def forward(self, labels):
        if self.file and self.training:
            with self.file.open("a") as file:
                file.write("".join(f"{int(each)}\n" for each in labels))
        return {"loss": (self.level - labels).square().mean(), "logits": labels}


class Steps(transformers.TrainerCallback):
    def __init__(self, moments, label=""):
        self.moments, self.label = moments, label

    def on_step_begin(self, args, state, control, **_):
        self.moments.at(f"{self.label}step {state.global_step + 1}")


def trainer_for(model, values, *callbacks, **options):
    options = {"per_device_train_batch_size": 2, "learning_rate": 0.3, "optim": "sgd", **QUIET, **options}
    arguments, data = transformers.TrainingArguments(get_context().log_dir, **options), [{"labels": n} for n in values]
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=list(callbacks))


def folds(moments):
    transformers.set_seed(0)
    results = []
    for fold in (1, 2, 3):
        # The folds share their output_dir, and the trainer of the first never saves.
        best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        options = {"num_train_epochs": 2, **({"save_strategy": "no"} if fold == 1 else best)}
        model, callback = Level(), HuggingFaceCallback(f"fold {fold}")
        trainer = trainer_for(model, [float(fold)] * 8, callback, Steps(moments, f"fold {fold}, "), **options)
        results.append([trainer.train(callback.resume_path).training_loss, model.level.item()])
    return results


def test_each_fold_trains_its_own_model_and_a_retry_goes_on_in_the_one_that_was_interrupted(tmp_path):
    expected, _ = job(folds, tmp_path / "undisturbed")({})
    assert [level for _, level in expected] == sorted({level for _, level in expected})
    train = job(folds, tmp_path / "disturbed")
    with pytest.raises(DistributedError, match="SIGTERM"):
        train({"fold 2, step 3": "stop"})
    result, passed = train({})
    assert result == expected
    assert passed == ["fold 2, step 4", *(f"fold 3, step {step}" for step in (1, 2, 3, 4)), "the end"]


@pytest.mark.parametrize("restores", [False, True])
def test_early_stopping_remembers_its_bad_evaluations(restores, tmp_path):
    def stops_early(moments):
        errors, callback = {2: 1.0, 4: 2.0, 6: 3.0, 8: 4.0, 10: 0.5}, HuggingFaceCallback()
        trainer = trainer_for(
            Level(),
            [1.0] * 16,
            Steps(moments),
            transformers.EarlyStoppingCallback(3),
            callback,
            max_steps=10,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            load_best_model_at_end=True,
            metric_for_best_model="error",
            greater_is_better=False,
            restore_callback_states_from_checkpoint=restores,
        )
        trainer.compute_metrics = lambda _: {"error": errors[trainer.state.global_step]}
        return trainer.train(callback.resume_path).global_step, trainer.state.best_global_step

    with pytest.raises(DistributedError, match="SIGTERM"):
        job(stops_early, tmp_path)({"step 7": "stop"})
    assert job(stops_early, tmp_path)({}) == [[8, 2], ["step 8", "the end"]]


def numbered(log, batch, accumulation, moments, *, stream=False, **options):
    transformers.set_seed(0)
    model, callback = Level(log), HuggingFaceCallback()
    options |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation, "max_steps": 24}
    trainer = trainer_for(model, map(float, range(96)), callback, Steps(moments), max_grad_norm=0, **options)
    if stream:
        trainer.train_dataset, values = Stream(0), trainer.train_dataset
        trainer.train_dataset.rows = values
    return trainer.train(callback.resume_path).global_step, model.level.item()


def every_sample_twice(log):
    return sorted(map(int, log.read_text().split())) == sorted([*range(96)] * 2)


@pytest.mark.parametrize(
    ("before", "after", "stream"),
    [
        ((4, 2, 1), (2, 2, 2), False),
        ((2, 2, 2), (4, 2, 1), False),
        ((2, 4, 1), (1, 4, 2), False),
        ((2, 2, 2), (4, 2, 1), True),
    ],
    ids=["fewer ranks", "more ranks", "one rank", "a stream"],
)
def test_with_the_same_global_batch_every_sample_is_trained_on_once_in_each_epoch(before, after, stream, tmp_path):
    def train(root, ranks, *batching, **mishaps):
        run = partial(numbered, tmp_path / f"{root}.txt", *batching, stream=stream)
        return job(run, tmp_path / root, ranks)(mishaps)[0]

    with pytest.raises(DistributedError, match="SIGTERM"):
        train("resized", *before, **{"step 17": "stop"})
    assert train("resized", *after) == pytest.approx(train("undisturbed", 2, 4, 1), rel=1e-5)
    assert every_sample_twice(tmp_path / "resized.txt")


@pytest.mark.parametrize(
    ("accumulation", "options", "message"),
    [
        (1, {}, "global batch of 8 samples on 2 ranks, and this run has 4 on 1 rank.* gradient_accumulation_steps=2"),
        (2, {"stream": True, "accelerator_config": {"dispatch_batches": False}}, "repeated and others skipped"),
    ],
)
def test_another_size_is_refused_if_samples_would_be_repeated_or_skipped(accumulation, options, message, tmp_path):
    run = partial(numbered, log := tmp_path / "log", **options)
    with pytest.raises(DistributedError, match="SIGTERM"):
        job(partial(run, 4, 1), tmp_path / "root", 2)({"step 5": "stop"})
    with pytest.raises(DistributedError, match=message):
        job(partial(run, 4, accumulation), tmp_path / "root", 1)({})
    job(partial(run, 4, 1), tmp_path / "root", 2)({})
    assert every_sample_twice(log)


def test_a_resumed_run_reads_only_its_last_few_batches_again(tmp_path):
    def counting(moments):
        collated, callback = [], HuggingFaceCallback()
        trainer = trainer_for(Regression(), [], callback, Steps(moments), max_steps=40, remove_unused_columns=False)
        trainer.train_dataset, trainer.data_collator = rows(80), lambda batch: collated.append(1) or collate(batch)
        trainer.train(callback.resume_path)
        return len(collated)

    with pytest.raises(DistributedError, match="SIGTERM"):
        job(counting, tmp_path, 1)({"step 30": "stop"})
    assert job(counting, tmp_path, 1)({})[0] == 3 + 10


class Impatient(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = True


def refused(options, moments):
    callback, others = HuggingFaceCallback(), options.pop("callbacks", ())
    trainer_for(Level(), [1.0] * 10, callback, *others, Steps(moments), **options).train(callback.resume_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save_only_model": True}, "With save_only_model=True"),
        ({"ignore_data_skip": True}, "With ignore_data_skip=True"),
        ({"callbacks": [Impatient()]}, "A callback has ended an epoch early"),
    ],
)
def test_a_set_up_that_cannot_be_resumed_is_refused_in_its_first_run(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        job(partial(refused, options), tmp_path, 1)({})


def test_a_version_that_miscounts_short_accumulations_is_refused_them(tmp_path):
    def on_an_early_version(moments):
        import transformers

        transformers.__version__ = "4.56.2"
        refused({"gradient_accumulation_steps": 2}, moments)

    with pytest.raises(ValueError, match=r"Install version 4\.57 or later, or use a dataset .* multiple of 4"):
        job(on_an_early_version, tmp_path, 1)({})


def test_a_trainer_that_ignores_the_checkpoint_is_refused_before_it_trains(tmp_path):
    def ignoring(moments):
        trainer_for(Level(tmp_path / "log"), [1.0] * 8, HuggingFaceCallback(), Steps(moments)).train()

    with pytest.raises(DistributedError, match="SIGTERM"):
        job(ignoring, tmp_path / "root", 1)({"step 1": "stop"})
    with pytest.raises(DistributedError, match=r"got resume_from_checkpoint=None.*callback\.resume_path"):
        job(ignoring, tmp_path / "root", 1)({})
    assert (tmp_path / "log").read_text() == "1\n1\n"


def test_a_second_callback_with_no_name_is_refused():
    with fake_context():
        HuggingFaceCallback(), HuggingFaceCallback("other")
        with pytest.raises(DistributedError, match=r"already made a callback with no name.*HuggingFaceCallback\(name="):
            HuggingFaceCallback()


@pytest.mark.parametrize("version", ["4.49.0", "5.28.0.dev0", "6.0.0"])
def test_a_version_outside_the_range_is_refused_as_the_callback_is_made(version, monkeypatch):
    monkeypatch.setattr(huggingface_loop.transformers, "__version__", version)
    with fake_context(), pytest.raises(DistributedError, match=rf"{version} is outside.*transformers>=4.50,<5.28"):
        HuggingFaceCallback()


def streamed(log, steps, moments, *, name=None, begins_from=None, **options):
    transformers.set_seed(0)
    model, callback = Level(log), HuggingFaceCallback(name)
    trainer = trainer_for(model, [], callback, Steps(moments), max_steps=steps, **options)
    trainer.train_dataset = Stream(0)
    trainer.train_dataset.rows = [{"labels": float(n)} for n in range(12)]
    return trainer.train(callback.resume_path or begins_from).global_step


def assert_streams_as_undisturbed(tmp_path, attempts, **options):
    """Each attempt is its ``max_steps`` and the step at which it is stopped, if any."""
    job(partial(streamed, tmp_path / "undisturbed.txt", 14, **options), tmp_path / "undisturbed", 1)({})
    for steps, stop in attempts:
        with pytest.raises(DistributedError, match="SIGTERM") if stop else contextlib.nullcontext():
            run = partial(streamed, tmp_path / "resumed.txt", steps, **options)
            job(run, tmp_path / "resumed", 1)({f"step {stop}": "stop"})
    assert (tmp_path / "resumed.txt").read_text() == (tmp_path / "undisturbed.txt").read_text()


def test_a_stream_goes_on_after_its_last_batch_and_where_max_steps_has_ended_it(tmp_path):
    assert_streams_as_undisturbed(tmp_path, [(3, None), (14, 6), (12, None), (14, None)], name="a run")


def test_so_does_one_that_began_from_another_runs_checkpoint(tmp_path):
    def other_run(moments):
        trainer = trainer_for(Level(), [1.0] * 8, max_steps=2, save_steps=2)
        trainer.args.output_dir = str(tmp_path)
        trainer.train()

    job(other_run, tmp_path / "unused", 1)({})
    assert_streams_as_undisturbed(tmp_path, [(14, 4), (14, None)], begins_from=str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize("stop", [None, 5])
def test_the_best_model_of_the_run_from_which_this_one_began_is_loaded_at_the_end(stop, tmp_path):
    def train(steps, moments):
        transformers.set_seed(0)
        model, callbacks = Level(), [Steps(moments), *([HuggingFaceCallback()] if steps > 4 else [])]
        # The loss falls, so the first checkpoint counts as the best.
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
        options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "lr_scheduler_type": "constant", **best}
        trainer = trainer_for(model, [5.0] * 8, *callbacks, max_steps=steps, **options)
        if steps == 4:
            trainer.args.output_dir = str(tmp_path / "other")
        trainer.train(steps > 4 and (callbacks[1].resume_path or str(tmp_path / "other" / "checkpoint-4")))
        return model.level.item()

    best_level, _ = job(partial(train, 4), tmp_path / "unused")({})
    if stop:
        with pytest.raises(DistributedError, match="SIGTERM"):
            job(partial(train, 8), tmp_path / "root")({f"step {stop}": "stop"})
        shutil.rmtree(tmp_path / "other")
    assert job(partial(train, 8), tmp_path / "root")({})[0] == best_level


class OutOfMemory(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2:
            raise RuntimeError("CUDA out of memory.")


def test_a_batch_size_finder_that_starts_over_after_a_checkpoint_is_told_so(tmp_path):
    options = {"auto_find_batch_size": True, "save_steps": 1, "callbacks": [OutOfMemory()]}
    with pytest.raises(ValueError, match="as auto_find_batch_size makes it do when memory runs out"):
        job(partial(refused, options), tmp_path, 1)({})


@pytest.mark.parametrize("strategy", ["epoch", "no"])
def test_the_first_save_is_due_after_one_step_unless_saving_is_turned_off(strategy):
    with fake_context(keep_checkpoints=Keep(last=9)) as ctx:
        trainer_for(Level(), [1.0] * 8, HuggingFaceCallback(), num_train_epochs=1, save_strategy=strategy).train()
        assert [each.step for each in ctx.list_checkpoints()][:1] == ([1] if strategy == "epoch" else [])


def test_saves_that_are_due_leave_the_trainers_files_and_best_model_alone():
    def outcome(is_due):
        with fake_context(keep_checkpoints=Keep(last=99)) as ctx, saves_due_at([is_due]):
            transformers.set_seed(0)
            options = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 2}
            best = {"load_best_model_at_end": True, "greater_is_better": True}
            trainer = trainer_for(model := Level(), [5.0] * 6, HuggingFaceCallback(), **options, **best)
            trainer.train()
            folders = sorted(each.name for each in ctx.log_dir.iterdir() if each.is_dir())
            steps = {each.step for each in ctx.list_checkpoints()}
            return folders, Path(trainer.state.best_model_checkpoint).name, model.level.item(), steps

    (*with_saves, steps), (*without, own_steps) = outcome(True), outcome(False)
    assert with_saves == without and without[:2] == [["checkpoint-3", "checkpoint-9"], "checkpoint-3"]
    assert (steps, own_steps) == ({*range(1, 10)}, {3, 6, 9})


def test_no_save_is_due_while_auto_find_batch_size_may_start_over():
    with fake_context(keep_checkpoints=Keep(last=9)) as ctx, saves_due_at([True]):
        options = {"auto_find_batch_size": True, "max_steps": 4, "save_steps": 2}
        trainer_for(Level(), [1.0] * 16, HuggingFaceCallback(), **options).train()
        assert [each.step for each in ctx.list_checkpoints()][:2] == [2, 3]


def test_the_plugins_batch_sampler_is_refused():
    with fake_context() as ctx, pytest.raises(ValueError, match="would take it back to its first epoch"):
        trainer = trainer_for(Level(), [1.0] * 8, HuggingFaceCallback())
        loader = torch.utils.data.DataLoader(trainer.train_dataset, batch_sampler=ctx.batch_sampler(8, 2))
        trainer.get_train_dataloader = lambda: loader
        trainer.train()
