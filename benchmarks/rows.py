"""One function per row of the benchmark. Each measures all its sides itself, so any row can run alone."""

import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean

import psutil

from . import checkpoint_rows
from .interleaving import rates_in_slices
from .launchers import TIMEOUT, Call, Job, Launcher, Runner, numbers_from, script
from .samples import in_turns, interval
from .table import Comparison, Result, amount, compared, ratio

OURS, PLAIN, ELASTIC, QUICK_ELASTIC, TORCHRUN = Launcher
Findings = Iterator[Result | Comparison]


def cold(runner: Runner, repeats: int) -> Findings:
    def measure(launcher: Launcher) -> float:
        return runner.command(Job(launcher, "all_reduce")).seconds

    # No target depends on the last two, so they get less of the time.
    seconds = in_turns((OURS, PLAIN, ELASTIC), repeats, measure)
    seconds |= in_turns((QUICK_ELASTIC, TORCHRUN), max(1, repeats // 3), measure)
    yield compared("Cold command, 4 ranks", seconds, "s")
    yield ratio("Cold `pyflyte run`, 4 ranks / `Elastic`", seconds[OURS], seconds[ELASTIC], "s", 0.5)
    yield ratio("Cold `pyflyte run`, 4 ranks / a plain task (an aim)", seconds[OURS], seconds[PLAIN], "s", 1.4)


def warm(runner: Runner, repeats: int) -> Findings:
    again, restart = {}, {}
    for launcher in (OURS, PLAIN, ELASTIC, QUICK_ELASTIC):
        calls = runner.calls(Job(launcher, "all_reduce"), 1 + _calls_for(launcher, repeats))
        again[launcher] = [call.seconds for call in calls[1:]]
    for launcher in (OURS, ELASTIC):
        calls = runner.calls(Job(launcher, "fail_once", max_restarts=1), _calls_for(launcher, repeats))
        restart[launcher] = [
            max(call.number(f"resumed-{rank}") for rank in range(4)) - call.number("raised") for call in calls
        ]
    added = [each - geometric_mean(again[PLAIN]) for each in again[ELASTIC]]
    yield compared("A later call in one process, 4 ranks", again, "s")
    yield compared("From an exception to 4 restarted ranks", restart, "s")
    yield ratio("A later call / what `Elastic` adds to a plain task", again[OURS], added, "s", 0.04)
    yield ratio("A restart / what `Elastic` adds to a plain task", restart[OURS], added, "s", 0.04)


def flyte2(runner: Runner, repeats: int) -> Findings:
    count = 1 + _calls_for(OURS, repeats)
    under_flytekit = [call.seconds for call in runner.calls(Job(OURS, "all_reduce"), count)[1:]]
    under_flyte2 = numbers_from("flyte2_calls.py", str(count))[1:]
    yield ratio("A later call under Flyte 2 / under flytekit", under_flyte2, under_flytekit, "s", 2)


def failure(runner: Runner, repeats: int) -> Findings:
    seconds, blame = {}, {}
    for launcher in (OURS, ELASTIC, TORCHRUN):
        calls = runner.calls(Job(launcher, "fail", hosts=2), _calls_for(launcher, repeats), fails=True)
        seconds[launcher] = [call.ended - call.number("raised") for call in calls]
        blame[launcher] = ", ".join(_blamed(call) for call in calls)
    yield compared("From an exception on rank 1 to the caller", seconds, "s")
    yield Comparison("The rank that is blamed, in each call", blame)
    basis = f"`Elastic`: {amount(seconds[ELASTIC], 's')}"
    figure = "Seconds from a rank's exception to the caller, 2 x 2"
    yield Result(figure, geometric_mean(seconds[OURS]), "at most", 2, basis, interval(seconds[OURS]))


def steps(runner: Runner, repeats: int) -> Findings:
    launches = [rates_in_slices(runner, (OURS, TORCHRUN)[:: (-1) ** turn]) for turn in range(3 * repeats)]
    rates = {launcher: [each[launcher] for each in launches] for launcher in (OURS, TORCHRUN)}
    yield compared("Training, 2 ranks", rates, "steps/s")
    figure = "Steps per second with `ctx.steps` and `report()`, between saves / torchrun"
    yield ratio(figure, rates[OURS], rates[TORCHRUN], "steps/s", 0.98, at_least=True, paired=True)


def memory(runner: Runner, repeats: int) -> Findings:
    def measure(launcher: Launcher) -> float:
        return _pss(runner, Job(launcher, "hold", ranks=8)) / 2**20

    sizes = in_turns((OURS, ELASTIC), repeats, measure) | in_turns((PLAIN, TORCHRUN), 1, measure)
    yield compared("Memory of all processes (PSS), 8 ranks", sizes, "MiB")
    yield ratio("Memory, 8 ranks / `Elastic`", sizes[OURS], sizes[ELASTIC], "MiB", 0.5)


def imports(runner: Runner, repeats: int) -> Findings:
    seconds = in_turns(("with", "without"), 2 * repeats + 1, partial(script, "import_flytekit.py"))
    yield ratio("`import flytekit` with the plugin / without", seconds["with"], seconds["without"], "s", 1.05)


def ranks(runner: Runner, repeats: int) -> Findings:
    few, many = (
        [call.seconds for call in runner.calls(Job(OURS, "idle", ranks=count), 1 + repeats)[1:]] for count in (4, 40)
    )
    yield ratio("A later call, 40 ranks / 4", many, few, "s", 10)


def hosts(runner: Runner, repeats: int) -> Findings:
    seconds = in_turns(("100", "1000"), repeats, partial(script, "joining.py"))
    yield ratio("Joining the coordinator, 1,000 simulated hosts / 100", seconds["1000"], seconds["100"], "s", 10)


def sampler(runner: Runner, repeats: int) -> Findings:
    samples = in_turns(("ours", "torch"), repeats, lambda side: numbers_from("sampling.py", side, str(10**8)))
    for index, (what, unit) in enumerate((("Time to a first batch", "ms"), ("Memory added by then", "MiB"))):
        ours, theirs = ([each[index] for each in side] for side in samples.values())
        yield ratio(f"{what}, 100 million samples / `DistributedSampler`", ours, theirs, unit, 0.01)


def _volume(workload: str, noun: str, runner: Runner, repeats: int) -> Findings:
    few, many = (
        runner.calls(Job(OURS, workload, size=size, deck=True), 1 + repeats)[1:] for size in (100_000, 1_000_000)
    )
    yield ratio(
        f"Time, 1,000,000 {noun} / 100,000", *([call.seconds for call in each] for each in (many, few)), "s", 10
    )
    peaks = ([call.number("peak") / 2**20 for call in each] for each in (many, few))
    yield ratio(f"Peak memory, 1,000,000 {noun} / 100,000", *peaks, "MiB", 1.01)


ROWS: dict[str, Callable[[Runner, int], Findings]] = {
    "cold": cold,
    "warm": warm,
    "flyte2": flyte2,
    "failure": failure,
    "steps": steps,
    "memory": memory,
    "import": imports,
    "ranks": ranks,
    "hosts": hosts,
    "sampler": sampler,
    "lines": partial(_volume, "lines", "log lines"),
    "reports": partial(_volume, "reports", "reports"),
    "transfers": checkpoint_rows.transfers,
    "blocking": checkpoint_rows.blocking_save,
    "pause": checkpoint_rows.pause,
    "fetched": checkpoint_rows.fetched,
    "kept": checkpoint_rows.kept_steps,
    "kept-slow": checkpoint_rows.kept_steps_on_a_slow_store,
    "useful": checkpoint_rows.useful_steps,
    "uploading": checkpoint_rows.memory_while_uploading,
}


def _calls_for(launcher: Launcher, repeats: int) -> int:
    """A call that takes ten seconds is made less often than one that takes a tenth, and once if no ratio needs it."""
    return 3 * repeats if launcher in (OURS, PLAIN) else repeats if launcher is ELASTIC else 1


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
