"""The rows on saving and resuming, beside torchrun with ``dcp.save`` and with ``dcp.async_save``."""

import itertools
import json
import random
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from .launchers import Job, Launcher, Runner
from .samples import in_turns
from .slow_store import BUCKET, SlowStore, slow_store
from .table import Result, amount, ratio

OURS, TORCHRUN = Launcher.OURS, Launcher.TORCHRUN
TRAINING_SECONDS, SAVE_EVERY, KILL_EVERY = 120, 10, 40


def pause(runner: Runner, repeats: int) -> Iterator[Result]:
    def measure(side: tuple[Launcher, bool]) -> float:
        job = _job(store, side[0], "pause", 256, background=side[1], saves=3 if side[1] else 1)
        return runner.command(job).number("pause")

    with slow_store() as store:
        ours, blocking, asynchronous = in_turns(
            [(OURS, True), (TORCHRUN, False), (TORCHRUN, True)], repeats, measure
        ).values()
    yield ratio("Pause of a background `save_state`, 256 MiB / `dcp.save`", ours, blocking, "s", 0.05)
    yield ratio("The same pause / `dcp.async_save`", ours, asynchronous, "s", 1.5)


def fetched(runner: Runner, repeats: int) -> Iterator[Result]:
    def measure(job: Job) -> float:
        before = store.fetched
        runner.command(job)
        return (store.fetched - before) / 2**20

    with slow_store() as store:
        jobs = [replace(_job(store, OURS, "resume", 96), ranks=4, hosts=4) for _ in range(repeats)]
        restart, retry = ([measure(job) for job in jobs] for _ in range(2))
        size = [store.size_of(str(job.checkpoint_dir)) / 2**20 for job in jobs]
        peer = [measure(replace(_job(store, TORCHRUN, "resume", 96), ranks=4))]
    result = ratio("Fetched to resume FSDP2 with Adam on 4 hosts / the checkpoint", retry, size, "MiB", 1.2)
    yield replace(result, basis=f"{result.basis}; `dcp.load`: {amount(peer, 'MiB')}")
    yield ratio("Fetched after a restart in place / the checkpoint", restart, size, "MiB", 0.05)


def useful_steps(runner: Runner, repeats: int) -> Iterator[Result]:
    def measure(launcher: Launcher, **settings: object) -> float:
        job = _job(store, launcher, "endure", 64, seconds=TRAINING_SECONDS, **settings)
        return runner.command(job).number("steps")

    generator = random.Random(0)
    kills = sorted(generator.uniform(0, TRAINING_SECONDS) for _ in range(TRAINING_SECONDS // KILL_EVERY))
    troubles = {"kills": kills, "save_every": SAVE_EVERY}
    with slow_store() as store:
        sides = [
            partial(measure, OURS, kills=[], save_every=2 * TRAINING_SECONDS),
            partial(measure, OURS, background=True, **troubles),
            *(partial(measure, TORCHRUN, background=each, **troubles) for each in (False, True)),
        ]
        undisturbed, ours, blocking, asynchronous = in_turns(sides, repeats, lambda side: side()).values()
    limit = [each * _share_that_is_kept(kills) for each in undisturbed]
    result = ratio("Useful steps with saves and kills / their limit", ours, limit, "steps", 0.92, at_least=True)
    yield replace(result, basis=f"{result.basis}; with neither: {amount(undisturbed, 'steps')}")
    yield ratio("The same steps / with `dcp.save`", ours, blocking, "steps", 1, at_least=True)
    yield ratio("The same steps / with `dcp.async_save`", ours, asynchronous, "steps", 1, at_least=True)


def memory_while_uploading(runner: Runner, repeats: int) -> Iterator[Result]:
    def measure(size: int) -> float:
        peak = 0
        with runner.running(_job(store, OURS, "pause", size, background=True, saves=1), runner.folder()) as process:
            while process.poll() is None:
                found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak = int(found[1]) if found else peak
                time.sleep(0.2)
        return peak / 1024

    with slow_store() as store:
        small, large = in_turns((200, 2048), repeats, measure).values()
    yield ratio("Peak memory of the task process, saving 2 GiB / 200 MiB", large, small, "MiB", 1.2)


def _job(store: SlowStore, launcher: Launcher, workload: str, mebibytes: int, **settings: object) -> Job:
    uri = f"s3://{BUCKET}/{uuid.uuid4().hex}"
    variables = {
        **store.variables,
        "BENCHMARK_SAVING": json.dumps({"uri": uri, "background": False, **settings}),
        # Otherwise torchrun's restarted ranks can read the addresses that their predecessors left in its store.
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }
    job = Job(launcher, workload, ranks=2, hosts=2, size=mebibytes, max_restarts=TRAINING_SECONDS // KILL_EVERY)
    return replace(job, files=("saving_task.py", "saving.py"), checkpoint_dir=uri, variables=variables)


def _share_that_is_kept(kills: Sequence[float]) -> float:
    """If saves and restarts took no time, each kill would still cost the steps since the last save."""
    redone = sum((kill - start) % SAVE_EVERY for start, kill in itertools.pairwise([0, *kills]))
    return 1 - redone / TRAINING_SECONDS
