"""Seeded faults at random ranks and moments. `make soak` sets the counts in full."""

import ctypes
import os
import random
import re
import signal
import sys
import threading
import time
from dataclasses import dataclass

import pytest
import torch
from flytekit import current_context, task

from flytekitplugins.distributed import Distributed

pytestmark = pytest.mark.slow

FAULTS = int(os.environ.get("SOAK_FAULTS", 20))
LAUNCHES = int(os.environ.get("SOAK_LAUNCHES", 20))
SEED = int(os.environ.get("SOAK_SEED", 0))
FAULTS_PER_RUN = 10
STEPS = 120
SAVE_EVERY = 3

SUDDEN = {
    "killed by SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "killed by SIGSEGV": lambda: ctypes.string_at(0),
    "exited with code 0": lambda: os._exit(0),
}


@dataclass
class Fault:
    rank: int
    how: str
    #: Steps after the attempt's first.
    after: int
    #: "step", "save", or "timer": `delay` seconds after entering a save, which may be during its upload or commit.
    when: str
    delay: float
    #: Whether the saves before the fault are uploaded in the background.
    background: bool


def draw(generator):
    when = generator.choice(["step", "save", "timer"])
    kinds = {"timer": [*SUDDEN], "save": [*SUDDEN, "raised ValueError", "exited with code 7"]}
    how = generator.choice(kinds.get(when, [*kinds["save"], "is the odd one out"]))
    delay = generator.uniform(0, 0.04)
    return Fault(generator.randrange(4), how, generator.randrange(5), when, delay, generator.random() < 0.5)


def strike(fault):
    if fault.when == "timer":
        threading.Timer(fault.delay, SUDDEN[fault.how]).start()
    elif fault.how == "raised ValueError":
        raise ValueError("chaos")
    elif fault.how == "exited with code 7":
        sys.exit(7)
    else:
        SUDDEN.get(fault.how, lambda: time.sleep(3600))()


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, max_restarts=FAULTS_PER_RUN, hang_timeout=5))
def train(faults: list[Fault]) -> torch.Tensor:
    ctx = current_context().distributed_training_context
    ctx.init_process_group()
    fault = faults[ctx.restart_count] if ctx.restart_count < len(faults) else None
    pending = fault if fault and fault.rank == ctx.rank else None
    # Each rank has state of its own, so a checkpoint that mixed up ranks or steps would show.
    weights, generator, first = torch.zeros(16), torch.Generator().manual_seed(ctx.rank), 0
    if checkpoint := ctx.load_checkpoint():
        weights, state = torch.load(checkpoint.path / f"{ctx.rank}.pt")
        generator.set_state(state)
        first = checkpoint.step + 1

    for step in range(first, STEPS):
        ctx.report(step)
        due = pending and step >= first + pending.after
        if due and pending.when == "step":
            strike(pending)
        inputs = torch.randn(8, 16, generator=generator)
        gradient = inputs.T @ (inputs @ weights - inputs.sum(dim=1))
        torch.distributed.all_reduce(gradient)
        weights -= 0.001 * gradient
        if step % SAVE_EVERY == 0:
            with ctx.save_checkpoint(step, background=fault is None or fault.background) as folder:
                torch.save((weights, generator.get_state()), folder / f"{ctx.rank}.pt")
                if due:
                    strike(pending)
                    pending = None
    assert fault is None, "the run ended before its fault"
    return weights


@pytest.fixture(scope="module")
def undisturbed():
    return train(faults=[])


@pytest.mark.parametrize("run", range(FAULTS // FAULTS_PER_RUN))
def test_every_fault_is_blamed_on_its_rank_and_no_bit_of_the_result_changes(run, undisturbed, capsys):
    generator = random.Random(f"{SEED}-{run}")
    faults = [draw(generator) for _ in range(FAULTS_PER_RUN)]

    weights = train(faults=faults)

    causes = re.findall(r"^\[distributed\] rank (\d) on \S+ (.*)", capsys.readouterr().err, re.MULTILINE)
    assert [int(rank) for rank, _ in causes] == [fault.rank for fault in faults]
    assert all(fault.how in cause for fault, (_, cause) in zip(faults, causes, strict=True))
    assert undisturbed.abs().min() > 0.5
    assert weights.numpy().tobytes() == undisturbed.numpy().tobytes()


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def all_reduce(value: int) -> int:
    current_context().distributed_training_context.init_process_group()
    total = torch.tensor(value)
    torch.distributed.all_reduce(total)
    return int(total)


@pytest.mark.timeout(20 * LAUNCHES)
def test_launches_in_a_row_never_hang_and_leak_nothing():
    all_reduce(value=0)
    descriptors, threads = len(os.listdir("/proc/self/fd")), threading.active_count()
    for value in range(LAUNCHES):
        assert all_reduce(value=value) == 4 * value
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2
    assert threading.active_count() <= threads + 2
