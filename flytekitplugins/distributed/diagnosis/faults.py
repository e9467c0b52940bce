"""One thing that went wrong, as the process that saw it tells it."""

import re
import signal
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any


class Kind(IntEnum):
    """In the order of blame: a fault of one kind explains those of the kinds after it."""

    #: A bug of the plugin's own.
    INTERNAL = -1
    STOPPED = 0
    CLUSTER = 1
    KILLED = 2
    RAISED = 3
    #: The launcher between the agent and its ranks ended, which it also does when a rank fails.
    LAUNCHER = 4
    #: torchrun ended the ranks to admit a host.
    RETIRED = 5
    HUNG = 6
    COLLECTIVE = 7


@dataclass(frozen=True, kw_only=True)
class Fault:
    """One failure. A rank, an agent or the coordinator describes it, and the coordinator weighs it."""

    kind: Kind
    #: Follows "rank 3 on HOST", or stands alone when no host is to blame.
    summary: str
    rank: int | None = None
    host: str | None = None
    detail: str = ""
    retryable: bool = False
    exit_code: int = 1
    exception: Mapping[str, Any] | None = None
    time: float = field(default_factory=time.time)

    @property
    def who(self) -> str:
        if self.rank is None:
            return self.host or ""
        return f"rank {self.rank} on {self.host}"

    @property
    def headline(self) -> str:
        return f"{self.who} {self.summary}".lstrip()


EXITED = "exited with code"
_CRASH = "a crash in native code"
_HINTS = {
    "SIGKILL": "most often the kernel's answer to running out of memory; raise the limit or use a smaller batch",
    "SIGSEGV": _CRASH,
    "SIGILL": "native code built for another processor",
    "SIGFPE": _CRASH,
    "SIGABRT": "native code gave up",
    "SIGBUS": "often a full /dev/shm; raise shared_memory or use fewer DataLoader workers",
}
#: It aborts the ranks that were waiting, which are not the cause. It also meets a rank's own CUDA errors, which are.
_WATCHDOG = re.compile(r"ProcessGroupNCCL.*watchdog|watchdog.*collective|ncclCommWatchdog", re.IGNORECASE)


def of_exit(code: int, trace: str = "", last_lines: str = "") -> Fault:
    """A rank's process ended with no result. A negative ``code`` is a signal; ``trace`` is faulthandler's."""
    if code >= 0:
        return Fault(kind=Kind.KILLED, summary=left(code), exit_code=code or 1)
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    if name == "SIGTERM":
        return of_stop()
    if name == "SIGABRT":
        trace = f"Its last lines:\n{last_lines}\n{trace}" if last_lines else trace
        if _WATCHDOG.search(last_lines) and "CUDA error" not in last_lines:
            summary = "was aborted by NCCL's watchdog, after a collective failed or timed out"
            return Fault(kind=Kind.COLLECTIVE, summary=summary, detail=trace.strip(), retryable=True, exit_code=134)
    hint = f" ({_HINTS[name]})" if name in _HINTS else ""
    return Fault(kind=Kind.KILLED, summary=f"was killed by {name}{hint}", detail=trace.strip(), exit_code=128 - code)


def left(code: object) -> str:
    return f"{EXITED} {code} before it had a result (return from the function or raise an exception instead)"


def of_stop() -> Fault:
    return Fault(
        kind=Kind.STOPPED,
        summary="was stopped by SIGTERM (pre-emption, a time limit or an abort)",
        retryable=True,
        exit_code=128 + signal.SIGTERM,
    )


def of_deadline(name: str) -> Fault:
    return replace(of_stop(), summary=f"The job reached {name}, and was stopped.")


def of_lost_host(host: str, rank: int | None, why: str) -> Fault:
    summary = f"was lost{'' if rank is None else ' with its host'}: {why}"
    return Fault(kind=Kind.CLUSTER, summary=summary, rank=rank, host=host, retryable=True)


def of_join_timeout(what: str, seconds: float) -> Fault:
    summary = f"{what} within join_timeout ({seconds:g} s). Check that it started and can be reached, or wait longer."
    return Fault(kind=Kind.CLUSTER, summary=summary, retryable=True)


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 3`` or ``ranks 0-2, 5``."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    word = "rank" if sum(map(len, runs)) == 1 else "ranks"
    return f"{word} {name_some([str(run[0]) if len(run) == 1 else f'{run[0]}-{run[-1]}' for run in runs])}"


def name_some(names: list[str], most: int = 16) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
