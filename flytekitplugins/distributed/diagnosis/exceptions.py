"""Turns a rank's exception, or the exit status of its process, into a ``Fault``."""

import re
import signal
import traceback
from collections.abc import Iterator
from dataclasses import replace

from .. import frameworks
from ..errors import DistributedError
from ..frameworks.framework import Blame, KnownError
from .exception_records import class_names, frames_of, members_of, record, text_of
from .faults import Fault, Kind, as_known, left, of_stop, shorten

_FROM_THE_BARRIER = KnownError("", Blame.PEER)

_CRASH = "a crash in native code"
_HINTS = {
    "SIGKILL": "most often the kernel's answer to running out of memory; raise the limit or use a smaller batch",
    "SIGSEGV": _CRASH,
    "SIGILL": "native code built for another processor",
    "SIGFPE": _CRASH,
    "SIGABRT": "native code gave up",
    "SIGBUS": "often a full /dev/shm; raise shared_memory or use fewer DataLoader workers",
}
#: Matches the log prefix in front of the reason that C++ or torch's NCCL watchdog prints when it aborts.
_REASON = re.compile(r"^(?: *what\(\): +|.*\] (?=Process group watchdog|Watchdog caught|\S+ watchdog got stuck))", re.M)
_LINES_SHOWN = 20


def capture(error: BaseException) -> Fault:
    """Returns the fault for an exception that a rank has raised, with its traceback and whether it is retryable."""
    *later, first = _chain(error)
    if later and _is_peer_error(error) and not _is_peer_error(first):
        # A collective failed while the rank was cleaning up after an earlier exception, so blame that exception.
        return capture(first)
    shown = traceback.TracebackException.from_exception(error)
    del shown.stack[: len(shown.stack) - len(frames_of(error))]
    detail = shorten("".join(shown.format()).rstrip())
    if isinstance(error, SystemExit):
        code = error.code or 0
        exit_code = code if isinstance(code, int) and 0 < code < 256 else 1
        summary = left(f"{code!r:.4000}")
        return Fault(kind=Kind.RAISED, summary=summary, detail=detail, exit_code=exit_code, ended_by="exit")

    name, text = type(error).__name__, text_of(error)
    fault = Fault(
        kind=Kind.RAISED,
        summary=f"raised {name}: {text}" if text else f"raised {name}",
        detail=detail,
        retryable=_is_retryable(error),
        restartable="NonRecoverableError" not in class_names(error),
        ended_by="interrupt" if isinstance(error, KeyboardInterrupt) else None,
        exception=record(error),
    )
    known = list(filter(None, map(_recognise, _chain(error))))
    return as_known(fault, min(known, key=lambda each: each.blame is not Blame.PEER, default=None))


def of_exit(code: int, trace: str = "", last_lines: str = "") -> Fault:
    """Returns the fault for a rank whose process ended without a result. A negative ``code`` is a signal.

    ``trace`` is faulthandler's dump, and ``last_lines`` is the end of the rank's standard error.
    """
    if code >= 0:
        return Fault(kind=Kind.KILLED, summary=left(code), exit_code=code or 1)
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    if name == "SIGTERM":
        return of_stop()
    hint = f" ({_HINTS[name]})" if name in _HINTS else ""
    fault = Fault(kind=Kind.KILLED, summary=f"was killed by {name}{hint}", detail=trace.strip(), exit_code=128 - code)
    return _with_reason(fault, last_lines) if name == "SIGABRT" and last_lines else fault


def of_breakpoint(fault: Fault) -> Fault:
    """Rewrites the fault of a rank whose debugger quit for lack of a terminal, to say how to debug instead."""
    return replace(
        fault,
        summary="reached a breakpoint, but has no terminal. To debug, run the task with FLYTE_DISTRIBUTED_LOCAL=1x1, "
        "which makes it one rank in your own process.",
        exception=None,
        restartable=False,
    )


def of_shrunk_run(fault: Fault, shrinking: str) -> Fault:
    """Adds advice to a fault if the user's code has a hard-coded world size that a scaled-down local run lacks.

    The fault is also marked as not restartable, since a restart would fail in the same way.
    """
    if not (shrinking and re.search(r"world.size|num_nodes|`devices=", fault.summary, re.IGNORECASE)):
        return fault
    advice = f"{shrinking} Or take the sizes from the context's nnodes and local_world_size."
    return replace(fault, advice=advice, restartable=False)


def of_bug(error: BaseException) -> Fault:
    """Returns the fault for an exception in the plugin's own code, which asks the user to report a bug."""
    summary = (
        f"flytekitplugins-distributed has failed with {type(error).__name__}: {text_of(error)}. This is a bug in the "
        "plugin and not in the task. Please report it with this traceback."
    )
    detail = shorten("".join(traceback.format_exception(error)).rstrip())
    return Fault(kind=Kind.INTERNAL, summary=summary, detail=detail)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_retryable(error: BaseException) -> bool:
    if members := members_of(error):
        return all(map(_is_retryable, members))
    is_ours = isinstance(error, DistributedError) and error.retryable
    return is_ours or "FlyteRecoverableException" in class_names(error)


def _recognise(error: BaseException) -> KnownError | None:
    # An exception group counts as caused by another rank's failure only if every exception in it does.
    if members := members_of(error):
        return _recognise(min(members, key=_is_peer_error))
    names = class_names(error)
    return _FROM_THE_BARRIER if "PeerError" in names else frameworks.recognise(names, text_of(error))


def _is_peer_error(error: BaseException) -> bool:
    return (known := _recognise(error)) is not None and known.blame is Blame.PEER


def _with_reason(abort: Fault, last_lines: str) -> Fault:
    shown = "\n".join(last_lines.splitlines()[-_LINES_SHOWN:])
    abort = replace(abort, detail=f"Its last lines:\n{shown}\n{abort.detail}".strip())
    # Use the last abort reason in the output. The rank may have printed an earlier error, and recovered from it.
    if not (starts := list(_REASON.finditer(last_lines))):
        return abort
    reason = last_lines[starts[-1].end() :]
    first_line = re.sub(r"^(\[[^]]*\] )+", "", reason.partition("\n")[0])
    abort = replace(abort, summary=f"was killed by SIGABRT: {first_line}")
    return as_known(abort, frameworks.recognise({"RuntimeError"}, reason))
