"""Sets a rank's SIGTERM handler, so that the signal does not kill the rank and it has time to save a checkpoint."""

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
    """Returns whether this process is running a rank's work, or was forked from a process that is."""
    return _depth > 0


@contextmanager
def surviving_sigterm(wakeup_fd: int) -> Iterator[None]:
    """Keeps SIGTERM from killing the rank in the block. The signal runs any user handler and wakes ``wakeup_fd``."""
    global _depth
    _depth += 1
    try:
        if not signals.is_main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, signals.users_handler() or _keep_going)
        earlier_fd = signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)
        try:
            if signals.take_pending():  # SIGTERM reached this process just before it became a rank.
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
    """Lets SIGTERM kill this rank, for scripts that may never call ``should_stop()`` and so would not save.

    Returns a function that makes the rank survive SIGTERM again, unless the script has since set its own handler.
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
