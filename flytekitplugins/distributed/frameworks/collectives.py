"""What a framework has recorded of a rank's collectives, in a form that is the same for any framework."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

#: By group, the number of each recent collective and the time at which the rank entered it, by its host's clock.
Arrivals = dict[str, list[tuple[int, float]]]


@dataclass(frozen=True, kw_only=True)
class Collective:
    """One call of a collective by one rank."""

    #: The members of a group must call the same collectives in the same order, and each of them counts its calls.
    number: int
    operation: str
    #: For a reader, such as "1,024 x Float". It is empty if no tensor is passed.
    size: str = ""
    #: Equal on all members if their calls fit together. It is empty if that cannot be told.
    signature: str = ""
    #: The file and line of the user's call, if they are known.
    line: str = ""
    #: Whether it has yet to finish.
    is_open: bool = False
    #: Whether the user's function is seen to wait for it. It may also have left it running, or to another thread.
    is_awaited: bool = False
    #: Whether the function has queued it on a GPU. The rank cannot exit without it, wherever the function is now.
    holds_device: bool = False


@dataclass(frozen=True, kw_only=True)
class GroupRecord:
    """One rank's recent calls in one process group."""

    #: For a reader, such as "the default group".
    title: str
    #: ``None`` stands for all ranks. They are known only if one of the collectives is open.
    members: Sequence[int] | None
    last_number: int
    #: A few around the oldest open one, or else the last few.
    collectives: Sequence[Collective]


@dataclass(frozen=True)
class CollectiveRecord:
    """One rank's recent collectives at one moment. A rank makes it, and the coordinator compares it with the others."""

    #: By a name that is the same on all members.
    groups: Mapping[str, GroupRecord]
    #: False once old calls have been forgotten, so that the rank may have used a group that is not listed.
    is_complete: bool
    #: Whether another thread than the function's is running code that may yet call a collective.
    has_users_thread: bool = False

    @property
    def has_open(self) -> bool:
        return any(each.is_open for group in self.groups.values() for each in group.collectives)


class Recorder:
    """Reads a framework's record in a rank, on any thread. This base class stands for a framework that keeps none."""

    def counters(self) -> object:
        """A value that is cheap to read, and changes whenever a collective begins or ends."""
        return None

    def may_have_open(self) -> bool:
        return False

    def read(self, *, has_failed: bool = False) -> CollectiveRecord | None:
        """A collective that fails counts as finished. With ``has_failed``, the last one is given as open."""
        return None

    def arrivals(self) -> Arrivals:
        return {}
