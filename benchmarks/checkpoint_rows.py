"""The rows on saving and resuming, beside bare obstore, and torchrun with ``dcp.save`` and ``dcp.async_save``."""

import itertools
import json
import random
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from statistics import geometric_mean

from .launchers import Job, Launcher, Runner, numbers_from
from .paced_store import PacedStore, paced_store
from .samples import in_turns
from .slow_store import BUCKET, SlowStore, slow_store
from .table import Result, amount, ratio

OURS, TORCHRUN = Launcher.OURS, Launcher.TORCHRUN
TRAINING_SECONDS, SAVE_EVERY, KILL_EVERY = 120, 10, 40


def transfers(runner: Runner, repeats: int) -> Iterator[Result]:
    for files, size, what in ((1, 1024, "one file of 1 GiB"), (8, 128, "eight files of 128 MiB")):
        sides = [partial(_transfer, runner, mode, f"s3://{BUCKET}/run", files, size) for mode in ("ours", "bare")]
        times = in_turns(sides, repeats, lambda side: side()).values()
        for index, doing in enumerate(("Storing", "Fetching")):
            ours, bare = ([1024 / sample[index] for sample in side] for side in times)
            yield ratio(f"{doing} {what} / bare obstore", ours, bare, "MiB/s", 0.8, at_least=True)


def blocking_save(runner: Runner, repeats: int) -> Iterator[Result]:
    def measure(launcher: Launcher) -> float:
        with paced_store() as store:
            return runner.command(_job(store, launcher, "pause", 1024, saves=1)).number("pause")

    ours, theirs = in_turns((OURS, TORCHRUN), repeats, measure).values()
    yield ratio("A blocking `save_state`, 1 GiB / `dcp.save`", ours, theirs, "s", 0.5)


def pause(runner: Runner, repeats: int) -> Iterator[Result]:
    def measure(launcher: Launcher) -> float:
        with paced_store() as store:
            return runner.command(_job(store, launcher, "pause", 256, background=True, saves=5)).number("pause")

    ours, theirs = in_turns((OURS, TORCHRUN), repeats, measure).values()
    yield ratio("Pause of a background `save_state`, 256 MiB / `dcp.async_save`", ours, theirs, "s", 1.5)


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


def kept_steps(runner: Runner, repeats: int) -> Iterator[Result]:
    ours, against_hand = _beside_fixed_intervals(runner, repeats, paced_store, "8 MiB/s a request")
    with paced_store() as store:
        undisturbed = [_endure(runner, store, OURS, kills=[], save_every=2 * TRAINING_SECONDS) for _ in range(repeats)]
    yield ratio("Steps kept by `ctx.steps` / an undisturbed run", ours, undisturbed, "steps", 0.88, at_least=True)
    yield against_hand


def kept_steps_on_a_slow_store(runner: Runner, repeats: int) -> Iterator[Result]:
    yield _beside_fixed_intervals(runner, repeats, slow_store, "16 MiB/s in all")[1]


def useful_steps(runner: Runner, repeats: int) -> Iterator[Result]:
    troubles = {"kills": (kills := _kills(0)), "save_every": SAVE_EVERY}
    with slow_store() as store:
        measure = partial(_endure, runner, store)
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
    for scheme, cloud in (("s3", "S3"), ("gs", "GCS"), ("abfs", "Azure")):
        measure = partial(_transfer, runner, "memory", f"{scheme}://sink/run", 1)
        small, large = ([added for (added,) in side] for side in in_turns((400, 4096), repeats, measure).values())
        yield ratio(f"Memory added to the task process on {cloud}, saving 4 GiB / 400 MiB", large, small, "MiB", 1.2)
        yield ratio(f"The same on {cloud}, saving 4 GiB / 512 MiB of memory", large, [512, 512], "MiB", 1)


def _beside_fixed_intervals(
    runner: Runner, seeds: int, new_store: Callable[[], AbstractContextManager[SlowStore | PacedStore]], speed: str
) -> tuple[list[float], Result]:
    """Returns the steps that ``ctx.steps`` keeps for each seed, and their ratio to the best fixed interval's."""
    kept: dict[int | None, list[float]] = {interval: [] for interval in (None, 3, 10, 30)}
    for seed, interval in itertools.product(range(seeds), kept):
        with new_store() as store:
            troubles = {"kills": _kills(seed), "save_every": interval}
            kept[interval].append(_endure(runner, store, OURS, background=True, **troubles))
    ours, figure = kept.pop(None), f"Steps kept by `ctx.steps` / the best fixed interval, at {speed}"
    result = ratio(figure, ours, max(kept.values(), key=geometric_mean), "steps", 0.95, at_least=True, paired=True)
    by_hand = ", ".join(f"every {interval} s: {amount(steps, 'steps')}" for interval, steps in kept.items())
    return ours, replace(result, basis=f"{result.basis}; {by_hand}")


def _kills(seed: int) -> list[float]:
    generator = random.Random(seed)
    return sorted(generator.uniform(0, TRAINING_SECONDS) for _ in range(TRAINING_SECONDS // KILL_EVERY))


def _endure(runner: Runner, store: SlowStore | PacedStore, launcher: Launcher, **settings: object) -> float:
    return runner.command(_job(store, launcher, "endure", 64, seconds=TRAINING_SECONDS, **settings)).number("steps")


def _transfer(runner: Runner, mode: str, uri: str, files: int, mebibytes: int) -> list[float]:
    with paced_store() as store, tempfile.TemporaryDirectory(dir=runner.folder()) as scratch:
        variables = {**store.variables, "TMPDIR": scratch, "BENCHMARK_URI": uri}
        return numbers_from("transfers.py", mode, str(files), str(mebibytes), **variables)


def _job(store: SlowStore | PacedStore, launcher: Launcher, workload: str, mebibytes: int, **settings: object) -> Job:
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
