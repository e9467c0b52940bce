"""The classes that describe a framework's known errors: how to recognize each, whom to blame, and what to advise."""

import re
from collections.abc import Set
from dataclasses import dataclass
from enum import Enum, auto


class Blame(Enum):
    """Which rank is at fault for an error."""

    #: The rank that raised the error is at fault. This is assumed for every error that is not recognized.
    OWN = auto()
    #: Another rank is at fault: it did not enter a collective in time, or has closed its connection.
    PEER = auto()
    #: The ranks made mismatched calls of a collective, and the rank that noticed may not be the one at fault.
    MISMATCH = auto()


@dataclass(frozen=True)
class KnownError:
    """Describes a framework error that a rank raises, or that native code prints before it aborts the rank."""

    #: A regular expression to search for in the error's text. It ignores case, and ``.`` matches line ends.
    pattern: str
    blame: Blame
    advice: str = ""
    #: Whether a retry may succeed although the rank itself is at fault, as after a hardware failure.
    retryable: bool = False
    #: The names of the exception classes that can match. An abort in native code counts as a ``RuntimeError``.
    classes: tuple[str, ...] = ("RuntimeError",)

    def matches(self, class_names: Set[str], text: str) -> bool:
        return not class_names.isdisjoint(self.classes) and bool(re.search(self.pattern, text, re.I | re.DOTALL))
