"""``ctx.steps()`` resumes exactly, saves what it should, and refuses what it could not resume."""

import json
import math
import signal
from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from flytekitplugins.distributed import DistributedError, Keep, get_context, list_checkpoints
from flytekitplugins.distributed.testing import fake_context
from tests.checkpoints.state_cases import on_ranks
from tests.integrations.mishaps import job
from tests.rigs.commands import run_here, write

SIZE, GLOBAL_BATCH, TOTAL = 45, 10, 14


class Rows:
    def __init__(self, noise):
        self.inputs, self.noise = torch.randn(SIZE, 4, generator=torch.Generator().manual_seed(0)), noise

    def __getitem__(self, index):
        return index, self.inputs[index] + self.noise * torch.randn(4)


def train(log, noise, moments):
    """``noise`` adds dropout and an augmentation in the workers, which are the same only at one world size."""
    ctx = get_context()
    ctx.init_process_group()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Dropout(noise), nn.Linear(8, 1)))
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.01), "seen": 0}
    loader = DataLoader(Rows(noise), batch_sampler=ctx.batch_sampler(SIZE, GLOBAL_BATCH), num_workers=2)
    for step, (rows, inputs) in ctx.steps(TOTAL, state, loader):
        moments.at(f"step {step}")
        Path(log, f"{ctx.world_size}-{step}-{ctx.rank}").write_text(json.dumps(rows.tolist()))
        errors = (model(inputs) - inputs.sum(dim=1, keepdim=True)).square()
        state["optimizer"].zero_grad()
        (errors.sum() * ctx.world_size / GLOBAL_BATCH).backward()
        state["optimizer"].step()
        state["seen"] += GLOBAL_BATCH
    return state["seen"], torch.cat([each.flatten() for each in model.parameters()]).tolist()


def run_through(folder, noise, attempts):
    """Returns the result, and the samples of each step at each world size that has run it."""
    (log := folder / "log").mkdir(parents=True)
    for ranks, mishaps in attempts:
        attempt = job(partial(train, log, noise), folder / "checkpoints", ranks, max_restarts=1)
        if "stop" not in mishaps.values():
            break
        with pytest.raises(DistributedError, match="SIGTERM"):
            attempt(mishaps)
    result, _ = attempt(mishaps)
    samples = defaultdict(set)
    for file in log.iterdir():
        ranks, step, _ = map(int, file.name.split("-"))
        samples[step, ranks].update(json.loads(file.read_text()))
    return result, samples


@pytest.mark.slow
def test_a_run_that_shrinks_through_a_crash_and_two_stops_has_the_samples_and_weights_of_an_undisturbed_one(tmp_path):
    (seen, weights), expected = run_through(tmp_path / "a", 0, [(4, {})])
    attempts = [(4, {"step 3": "crash", "step 6": "stop"}), (3, {"step 9": "stop"}), (2, {})]
    result, samples = run_through(tmp_path / "b", 0, attempts)
    assert sorted(samples) == [(step, 4 if step <= 6 else 3 if step <= 9 else 2) for step in range(1, TOTAL + 1)]
    assert all(rows == expected[step, 4] and len(rows) == GLOBAL_BATCH for (step, _), rows in samples.items())
    assert result == [seen, pytest.approx(weights, abs=1e-6)] and seen == TOTAL * GLOBAL_BATCH


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_at_one_size_they_are_equal_bit_for_bit_with_dropout_and_augmentation(ranks, tmp_path):
    attempts = [(ranks, {"step 3": "crash", "step 4": "stop"}), (ranks, {"step 9": "stop"}), (ranks, {})]
    assert run_through(tmp_path / "b", 0.3, attempts) == run_through(tmp_path / "a", 0.3, [(ranks, {})])


def saved(ctx):
    return [each.step for each in ctx.list_checkpoints()]


def test_it_saves_after_the_first_and_the_last_step_with_the_metrics_of_that_step():
    with fake_context(keep_checkpoints=Keep(last=99)) as ctx:
        for step in ctx.steps(5, {"none": None}):
            ctx.report(loss=step)
            ctx.report(step, rate=math.inf)
            ctx.report(step - 1, late=1)
        first, *_, last = ctx.list_checkpoints()
        assert (first.step, last.step, last.metrics) == (1, 5, {"loss": 5, "rate": math.inf})
        assert list(ctx.steps(5, {"none": None})) == [] and list(ctx.steps(7, {"none": None})) == [6, 7]


def test_a_given_interval_counts_steps_also_after_a_resume_and_keep_gets_its_steps():
    with fake_context(keep_checkpoints=Keep(last=99, every=5)) as ctx:
        for total in (4, 11):
            list(ctx.steps(total, {"none": None}, save_every=3))
        assert saved(ctx) == [3, 4, 5, 6, 9, 10, 11]


