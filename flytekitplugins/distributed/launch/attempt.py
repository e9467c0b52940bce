"""The coordinator's view of one run of all ranks, from their start to their results or their one cause of failure."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..config import Distributed, grace_seconds, seconds
from ..diagnosis import stacks
from ..diagnosis.exceptions import capture
from ..diagnosis.faults import Fault, Kind, name_ranks, of_join_timeout, of_stop
from ..diagnosis.verdict import Verdict, decide, decide_with_stacks
from ..errors import DistributedError
from ..log import logger
from .job import Outcome
from .link import BATCH_SECONDS, RETURNED
from .observer import Observer, Progress
from .seating import Peer, table
from .wire import Message, encode

#: After the first fault, the time for a more telling one to come in from another host.
_SETTLE_SECONDS = 0.2
#: The same after a collective's error, whose cause may still be running its `finally` blocks.
_SETTLE_COLLECTIVE_SECONDS = 5
_STACKS_SECONDS = 3
#: With hang_timeout, the least time that a checkpoint may take.
_BUSY_SECONDS = 3600
QUIET_SECONDS = 600
_LAST_LINES = 10
_LAST_LINE_LENGTH = 300


@dataclass(frozen=True)
class _Rank:
    peer: Peer
    port: int
    world_size: int


class Attempt:
    """Takes messages and the time, and sends messages. The coordinator owns the sockets and the clock."""

    def __init__(
        self, number: int, config: Distributed, observer: Observer, broadcast: Callable[[bytes], None], now: float
    ) -> None:
        self.number = number
        self._config = config
        self._observer = observer
        self._broadcast = broadcast
        self._now = self._began = self._last_sign = now
        self._ranks: dict[int, _Rank] = {}
        self._hosts: list[str] = []
        self._meeting: dict[int, Message] = {}
        #: By number, the meetings that a rank has withdrawn from, and why.
        self._spoiled: dict[int, str] = {}
        self._results: dict[int, Any] = {}
        self._returned = False

        self._last_progress: float | None = None
        self._busy: set[int] = set()
        self._told_of_quiet = False
        self._stacks: dict[int, str] | None = None
        self._stacks_due = 0.0

        self._faults: list[Fault] = []
        self._failed: set[int] = set()
        self._decide_at = float("inf")
        self._stop: Fault | None = None
        self._checks: dict[int, int] | None = None
        #: The hosts that have had a stop signal, even one too late to be the cause; ``None`` for the job's deadline.
        self.signalled: set[Peer | None] = set()
        self._last_lines: defaultdict[int, deque[str]] = defaultdict(lambda: deque(maxlen=_LAST_LINES))

    @property
    def is_running(self) -> bool:
        return bool(self._hosts)

    @property
    def has_returned(self) -> bool:
        """Whether all ranks returned from the function before any stop signal."""
        return self._returned

    def first_rank_of(self, peer: Peer) -> int | None:
        return min((number for number, rank in self._ranks.items() if rank.peer is peer), default=None)

    def handle(self, peer: Peer, message: Message) -> None:
        rank = message["rank"]
        match message["type"]:
            case "hello" if not self._hosts:
                self._ranks[rank] = _Rank(peer, message["port"], message["world_size"])
                self._seat_if_complete(message["world_size"])
            case "retired" if not self._hosts:
                if rank in self._ranks and self._ranks[rank].peer is peer:
                    del self._ranks[rank]
            case "retired":
                self.fail(Fault(kind=Kind.RETIRED, summary="made way for a new host", rank=rank, host=peer.host))
            case "progress":
                self._last_progress = self._last_sign = self._now
                self._observer.progressed(rank, Progress(message["calls"], message["elapsed"], message["samples"]))
            case "printed":
                self._last_sign = self._now
                self._last_lines[rank].extend(line[:_LAST_LINE_LENGTH] for line in message["lines"])
                self._observer.printed(rank, message["lines"])
            case "busy":
                (self._busy.add if message["busy"] else self._busy.discard)(rank)
                self._last_sign = self._now
                if self._last_progress is not None:
                    self._last_progress = self._now
            case "checkpointed":
                self._observer.checkpointed(message["step"], message["uri"])
            case "warning":
                self._observer.warned(message["text"])
            case "note":
                self._observer.noted(rank, message["note"])
            case "meet":
                self._meet(peer, rank, message)
            case "withdraw":
                self._spoiled[message["number"]] = f"Rank {rank} on {peer.host} {message['why']}"
                for waiting in list(self._meeting):
                    self._turn_away(waiting, self._meeting[waiting]["number"])
            case "checks" if self._checks is not None:
                self._checks[rank] = message["checks"]
            case "stack" if self._stacks is not None:
                self._stacks[rank] = message["stack"]
                if handling := message.get("handling"):
                    fault = replace(Fault.from_json(handling), rank=rank, host=peer.host)
                    self._stacks[rank] += f"\n  while cleaning up after it {fault.summary}"
                    if self._faults and all(each.kind is Kind.COLLECTIVE for each in self._faults):
                        self.fail(fault)  # It closed its sockets on the way out, and is slow to get to us.
            case "signalled":
                self.stop(peer, rank)
            case "done":
                self._results[rank] = message["result"]
            case "fault" if rank not in self._results:
                fault = Fault.from_json(message["fault"])
                # Once the job is stopping, a rank that dies of SIGTERM is no evidence that its own host had the signal.
                if fault.kind is Kind.STOPPED and not self._stop:
                    self.stop(peer, rank)
                self.fail(replace(fault, rank=rank, host=peer.host))

    def fail(self, fault: Fault) -> None:
        if fault.rank in self._failed and fault.kind is not Kind.CLUSTER:
            return  # How a rank's process ends after it has told its own story adds nothing.
        if fault.rank is not None:
            self._failed.add(fault.rank)
        if fault.kind is not Kind.STOPPED:
            self._faults.append(fault)
        if self._stop is None or self._returned or fault.kind is Kind.CLUSTER:
            settle = _SETTLE_COLLECTIVE_SECONDS if fault.kind is Kind.COLLECTIVE else _SETTLE_SECONDS
            self._decide_at = min(self._decide_at, self._now + settle)

    def stop(self, peer: Peer, rank: int | None = None) -> None:
        rank = self.first_rank_of(peer) if rank is None else rank
        self._begin_stop(peer, replace(of_stop(), rank=rank, host=peer.host), f"{peer.host} received SIGTERM.")

    def stop_at_deadline(self, fault: Fault) -> None:
        self._begin_stop(None, fault, fault.summary)

    def _begin_stop(self, source: Peer | None, fault: Fault, news: str) -> None:
        self.signalled.add(source)
        if self._stop or any(each.kind is not Kind.COLLECTIVE for each in self._faults):
            return  # Hosts are often torn down because the job has failed.
        self._stop = fault
        grace = grace_seconds(self._config) if self._hosts else 0
        self._decide_at = self._now + grace
        if self._hosts and not self._returned:
            logger.warning("%s The ranks have %g s to save.", news, grace)
            self._checks = {}
            self._broadcast(encode("stop"))

    def advance(self, now: float) -> Outcome | None:
        """Act on what has been heard. Returns the outcome once there is one."""
        self._now = now
        world = len(self._hosts)
        # A stop signal after every rank has returned does not spoil the result.
        if world and len(self._results) == world and not self._faults and (self._returned or not self._stop):
            return Outcome(results={rank: result for rank, result in self._results.items() if result is not None})
        self._agree_on_stop()
        if not (self._faults or self._stop):
            self._watch()
            return None
        over = len(self._failed) + len(self._results) + (len(self._meeting) if self._failed else 0)
        if now < self._decide_at and not (world and over >= world):
            return None
        if self._stop or min(fault.kind for fault in self._faults) < Kind.HUNG or len(self._failed) == world:
            return self._failure(decide([*self._faults, *filter(None, [self._stop])]))
        by_rank = self._collect_stacks()
        return None if by_rank is None else self._failure(decide_with_stacks(self._faults, by_rank, self._hosts))

    def _failure(self, verdict: Verdict) -> Outcome:
        rank, is_stop = verdict.cause.rank, verdict.cause.kind is Kind.STOPPED
        return Outcome(verdict if rank is None or is_stop else replace(verdict, last_lines=[*self._last_lines[rank]]))

    def _seat_if_complete(self, world: int) -> None:
        if len(self._ranks) < world or any(
            n not in self._ranks or self._ranks[n].world_size != world for n in range(world)
        ):
            return
        self._ranks = {number: self._ranks[number] for number in range(world)}
        self._hosts = [rank.peer.host for rank in self._ranks.values()]
        self._last_sign = self._now
        self._broadcast(encode("go", **table([(rank.peer, rank.port) for rank in self._ranks.values()])))
        self._observer.started(self.number, self._hosts)

    def _meet(self, peer: Peer, rank: int, message: Message) -> None:
        if self._turn_away(rank, message["number"]):
            return
        first = next(iter(self._meeting.values()), message)
        if first["name"] != message["name"]:
            summary = (
                f"has {message['name']}, but rank {first['rank']} has {first['name']}. "
                "Every rank must call save_checkpoint() at the same point, with the same step."
            )
            self.fail(Fault(kind=Kind.RAISED, summary=summary, rank=rank, host=peer.host))
            return
        self._meeting[rank] = message
        if len(self._meeting) < len(self._hosts):
            return
        values = [self._meeting[number]["value"] for number in range(len(self._hosts))]
        self._meeting = {}
        if message["name"] == RETURNED:
            self._last_progress, self._returned = None, self._stop is None
        root = message["root"]
        if message["share"]:
            self._broadcast(encode("met", value=values[root]))
        else:
            try:
                self._ranks[root].peer.channel.send("met", only=root, values=values)
            except DistributedError as too_large:
                self.fail(replace(capture(too_large), rank=root, host=self._hosts[root]))
            self._broadcast(encode("met", but=root))

    def _turn_away(self, rank: int, meeting: int) -> bool:
        if meeting in self._spoiled:
            self._meeting.pop(rank, None)
            self._ranks[rank].peer.channel.send("met", only=rank, error=self._spoiled[meeting])
        return meeting in self._spoiled

    def _agree_on_stop(self) -> None:
        if self._checks is None or len(self._checks) + len(self._failed) < len(self._hosts):
            return
        if len(self._checks.keys() | self._failed) == len(self._hosts):
            self._broadcast(encode("stop_at", check=max(self._checks.values(), default=0) + 1))
            self._checks = None

    def _watch(self) -> None:
        if not self._hosts:
            limit = seconds(self._config.join_timeout)
            if self._now - self._began > limit:
                world = max((rank.world_size for rank in self._ranks.values()), default=0)
                late = name_ranks(set(range(world)) - self._ranks.keys()) if world else "The ranks"
                self.fail(of_join_timeout(f"{late} did not start", limit))
        elif self._config.hang_timeout is not None and self._last_progress is not None:
            limit = seconds(self._config.hang_timeout)
            summary = f"no rank has called report() for {limit:g} s (hang_timeout)"
            if self._busy:
                limit = max(limit, _BUSY_SECONDS)
                summary = f"a checkpoint has taken more than {limit:g} s"
            if self._now - self._last_progress > limit + BATCH_SECONDS:
                self.fail(Fault(kind=Kind.HUNG, summary=summary, retryable=True))
        elif not self._told_of_quiet and self._now - self._last_sign > QUIET_SECONDS:
            by_rank = self._collect_stacks()
            if by_rank is not None:
                self._told_of_quiet = True
                logger.warning(
                    "No progress and no output for %g minutes. The job goes on.\n%s",
                    QUIET_SECONDS / 60,
                    stacks.format_groups(stacks.group(by_rank, len(self._hosts))),
                )

    def _collect_stacks(self) -> dict[int, str] | None:
        """Ask for the stacks, and return them once all have come or the time is up."""
        if self._stacks is None or self._now > self._stacks_due + _STACKS_SECONDS:
            self._stacks, self._stacks_due = {}, self._now + _STACKS_SECONDS
            self._broadcast(encode("stacks"))
        if len(self._stacks) < len(self._hosts) and self._now < self._stacks_due:
            return None
        collected, self._stacks = self._stacks, None
        return collected
