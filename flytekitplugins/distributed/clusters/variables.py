"""Reads and validates environment variables. An empty variable counts as unset, and errors quote the bad value."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..errors import ClusterError

Env = Mapping[str, str]


def text(env: Env, *names: str) -> str | None:
    """Returns the stripped value of the first variable in ``names`` that is set, or ``None``."""
    return next((value for name in names if (value := env.get(name, "").strip())), None)


def number(env: Env, *names: str) -> int | None:
    """Returns the first variable in ``names`` that is set, as a whole number, or ``None``."""
    for name in names:
        if value := text(env, name):
            if not re.fullmatch(r"[0-9]{1,18}", value):
                raise ClusterError(f"{name} must be a whole number, but it is {excerpt(value)}. Correct or unset it.")
            return int(value)
    return None


def position(env: Env, index_name: str, count_name: str) -> tuple[int, int] | None:
    """Returns (index, count) from two variables such as RANK and WORLD_SIZE, or ``None`` unless both are set."""
    if not (text(env, index_name) and text(env, count_name)):
        return None
    index, count = number(env, index_name) or 0, number(env, count_name) or 0
    if index >= count:
        raise ClusterError(
            f"{index_name}={index} must be less than {count_name}={count}. Correct them, or unset them if they are "
            "left over from another job."
        )
    return index, count


def json_object(env: Env, name: str) -> dict[str, Any]:
    """Returns the JSON object in a variable, or an empty dict if the variable is unset."""
    raw = text(env, name) or "{}"
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ClusterError(f"{name} is not valid JSON ({error}): {excerpt(raw)}. Correct or unset it.") from None
    if not isinstance(value, dict):
        raise ClusterError(f"{name} must be a JSON object, but it is {excerpt(raw)}. Correct or unset it.")
    return value


def port(env: Env, *names: str) -> int | None:
    for name in names:
        if (value := number(env, name)) is not None:
            if not 0 < value < 65536:
                raise ClusterError(f"{name} must be a port from 1 to 65535, but it is {value}. Correct or unset it.")
            return value
    return None


def endpoint(value: object, source: str) -> tuple[str, int | None]:
    """Splits ``host``, ``host:port`` or ``[IPv6]:port`` into the host and the port, which may be ``None``."""
    pattern = r"(?:\[([^\s\[\]]+)\]|([^\s:\[\]]+))(?::([0-9]{1,5}))?"
    match = re.fullmatch(pattern, value.strip()) if isinstance(value, str) else None
    if not match or (match[3] and not 0 < int(match[3]) < 65536):
        raise ClusterError(
            f"{source} holds {excerpt(value)} where an address belongs. "
            "Write it as HOST, HOST:PORT or [IPV6]:PORT, with a port from 1 to 65535."
        )
    return match[1] or match[2], int(match[3]) if match[3] else None


def quoted(env: Env, *names: str) -> tuple[str, ...]:
    """Returns ``NAME=value`` for each of the variables that is set, to show the user what detection went by."""
    return tuple(f"{name}={_shorten(' '.join(value.split()))}" for name in names if (value := text(env, name)))


def excerpt(value: object) -> str:
    return _shorten(repr(value))


def _shorten(value: str) -> str:
    return value if len(value) <= 200 else f"{value[:200]}..."
