"""Validation of the numbers and durations that users pass."""

import math
import operator
from contextlib import suppress
from datetime import timedelta
from typing import Any

Duration = float | timedelta


def seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else float(duration)


def is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def check_int(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")


def whole_number(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """Returns an argument as an ``int``. Unlike a config's field, it may also be NumPy's integer or a tensor."""
    with suppress(TypeError):
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= most:
            return number
    limit = f" to {most}" if most < math.inf else ""
    raise ValueError(f"{name} must be a whole number from {least}{limit}, got {value!r:.80}.")


def checked_interval(name: str, every: object) -> int | timedelta | None:
    """Returns an interval between saves, which is a count or a duration."""
    if every is None or (isinstance(every, timedelta) and every > timedelta()):
        return every
    try:
        return whole_number(name, every, 1)
    except ValueError:
        raise ValueError(
            f"{name} is a whole number of steps from 1, a datetime.timedelta above zero, or None to let the plugin "
            f"choose, got {every!r:.80}."
        ) from None


def check_duration(name: str, value: object, *, allow_zero: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float | timedelta):
        raise ValueError(f"{name} must be a number of seconds or a datetime.timedelta, got {value!r}.")
    length = seconds(value)
    if not math.isfinite(length) or length < 0 or (length == 0 and not allow_zero):
        raise ValueError(f"{name} must be {'zero or more' if allow_zero else 'above zero'} and finite, got {value!r}.")
