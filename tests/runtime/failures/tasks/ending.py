"""Tasks whose ranks have something to finish when the job fails or is stopped. They need no framework."""

import atexit
import os
import signal
import threading
import time
from pathlib import Path

from flytekit import task

from flytekitplugins.distributed import Distributed, get_context
from tests.rigs.processes import wait_until

kept = []


def meet(folder, ranks):
    Path(folder, f"ready-{get_context().rank}").touch()
    wait_until(lambda: len(list(Path(folder).glob("ready-*"))) == ranks, "the other ranks")


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def leaves_things_open(folder: str) -> None:
    ctx = get_context()
    if ctx.restart_count:
        return
    atexit.register(Path(folder, f"exited-{ctx.rank}").touch)
    if ctx.rank == 0:
        signal.signal(signal.SIGTERM, lambda *_: (Path(folder, "noticed").touch(), exit(1)))
    log = open(Path(folder, f"log-{ctx.rank}"), "w")  # noqa: SIM115
    log.write("step 41")
    kept.append(open(Path(folder, f"global-{ctx.rank}"), "w"))  # noqa: SIM115
    kept[-1].write("step 41")
    meet(folder, 4)
    if ctx.rank == 1:
        threading.Timer(0.5, Path(folder, "thread").touch).start()
        raise ValueError("bad batch")
    if ctx.rank != 2:
        time.sleep(3600)


@task(task_config=Distributed(nproc_per_node=3))
def fails_beside_a_frozen_and_an_idle_rank(folder: str) -> None:
    ctx = get_context()
    Path(folder, f"pid-{ctx.rank}").write_text(str(os.getpid()))
    meet(folder, 3)
    if ctx.rank == 1:
        os.kill(int(Path(folder, "pid-0").read_text()), signal.SIGSTOP)
        raise ValueError("bad batch")
    time.sleep(3600)


@task(task_config=Distributed(nproc_per_node=3))
def fails_with_handlers_that_do_not_end(folder: str) -> None:
    rank = get_context().rank
    if rank == 0:
        signal.signal(signal.SIGTERM, lambda *_: None)  # As one that only sets a flag.
    if rank == 1:
        atexit.register(time.sleep, 3600)
    meet(folder, 3)
    if rank == 1:
        raise ValueError("bad batch")
    time.sleep(3600)


@task(task_config=Distributed(nproc_per_node=2))
def does(acts: list[str]) -> None:
    ctx = get_context()
    for step, act in enumerate(acts, start=1):
        match act:
            case "saves" | "saves for too long":
                with ctx.save_checkpoint(step) as saving:
                    (saving / str(ctx.rank)).write_text("weights")
                    time.sleep(0 if act == "saves" else 3600)
            case "saves in the background":
                with ctx.save_checkpoint(step, background=True) as saving:
                    (saving / str(ctx.rank)).write_bytes(bytes(2**24))
            case "is stopped":
                signal.raise_signal(signal.SIGTERM)
                wait_until(ctx.should_stop, "the stop")
            case "exits":
                raise SystemExit(143)
            case "raises":
                raise ValueError("bad batch")


@task(task_config=Distributed(nproc_per_node=2, grace_period=3600))
def works_independently(folder: str) -> None:
    ctx = get_context()
    assert not ctx.should_stop(sync=False)
    if ctx.rank == 1:  # The agreed call is then a million calls away for rank 0.
        for _ in range(10**6):
            ctx.should_stop()
    meet(folder, 2)
    if ctx.rank == 1:
        signal.raise_signal(signal.SIGTERM)
    while not ctx.should_stop(sync=False):
        time.sleep(0.01)
    Path(folder, f"agreed-{ctx.rank}").write_text(str(ctx.should_stop()))