def test_a_stop_saves_its_step_and_raises():
    with fake_context(stop_at=3) as ctx:
        state = {"count": 0}
        with pytest.raises(SystemExit) as caught:
            for _ in ctx.steps(10, state, save_every=100):
                state["count"] += 1
        assert (caught.value.code, saved(ctx), state) == (143, [3], {"count": 3})


def test_an_exception_or_a_break_saves_nothing():
    with fake_context() as ctx:
        for step in ctx.steps(9, state := {"count": 0}, save_every=2):
            state["count"] += 1
            if step == 4:
                break
        with pytest.raises(KeyError):
            for step in ctx.steps(9, state, save_every=2):
                assert (step, state) == (3, {"count": 2})
                raise KeyError
        assert saved(ctx) == [2]


def reports_on_one_rank(moments):
    ctx = get_context()
    ctx.init_process_group()
    for step in ctx.steps(9, state := {"step": 0}, save_every=100):
        state["step"] = step
        if ctx.rank == 1 and step % 2 == 0:
            ctx.report(step, accuracy={2: 0.5, 4: 0.9, 6: math.nan, 8: 0.7}[step])
    return ctx.load_state(state, "best"), state, saved(ctx)


def test_the_best_step_is_saved_although_only_one_rank_reports_its_metric(tmp_path):
    keep = Keep(last=9, best="accuracy", mode="max")
    assert job(reports_on_one_rank, tmp_path, keep_checkpoints=keep)({})[0] == [4, {"step": 4}, [2, 4, 9]]


def hangs(moments):
    for step in get_context().steps(3, {"none": None}):
        if step == 2:
            signal.pause()


def test_it_marks_progress_for_hang_timeout(tmp_path):
    with pytest.raises(DistributedError, match="hang_timeout"):
        job(hangs, tmp_path, 1, hang_timeout=0.5)({})


def stateful(kind):
    sampler = DistributedSampler(range(6), 1, 0) if kind == "sampler" else None
    return StatefulDataLoader(range(6), 2, shuffle=kind == "shuffled", sampler=sampler)


LOADERS = {
    "the sampler itself": lambda ctx: ctx.batch_sampler(6, 2),
    "whole batches": lambda ctx: DataLoader(torch.arange(6), None, sampler=ctx.batch_sampler(6, 2)),
    "persistent workers": lambda ctx: DataLoader(
        range(6), batch_sampler=ctx.batch_sampler(6, 2), num_workers=1, persistent_workers=True
    ),
    "stateful with our sampler": lambda ctx: StatefulDataLoader(range(6), batch_sampler=ctx.batch_sampler(6, 2)),
    "stateful": lambda ctx: stateful("shuffled"),
    "stateful with a DistributedSampler": lambda ctx: stateful("sampler"),
    "stateful and in state": lambda ctx: stateful("sampler"),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_goes_on_from_any_step_through_all_its_epochs(name):
    def batches(*totals):
        with fake_context() as ctx:
            for seed, total in enumerate(totals):
                torch.manual_seed(seed)
                loader = LOADERS[name](ctx)
                state = {"data": loader} if "in state" in name else {"none": None}
                for step, batch in ctx.steps(total, state, loader, save_every=100):
                    yield step, list(map(int, batch)), torch.rand(()).item()

    expected = list(batches(9))
    assert list(batches(2, 3, 6, 7, 9)) == expected
    epochs = [[row for _, rows, _ in expected[start : start + 3] for row in rows] for start in (0, 3, 6)]
    assert all(sorted(each) == [*range(6)] for each in epochs) and epochs[0] != epochs[1]


def test_it_goes_on_from_a_loop_of_the_users_own_and_refuses_other_batches_after_that():
    with fake_context() as ctx:
        ctx.save_state(2, {"count": 2})
        assert [step for step, _ in ctx.steps(3, {"count": 0}, ctx.batch_sampler(8, 2))] == [3]
        with pytest.raises(
            DistributedError, match=r"had global_batch=2, and this one has 4\. Samples would be repeated"
        ):
            ctx.steps(9, state := {"count": 0}, ctx.batch_sampler(8, 4))
        assert state == {"count": 0}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loader": DataLoader(range(4))}, TypeError, r"DataLoader that does not know its position.*batch_sampler"),
        ({"loader": [1, 2]}, TypeError, "list that does not know its position"),
        ({"total": 1e3}, ValueError, "total must be a whole number from 0, got 1000.0"),
        ({"total": 1}, DistributedError, "of step 2, so the model has had more than the 1 steps"),
        ({"state": nn.Linear(1, 1)}, TypeError, "state is a dict of objects by name"),
        ({"state": {"other": 0}}, DistributedError, "it has no value 'other'"),
        ({"save_every": 0.5}, ValueError, "save_every is a whole number"),
    ],
)
def test_bad_input_is_refused_at_the_call(arguments, error, message):
    with fake_context() as ctx:
        ctx.save_state(2, {"count": 2})
        with pytest.raises(error, match=message):
            ctx.steps(**{"total": 3, "state": {"count": 0}, **arguments})


