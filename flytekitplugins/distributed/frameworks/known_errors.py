"""How a framework describes the errors that it is known to give."""

import re
from collections.abc import Set
from dataclasses import dataclass
from enum import Enum, auto


class Blame(Enum):
    """Whose fault an error shows."""

    #: The rank that has the error. An error that no framework knows is always that.
    OWN = auto()
    #: Another rank, which did not come in time or has closed its connection.
    PEER = auto()
    #: The ranks disagree about a collective, and the one that notices need not be the one that is wrong.
    MISMATCH = auto()


@dataclass(frozen=True)
class KnownError:
    """One error of a framework, as a rank raises it or as native code prints it before it aborts the rank."""

    #: A regular expression, searched for in the error's text without regard to case or line ends.
    pattern: str
    blame: Blame
    advice: str = ""
    #: For a rank's own error, whether it may well not happen on other hosts.
    retryable: bool = False
    #: The error is an instance of one of these classes. Native code that aborts counts as a ``RuntimeError``.
    classes: tuple[str, ...] = ("RuntimeError",)

    def matches(self, class_names: Set[str], text: str) -> bool:
        return not class_names.isdisjoint(self.classes) and bool(re.search(self.pattern, text, re.I | re.DOTALL))
