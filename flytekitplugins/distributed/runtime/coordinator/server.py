"""Runs the coordinator: accepts the hosts' connections, passes messages and time to it, and performs its effects."""

import asyncio
import itertools
import resource
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from ...checkpoints.requests import Host, ToUploader
from ...checkpoints.service import CheckpointService
from ...clusters.network import bind
from ...concurrency import Changes, WatchedTasks, on_thread, tick
from ...config import grace_seconds, node_range
from ...diagnosis.exceptions import capture, of_bug
from ...diagnosis.faults import Fault, Kind
from ...errors import ClusterError, DistributedError
from ...limits import LIMITS
from ...log import logger
from ...monitor.history import History
from ..plan import Plan
from ..protocol import handshake
from ..protocol import messages as m
from ..protocol.framing import Channel, Closed, Garbled, encode
from ..protocol.messages import Answer, Peer, Reply, UploaderRequest
from ..spec import JobSpec
from .assignment import first_member_of_each_host
from .logic import AskService, AskToStart, Coordinator, Departing, Effect, HostReplied, Restarting, Send, Stopping
from .members import Members

#: How many unauthenticated connections are kept at once, in addition to one for each member.
_MOST_STRANGERS = 64
_MOST_STRANGERS_LOGGED = 5
_OTHER_OPEN_FILES = 256

_TICK_SECONDS = 0.1