def test_what_could_not_be_resumed_is_refused_as_soon_as_it_shows():
    with fake_context() as ctx:
        with pytest.raises(ValueError, match="in_order=False"):
            ctx.steps(3, {"none": None}, DataLoader(range(4), batch_sampler=ctx.batch_sampler(4, 2), in_order=False))
        with pytest.raises(DistributedError, match="has given this rank no batch"):
            list(ctx.steps(3, {"none": None}, StatefulDataLoader(range(1), 2, drop_last=True)))
        with pytest.raises(DistributedError, match="has added or removed 'best' in state"):
            for _ in ctx.steps(3, state := {"none": None}):
                state["best"] = 1
        with pytest.raises(DistributedError, match="another loop has used it"):
            for _ in ctx.steps(3, {"none": None}, loader := LOADERS["persistent workers"](ctx)):
                list(loader)


def test_a_loader_with_our_sampler_is_refused_in_the_state():
    with fake_context() as ctx, pytest.raises(TypeError, match="whose position follows from the step"):
        ctx.steps(3, {"loader": (loader := LOADERS["stateful with our sampler"](ctx))}, loader)


def test_a_save_in_the_body_can_be_resumed_from_or_is_refused():
    with fake_context(keep_checkpoints=Keep(best="loss", mode="min")) as ctx:
        for step, _ in ctx.steps(9, state := {"a": 0, "b": 0}, stateful("in order")):
            for save in (partial(ctx.save_state, step, {"a": 0}), partial(ctx.save_checkpoint, step)):
                with pytest.raises(DistributedError, match="without the loop's whole state"):
                    save()
            with pytest.raises(ValueError, match=f"loss was reported for step 0 during step {step}"):
                ctx.report(0, loss=1)
            if step == 2:
                ctx.save_state(step, state)
                break
        assert [(step, rows.tolist()) for step, rows in ctx.steps(3, state, stateful("in order"))] == [(3, [4, 5])]
        assert list_checkpoints(Path(ctx.load_checkpoint(2).uri).parents[1])[-1].step == 3


def seeds_by_rank() -> list[int]:
    (ctx := get_context()).init_process_group()
    return [step for step, _ in ctx.steps(1, {"none": None}, ctx.batch_sampler(8, 2, seed=ctx.rank))]


def test_ranks_with_different_samplers_are_refused():
    with pytest.raises(ValueError, match=r"rank 1 .* have different batch samplers.*'seed': 1.*'seed': 0"):
        on_ranks(2, seeds_by_rank)


def two_folds(leaves_early: bool) -> list[int]:
    ctx = get_context()
    for _ in range(2):
        for step in ctx.steps(3, {"model": nn.Linear(1, 1)}):
            if leaves_early and step == 2:
                break
    return []


@pytest.mark.parametrize("leaves_early", [False, True])
def test_a_second_loop_is_refused_since_it_would_get_the_first_ones_model(leaves_early):
    with pytest.raises(DistributedError, match=r"has already called steps\(\)"):
        on_ranks(1, two_folds, leaves_early=leaves_early)


def too_small_once_it_grows(moments):
    get_context().batch_sampler(100, 2)


def test_an_elastic_job_hears_at_once_of_a_batch_that_is_too_small_for_its_most_ranks(tmp_path):
    with pytest.raises(ValueError, match="the job can have 3 ranks"):
        job(too_small_once_it_grows, tmp_path, "1:3", max_restarts=1)({})


def test_a_script_is_stopped_and_goes_on(tmp_path):
    source = f"""
        import os, time
        from flytekitplugins.distributed import get_context

        ctx, state = get_context(), {{"steps": []}}
        ctx.init_process_group()
        for step in ctx.steps(6, state, save_every=100):
            state["steps"].append(step)
            if step == 2:
                if ctx.rank == 1:
                    os.kill(os.getpid(), {signal.SIGTERM:d})
                while not ctx.should_stop(sync=False):
                    time.sleep(0.01)
        print("ended with", state)
    """
    command = ["run", "--nproc-per-node", 2, "--checkpoint-dir", tmp_path / "run", write(tmp_path / "loop.py", source)]
    assert "ended" not in run_here(*command, cwd=tmp_path, code=143)
    assert [each.step for each in list_checkpoints(tmp_path / "run")] == [2]
    assert run_here(*command, cwd=tmp_path).count("ended with {'steps': [1, 2, 3, 4, 5, 6]}") == 2
