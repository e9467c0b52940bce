"""Tracks a round: one start of all ranks, up to their results or their failure. Each restart begins a new round."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from ...config import Distributed, grace_seconds, seconds
from ...diagnosis import hangs
from ...diagnosis.deadlocks import SAME_CALLS
from ...diagnosis.faults import Fault, Kind, name_ranks, of_join_timeout, of_stop
from ...diagnosis.stacks import RETURNED, BarrierName, RankState
from ...limits import LIMITS
from ...log import logger
from ...monitor.history import History
from ..protocol import messages as m
from ..protocol.messages import AtBarrier, PassedBarrier, ToRanks
from ..spec import Outcome
from .agreements import Agreements
from .assignment import assign
from .evidence import Evidence
from .watchdog import StackCollection, Standstills, Watchdog

#: A rank that has finished counts as waiting at the final barrier. This message stands in for its arrival, which a
#: script that ends with ``os._exit()`` never sends.
_DONE = m.AtBarrier(0, RETURNED, None, 0, False)


class RoundPhase(Enum):
    """The phases of a round. A fault can end the round in any of them."""

    #: Some rank has not yet reported that it is ready.
    STARTING = auto()
    #: The ranks are in the user's function.
    RUNNING = auto()
    #: A stop signal came while the ranks were running. They have the grace period to save, and results are ignored.
    STOPPING = auto()
    #: All ranks have returned from the user's function and are serialising its result. A stop signal no longer fails
    #: the job.
    RETURNED = auto()


class Round:
    """Tracks one start of all ranks until they succeed or fail. Messages for the ranks go to ``send``."""

    def __init__(
        self,
        restart: int,
        config: Distributed,
        run: m.Run,
        history: History,
        send: Callable[[m.ToRanks], None],
        now: float,
    ) -> None:
        self.restart = restart
        self.phase = RoundPhase.STARTING
        #: The members that have received a stop signal, even after a failure. ``None`` stands for the job's deadline.
        self.signalled: set[m.Peer | None] = set()
        #: Maps each rank to the member that runs it.
        self.peers: dict[int, m.Peer] = {}
        self._config, self._run, self._history, self._send = config, run, history, send
        #: ``_real_now`` is the coordinator's time. ``_now`` is the round's, which pauses while a member reconnects.
        self._real_now = self._now = self._began = now
        #: The members that disconnected before any stop signal and are not back. Each may turn out to be the cause.
        self._awaited: set[int] = set()
        self._awaited_for = 0.0
        self._grace_ends = float("inf")
        #: The ranks that had not entered the user's function when a stop signal came.
        self._starting: set[int] = set()
        self._ready: dict[int, m.Ready] = {}
        #: The host name of each rank. The list is empty while the ranks are starting.
        self._hosts: list[str] = []
        self._results: dict[int, Any] = {}
        self._barrier = Barrier(0)
        self._has_returned = False
        #: When to fail the ranks that wait at different barriers. Waiting for more ranks shows which is the odd one.
        self._mismatch_due = float("inf")
        self._evidence = Evidence()
        self._watchdog = Watchdog(None if config.hang_timeout is None else seconds(config.hang_timeout), now)
        self._agreements = Agreements(lambda order: send(m.ToRanks(order)))
        self._stacks: StackCollection | None = None
        self._standstills = Standstills(self._barrier_of)
        #: The recent collectives of each rank that has failed in a collective.
        self._last_records: dict[int, RankState] = {}

    @property
    def is_failing(self) -> bool:
        return bool(self._evidence)

    def first_rank_of(self, peer: m.Peer) -> int | None:
        return min((rank for rank, each in self.peers.items() if each is peer), default=None)

    def handle(self, peer: m.Peer, rank: int, event: m.RankEvent) -> None:
        is_starting = self.phase is RoundPhase.STARTING
        match event:
            case m.Ready() if is_starting:
                self.peers[rank], self._ready[rank] = peer, event
                self._assign_if_all_ready(event.world_size)
            case m.Retired() if is_starting:
                if self.peers.get(rank) is peer:
                    del self.peers[rank], self._ready[rank]
            case m.Retired():
                self.fail(Fault(kind=Kind.RETIRED, summary="made way for a new host", rank=rank, host=peer.host))
            case m.Reported():
                self._watchdog.saw_progress(event.progress, self._now)
                self._history.progressed(rank, event.progress)
            case m.Printed():
                self._watchdog.saw_life(self._now)
                self._evidence.add_lines(rank, event.lines)
                self._history.printed(rank, event.lines)
            case m.Pulse():
                self._watchdog.saw_life(self._now)
                self._standstills.remove(rank)
                self._history.read_clock(rank, event.clock)
            case m.Standstill():
                self._standstills.add(rank, event, self._now)
            case m.Arrived():
                self._history.arrived(rank, event.arrivals)
            case m.Busy():
                self._watchdog.set_busy(event, self._now)
            case m.Spent():
                self._history.spent(event.activity, event.seconds, event.step, self.phase is RoundPhase.STOPPING)
            case m.Warned():
                self._history.warned(event.text)
            case m.DeckTabs():
                self._history.made_tabs(rank, event.html)
            case m.AtBarrier():
                self._arrive_at_barrier(rank, event)
            case m.LeftBarrier():
                for order in self._barrier.abandon(event.number, f"Rank {rank} on {peer.host} {event.reason}"):
                    self._send(order)
            case m.NotStarted():
                # A save needs all ranks, so the others have nothing to wait for.
                self._starting.add(rank)
                self._grace_ends = self._real_now
            case m.Calls():
                self._agreements.hear(rank, event)
            case m.Stack():
                self._add_stack(peer, rank, event)
            case m.Signalled():
                self.stop(peer, rank)
            case m.Done():
                self._results[rank] = event.result
                if not (self._has_returned or is_starting):
                    self._arrive_at_barrier(rank, _DONE)
            case m.Failed() if rank not in self._results:
                # Once the job is stopping, all ranks get SIGTERM, so a death by it says nothing about the host.
                if event.fault.kind is Kind.STOPPED and not self._evidence.stop:
                    self.stop(peer, rank)
                elif event.fault.kind in (Kind.KILLED, Kind.RAISED) and peer not in self.signalled:
                    self._overrule_stop(peer.index)
                if event.record:
                    self._last_records[rank] = RankState(record=event.record)
                self.fail(replace(event.fault, rank=rank, host=peer.host))

    def fail(self, fault: Fault) -> None:
        self._evidence.add_fault(fault, self._now, others_are_saving=self.phase is RoundPhase.STOPPING)

    def set_away(self, index: int, is_away: bool) -> None:
        if not is_away:
            self._awaited.discard(index)
        elif not self._evidence.stop:
            self._awaited.add(index)

    def lose(self, index: int, fault: Fault) -> None:
        self._overrule_stop(index)
        self.fail(fault)

    def stop(self, peer: m.Peer, rank: int | None = None) -> None:
        """Begins a graceful stop, because a member's task process or one of its ranks has received SIGTERM."""
        rank = self.first_rank_of(peer) if rank is None else rank
        self._begin_stop(peer, replace(of_stop(), rank=rank, host=peer.host), f"{peer.host} received SIGTERM.")

    def stop_at_deadline(self, fault: Fault) -> None:
        self._begin_stop(None, fault, fault.summary)

    def propose_save(self, turn: int) -> None:
        if self.phase is RoundPhase.RUNNING:
            self._agreements.propose_save(turn, self._now)

    def advance(self, now: float) -> Outcome | None:
        """Checks the timers and the ranks' state, and returns the round's outcome once it has one."""
        evidence, world_size, is_paused = self._evidence, len(self._hosts), self._keep_time(now)
        all_done = 0 < world_size == len(self._results)
        if all_done and not evidence.faults and self.phase is not RoundPhase.STOPPING:
            return Outcome(results={rank: result for rank, result in self._results.items() if result is not None})
        self._agreements.advance(world_size, evidence.failed_ranks, self._now)
        if self._barrier.is_mismatched and self._now >= self._mismatch_due:
            fault, self._mismatch_due = self._barrier.mismatch(), float("inf")
            self.fail(replace(fault, host=self._hosts[fault.rank or 0]))
        if not evidence:
            self._watch()
            return None
        # Once a rank has failed, the ranks at a barrier can never pass it, so no further report will come from them.
        stuck = self._barrier.waiting.keys() if evidence.failed_ranks else ()
        may_be_all = 0 < world_size <= len(evidence.failed_ranks) + len(self._results) + len(stuck)
        all_heard = may_be_all and world_size <= len({*evidence.failed_ranks, *self._results, *stuck})
        is_due = not is_paused and (evidence.is_due(self._now) or now >= self._grace_ends)
        if is_due and self.phase is RoundPhase.STOPPING and now >= self._grace_ends and evidence.stop:
            evidence.stop = replace(evidence.stop, advice=self._describe_cut_off())
        verdict = evidence.verdict(self._hosts, self._collect_stacks) if all_heard or is_due else None
        return Outcome(verdict) if verdict else None

    def _describe_cut_off(self) -> str:
        if self._starting:
            return f"There was nothing to save, since {name_ranks(self._starting)} had not started."
        ended = self._evidence.failed_ranks | self._results.keys()
        late = [rank for rank in range(len(self._hosts)) if rank not in ended and self._barrier_name(rank) != RETURNED]
        grace = f"grace_period ({grace_seconds(self._config):g} s)"
        return f"The {grace} ended before {name_ranks(late)} had returned." if late else f"The {grace} ended."

    def _overrule_stop(self, index: int) -> None:
        """Discards the stop signal as the root cause if this failed member had disconnected before the signal came.

        The platform may have sent the signal only because that member had failed.
        """
        if index in self._awaited:
            self._evidence.stop = None

    def _keep_time(self, now: float) -> bool:
        """Advances the round's clock, and returns whether it is paused.

        The clock pauses while a member reconnects, because that member's delayed messages may change the root cause.
        """
        elapsed, self._real_now = now - self._real_now, now
        self._awaited_for = self._awaited_for + elapsed if self._awaited else 0
        may_wait = self._awaited_for < seconds(self._config.host_timeout) and not self._evidence.has_lost_host
        is_paused = bool(self._awaited) and may_wait
        if not is_paused:
            self._now += elapsed
        return is_paused

    def _assign_if_all_ready(self, world_size: int) -> None:
        ranks = range(world_size)
        if len(self._ready) < world_size:
            return
        # In an elastic job, ranks that torchrun started for another world size may not have been ended yet.
        if any(rank not in self._ready or self._ready[rank].world_size != world_size for rank in ranks):
            return
        self.phase, self.peers = RoundPhase.RUNNING, {rank: self.peers[rank] for rank in ranks}
        self._hosts, self._barrier = [peer.host for peer in self.peers.values()], Barrier(world_size)
        self._watchdog.begin(self._now)
        self._send(m.ToRanks(assign(self._run, [(self.peers[rank], self._ready[rank].port) for rank in ranks])))
        self._history.started(self.restart, self._hosts)

    def _arrive_at_barrier(self, rank: int, arrival: m.AtBarrier) -> None:
        for order in self._barrier.arrive(rank, arrival):
            self._send(order)
        if self._barrier.is_mismatched:
            wait = 0 if self._barrier.has_all_ranks else LIMITS.settle_after_collective
            self._mismatch_due = min(self._mismatch_due, self._now + wait)
        if self._barrier.passed == RETURNED:
            self._has_returned = True
            self._watchdog.stop_hang_clock()
            if self.phase is RoundPhase.RUNNING:
                self.phase = RoundPhase.RETURNED

    def _begin_stop(self, source: m.Peer | None, fault: Fault, news: str) -> None:
        self.signalled.add(source)
        grace = 0 if self.phase is RoundPhase.STARTING else grace_seconds(self._config)
        if not self._evidence.add_stop(fault):
            return
        # The round's clock pauses during reconnections, but the platform's grace period does not. So use real time.
        self._grace_ends = min(self._grace_ends, self._real_now + grace)
        if self.phase is RoundPhase.RUNNING:
            logger.warning("%s The ranks have %g s to save.", news, grace)
            self.phase = RoundPhase.STOPPING
            self._agreements.propose_stop()

    def _watch(self) -> None:
        if self.phase is RoundPhase.STARTING:
            if self._now - self._began > (limit := seconds(self._config.join_timeout)):
                world_size = max((ready.world_size for ready in self._ready.values()), default=0)
                late = name_ranks(set(range(world_size)) - self._ready.keys()) if world_size else "The ranks"
                self.fail(of_join_timeout(f"{late} did not start", limit))
        elif alarm := self._standstills.deadlock(self._hosts, self._now) or self._watchdog.hang(self._now):
            self._evidence.raise_alarm(alarm, self._now)
            self._stacks = None
        elif not self._watchdog.is_quiet(self._now, are_ranks_waiting=self._are_ranks_waiting):
            self._stacks = None
            if self._history.wants_arrivals():
                self._send(m.ToRanks(m.SendArrivals()))
        elif (by_rank := self._collect_stacks()) is not None:
            self._watchdog.logged_silence()
            shown = hangs.describe(by_rank, range(len(self._hosts)), len(self._hosts))
            silence = self._watchdog.silence(self._now)
            logger.warning("No progress and no output for %.0f s. The job goes on.\n%s", silence, shown)

    @property
    def _are_ranks_waiting(self) -> bool:
        # Once all ranks have returned, they wait for the plugin to store their outputs, which is no sign of a hang.
        return self.phase is RoundPhase.RUNNING and bool(self._standstills or self._barrier.waiting or self._results)

    def _barrier_of(self, rank: int) -> m.AtBarrier | None:
        return _DONE if rank in self._results else self._barrier.waiting.get(rank)

    def _barrier_name(self, rank: int) -> BarrierName | None:
        return barrier.name if (barrier := self._barrier_of(rank)) else None

    def _collect_stacks(self) -> dict[int, RankState] | None:
        """Requests the ranks' stacks at the first call. Returns them once all have arrived or the time is up."""
        if self._stacks is None:
            self._stacks = StackCollection(len(self._hosts), self._now)
            self._send(m.ToRanks(m.SendStack()))
        is_over = self._stacks.is_over(self._now, self._evidence.failed_ranks)
        return self._stacks.by_rank | self._last_records if is_over else None

    def _add_stack(self, peer: m.Peer, rank: int, stack: m.Stack) -> None:
        if self._stacks is None:
            return
        self._stacks.by_rank[rank] = RankState(stack.text, stack.record, self._barrier_name(rank), stack.handling)
        if stack.handling and self._evidence.faults and self._evidence.has_only_peer_errors:
            # This rank is still handling an exception, and all reported faults are collective errors. Its cleanup has
            # probably closed its sockets and caused those errors, so its exception is the root cause.
            self.fail(replace(stack.handling, rank=rank, host=peer.host))


