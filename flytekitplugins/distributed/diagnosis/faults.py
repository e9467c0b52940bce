"""Defines ``Fault``, the description of one failure of a rank or a host, and builds the common ones."""

import signal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Literal

from ..frameworks.framework import Blame, KnownError

#: The most bytes kept of a traceback, and of the ranks' stacks. Flyte cuts the middle out of errors over 100 KiB.
_MOST_DETAIL = 16_000


class Kind(IntEnum):
    """The kinds of fault, in order of blame: among several faults, the one of the lowest kind is the root cause."""

    #: A bug in the plugin itself.
    INTERNAL = -1
    STOPPED = 0
    CLUSTER = 1
    KILLED = 2
    RAISED = 3
    #: A launcher such as mpirun or a supervisor has exited, which can also be the result of a rank's failure.
    LAUNCHER = 4
    #: torchrun ended the ranks to admit a host.
    RETIRED = 5
    #: The ranks have called collectives that do not match, and so can never finish.
    DEADLOCK = 6
    HUNG = 7
    #: A collective timed out or lost its connection, which shows that some other rank was absent.
    COLLECTIVE = 8


@dataclass(frozen=True, kw_only=True)
class Fault:
    """One failure that a rank, an agent or the coordinator has seen. The coordinator picks one as the root cause."""

    kind: Kind
    #: What happened. In the error it follows "rank 3 on HOST", or stands alone when no host is to blame.
    summary: str
    rank: int | None = None
    host: str | None = None
    detail: str = ""
    advice: str = ""
    #: Whether Flyte's next attempt may succeed.
    retryable: bool = False
    #: False if restarting the ranks cannot help, so that ``max_restarts`` is ignored.
    restartable: bool = True
    #: True if a restart will avoid the cause, for example by skipping a damaged checkpoint. Such a restart does not
    #: count towards ``max_restarts``.
    needs_restart: bool = False
    exit_code: int = 1
    #: ``"exit"`` if the rank raised SystemExit, and ``"interrupt"`` if it raised KeyboardInterrupt.
    ended_by: Literal["exit", "interrupt"] | None = None
    #: If ``join_timeout`` has run out, the part of the summary that says who was missing.
    missing: str = ""
    exception: Mapping[str, Any] | None = None

    @property
    def who(self) -> str:
        if self.rank is None:
            return self.host or ""
        return f"rank {self.rank} on {self.host}"

    @property
    def headline(self) -> str:
        return f"{self.who} {self.summary}".lstrip()


def as_known(fault: Fault, known: KnownError | None) -> Fault:
    """Returns the fault with the kind, advice and retryability of a recognised framework error, if there is one."""
    if known is None:
        return fault
    kind = {Blame.OWN: fault.kind, Blame.PEER: Kind.COLLECTIVE, Blame.MISMATCH: Kind.DEADLOCK}[known.blame]
    retryable = fault.retryable or known.retryable or known.blame is Blame.PEER
    return replace(fault, kind=kind, advice=known.advice, retryable=retryable)


def left(code: object) -> str:
    return f"exited with code {code} before it had a result (return from the function or raise an exception instead)"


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
    return Fault(kind=Kind.CLUSTER, summary=summary, retryable=True, missing=what)


def of_loopback_master(what: str) -> Fault:
    return Fault(
        kind=Kind.CLUSTER,
        summary=f"{what}. That address means this machine, and this is not host 0.",
        advice="Set MASTER_ADDR or --master-addr to the address of host 0. If host 0 does run here, start it first.",
    )


def name_ranks(ranks: Iterable[int]) -> str:
    """Formats rank numbers for a message, as in ``rank 3`` or ``ranks 0-2, 5``."""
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


def shorten(text: str) -> str:
    """Cuts the middle out of a long text, since a traceback has its cause at one end and its message at the other."""
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) <= _MOST_DETAIL:
        return text
    head = _MOST_DETAIL * 3 // 4
    start, end = encoded[:head].decode(errors="ignore"), encoded[head - _MOST_DETAIL :].decode(errors="ignore")
    return f"{start}\n[... {len(encoded) - _MOST_DETAIL} bytes left out ...]\n{end}"
