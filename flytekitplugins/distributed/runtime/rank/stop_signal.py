"""The one place that sets a rank's handler for SIGTERM. The signal does not end a rank, which has time to save."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from ... import signals

_depth = 0
_forking = threading.local()


def inside_rank() -> bool:
    """Whether this process is doing a rank's work, or was forked from one that is."""
    return _depth > 0


@contextmanager
def surviving_sigterm(wakeup_fd: int) -> Iterator[None]:
    """In the block the signal runs the user's handler, if there is one, and writes its number to ``wakeup_fd``."""
    global _depth
    _depth += 1
    try:
        if not signals.is_main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, signals.users_handler() or _keep_going)
        earlier_fd = signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)
        try:
            if signals.take_pending():  # It came to this process just before it became a rank.
                signal.raise_signal(signal.SIGTERM)
            yield
        finally:
            signal.set_wakeup_fd(earlier_fd)
            signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)
    finally:
        _depth -= 1


def has_users_handler(number: int = signal.SIGTERM) -> bool:
    handler = signal.getsignal(number)
    return callable(handler) and handler not in (_keep_going, signal.default_int_handler)


def end_on_sigterm() -> Callable[[], None]:
    """For work that may never ask ``should_stop()``, so that there is no save to wait for. Returns the way to undo it.

    A handler that the work has set in the meantime stays.
    """
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    pid = os.getpid()

    def survive() -> None:
        if os.getpid() == pid and signals.is_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _keep_going)

    return survive


def _keep_going(number: int, frame: FrameType | None) -> None:
    pass


# A pool or a DataLoader ends its workers with SIGTERM, which must end them and must not stop the job. So a forked child
# drops the rank's handler, and the signal is blocked until it has done so.
def _block_signal() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if inside_rank() else None


def _unblock_signal() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _drop_handler() -> None:
    if inside_rank():
        with suppress(ValueError):
            signal.set_wakeup_fd(-1)
            if signal.getsignal(signal.SIGTERM) is _keep_going:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _unblock_signal()


os.register_at_fork(before=_block_signal, after_in_parent=_unblock_signal, after_in_child=_drop_handler)