class Barrier:
    """The coordinator's side of the ranks' barrier. Its methods return the messages that release waiting ranks."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.waiting: dict[int, AtBarrier] = {}
        #: Whether ranks wait at barriers with different names, so that none of them can pass.
        self.is_mismatched = False
        #: The name of the last barrier that all ranks have passed.
        self.passed: BarrierName | None = None
        #: The barriers that some rank will never reach, by number, each with the reason.
        self._abandoned: dict[int, str] = {}

    @property
    def has_all_ranks(self) -> bool:
        return len(self.waiting) == self._world_size

    def mismatch(self) -> Fault:
        """Returns the fault for ranks that wait at different barriers. It blames a rank of the smallest group.

        In a tie, a rank that has made an extra call is blamed rather than one that has returned from the function.
        """
        parties: defaultdict[BarrierName, list[int]] = defaultdict(list)
        for rank, arrival in sorted(self.waiting.items()):
            parties[arrival.name].append(rank)
        odd, *_, usual = sorted(parties, key=lambda name: (len(parties[name]), name == RETURNED, -parties[name][0]))
        verb = "has" if len(parties[usual]) == 1 else "have"
        summary = f"has {odd.text}, but {name_ranks(parties[usual])} {verb} {usual.text}"
        return Fault(kind=Kind.RAISED, summary=summary, rank=parties[odd][0], advice=SAME_CALLS)

    def arrive(self, rank: int, arrival: AtBarrier) -> list[ToRanks]:
        if arrival.number in self._abandoned:
            return [ToRanks(PassedBarrier(error=self._abandoned[arrival.number]), only=rank)]
        self.is_mismatched |= next(iter(self.waiting.values()), arrival).name != arrival.name
        self.waiting[rank] = arrival
        if self.is_mismatched or not self.has_all_ranks:
            return []
        values = [self.waiting[each].value for each in range(self._world_size)]
        self.waiting, self.passed = {}, arrival.name
        if arrival.is_broadcast:
            return [ToRanks(PassedBarrier(values[arrival.root]))]
        return [ToRanks(PassedBarrier(values), only=arrival.root), ToRanks(PassedBarrier(), but=arrival.root)]

    def abandon(self, number: int, reason: str) -> list[ToRanks]:
        """Fails a barrier with ``reason``, for the ranks that wait at it and for those that reach it later."""
        self._abandoned[number] = reason
        turned_away = [rank for rank, arrival in self.waiting.items() if arrival.number == number]
        for rank in turned_away:
            del self.waiting[rank]
        self.is_mismatched = len({arrival.name for arrival in self.waiting.values()}) > 1
        return [ToRanks(PassedBarrier(error=reason), only=rank) for rank in turned_away]
