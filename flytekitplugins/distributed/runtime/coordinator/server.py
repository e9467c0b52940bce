"""The sockets, the clock and the threads around the coordinator."""

import asyncio
import resource
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ...clusters.network import bind
from ...diagnosis.exceptions import capture, of_bug
from ...diagnosis.faults import Fault, Kind
from ...errors import DistributedError
from ...limits import LIMITS
from ...log import logger
from ...monitor.observer import Observer
from ..background import WatchedTasks, on_daemon_thread, tick
from ..job import JobSpec
from ..protocol import handshake
from ..protocol import messages as m
from ..protocol.framing import Channel, Closed, encode
from .effects import AskService, AskToStart, Effect, Restarting, Send, Stopping
from .logic import Coordinator

_TICK_SECONDS = 0.1
_MOST_STRANGERS_LOGGED = 5


class CoordinatorServer:
    """Lives on the event loop of host 0's task process. It feeds the coordinator and carries out its effects."""

    def __init__(self, job: JobSpec, key: bytes, observer: Observer, invitation: m.Invitation) -> None:
        self._job, self._plan, self._key = job, job.plan, key
        self._coordinator = Coordinator(
            job.plan.config,
            job.plan.membership,
            observer,
            asks_to_start=job.may_start is not None,
            shares_results=job.share_results,
        )
        self._tasks = WatchedTasks(lambda error: self._apply(self._coordinator.abort(of_bug(error))))
        self._channels: dict[int, Channel] = {}
        self._strangers = 0
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (needed := 2 * len(self._plan.membership.names) + 256):
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
        listener = bind(self._plan.ports, loopback=self._plan.loopback, purpose="the job's other hosts", listens=True)

        def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.start(self._serve(Channel(reader, writer), invitation))

        async def accept() -> None:
            await (await asyncio.start_server(serve, sock=listener, backlog=socket.SOMAXCONN)).serve_forever()

        self._accepting = self._tasks.start(accept())
        self._tasks.start(self._keep_time())
        self.port: int = listener.getsockname()[1]

    async def await_last_lines(self) -> None:
        await self._until(lambda: self._coordinator.has_all_lines, LIMITS.last_lines)

    async def close(self, *, is_result_stored: bool = False) -> None:
        """Lets the members go. Until then they know that host 0 is still storing the result."""
        self._accepting.cancel()
        # The members close first: closing on unread input resets the connection, and may take the verdict with it.
        self._apply([Send(list(self._channels), m.Released(is_result_stored))])
        await self._until(lambda: not self._channels, LIMITS.release)
        self._tasks.cancel()

    async def _until(self, condition: Callable[[], bool], limit: float) -> None:
        deadline = time.monotonic() + limit
        while self._coordinator.is_finished and not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    async def _serve(self, channel: Channel, invitation: m.Invitation) -> None:
        index = None
        try:
            await handshake.admit(channel, self._key, invitation)
            message = await channel.receive(m.Join)
            index = self._admit(channel, message.peer.index)
            while True:
                self._apply(self._coordinator.receive(index, message))
                message = await channel.receive(m.ToCoordinator)
        except Closed as error:
            if index is None:
                self._log_stranger(channel, str(error))
            elif self._channels.get(index) is channel:
                self._lose(index, str(error))
        finally:
            channel.abort()

    def _admit(self, channel: Channel, index: int) -> int:
        if index >= (count := len(self._plan.membership.names)):
            raise Closed(f"it is member {index} of a job that has {count}")
        if index in self._channels:
            self._lose(index, "another process has joined in its place")
        if self._coordinator.is_finished:
            raise Closed("the job has ended")
        self._channels[index] = channel
        return index

    def _lose(self, index: int, why: str) -> None:
        self._channels.pop(index).abort()
        self._apply(self._coordinator.lose(index, why))

    def _log_stranger(self, channel: Channel, why: str) -> None:
        self._strangers += 1
        if self._strangers <= _MOST_STRANGERS_LOGGED and not self._coordinator.is_finished:
            address = (channel.writer.get_extra_info("peername") or "?")[0].removeprefix("::ffff:")
            logger.warning("Dropped a connection from %s: %s.", address, why)

    async def _keep_time(self) -> None:
        deadline, since_heartbeat = self._job.deadline, 0.0
        while True:
            elapsed = await tick(_TICK_SECONDS)
            self._apply(self._coordinator.tick(elapsed))
            if deadline and time.monotonic() >= deadline.at:
                self._apply(self._coordinator.reach_deadline(deadline.name))
                deadline = None
            if self._plan.heartbeats and (since_heartbeat := since_heartbeat + elapsed) >= LIMITS.heartbeat:
                self._apply([Send(list(self._channels), m.Heartbeat())])
                for index, channel in list(self._channels.items()):
                    channel.silence += since_heartbeat
                    if channel.silence > LIMITS.host_timeout + LIMITS.heartbeat:
                        self._lose(index, handshake.silent_for(LIMITS.host_timeout))
                since_heartbeat = 0

    def _apply(self, effects: list[Effect]) -> None:
        service = self._job.service
        for effect in effects:
            match effect:
                case Send():
                    self._send(effect)
                case AskToStart():
                    self._tasks.start(self._ask_to_start(effect))
                case AskService():
                    self._tasks.start(self._ask_service(effect))
                case Restarting() if service:
                    service.restarting()
                case Stopping():
                    if service:
                        service.stopping()
                    if effect.is_late and self._job.on_late_stop:
                        self._job.on_late_stop()
        if self._coordinator.is_finished:
            self._accepting.cancel()

    def _send(self, send: Send) -> None:
        try:
            body = encode(send.message)
        except DistributedError as too_large:  # The values that the ranks have brought to a barrier.
            self._apply(self._coordinator.abort(capture(too_large)))
            return
        for index in send.to:
            if channel := self._channels.get(index):
                channel.send_bytes(body)

    async def _ask_to_start(self, question: AskToStart) -> None:
        assert self._job.may_start
        try:
            may_start = await on_daemon_thread(partial(self._job.may_start, question.has_everyone))
        except DistributedError as error:
            fault = Fault(kind=Kind.CLUSTER, summary=str(error), retryable=error.retryable)
            self._apply(self._coordinator.abort(fault))
        else:
            self._apply(self._coordinator.hear_whether_to_start(may_start))

    async def _ask_service(self, asked: AskService) -> None:
        assert self._job.service
        request = asked.request
        try:
            reply = m.Reply(request.id, await asyncio.wrap_future(self._job.service.request(request.body)))
        except DistributedError as error:
            reply = m.Reply(request.id, error=str(error), retryable=error.retryable)
        except Exception:
            reply = m.Reply(request.id, error=f"Host 0 failed to answer a request:\n{traceback.format_exc()}")
        self._apply(self._coordinator.reply(asked, reply))
