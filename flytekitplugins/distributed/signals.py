"""Sets the signal handlers of the task process. A rank's handlers are in ``runtime/rank/stop_signal.py``.

Python lets only the main thread set a handler, so on any other thread these functions set none.

Python also runs handlers only on the main thread. If the kernel delivers a signal to another thread while the main
thread is blocked, the handler never runs. So long waits must use :func:`wait_for_any`, or wake every ``WAKE_SECONDS``.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], object]

#: The signals that are forwarded to the ranks for the user's code. Slurm, for example, sends one before a time limit.
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
WAKE_SECONDS = 0.25
#: The signal that wakes the main thread from a blocking call outside the plugin. Processes ignore SIGURG by default.
_WAKE_SIGNAL = signal.SIGURG

_is_pending = False
_listener: Callable[[], None] | None = None
#: The SIGTERM callbacks of the jobs that run on threads other than the main one.
_threads_listeners: list[Callable[[], None]] = []
#: The user's own SIGTERM handler, while one of this module's handlers replaces it.
_users: Handler | None = None


def exit_on_sigterm() -> None:
    """Makes SIGTERM end this process at once. A container's first process would otherwise ignore the signal.

    Use it while there is nothing to save. If jobs are running on other threads, SIGTERM stops those jobs instead, and
    stays pending.
    """
    _install(_exit)
    if is_main_thread() and signal.getsignal(_WAKE_SIGNAL) is signal.SIG_DFL:
        signal.signal(_WAKE_SIGNAL, _wake)


def defer_sigterm() -> None:
    """Makes SIGTERM stay pending instead of ending the process, until :func:`take_pending` or a job consumes it."""
    _install(_note)


def ignore_sigterm() -> None:
    """Ignores SIGTERM in a process that is about to exit.

    Python drops its signal handlers while it shuts down, so a late SIGTERM would change the exit code.
    """
    _install(signal.SIG_IGN)


@contextmanager
def deferring_sigterm() -> Iterator[None]:
    """Keeps SIGTERM from ending the process during the block, and then restores the earlier handler."""
    global _users
    if not is_main_thread() or (before := signal.getsignal(signal.SIGTERM)) is _note:
        yield
        return
    _install(_note)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)
        _users = None
        take_pending()


def forward_sigterm(listener: Callable[[], None]) -> None:
    """Makes SIGTERM call ``listener``, if this module's handler is installed. A pending SIGTERM calls it at once."""
    global _listener
    if is_main_thread():
        _listener = listener
        if take_pending():
            listener()


@contextmanager
def forwarding_sigterm(listener: Callable[[], None]) -> Iterator[None]:
    """Makes SIGTERM call ``listener`` during the block, if this module's SIGTERM handler is installed."""
    global _listener
    try:
        (forward_sigterm if is_main_thread() else _threads_listeners.append)(listener)
        yield
    finally:
        if is_main_thread():
            _listener = None
        else:
            _threads_listeners.remove(listener)


@contextmanager
def listening_for(numbers: Iterable[int], listener: Callable[[int], None]) -> Iterator[None]:
    """Makes the given signals call ``listener`` during the block, and then the user's own handler if there is one.

    A signal that is ignored, as SIGHUP is under ``nohup``, stays ignored.
    """
    found = {number: signal.getsignal(number) for number in numbers if is_main_thread()}
    before = {number: handler for number, handler in found.items() if handler not in (None, signal.SIG_IGN)}

    def handle(number: int, frame: FrameType | None) -> None:
        listener(number)
        if callable(users := before[number]) and users is not signal.default_int_handler:
            users(number, frame)

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def wait_for_any(*futures: Future[Any]) -> None:
    """Waits until one of the futures is done. It wakes the main thread regularly, so that signal handlers run."""
    while not wait(futures, WAKE_SECONDS, FIRST_COMPLETED).done:
        if not is_main_thread() and signal.getsignal(_WAKE_SIGNAL) is _wake and (main := threading.main_thread().ident):
            signal.pthread_kill(main, _WAKE_SIGNAL)


def take_pending(within: float = 0) -> bool:
    """Returns whether a deferred SIGTERM is pending, and clears it. Waits up to ``within`` seconds for one."""
    global _is_pending
    deadline = time.monotonic() + within
    while not _is_pending and time.monotonic() < deadline:
        time.sleep(0.01)
    was_pending, _is_pending = _is_pending, False
    return was_pending


def is_pending() -> bool:
    return _is_pending


def users_handler() -> Handler | None:
    """Returns the SIGTERM handler that the user's code has set, even if one of this module's has replaced it."""
    current = signal.getsignal(signal.SIGTERM)
    if current in (_exit, _note):
        return _users
    return current if callable(current) else None


def is_caught(number: int, pid: int | None = None) -> bool:
    """Returns whether a process, by default this one, has a handler for the signal.

    Handlers of other processes, and those set by native code, can be seen only on Linux.
    """
    with suppress(OSError):
        mask = Path(f"/proc/{pid or 'self'}/status").read_bytes().partition(b"\nSigCgt:")[2].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return pid is None and callable(signal.getsignal(number))


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _install(handler: Handler | signal.Handlers) -> None:
    global _users
    if is_main_thread():
        _users = users_handler()
        signal.signal(signal.SIGTERM, handler)


def _wake(number: int, frame: FrameType | None) -> None:
    pass


def _exit(number: int, frame: FrameType | None) -> None:
    global _is_pending
    if not _threads_listeners:
        os._exit(128 + number)
    _is_pending = True
    for listener in _threads_listeners.copy():
        listener()


def _note(number: int, frame: FrameType | None) -> None:
    global _is_pending
    if _listener:
        _listener()
    else:
        _is_pending = True


os.register_at_fork(after_in_child=_threads_listeners.clear)
