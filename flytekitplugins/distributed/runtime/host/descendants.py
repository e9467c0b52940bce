"""Helpers with which a process adopts, reaps and kills all its descendants, so that none outlives it."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

import psutil

from ...limits import LIMITS

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Makes this process the parent of its orphaned descendants, including daemons. It works only on Linux."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_descendants(spare: Collection[int] = ()) -> None:
    """Kills all descendants of this process, except the children in ``spare`` and their descendants."""
    deadline = time.monotonic() + LIMITS.kill
    while _has_children() and time.monotonic() < deadline:
        children = [child for child in psutil.Process().children() if child.pid not in spare]
        if spare and not children:
            return
        for child in children:
            with suppress(psutil.Error):
                for process in [child, *child.children(recursive=True)]:
                    process.kill()
        time.sleep(0.005)


def watch_signals(*numbers: int) -> tuple[int, int]:
    """Makes the signals do nothing but write their number to a pipe. Returns the pipe's read and write ends."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return signals, wakeup


def reap() -> Iterator[tuple[int, int]]:
    """Yields the pid and exit code of each child that has ended. A negative code means that a signal killed it."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
