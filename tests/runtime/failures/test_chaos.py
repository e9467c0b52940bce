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
from flytekitplugins.distributed.limits import LIMITS
from tests.runtime.failures.gpu_errors import ERRORS
from tests.runtime.failures.tasks import deadlocking

pytestmark = pytest.mark.slow

FAULTS = int(os.environ.get("SOAK_FAULTS", 5))
LAUNCHES = int(os.environ.get("SOAK_LAUNCHES", 3))
HEALTHY_RUNS = int(os.environ.get("SOAK_HEALTHY_RUNS", 1))
LONGEST_PAUSE = float(os.environ.get("SOAK_LONGEST_PAUSE", 7))
SEED = int(os.environ.get("SOAK_SEED", 0))
FAULTS_PER_RUN = min(FAULTS, 10)
STEPS = 12 * FAULTS_PER_RUN
SAVE_EVERY = 3

SUDDEN = {
    "killed by SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "killed by SIGSEGV": lambda: ctypes.string_at(0),
    "exited with code 0": lambda: os._exit(0),
}
#: By what the rank does, the words of its verdict. Its peers wait in a collective, and notice nothing.
ASTRAY = {
    "returns early": "has returned from the function",
    "skips a collective": "has called save_checkpoint",
    "calls another collective": "entered broadcast",
    "passes a larger tensor": "entered all_reduce of 1,600 x Float",
    "raises NCCL's error": "raised DistBackendError",
    "is aborted by the watchdog": "device-side assert triggered",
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
    #: Whether the peers keep waiting when the rank's connections close, as NCCL's do.
    has_patient_peers: bool


def draw(generator):
    when = generator.choice(["step", "step", "save", "timer"])
    kinds = {"timer": [*SUDDEN], "save": [*SUDDEN, "raised ValueError", "exited with code 7"]}
    how = generator.choice(kinds.get(when, [*kinds["save"], "is the odd one out", *ASTRAY, *ASTRAY]))
    delay, background = generator.uniform(0, 0.04), generator.random() < 0.5
    # gloo itself aborts a rank that is sent too much, so that is no case for peers that imitate NCCL.
    is_patient = generator.random() < 0.5 and how != "passes a larger tensor"
    return Fault(generator.randrange(4), how, generator.randrange(5), when, delay, background, is_patient)


def strike(fault):
    if fault.when == "timer":
        threading.Timer(fault.delay, SUDDEN[fault.how]).start()
    elif fault.how == "raised ValueError":
        raise ValueError("chaos")
    elif fault.how == "exited with code 7":
        sys.exit(7)
    elif fault.how == "calls another collective":
        torch.distributed.broadcast(torch.ones(16), fault.rank)
    elif fault.how == "passes a larger tensor":
        torch.distributed.all_reduce(torch.ones(1600))
    elif fault.how == "raises NCCL's error":
        raise torch.distributed.DistBackendError(ERRORS["NCCL out of memory"].text)
    elif fault.how == "is aborted by the watchdog":
        sys.stderr.write(ERRORS["the watchdog meets an assert"].text)
        os.abort()
    else:
        SUDDEN.get(fault.how, lambda: time.sleep(3600))()


def reduce(gradient, fault):
    try:
        torch.distributed.all_reduce(gradient)
    except RuntimeError:
        if fault and fault.has_patient_peers:
            time.sleep(3600)
        raise


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, max_restarts=FAULTS_PER_RUN, hang_timeout=5))
def train(faults: list[Fault]) -> torch.Tensor:
    ctx = deadlocking.join()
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
        if due and pending.how == "returns early":
            return weights
        skips = due and pending.how == "skips a collective"
        if due and pending.when == "step" and not skips:
            strike(pending)
        inputs = torch.randn(8, 16, generator=generator)
        gradient = inputs.T @ (inputs @ weights - inputs.sum(dim=1))
        if not skips:
            reduce(gradient, fault)
        weights -= 0.001 * gradient
        if step % SAVE_EVERY == 0:
            with ctx.save_checkpoint(step, background=fault is None or fault.background) as folder:
                torch.save((weights, generator.get_state()), folder / f"{ctx.rank}.pt")
                if due and not skips:
                    strike(pending)
                    pending = None
    assert fault is None, "the run ended before its fault"
    return weights


@pytest.fixture(scope="module")
def undisturbed():
    return train(faults=[])


@pytest.mark.parametrize("run", range(FAULTS // FAULTS_PER_RUN))
def test_every_fault_is_blamed_on_its_rank_and_no_bit_of_the_result_changes(run, undisturbed, time_limits, capsys):
    time_limits(standstill=0.5)
    generator = random.Random(f"{SEED}-{run}")
    faults = [draw(generator) for _ in range(FAULTS_PER_RUN)]

    weights = train(faults=faults)

    causes = re.findall(r"^\[distributed\] rank (\d) on \S+ (.*)", capsys.readouterr().err, re.MULTILINE)
    assert [int(rank) for rank, _ in causes] == [fault.rank for fault in faults]
    assert all(ASTRAY.get(each.how, each.how) in cause for each, (_, cause) in zip(faults, causes, strict=True)), causes
    assert undisturbed.abs().min() > 0.5
    assert weights.numpy().tobytes() == undisturbed.numpy().tobytes()


@pytest.mark.parametrize("run", range(HEALTHY_RUNS))
def test_a_healthy_job_with_long_pauses_raises_no_alarm(run, tmp_path, monkeypatch):
    generator = random.Random(f"{SEED}-{run}")
    pattern = deadlocking.HEALTHY[run % len(deadlocking.HEALTHY)]
    # The first pause is long enough for the ranks to look for a deadlock, and every fifth run has the longest.
    lengths = [generator.uniform(LIMITS.standstill + 1, LONGEST_PAUSE) if run % 5 else LONGEST_PAUSE]
    lengths.append(generator.uniform(0, LONGEST_PAUSE / 4))
    steps = generator.sample(range(4), 2)
    # Under Join, rank 0 has one batch.
    ranks = [generator.randrange(pattern == "join", 4) for _ in steps]
    monkeypatch.setenv("STORES", str(tmp_path))
    pauses = [[float(each) for each in pause] for pause in zip(ranks, steps, lengths, strict=True)]
    assert deadlocking.is_healthy(pattern=pattern, pauses=pauses) == 1


@task(task_config=Distributed(nnodes=2, nproc_per_node=2 if LAUNCHES > 10 else 1))
def all_reduce(value: int) -> int:
    current_context().distributed_training_context.init_process_group()
    total = torch.tensor(value)
    torch.distributed.all_reduce(total)
    return int(total) // torch.distributed.get_world_size()


@pytest.mark.timeout(200 + 20 * LAUNCHES)
def test_launches_in_a_row_never_hang_and_leak_nothing():
    all_reduce(value=0)
    descriptors, threads = len(os.listdir("/proc/self/fd")), threading.active_count()
    for value in range(LAUNCHES):
        assert all_reduce(value=value) == value
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2
    assert threading.active_count() <= threads + 2
