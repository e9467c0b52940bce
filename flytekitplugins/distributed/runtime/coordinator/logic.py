"""The coordinator's logic: when the ranks start, whether they restart, and how the job ends.

The coordinator does no I/O and reads no clock. It returns effects, which ``CoordinatorServer`` carries out.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ...checkpoints.requests import AwaitDueSave
from ...config import Distributed, seconds
from ...diagnosis.faults import Fault, Kind, name_some, of_deadline, of_join_timeout, of_lost_host, of_stop
from ...diagnosis.verdict import Recovery, Verdict, decide, recovery
from ...limits import LIMITS
from ...log import logger
from ...monitor.history import History
from ..plan import Membership
from ..protocol import messages as m
from ..protocol.messages import Peer, Reply, ServiceRequest, ToAgent
from ..spec import Outcome
from .assignment import mpi_hosts
from .round import Round, RoundPhase


@dataclass(frozen=True)
class Send:
    """An effect that has the server send a message to the members with these indices."""

    to: Sequence[int]
    message: ToAgent


@dataclass(frozen=True)
class AskToStart:
    """An effect that has the server call ``may_start`` and pass the answer to ``Coordinator.hear_whether_to_start``."""

    has_everyone: bool


@dataclass(frozen=True)
class AskService:
    """An effect that sends a rank's request to the checkpoint service. The answer goes to ``Coordinator.reply``."""

    restart: int
    rank: int
    request: ServiceRequest
    #: Maps each rank to the member that runs it.
    peers: Mapping[int, Peer]


@dataclass(frozen=True)
class HostReplied:
    """An effect that delivers a host's reply to the checkpoint service."""

    reply: Reply


@dataclass(frozen=True)
class Stopping:
    """An effect that announces the first stop signal since the ranks were started."""

    #: Whether all ranks had already returned, so that the job still finishes normally.
    is_late: bool


@dataclass(frozen=True)
class Restarting:
    """An effect that announces that the ranks have failed and are about to be restarted."""


@dataclass(frozen=True)
class Departing:
    """An effect that announces that a host is leaving an elastic job.

    The server calls ``Coordinator.let_go`` once the host's checkpoint uploads have finished.
    """

    peer: Peer


Effect = Send | AskToStart | AskService | HostReplied | Stopping | Restarting | Departing


