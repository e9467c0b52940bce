"""Finds the call of ``should_stop()`` or ``should_save()`` at which all ranks stop, or save.

A rank that has heard of a stop or a save answers with its count of calls, and blocks in its next call until the agreed
call is announced. So no rank gets past the highest count, and every rank can still act at the call after that.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass, field

from ...limits import LIMITS
from ..protocol import messages as m


@dataclass
class _Poll:
    """The ranks' counts of their calls, as far as they have answered."""

    number: int
    counts: dict[int, int] = field(default_factory=dict)

    def agreed_call(self, world_size: int, failed_ranks: Set[int]) -> int | None:
        if len(self.counts) + len(failed_ranks) < world_size:
            return None  # This cheap check saves a large job from computing a set union at every message.
        if len(self.counts.keys() | failed_ranks) < world_size:
            return None
        return max(self.counts.values(), default=0) + 1


class Agreements:
    """Runs one round's agreements: on its stop, and on one save at a time. ``send`` reaches all ranks."""

    def __init__(self, send: Callable[[m.RankOrder], None]) -> None:
        self._send = send
        self._stop: _Poll | None = None
        self._save: _Poll | None = None
        self._polls = self._turn = 0
        self._began, self._timeout = 0.0, LIMITS.save_agreement

    def propose_stop(self) -> None:
        self._stop = _Poll(m.STOP_POLL)
        self._send(m.Stop())

    def propose_save(self, turn: int, now: float) -> None:
        if self._save:
            self._send(m.SaveAt(None))
        self._polls += 1
        self._save, self._turn, self._began = _Poll(self._polls), turn, now
        self._send(m.SaveDue(self._polls, turn))

    def hear(self, rank: int, answer: m.Calls) -> None:
        for poll in (self._stop, self._save):
            if poll and poll.number == answer.poll:
                poll.counts[rank] = answer.count

    def advance(self, world_size: int, failed_ranks: Set[int], now: float) -> None:
        if self._stop and (call := self._stop.agreed_call(world_size, failed_ranks)):
            self._send(m.StopAt(call))
            self._stop = None
        if self._save and (call := self._save.agreed_call(world_size, failed_ranks)):
            self._send(m.SaveAt(call))
            self._save, self._timeout = None, LIMITS.save_agreement
        elif self._save and now - self._began > self._timeout:
            # A rank cannot answer while native code holds its GIL, and that code may be waiting for a rank that this
            # poll has blocked. Beginning again lets the blocked ranks go on for one call.
            self._timeout *= 2
            self.propose_save(self._turn, now)
