"""Retries failed calls to a file store, and turns the failures that remain into errors for the user."""

import errno
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import tenacity

from ..errors import DistributedError
from ..log import logger

T = TypeVar("T")

_LONGEST_PAUSE_SECONDS = 5
#: These errors are believed the second time. A network file system can report a file as missing once and find it the
#: next time, and a refused request is repeated with credentials that have been read again.
_TRIED_TWICE = (FileNotFoundError, PermissionError)
#: The words with which the clouds reject the credentials themselves, rather than what these may do.
BAD_CREDENTIALS = re.compile(
    "ExpiredToken|InvalidToken|TokenRefreshRequired|InvalidAccessKeyId|InvalidSecurity|SignatureDoesNotMatch"
    "|RequestTimeTooSkewed|AuthenticationRequired|failed to authenticate|InvalidAuthenticationInfo"
)

_LASTING_NUMBERS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP}
_LASTING_CLASSES = (
    *(PermissionError, FileExistsError, IsADirectoryError, NotADirectoryError),
    # These errors mean that the file system does not support the operation, an argument or a file name.
    *(NotImplementedError, TypeError, UnicodeEncodeError),
)


@dataclass(frozen=True)
class Clock:
    """The time source for retries and waits. Its readings are never stored or compared between hosts."""

    now: Callable[[], float] = time.monotonic
    sleep: Callable[[float], object] = time.sleep


def is_lasting(error: BaseException) -> bool:
    """Returns whether retrying is pointless, because the error is about permissions, disk space or a wrong path."""
    if isinstance(error, DistributedError):
        return not error.retryable
    if BAD_CREDENTIALS.search(f"{error} {error.__cause__}"):
        return False
    return (
        isinstance(error, (*_LASTING_CLASSES, FileNotFoundError))
        or getattr(error, "errno", None) in _LASTING_NUMBERS
        # flytekit moves a task's inputs with adlfs and gcsfs, which do not turn "access denied" into PermissionError.
        or getattr(error, "status_code", None) in (401, 403)
        or (isinstance(error, OSError) and str(error).startswith("Forbidden:"))
    )


def retrying(call: Callable[[], T], uri: str, clock: Clock, timeout: float) -> T:
    """Retries ``call`` until it succeeds, fails permanently, or has been failing for ``timeout`` seconds."""
    failures: list[BaseException] = []
    deadline = 0.0

    def gives_up(state: tenacity.RetryCallState) -> bool:
        nonlocal deadline
        error = _failure(state)
        if not failures:
            deadline = clock.now() + timeout
        failures.append(error)
        if is_tried_twice(error):
            return sum(type(each) is type(error) for each in failures) >= 2
        if is_lasting(error) or clock.now() >= deadline:
            return True
        if len(failures) == 1:
            logger.warning("The store failed at %s (%s). Trying again for up to %g s.", uri, _name(error), timeout)
        return False

    def is_tried_twice(error: BaseException) -> bool:
        return isinstance(error, _TRIED_TWICE) and is_lasting(error)

    def pause(state: tenacity.RetryCallState) -> float:
        return 0 if is_tried_twice(_failure(state)) else backoff(state)

    # Jitter keeps the hosts of a large job from retrying against a throttled store all at once.
    backoff = tenacity.wait_random_exponential(multiplier=0.2, max=_LONGEST_PAUSE_SECONDS, min=0.1)
    return tenacity.Retrying(stop=gives_up, wait=pause, sleep=clock.sleep, reraise=True)(call)  # type: ignore[arg-type]


@contextmanager
def storage_errors(doing: str, *, checkpoints: bool = True) -> Iterator[None]:
    """Turns an exception in the block into a ``DistributedError``, which is retryable unless the cause is permanent."""
    try:
        yield
    except DistributedError:
        raise
    except Exception as error:
        lasting = is_lasting(error)
        advice = "Check the path, the space and the permissions there." if lasting else "Another attempt may succeed."
        if checkpoints:
            advice = f"Earlier checkpoints are untouched. {advice}"
            advice += " checkpoint_dir selects another place." if lasting else ""
        raise DistributedError(f"Could not {doing}: {_name(error)}. {advice}", retryable=not lasting) from error


def _failure(state: tenacity.RetryCallState) -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error


def _name(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".: ")