class Coordinator:
    """Makes the job's decisions on host 0. Each method takes an event and returns the effects to carry out."""

    def __init__(
        self,
        config: Distributed,
        membership: Membership,
        history: History,
        run: m.Run,
        *,
        asks_to_start: bool = False,
        shares_results: bool = False,
        has_equal_hosts: bool = False,
    ) -> None:
        self._config, self._membership, self._history, self._run = config, membership, history, run
        self._asks_to_start, self._shares_results = asks_to_start, shares_results
        self._refuses_unequal_hosts = has_equal_hosts and config.nproc_per_node == "auto"
        self._admission = _Admission(membership, seconds(config.join_timeout))
        self._peers = self._admission.peers
        self._round: Round | None = None
        self._restarts_spent = 0
        self._now = 0.0
        self._effects: list[Effect] = []
        #: The call of the job's ``may_start`` that has not returned yet, if any.
        self._question: AskToStart | None = None
        self._has_announced_stop = False
        #: The members of an elastic job that have received SIGTERM. They leave once the ranks have saved.
        self._leaving: set[m.Peer] = set()
        #: The members that were dismissed from an elastic job but stay to finish their checkpoint uploads, by index.
        self._departing: dict[int, m.Peer] = {}
        self._have_sent_lines: set[int] = set()
        #: The members whose connection has broken. Each will soon either reconnect or count as lost.
        self._away: set[int] = set()
        #: The time since which the ranks' start has been delayed only to let disconnected hosts reconnect.
        self._put_off_at: float | None = None
        self.is_finished = False
        self._verdict: Verdict | None = None

    @property
    def has_all_lines(self) -> bool:
        return self._have_sent_lines.issuperset(self._peers)

    @property
    def is_failing(self) -> bool:
        return self._round is not None and self._round.is_failing

    def can_be_asked(self, peer: m.Peer) -> bool:
        """Returns whether the member is still connected, so that the checkpoint service can send it requests."""
        return self._is_member(peer) or self._departing.get(peer.index) is peer

    def receive(self, index: int, message: m.ToCoordinator) -> list[Effect]:
        """Handles a message from the member with this index, and returns the resulting effects."""
        peer = self._peers.get(index)
        match message:
            case m.LinesSent():
                self._have_sent_lines.add(index)
            case m.FromRank(event=m.Printed()) if peer:
                # Output is accepted even after the job has ended, so that the Flyte deck shows the ranks' last lines.
                self._hear_rank(peer, message)
            case m.Reply():
                # Replies are delivered even after the job has failed, since checkpoint uploads continue then.
                self._effects.append(HostReplied(message))
            case m.HostSignalled() if self.is_finished and not self._has_announced_stop:
                self._has_announced_stop = True
                self._effects.append(Stopping(is_late=self._verdict is None))
            case m.Join() if self._verdict:
                # Another host has failed while this one, which may be host 0, was still checking its GPUs.
                self._send([index], m.Finished(self._verdict, {}))
            case _ if self.is_finished:
                pass
            case m.Join():
                self._join(message)
            case m.FromRank() if peer:
                self._hear_rank(peer, message)
            case m.HostSignalled() if peer:
                self._hear_signal(peer)
            case m.HostFailed() if peer:
                self._hear_failure(peer, message)
        return self._advance()

    def tick(self, elapsed: float) -> list[Effect]:
        self._now += elapsed
        if self._put_off_at is not None:
            self._start_if_possible()
        if not (self._round or self.is_finished or self._question or self._admission.has_everyone):
            if timeout := self._admission.timeout(self._now):
                return self.abort(timeout)
            if reminder := self._admission.reminder(self._now):
                self._send(self._peers, m.Waiting(reminder))
        return self._advance()

    def set_away(self, index: int, is_away: bool) -> list[Effect]:
        (self._away.add if is_away else self._away.discard)(index)
        if self._round:
            self._round.set_away(index, is_away)
        elif self._put_off_at is not None:
            self._start_if_possible()
        return self._advance()

    def lose(self, index: int, why: str) -> list[Effect]:
        self._departing.pop(index, None)
        if peer := self._peers.pop(index, None):
            self._lose_ranks(peer, why)
        return self.set_away(index, False)

    def let_go(self, peer: m.Peer) -> list[Effect]:
        """Tells a dismissed member that it may exit, unless it has already left or another host has its index."""
        if self.can_be_asked(peer):
            self._send([peer.index], m.Drained(""))
        return self._advance()

    def reach_deadline(self, name: str) -> list[Effect]:
        if self._round is None:
            return self.abort(of_deadline(name))
        if not self.is_finished:
            self._round.stop_at_deadline(of_deadline(name))
        return self._advance()

    def hear_whether_to_start(self, may_start: bool) -> list[Effect]:
        question, self._question = self._question, None
        if may_start and self._admission.has_enough and not self.is_finished:
            self._start(0)
        elif question and question.has_everyone != self._admission.has_everyone:
            self._start_if_possible()
        return self._advance()

    def reply(self, asked: AskService, reply: m.Reply) -> list[Effect]:
        if self._round and self._round.restart == asked.restart:
            if isinstance(request := asked.request.body, AwaitDueSave):
                self._round.propose_save(request.turn)
            else:
                self._send_to_ranks(m.ToRanks(reply, only=asked.rank))
        return self._advance()

    def abort(self, fault: Fault) -> list[Effect]:
        """Fails the job at once with this fault as the cause, unless the job has already ended."""
        self._finish(Outcome(decide([fault])))
        return self._advance()

    def _join(self, join: m.Join) -> None:
        self._admission.add(join.peer, self._now + join.time_left)
        self._history.joining(len(self._peers), len(self._membership.names))
        for warning in join.warnings:
            self._history.warned(warning)
        if fault := join.fault or (self._refuses_unequal_hosts and self._admission.inequality(join.peer)):
            self._finish(Outcome(decide([fault])))
        elif self._round is None:
            self._start_if_possible()
        elif self._membership.is_elastic:
            self._send([join.peer.index], m.Start(self._round.restart))

    def _is_time_to_start(self) -> bool:
        if not self._admission.has_enough or self.is_finished:
            self._put_off_at = None
            return False
        # A disconnected member may have been killed, so delay the start until it is back or counts as lost. Losing it
        # after the ranks have started would use up a restart.
        since = self._now if self._put_off_at is None else self._put_off_at
        must_wait = bool(self._away) and self._now - since < seconds(self._config.host_timeout)
        self._put_off_at = since if must_wait else None
        return not must_wait

    def _start_if_possible(self) -> None:
        if self._question or not self._is_time_to_start():
            return
        if self._asks_to_start:
            self._question = AskToStart(self._admission.has_everyone)
            self._effects.append(self._question)
        else:
            self._start(0)

    def _start(self, restart: int) -> None:
        self._round = Round(restart, self._config, self._run, self._history, self._send_to_ranks, self._now)
        for index in self._away:
            self._round.set_away(index, True)
        self._has_announced_stop = False
        peers = [peer for _, peer in sorted(self._peers.items())]
        first_rank, world_size = 0, sum(peer.ranks for peer in peers)
        for peer in peers:
            self._send([peer.index], m.Start(restart, first_rank, world_size, () if peer.index else mpi_hosts(peers)))
            first_rank += peer.ranks

    def _hear_rank(self, peer: m.Peer, message: m.FromRank) -> None:
        if self._round is None or message.restart != self._round.restart:
            return
        if isinstance(message.event, m.ServiceRequest):
            self._effects.append(AskService(message.restart, message.rank, message.event, self._round.peers))
        else:
            self._round.handle(peer, message.rank, message.event)

    def _hear_signal(self, peer: m.Peer) -> None:
        current = self._round
        if self._membership.can_spare(peer.index):
            if not current or current.phase is RoundPhase.STARTING or current.first_rank_of(peer) is None:
                # The signalled host runs no rank that could save a checkpoint, so it can leave at once.
                self._dismiss(peer)
                self._lose_ranks(peer, "it left the job")
                return
            self._leaving.add(peer)
        if current:
            current.stop(peer)
        else:
            self._finish(Outcome(decide([replace(of_stop(), host=peer.host)])))

    def _is_member(self, peer: m.Peer) -> bool:
        return self._peers.get(peer.index) is peer

    def _dismiss(self, peer: m.Peer) -> None:
        self._departing[peer.index] = self._peers.pop(peer.index)
        self._send([peer.index], m.Dismissed())
        self._effects.append(Departing(peer))

    def _lose_ranks(self, peer: m.Peer, why: str) -> None:
        if self._round:
            rank = self._round.first_rank_of(peer)
            if rank is not None or not self._membership.is_elastic:
                self._round.lose(peer.index, of_lost_host(peer.host, rank, why))

    def _hear_failure(self, peer: m.Peer, message: m.HostFailed) -> None:
        fault = replace(message.fault, host=peer.host)
        # An elastic job uses one torchrun per host for all restarts, and cannot continue without host 0's.
        if self._round is None or self._membership.is_elastic or fault.kind is Kind.INTERNAL:
            self._finish(Outcome(decide([fault])))
        elif message.restart == self._round.restart:
            self._round.fail(fault)

    def _advance(self) -> list[Effect]:
        """Advances the current round, restarts or finishes the job if the round is over, and returns the effects."""
        if (current := self._round) and not self.is_finished:
            if current.signalled and not self._has_announced_stop:
                self._has_announced_stop = True
                self._effects.append(Stopping(is_late=current.phase is RoundPhase.RETURNED))
            outcome = current.advance(self._now)
            if outcome and not (outcome.verdict and self._recover(current, outcome.verdict)):
                self._finish(outcome)
        effects, self._effects = self._effects, []
        return effects

    def _recover(self, failed: Round, verdict: Verdict) -> bool:
        """Restarts the failed ranks if the restart policy allows that, and returns whether it did."""
        most = self._config.max_restarts
        decision = recovery(
            verdict.cause,
            restarts_left=most - self._restarts_spent,
            is_stopping=bool(failed.signalled - self._leaving),
            # An elastic job that has too few hosts waits for their replacements.
            has_enough_hosts=self._membership.is_elastic or self._admission.has_everyone,
        )
        if decision is Recovery.FINISH:
            return False
        if decision is Recovery.REGROUP:
            purpose = "without the damaged checkpoint" if verdict.cause.needs_restart else "to admit a host"
            logger.info("Restarting the ranks %s.", purpose)
        else:
            self._restarts_spent += 1
            self._history.failed(failed.restart, verdict.cause.rank, verdict.text)
            logger.warning("%s\nRestart %d of %d.", verdict.text, self._restarts_spent, most)
        while self._leaving:
            if self._is_member(peer := self._leaving.pop()):
                self._dismiss(peer)
        self._effects.append(Restarting())
        self._start(failed.restart + 1)
        return True

    def _finish(self, outcome: Outcome) -> None:
        if self.is_finished:
            return
        self.is_finished = True
        self._verdict = verdict = outcome.verdict
        if verdict:
            self._history.failed(self._round.restart if self._round else 0, verdict.cause.rank, verdict.text)
        self._history.finished(verdict is None)
        with_results = {index for index in self._peers if index == 0 or self._shares_results}
        self._send(with_results, m.Finished(verdict, dict(outcome.results)))
        self._send(self._peers.keys() - with_results, m.Finished(verdict, {}))

    def _send_to_ranks(self, message: m.ToRanks) -> None:
        assert self._round
        if message.only is None:
            self._send(self._peers, message)
        elif self._is_member(peer := self._round.peers[message.only]):
            self._send([peer.index], message)

    def _send(self, to: Iterable[int], message: m.ToAgent) -> None:
        self._effects.append(Send(list(to), message))


