"""An exception as JSON, and back. Nothing is unpickled and nothing is imported on the way."""

import json
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from tblib import Traceback

from .. import frameworks
from ..errors import DistributedError
from .faults import Fault, Kind, left
from .stacks import users_part

_MOST_TEXT = 4000


def capture(error: BaseException) -> Fault:
    """Describe what a rank raised."""
    frames = users_part(
        [
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
    )
    shown = traceback.TracebackException.from_exception(error)
    del shown.stack[: len(shown.stack) - len(frames)]
    detail = "".join(shown.format()).rstrip()
    *later, first = _chain(error)
    if later and _is_peer_error(error) and not _is_peer_error(first):
        return capture(first)  # A `finally` block went into a collective that the peers had no reason to join.
    if isinstance(error, SystemExit):
        code = error.code or 0
        exit_code = code if isinstance(code, int) and 0 < code < 256 else 1
        return Fault(kind=Kind.RAISED, summary=left(repr(code)[:_MOST_TEXT]), detail=detail, exit_code=exit_code)

    kind, text = type(error), _text(error)[:_MOST_TEXT]
    recoverable = "FlyteRecoverableException" in _class_names(error)
    from_peer = any(map(_is_peer_error, _chain(error)))
    return Fault(
        kind=Kind.COLLECTIVE if from_peer else Kind.RAISED,
        summary=f"raised {kind.__name__}: {text}" if text else f"raised {kind.__name__}",
        detail=detail,
        retryable=recoverable or from_peer or (isinstance(error, DistributedError) and error.retryable),
        exception={
            "module": "__main__" if kind.__module__ == "__mp_main__" else kind.__module__,
            "name": kind.__qualname__,
            "text": text,
            "args": list(error.args) if _is_plain(error.args) else [text],
            "attributes": {name: value for name, value in _attributes(error) if _is_plain(value)},
            "code": code_ if isinstance(code_ := getattr(error, "error_code", None), str) else None,
            "frames": frames,
            "chained": bool(error.__cause__ or error.__context__),
        },
    )


def of_bug(error: BaseException) -> Fault:
    """Describe an exception that has escaped the plugin's own code."""
    summary = (
        f"flytekitplugins-distributed has failed with {type(error).__name__}: {_text(error)[:_MOST_TEXT]}. This is a "
        "bug in the plugin and not in the task. Please report it with this traceback."
    )
    return Fault(kind=Kind.INTERNAL, summary=summary, detail="".join(traceback.format_exception(error)).rstrip())


def rebuild(exception: Mapping[str, Any]) -> Exception | None:
    """The exception again, or ``None`` if this process has not imported its class or it no longer says the same."""
    kind: Any = sys.modules.get(exception["module"])
    for part in exception["name"].split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        return None
    # The class's own constructor is not run: its parameters need not match the arguments that it stored.
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    for args in (exception["args"], [exception["text"]]):
        try:
            error: Exception = builtin.__new__(kind, *args)
            builtin.__init__(error, *args)
            for name, value in exception["attributes"].items():
                setattr(error, name, value)
            if exception["text"] in str(error):
                return error.with_traceback(_traceback(exception["frames"]))
        except Exception:
            continue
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
        # Built-in exceptions keep these outside their arguments and their __dict__.
        if hasattr(type(error), name) and not isinstance(getattr(type(error), name), property):
            value = getattr(error, name, None)
            if value is not None:
                yield name, value


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<str() failed>"


def _is_plain(value: object) -> bool:
    try:
        return len(json.dumps(value)) <= 16 * _MOST_TEXT
    except (TypeError, ValueError, RecursionError):
        return False


def _class_names(error: BaseException) -> set[str]:
    return {base.__name__ for base in type(error).__mro__}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_peer_error(error: BaseException) -> bool:
    names = _class_names(error)
    return "PeerError" in names or frameworks.is_peer_error(names, _text(error)[:_MOST_TEXT])
