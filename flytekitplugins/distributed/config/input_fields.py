"""Checks and fills in the placeholders ``{inputs}`` and ``{inputs.NAME}`` in ``checkpoint_dir``."""

import hashlib
import re
from collections.abc import Callable, Mapping
from urllib.parse import quote

from .distributed import Distributed

_FIELD = re.compile(r"\{inputs(?:\.([^{}]*))?\}")
#: The most characters for one placeholder's value. A folder name has at most 255 bytes, and may hold several values.
_LONGEST_PART = 100


def fields_in(template: str) -> list[str | None]:
    """Returns the input name of each ``{inputs.NAME}`` in the template, and ``None`` for each ``{inputs}``."""
    return [match[1] for match in _FIELD.finditer(template)]


def fill(template: str, text_of: Callable[[str | None], str]) -> str:
    return _FIELD.sub(lambda match: _as_path_part(text_of(match[1])), template)


def _as_path_part(text: str) -> str:
    """Encodes text as one path component. Different texts stay different, and none becomes ``.``, ``..`` or empty."""
    part = quote(text, safe="", errors="surrogatepass").replace("~", "%7E")
    if not part.strip("."):
        return part.replace(".", "%2E") or "%"
    if len(part) > _LONGEST_PART:
        return f"{part[: _LONGEST_PART - 33]}+{hashlib.sha256(part.encode()).hexdigest()[:32]}"
    return part


def check_fields(config: Distributed, task: str, is_usable: Mapping[str, bool]) -> None:
    """Raises ``ValueError`` if ``inputs_may_change`` or ``checkpoint_dir`` names an input that the task lacks.

    ``is_usable`` says for each of the task's inputs whether its type may be used in ``checkpoint_dir``.
    """
    changeable, template = config.inputs_may_change, config.checkpoint_dir
    for unknown in () if isinstance(changeable, bool) else sorted({*changeable} - {*is_usable}):
        raise ValueError(
            f"inputs_may_change names {unknown!r}, which is no input of {task}. "
            f"It has {', '.join(is_usable) or 'none'}."
        )
    usable = [name for name in is_usable if is_usable[name]]
    for name in fields_in(str(template)):
        if name is not None and name not in usable:
            fault = "is no number, string, bool or enum" if name in is_usable else f"is no input of {task}"
            choices = ", ".join([*(f"{{inputs.{each}}}" for each in usable), "{inputs} for a hash of all inputs"])
            raise ValueError(f"checkpoint_dir={template!r} names {name!r}, which {fault}. Use {choices}.")
