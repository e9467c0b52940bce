"""One function per row of the benchmark. Each measures all its sides itself, so any row can run alone."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from statistics import median
from typing import TypeVar

import psutil

from . import checkpoint_rows
from .launchers import TIMEOUT, Call, Job, Launcher, Runner, script
from .table import Comparison, Result, amount, compared, ratio

OURS, PLAIN, ELASTIC, QUICK_ELASTIC, TORCHRUN = Launcher
Findings = Iterator[Result | Comparison]
Side = TypeVar("Side")


def cold(runner: Runner, repeats: int) -> Findings:
    def measure(launcher: Launcher) -> float:
        return runner.command(Job(launcher, "all_reduce")).seconds

    # No target depends on the last two, so they get less of the time.
    seconds = _in_turns((OURS, PLAIN, ELASTIC), repeats, measure)
    seconds |= _in_turns((QUICK_ELASTIC, TORCHRUN), max(1, repeats // 3), measure)
    yield compared("Cold command, 4 ranks", seconds, "s")
    yield ratio("Cold `pyflyte run`, 4 ranks / `Elastic`", seconds[OURS], seconds[ELASTIC], "s", 0.5)
    yield ratio("Cold `pyflyte run`, 4 ranks / a plain task (an aim)", seconds[OURS], seconds[PLAIN], "s", 1.15)


def warm(runner: Runner, repeats: int) -> Findings:
    again, restart = {}, {}
    for launcher in (OURS, PLAIN, ELASTIC, QUICK_ELASTIC):
        calls = runner.calls(Job(launcher, "all_reduce"), 1 + _calls_for(launcher, repeats))
        again[launcher] = median(call.seconds for call in calls[1:])
    for launcher in (OURS, ELASTIC):
        calls = runner.calls(Job(launcher, "fail_once", max_restarts=1), _calls_for(launcher, repeats))
        restart[launcher] = median(
            max(call.number(f"resumed-{rank}") for rank in range(4)) - call.number("raised") for call in calls
        )
    added = again[ELASTIC] - again[PLAIN]
    yield compared("A later call in one process, 4 ranks", again, "s")
    yield compared("From an exception to 4 restarted ranks", restart, "s")
    yield ratio("A later call / what `Elastic` adds to a plain task", again[OURS], added, "s", 0.04)
    yield ratio("A restart / what `Elastic` adds to a plain task", restart[OURS], added, "s", 0.04)


def failure(runner: Runner, repeats: int) -> Findings:
    seconds, blame = {}, {}
    for launcher in (OURS, ELASTIC, TORCHRUN):
        # Whom Elastic blames is a race, which one call would not show.
        count = repeats if launcher is ELASTIC else _calls_for(launcher, repeats)
        calls = runner.calls(Job(launcher, "fail", hosts=2), count, fails=True)
        seconds[launcher] = median(call.ended - call.number("raised") for call in calls)
        blame[launcher] = ", ".join(_blamed(call) for call in calls)
    yield compared("From an exception on rank 1 to the caller", seconds, "s")
    yield Comparison("The rank that is blamed, in each call", blame)
    basis = f"`Elastic`: {amount(seconds[ELASTIC], 's')}"
    yield Result("Seconds from a rank's exception to the caller, 2 x 2", seconds[OURS], "at most", 2, basis)


def steps(runner: Runner, repeats: int) -> Findings:
    def measure(launcher: Launcher) -> float:
        return runner.command(Job(launcher, "train", ranks=2, size=2000)).number("rate")

    rates = _in_turns((OURS, TORCHRUN), repeats, measure)
    yield compared("Training, 2 ranks", rates, "steps/s")
    figure = "Steps per second with `report()` and `should_stop()` / torchrun"
    yield ratio(figure, rates[OURS], rates[TORCHRUN], "steps/s", 0.98, at_least=True)


def memory(runner: Runner, repeats: int) -> Findings:
    sizes = {
        launcher: _pss(runner, Job(launcher, "hold", ranks=8)) / 2**20 for launcher in (OURS, PLAIN, ELASTIC, TORCHRUN)
    }
    yield compared("Memory of all processes (PSS), 8 ranks", sizes, "MiB")
    yield ratio("Memory, 8 ranks / `Elastic`", sizes[OURS], sizes[ELASTIC], "MiB", 0.5)


def imports(runner: Runner, repeats: int) -> Findings:
    seconds = _in_turns(("with", "without"), 2 * repeats + 1, partial(script, "import_flytekit.py"))
    yield ratio("`import flytekit` with the plugin / without", seconds["with"], seconds["without"], "s", 1.05)


def ranks(runner: Runner, repeats: int) -> Findings:
    few, many = (
        median(call.seconds for call in runner.calls(Job(OURS, "idle", ranks=count), 1 + repeats)[1:])
        for count in (4, 40)
    )
    yield ratio("A later call, 40 ranks / 4", many, few, "s", 10)


def hosts(runner: Runner, repeats: int) -> Findings:
    seconds = _in_turns(("100", "1000"), repeats, partial(script, "joining.py"))
    yield ratio("Joining the coordinator, 1,000 simulated hosts / 100", seconds["1000"], seconds["100"], "s", 10)


def _volume(workload: str, noun: str, runner: Runner, repeats: int) -> Findings:
    few, many = (runner.calls(Job(OURS, workload, size=size, deck=True), 2)[1] for size in (100_000, 1_000_000))
    yield ratio(f"Time, 1,000,000 {noun} / 100,000", many.seconds, few.seconds, "s", 10)
    peaks = many.number("peak") / 2**20, few.number("peak") / 2**20
    yield ratio(f"Peak memory, 1,000,000 {noun} / 100,000", *peaks, "MiB", 1.01)


ROWS: dict[str, Callable[[Runner, int], Findings]] = {
    "cold": cold,
    "warm": warm,
    "failure": failure,
    "steps": steps,
    "memory": memory,
    "import": imports,
    "ranks": ranks,
    "hosts": hosts,
    "lines": partial(_volume, "lines", "log lines"),
    "reports": partial(_volume, "reports", "reports"),
    "pause": checkpoint_rows.pause,
    "fetched": checkpoint_rows.fetched,
    "useful": checkpoint_rows.useful_steps,
    "uploading": checkpoint_rows.memory_while_uploading,
}


def _in_turns(sides: Iterable[Side], repeats: int, measure: Callable[[Side], float]) -> dict[Side, float]:
    """The median for each side. They take turns, so that a change in the machine's speed falls on all."""
    values: dict[Side, list[float]] = {side: [] for side in sides}
    for _ in range(repeats):
        for side in values:
            values[side].append(measure(side))
    return {side: median(values[side]) for side in values}


def _calls_for(launcher: Launcher, repeats: int) -> int:
    """A call that takes ten seconds varies little and is made less often than one that takes a tenth."""
    return 3 * repeats if launcher in (OURS, PLAIN) else max(1, repeats // 3)


def _blamed(call: Call) -> str:
    error = call.error or ""
    named = re.search(r"Root Cause.*?rank\s*: (\d+)", error, re.DOTALL) or re.search(r"rank (\d+) on ", error)
    return named[1] if named else "none"


def _pss(runner: Runner, job: Job) -> int:
    folder, deadline = runner.folder(), time.monotonic() + TIMEOUT
    with runner.running(job, folder) as process:
        while len(list(folder.glob("ran-*"))) < job.processes and process.poll() is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"The ranks of {job} did not start.")
            time.sleep(0.1)
        total = 0
        if process.returncode is None:  # Otherwise it has failed, and leaving the block says how.
            top = psutil.Process(process.pid)
            total = sum(member.memory_full_info().pss for member in (top, *top.children(recursive=True)))
        (folder / "measured").touch()
    return total
