"""Keeps a bug in the status line or the deck from failing the job."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..log import logger

T = TypeVar("T")


def guarded(display: T) -> T:
    """Returns a proxy for ``display`` whose methods never raise. The first exception is logged as a warning."""
    return cast(T, _Guarded(display))


class _Guarded:
    """A proxy that forwards method calls to an object, and swallows their exceptions after one warning."""

    def __init__(self, display: object) -> None:
        self._display, self._warning = display, DisplayWarning()

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: self._warning.around(getattr(self._display, name), *arguments)


class DisplayWarning:
    """Catches exceptions from code that only displays the job, so that they never fail it, and warns of the first."""

    def __init__(self) -> None:
        self._was_given = False

    def around(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls the function and returns its result, or ``None`` if it raises."""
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
