"""A loader that is saved at any batch loses and repeats no sample, in each of the usual loops."""

import itertools

import pytest
import torch
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from flytekitplugins.distributed import Keep
from flytekitplugins.distributed.testing import fake_context
from tests.checkpoints.state_cases import Holder

EPOCHS, BATCHES = 3, 3
#: Within an epoch, and on the last batch of the first and of a later one.
SAVED = (BATCHES - 1, BATCHES, 2 * BATCHES)


def by_step(state, step, begin):
    for epoch in range(step // len(state["loader"]), EPOCHS):
        begin(epoch)
        yield from state["loader"]


def by_tensor(state, step, begin):
    while state["epoch"] < EPOCHS:
        begin(int(state["epoch"]))
        yield from state["loader"]
        state["epoch"] += 1


def by_object(state, step, begin):
    for epoch in range(state["progress"].value, EPOCHS):
        state["progress"].value = epoch
        begin(epoch)
        yield from state["loader"]


def by_buffer(state, step, begin):
    yield from by_tensor(state | {"epoch": state["model"].epoch}, step, begin)


def by_scheduler(state, step, begin):
    for epoch in range(state["scheduler"].last_epoch, EPOCHS):
        begin(epoch)
        yield from state["loader"]
        state["scheduler"].optimizer.step()
        state["scheduler"].step()


def by_step_beside_other_numbers(state, step, begin):
    yield from by_step(state, step, begin)


def without_epochs(state, step, begin):
    yield from itertools.islice(
        itertools.chain.from_iterable(itertools.repeat(state["loader"])), EPOCHS * BATCHES - step
    )


def build(loop, order, workers):
    data = range(2 * BATCHES)
    options = {"sampler": DistributedSampler(data, 1, 0)} if "sampler" in order else {"shuffle": order == "shuffled"}
    state = {
        "loader": StatefulDataLoader(data, batch_size=2, num_workers=workers, **options),
        "tokens": torch.tensor(999),
    }
    state["scheduler"] = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)
    (model := torch.nn.Module()).register_buffer("epoch", torch.tensor(0))
    others = Holder({"bad": 0, "patience": 1, "warmup_epochs": 5, "steps_per_epoch": 3, "best_epoch": 0})
    own = {
        by_tensor: {"epoch": torch.tensor(0)},
        by_object: {"progress": Holder(0)},
        by_buffer: {"model": model},
        by_step_beside_other_numbers: {"others": others},
    }
    return state | own.get(loop, {})


def run(ctx, loop, order, workers, first):
    """Returns each step's samples and a random number. The undisturbed run, whose ``first`` is 0, also saves."""
    torch.manual_seed(first)
    state, seen = build(loop, order, workers), []
    assert not first or ctx.load_state(state, first) == first
    begin = state["loader"].sampler.set_epoch if order == "sampler with set_epoch" else lambda epoch: None
    for step, batch in enumerate(loop(state, first, begin), first + 1):
        seen.append((batch.tolist(), torch.rand(1).item()))
        if not first and step in SAVED:
            ctx.save_state(step, state)
    assert type(state["loader"]) is StatefulDataLoader
    return seen


LOOPS = [by_step, by_tensor, by_object, by_buffer, by_scheduler, by_step_beside_other_numbers, without_epochs]
ORDERS = [("sampler with set_epoch", 0), ("sampler", 0), ("shuffled", 0), ("in order", 0), ("shuffled", 1)]


def case(loop, order, workers):
    """With no sampler to ask, each loop has to be recognised. Otherwise what matters is who counts the epochs."""
    if (order, workers) == ("shuffled", 0):
        return pytest.param(loop, order, workers)
    is_needed = loop in (by_step, by_tensor, without_epochs)
    return pytest.param(loop, order, workers, marks=pytest.mark.slow if is_needed else pytest.mark.soak)


@pytest.mark.parametrize(("loop", "order", "workers"), [case(loop, *order) for loop in LOOPS for order in ORDERS])
def test_the_rest_of_the_run_is_that_of_an_undisturbed_one(loop, order, workers):
    with fake_context(keep_checkpoints=Keep(last=len(SAVED))) as ctx:
        undisturbed = run(ctx, loop, order, workers, 0)
        assert len(undisturbed) == EPOCHS * BATCHES
        for first in SAVED:
            assert run(ctx, loop, order, workers, first) == undisturbed[first:]
