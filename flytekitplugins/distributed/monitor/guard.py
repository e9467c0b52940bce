"""Keeps a bug in the code that only displays a job from ending that job."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..log import logger

T = TypeVar("T")


def guarded(display: T) -> T:
    """Returns a proxy that passes every call on, and turns the first exception into a warning."""
    return cast(T, _Guarded(display))


class _Guarded:
    def __init__(self, display: object) -> None:
        self._display, self._warning = display, DisplayWarning()

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: self._warning.around(getattr(self._display, name), *arguments)


class DisplayWarning:
    """Says once, in a task process, that code which only shows the job has failed. That never ends the job."""

    def __init__(self) -> None:
        self._was_given = False

    def around(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Returns what the function returns, or ``None`` if it raises."""
        try:
            return function(*arguments)
        except Exception:
            if not self._was_given:
                self._was_given = True
                logger.warning(
                    "The status line and the deck may be incomplete, because of a bug in flytekitplugins-distributed. "
                    "The job goes on. Please report this:\n%s",
                    traceback.format_exc().rstrip(),
                )
            return None