class CoordinatorServer:
    """Passes the hosts' messages and the time to the coordinator, and carries out the effects that it returns."""

    def __init__(
        self, job: JobSpec, key: bytes, history: History, service: CheckpointService | None, invitation: m.Invitation
    ) -> None:
        self._job, self._key, self._service, self._invitation = job, key, service, invitation
        most_hosts = node_range(job.config)[1] if job.plan.membership.is_elastic else 0
        self._coordinator = Coordinator(
            job.config,
            job.plan.membership,
            history,
            m.Run(job.origin.run, job.locations, job.config.keep_checkpoints, job.origin.attempt, most_hosts),
            asks_to_start=job.may_start is not None,
            shares_results=job.share_results,
            has_equal_hosts=job.has_equal_hosts,
        )
        self._tasks, self._changes = WatchedTasks(self._crash), Changes()
        #: The asyncio tasks that answer the ranks' checkpoint requests. A restart cancels them.
        self._answering = WatchedTasks(self._crash)
        self._host_requests = _HostRequests(self._send, self._coordinator.can_be_asked)
        self._grace, self._drain_ends = grace_seconds(job.config), float("inf")
        self._members = Members(self._coordinator, job.plan.membership, job.plan.liveness)
        self._listener = _Listener(job.plan, key, self._tasks, self._serve)
        self.port = self._listener.port
        self._tasks.start(self._keep_time())

    async def await_last_lines(self) -> None:
        await self._until(lambda: self._coordinator.has_all_lines, LIMITS.last_lines)

    async def drain(self, cause: Fault) -> str:
        """Keeps the hosts of a failed job connected until the checkpoint service has finished its pending saves.

        Returns a sentence that says where a retry would resume, and sends it to the hosts too.
        """
        self._answering.cancel()
        # An outer launcher kills all ranks soon after one has died, and the error has to be stored before that.
        has_no_time = self._job.plan.in_place and cause.kind in (Kind.KILLED, Kind.CLUSTER)
        if self._service and not has_no_time:
            # If the job hung, a checkpoint upload may be the reason, so wait for uploads only for the grace period.
            self._end_drain_within(self._grace if cause.kind is Kind.HUNG else LIMITS.checkpoint)
            draining = self._tasks.start(self._service.drain(cause.headline))
            draining.add_done_callback(lambda _: self._changes.notify())
            await self._changes.until(lambda: draining.done() or time.monotonic() >= self._drain_ends)
        limit = LIMITS.urgent_resume_hint if has_no_time else LIMITS.resume_hint
        resume_hint = await self._service.resume_hint(limit) if self._service else ""
        self._apply([Send(self._members.indices, m.Drained(resume_hint))])
        return resume_hint

    async def close(self, *, is_result_stored: bool = False) -> None:
        """Tells the members that they may exit, and stops serving. Call it after host 0 has stored the result."""
        members = self._members
        # Let the members disconnect first. Closing a socket with unread input resets it, which can lose the verdict.
        self._apply([Send(members.indices, m.Released(is_result_stored))])
        await self._until(lambda: not members.indices, LIMITS.release)
        await self._until(lambda: not members.away, self._job.plan.liveness.reconnect_window)
        await self._listener.close()
        self._answering.cancel()
        self._tasks.cancel()

    def _end_drain_within(self, seconds: float) -> None:
        self._drain_ends = min(self._drain_ends, time.monotonic() + seconds)

    def _crash(self, error: BaseException) -> None:
        self._apply(self._coordinator.abort(of_bug(error)))

    async def _until(self, condition: Callable[[], bool], limit: float) -> None:
        if self._coordinator.is_finished:  # A cancelled job does not wait for its hosts.
            await self._changes.until(condition, limit)

    async def _serve(self, channel: Channel, answer: m.Answer) -> None:
        members, attach = self._members, answer.attach
        if isinstance(attach, m.Enrol):
            index, refusal = members.enrol()
            channel.send(handshake.welcome(answer, self._key, self._invitation, m.Counts(), refusal, index))
            return
        counts, refusal = members.answer(attach)
        channel.send(handshake.welcome(answer, self._key, self._invitation, counts, refusal))
        if refusal or not attach:
            return
        handshake.keep_alive(channel, self._job.plan.liveness)
        self._apply(members.attach(channel, attach))
        try:
            while True:
                self._apply(members.receive(attach.index, channel, await channel.receive(m.ToCoordinator)))
                # Reading buffered data never yields to the event loop, so yield here to serve other members too.
                await asyncio.sleep(0)
        except Closed as error:
            self._apply(members.detach(attach.index, channel, str(error), is_final=isinstance(error, Garbled)))

    async def _keep_time(self) -> None:
        deadline = self._job.deadline
        while True:
            self._apply(self._members.tick(await tick(_TICK_SECONDS)))
            self._host_requests.give_up_on_the_lost()
            if deadline and time.monotonic() >= deadline.at:
                self._apply(self._coordinator.reach_deadline(deadline.name))
                self._end_drain_within(self._grace)
                deadline = None

    def _apply(self, effects: list[Effect]) -> None:
        service = self._service
        # Wake the coroutines that wait for a condition. Every message and clock tick leads to this method, so they miss
        # no change of state.
        self._changes.notify()
        for effect in effects:
            match effect:
                case Send():
                    self._send(effect)
                case AskToStart():
                    self._tasks.start(self._ask_to_start(effect))
                case AskService():
                    self._answering.start(self._ask_service(effect))
                case HostReplied():
                    self._host_requests.hear(effect.reply)
                case Departing():
                    self._tasks.start(self._let_go(effect.peer))
                case Restarting() if service:
                    self._drain_ends = float("inf")
                    self._answering.cancel()
                    service.restarting()
                case Stopping():
                    self._end_drain_within(self._grace)
                    if service:
                        service.stopping()
                    if effect.is_late and self._job.on_late_stop:
                        self._job.on_late_stop()

    def _send(self, send: Send) -> None:
        try:
            body = encode(send.message)
        except DistributedError as too_large:  # The values that the ranks have gathered at a barrier are too large.
            self._apply(self._coordinator.abort(capture(too_large)))
            return
        for index in send.to:
            self._members.send(index, body)

    async def _ask_to_start(self, question: AskToStart) -> None:
        assert self._job.may_start
        try:
            may_start = await on_thread(partial(self._job.may_start, question.has_everyone))
        except DistributedError as error:
            fault = Fault(kind=Kind.CLUSTER, summary=str(error), retryable=error.retryable)
            self._apply(self._coordinator.abort(fault))
        else:
            self._apply(self._coordinator.hear_whether_to_start(may_start))

    async def _let_go(self, peer: m.Peer) -> None:
        if self._service:
            await self._service.drain_host(peer.host)
        self._apply(self._coordinator.let_go(peer))

    async def _ask_service(self, asked: AskService) -> None:
        assert self._service
        answer = self._service.answer(asked.request.body, lambda: self._host_requests.hosts(asked.peers.values()))
        self._apply(self._coordinator.reply(asked, await m.Reply.of(asked.request.id, answer)))


