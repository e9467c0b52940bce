"""Validation of the numbers and durations in the config classes."""

import math
from datetime import timedelta

Duration = float | timedelta


def seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else float(duration)


def is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def check_int(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")


def check_duration(name: str, value: object, *, allow_zero: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float | timedelta):
        raise ValueError(f"{name} must be a number of seconds or a datetime.timedelta, got {value!r}.")
    length = seconds(value)
    if not math.isfinite(length) or length < 0 or (length == 0 and not allow_zero):
        raise ValueError(f"{name} must be {'zero or more' if allow_zero else 'above zero'} and finite, got {value!r}.")