class _Admission:
    """Tracks which members have joined the job, and enforces ``join_timeout`` on the others."""

    def __init__(self, membership: Membership, join_timeout: float) -> None:
        self._membership, self._join_timeout = membership, join_timeout
        self.peers: dict[int, Peer] = {}
        self._give_up_at = join_timeout
        self._remind_at = 1.0

    def add(self, peer: Peer, waits_until: float) -> None:
        """Records that a member has joined. The earliest join deadline applies to all, so that all fail alike."""
        self.peers[peer.index] = peer
        self._give_up_at = min(self._give_up_at, waits_until)

    @property
    def has_enough(self) -> bool:
        return len(self.peers) >= self._membership.fewest and 0 in self.peers

    @property
    def has_everyone(self) -> bool:
        return len(self.peers) == len(self._membership.names)

    def timeout(self, now: float) -> Fault | None:
        return of_join_timeout(f"{self._absent} did not join", self._join_timeout) if now >= self._give_up_at else None

    def inequality(self, new: Peer) -> Fault | None:
        """Returns a fault that blames the smaller host, if a new member has other accelerators than the first."""
        sizes = {(len(peer.gpus), peer.ranks): peer.host for peer in (next(iter(self.peers.values())), new)}
        if len(sizes) == 1:
            return None
        small, large = ("{} GPU(s) and {} rank(s)".format(*size) for size in sorted(sizes))
        return Fault(
            kind=Kind.CLUSTER,
            summary=f"has {small}, but {sizes[max(sizes)]} has {large}.",
            host=sizes[min(sizes)],
            advice='With nproc_per_node="auto" the hosts must be alike. Check that host, or set a number.',
            retryable=True,
        )

    def reminder(self, now: float) -> str | None:
        if now < self._remind_at:
            return None
        self._remind_at = now + LIMITS.reminder
        return f"Waiting for {self._absent} to join ({len(self.peers)} of {len(self._membership.names)} are here)."

    @property
    def _absent(self) -> str:
        return name_some([name for index, name in enumerate(self._membership.names) if index not in self.peers])