class _Listener:
    """Accepts connections on the coordinator's port, and passes those that prove the job's key to ``serve``."""

    def __init__(
        self, plan: Plan, key: bytes, tasks: WatchedTasks, serve: Callable[[Channel, Answer], Awaitable[None]]
    ) -> None:
        self._key, self._tasks, self._serve = key, tasks, serve
        members = len(plan.membership.names)
        self._most_unproven = members + _MOST_STRANGERS
        _allow_open_files(members + self._most_unproven + _OTHER_OPEN_FILES)
        #: The connections that have not finished their handshake, oldest first.
        self._unproven: dict[Channel, None] = {}
        self._strangers = 0
        self._socket = bind(plan.ports, loopback=plan.loopback, purpose="the job's other hosts", listens=True)
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._accepting = tasks.start(self._accept())

    async def close(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, (address, *_) = await asyncio.get_running_loop().sock_accept(self._socket)
                channel = Channel(*await asyncio.open_connection(sock=connection))
            except OSError:  # The client has disconnected, or this process is out of file descriptors for now.
                await asyncio.sleep(0.05)
                continue
            # Drop the oldest unauthenticated connection, so that idle connections cannot lock a member out.
            if len(self._unproven) >= self._most_unproven:
                del self._unproven[oldest := next(iter(self._unproven))]
                oldest.abort()
            self._unproven[channel] = None
            self._tasks.start(self._admit(channel, address))

    async def _admit(self, channel: Channel, address: str) -> None:
        try:
            answer = await handshake.challenge(channel, self._key)
            self._unproven.pop(channel, None)
            await self._serve(channel, answer)
        except Closed as error:
            self._strangers += 1
            if self._strangers <= _MOST_STRANGERS_LOGGED:
                logger.warning("Dropped a connection from %s: %s.", address.removeprefix("::ffff:"), error)
        finally:
            self._unproven.pop(channel, None)
            channel.close()


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


class _HostRequests:
    """Sends the checkpoint service's requests to the hosts, and matches their replies. A lost host gives an error."""

    def __init__(self, send: Callable[[Send], None], can_be_asked: Callable[[Peer], bool]) -> None:
        self._send, self._can_be_asked = send, can_be_asked
        self._ids = itertools.count()
        self._open: dict[int, tuple[Peer, asyncio.Future[Reply | None]]] = {}

    def hosts(self, peers: Iterable[Peer]) -> list[Host]:
        return [Host(peer.host, partial(self._ask, peer)) for peer in first_member_of_each_host(peers)]

    def hear(self, reply: Reply) -> None:
        if (found := self._open.get(reply.id)) and not found[1].done():
            found[1].set_result(reply)

    def give_up_on_the_lost(self) -> None:
        for peer, reply in self._open.values():
            if not (reply.done() or self._can_be_asked(peer)):
                reply.set_result(None)

    async def _ask(self, peer: Peer, body: ToUploader) -> Any:
        number, reply = next(self._ids), None
        if self._can_be_asked(peer):
            self._open[number] = peer, asyncio.Future()
            try:
                self._send(Send([peer.index], UploaderRequest(number, body)))
                reply = await self._open[number][1]
            finally:
                del self._open[number]
        if reply is None:
            raise ClusterError(f"{peer.host} has left the job.", retryable=True)
        return reply.result()
