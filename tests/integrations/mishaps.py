"""What befalls a trainer's run, and the check that it ends as if nothing had."""

import itertools
import json
import os
import random
import signal
from unittest import mock

import cloudpickle
import pytest
from flytekit import task

from flytekitplugins.distributed import Distributed, DistributedError, Keep, get_context
from flytekitplugins.distributed.integrations.trainer_job import TrainerJob
from tests.rigs.processes import wait_until

#: `make soak` draws 100 set-ups for each trainer.
SEEDS = range(first := int(os.environ.get("SOAK_SEED", 0)), first + int(os.environ.get("TRAINER_SETUPS", 4)))


def befall(mishaps, moment):
    """``mishaps`` maps a moment, such as "step 5", to "crash" or "stop"."""
    ctx, mishap = get_context(), mishaps.get(moment)
    is_hit = ctx.rank == ctx.world_size - 1
    if mishap == "crash" and is_hit and ctx.restart_count == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    if mishap == "stop":
        if is_hit:
            os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: ctx.should_stop(sync=False), "the stop signal")


def run_through(train, attempts):
    """Each attempt ends with a stop signal, and leaves nothing on the disks of the next. Returns the last's result."""
    for mishaps in attempts:
        with pytest.raises(DistributedError, match="SIGTERM") as caught:
            train(mishaps=mishaps)
        assert caught.value.retryable
    return train(mishaps={})


class Moments:
    """Notes the moments that a run passes, and lets its mishaps befall it there."""

    def __init__(self, mishaps):
        self.mishaps, self.passed = mishaps, []

    def at(self, moment):
        if moment not in self.passed:
            self.passed.append(moment)
            befall(self.mishaps, moment)


def saves_due_at(pattern):
    """Makes a callback's saves due by a repeating pattern of answers, in place of the clock."""
    return mock.patch.object(TrainerJob, "is_save_due", side_effect=itertools.cycle(pattern))


@task(task_config=Distributed(inputs_may_change=True))
def call(function: str, mishaps: dict[str, str]) -> str:
    with saves_due_at(json.loads(mishaps.get("saves due", "[false]"))):
        result = cloudpickle.loads(bytes.fromhex(function))(moments := Moments(mishaps))
    moments.at("the end")
    return json.dumps([result, moments.passed])


def job(function, root, ranks=2, **config):
    """Makes a task of ``function(moments)``, which returns its JSON value and the moments that it has passed.

    Every call gets new working directories, so nothing but the checkpoints is left of the call before.
    """
    train = call.with_config(**{"nnodes": ranks, "keep_checkpoints": Keep(last=1), "checkpoint_dir": root, **config})
    return lambda mishaps: json.loads(train(function=cloudpickle.dumps(function).hex(), mishaps=mishaps))


def assert_resumes_exactly(function, tmp_path, seed, ranks):
    """Stops or crashes a run at up to three random moments, and compares its result with an undisturbed run's.

    Only the disturbed run has saves that are due, at random points.
    """
    expected, moments = job(function, tmp_path / "undisturbed", ranks)({})
    train, draw = job(function, tmp_path / "disturbed", ranks), random.Random(f"mishaps {seed}")
    chosen = sorted(draw.sample([*moments, "the end"], 3), key=moments.index)
    due = {"saves due": json.dumps([draw.random() < 0.3 for _ in range(7)])}
    # The first is a stop, so that there is a checkpoint.
    for number, moment in enumerate(dict.fromkeys(chosen)):
        mishap = "stop" if number == 0 or draw.random() < 0.6 else "crash"
        print(f"A {mishap} at {moment}.")
        try:
            result, passed = train({moment: mishap, **due})
        except DistributedError as error:
            assert ("SIGTERM" if mishap == "stop" else "SIGKILL") in str(error)
        else:
            assert number and moment not in passed  # The attempt before has saved a little later.
            break
    else:
        result, passed = train(due)
    pairs = [(name, got[name], right[name]) for got, right in zip(result, expected, strict=True) for name in right]
    differing = {name: f"{got} != {right}" for name, got, right in pairs if got != right}
    assert not differing, "\n".join([", ".join(differing), *sorted(differing.values(), key=len)])
    assert moments[0] not in passed or chosen[0] == "the end", "It has started again from the beginning."
