"""Framework-neutral records of a rank's recent collectives, for diagnosing hangs and stragglers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

#: For each process group, the sequence number of each recent collective and when the rank entered it, by its host's
#: clock.
Arrivals = dict[str, list[tuple[int, float]]]


@dataclass(frozen=True, kw_only=True)
class Collective:
    """One call of a collective by one rank."""

    #: The collective's sequence number in its process group. All members must make the same call at the same number.
    number: int
    operation: str
    #: The input's size for display, such as "1,024 x Float". It is empty if no tensor is passed.
    size: str = ""
    #: A text that is equal on all ranks whose calls of the collective are compatible. It is empty if unknown.
    signature: str = ""
    #: The file and line at which the user's code called the collective, if known.
    line: str = ""
    #: Whether the collective has not finished yet.
    is_open: bool = False
    #: Whether the user's function is blocked on the collective, and has not left it running asynchronously.
    is_awaited: bool = False
    #: Whether the user's function has queued the collective on a GPU, so that the rank cannot exit until it ends.
    holds_device: bool = False


@dataclass(frozen=True, kw_only=True)
class GroupRecord:
    """One rank's recent collectives in one process group."""

    #: The process group's name for display, such as "the default group".
    title: str
    #: The ranks in the process group, or ``None`` if it has all ranks. If the group has no unfinished collective, the
    #: ranks are not needed and the list is left empty.
    members: Sequence[int] | None
    last_number: int
    #: A few collectives around the oldest unfinished one, or the last few if all have finished.
    collectives: Sequence[Collective]


@dataclass(frozen=True)
class CollectiveRecord:
    """A snapshot of one rank's recent collectives. The coordinator compares all ranks' snapshots to find deadlocks."""

    #: The record of each process group, under a name that is the same on all of the group's ranks.
    groups: Mapping[str, GroupRecord]
    #: False once the recorder has dropped old collectives, so that the rank may have used a group that is not listed.
    is_complete: bool
    #: Whether a background thread of the rank is running code that may still call a collective.
    has_users_thread: bool = False

    @property
    def has_open(self) -> bool:
        return any(each.is_open for group in self.groups.values() for each in group.collectives)


class Recorder:
    """Reads a framework's record of a rank's collectives, from any thread. This base class records nothing."""

    #: A warning for the user, once a read has failed.
    problem: str | None = None

    def counters(self) -> object:
        """Returns a value that is cheap to read, and changes whenever a collective begins or ends."""
        return None

    def may_have_open(self) -> bool:
        return False

    def read(self, *, has_failed: bool = False) -> CollectiveRecord | None:
        """Returns a snapshot of the rank's recent collectives, or ``None`` if there is no record.

        The framework records a collective that failed as finished. Pass ``has_failed`` after the rank has failed, so
        that its last collective is reported as unfinished.
        """
        return None

    def arrivals(self) -> Arrivals:
        return {}
