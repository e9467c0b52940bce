"""Converts an exception to JSON of a bounded size, and back, without unpickling or importing anything."""

import json
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tblib import Traceback

from .stacks import Frame, users_part

_MOST_TEXT = 4000
#: How many members of an exception group are kept. Each nested level keeps half as many, but at least one.
_MOST_MEMBERS = 16
_MOST_DEPTH = 8
_LEFT_OUT = object()


class _Verbatim(str):
    """A string whose repr is its text. ``KeyError`` prints the repr of its argument, which would escape newlines."""

    def __repr__(self) -> str:
        return str(self)


def record(error: BaseException, depth: int = 0) -> dict[str, Any]:
    text, members = text_of(error), members_of(error)[: max(1, _MOST_MEMBERS >> depth)]
    args = [getattr(error, "message", "")[:_MOST_TEXT]] if members else list(error.args)
    attributes = {name: _as_json(value, _LEFT_OUT) for name, value in _attributes(error)}
    return {
        # The module and name of the exception's class and of each base class, nearest first.
        "classes": [[each.__module__.replace("__mp_main__", "__main__"), each.__qualname__] for each in _bases(error)],
        "text": text,
        "args": _as_json(args, [text]),
        "members": [record(each, depth + 1) for each in members if depth < _MOST_DEPTH],
        "attributes": {name: value for name, value in attributes.items() if value is not _LEFT_OUT},
        "code": str(code) if isinstance(code := getattr(error, "error_code", None), str) else None,
        "frames": frames_of(error),
        "chained": bool(error.__cause__ or error.__context__),
    }


def rebuild(recorded: Mapping[str, Any]) -> Exception | None:
    """Rebuilds a recorded exception as its own class, or the nearest base class that this process has imported.

    Returns ``None`` if only the base class ``Exception`` is left.
    """
    for module, name in recorded["classes"]:
        kind: Any = sys.modules.get(module)
        for part in name.split("."):
            kind = getattr(kind, "__dict__", {}).get(part)
        if kind is Exception and len(recorded["classes"]) > 1:
            break
        if isinstance(kind, type) and issubclass(kind, Exception) and (error := _construct(kind, recorded)) is not None:
            return error.with_traceback(_traceback(recorded["frames"]))
    return None


def text_of(error: BaseException) -> str:
    try:
        return str(error)[:_MOST_TEXT]
    except Exception:
        return "<str() failed>"


def frames_of(error: BaseException) -> list[Frame]:
    walked = traceback.walk_tb(error.__traceback__)
    return users_part([(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked])


def class_names(error: BaseException) -> set[str]:
    return {base.__name__ for base in type(error).__mro__}


def members_of(error: BaseException) -> Sequence[BaseException]:
    """Returns the members of an exception group. Groups are matched by name, since Python 3.10 needs a backport."""
    return getattr(error, "exceptions", ()) if "BaseExceptionGroup" in class_names(error) else ()


def _bases(error: BaseException) -> list[type]:
    return [each for each in type(error).__mro__ if issubclass(each, BaseException)][:-1] or [BaseException]


def _construct(kind: type[Exception], recorded: Mapping[str, Any]) -> Exception | None:
    """Creates an exception of class ``kind`` from its record, or returns ``None`` if the message would be lost.

    The class's own ``__init__`` is skipped, because its parameters need not match the exception's ``args``.
    """
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    text = recorded["text"]
    members = [rebuild(each) or Exception(f"{each['classes'][0][1]}: {each['text']}") for each in recorded["members"]]
    for args in [[*recorded["args"], members]] if members else [recorded["args"], [text], [_Verbatim(text)]]:
        with suppress(Exception):
            error: Exception = builtin.__new__(kind, *args)
            builtin.__init__(error, *args)
            for name, value in recorded["attributes"].items():
                setattr(error, name, value)
            is_quoted = isinstance(error, KeyError) and str(error) != text
            if members or (text in str(error) and not is_quoted):
                return error
    return None


def _traceback(frames: list[list[Any]]) -> Any:
    nested = None
    for file, line, function in reversed(frames):
        frame = {"f_globals": {}, "f_lineno": line, "f_code": {"co_filename": file, "co_name": function}}
        nested = {"tb_frame": frame, "tb_lineno": line, "tb_next": nested}
    return nested and Traceback.from_dict(nested).as_traceback()


def _attributes(error: BaseException) -> Iterator[tuple[str, object]]:
    yield from vars(error).items()
    for name in ("filename", "filename2", "name", "path"):
        # Built-in exceptions keep attributes such as `filename` outside their args and their __dict__.
        if hasattr(type(error), name) and not isinstance(getattr(type(error), name), property):
            value = getattr(error, name, None)
            if value is not None:
                yield name, value


def _as_json(value: object, default: object) -> Any:
    """Returns a copy of ``value`` made of plain JSON types, or ``default`` if it is too large or is not JSON data."""
    try:
        return json.loads(text) if len(text := json.dumps(value)) <= 16 * _MOST_TEXT else default
    except (TypeError, ValueError, RecursionError):
        return default
