"""The coordinator, in host 0's task process: it admits the members, runs the attempts and gives the one verdict."""

import asyncio
import resource
import socket
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..config import seconds
from ..diagnosis.faults import Fault, Kind, name_some, of_deadline, of_join_timeout, of_lost_host, of_stop
from ..diagnosis.verdict import decide
from ..errors import DistributedError
from ..log import logger
from . import network
from .attempt import Attempt
from .job import Job, Outcome
from .observer import Observer
from .seating import Peer, addresses_of
from .wire import Channel, Closed, Message, encode

_TICK_SECONDS = 0.1
_MOST_STRANGERS_LOGGED = 5


async def _on_daemon_thread(call: Callable[[], bool]) -> bool:
    """With ``asyncio.to_thread``, a call that waits for a store would keep the process from exiting."""
    result: Future[bool] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


class Coordinator:
    def __init__(self, job: Job, observer: Observer) -> None:
        config, plan = job.config, job.plan
        # The outer launcher owns the restarts of ranks that it started, and a lone rank may be sitting in a debugger.
        if plan.in_place:
            config = replace(config, nnodes=1, nproc_per_node="auto", max_restarts=0)
            config = replace(config, hang_timeout=None) if plan.alone else config
        self._config, self._plan, self._key, self._observer = config, plan, job.key, observer
        self._share_results, self._service = job.share_results, job.service
        self._may_start, self._deadline = job.may_start, job.deadline
        self._on_late_stop = job.on_late_stop
        self._asking_to_start = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        #: The members of an elastic job that have had SIGTERM. They leave once the ranks have saved.
        self._leaving: set[Peer] = set()
        self._peers: dict[int, Peer] = {}
        self._attempt: Attempt | None = None
        self._restarts = 0
        self._finished = False
        self._strangers = 0
        self._parted: set[int] = set()
        #: Seconds, not counting those in which this process was suspended.
        self._now = 0.0
        self._join_by = seconds(config.join_timeout)
        self._remind_at = 1.0

    async def open(self, shared: Message) -> int:
        """Start listening, and return the port. ``shared`` is told to each member as it is admitted."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (needed := 2 * len(self._plan.expected) + 256):
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
        self._shared = shared
        listener = network.bind(self._plan.ports, loopback=self._plan.loopback, purpose="the job's other hosts")
        self._server = await asyncio.start_server(self._serve, sock=listener, backlog=socket.SOMAXCONN)
        self._ticking = asyncio.create_task(self._tick())
        port: int = listener.getsockname()[1]
        return port

    async def hear_last_lines(self) -> None:
        await self._until(lambda: self._parted.issuperset(self._peers), 1)

    async def close(self, *, vouch: bool = False) -> None:
        """Let the members go. Until then they know that host 0 is still storing the result."""
        self._server.close()
        self._ticking.cancel()
        # The members close first: closing on unread input resets the connection, and may take the verdict with it.
        self._broadcast(encode("released", vouch=vouch))
        await self._until(lambda: not self._peers, 5)
        self._finished = True
        for peer in list(self._peers.values()):
            peer.channel.abort()

    async def _until(self, condition: Callable[[], bool], limit: float) -> None:
        deadline = time.monotonic() + limit
        while self._finished and not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel, peer = Channel(reader, writer), None
        try:
            await network.admit(channel, self._key, self._shared)
            joined = await channel.receive()
            peer = Peer(channel, **joined["member"])
            self._join(peer, joined["patience"], joined["fault"])
            while True:
                self._handle(peer, await channel.receive())
        except (Closed, KeyError, TypeError, ValueError) as error:
            why = str(error) if isinstance(error, Closed) else f"it broke the protocol ({error!r})"
            if peer:
                self._lose(peer, why)
            elif (strangers := self._strangers + 1) <= _MOST_STRANGERS_LOGGED and not self._finished:
                self._strangers = strangers
                address = (writer.get_extra_info("peername") or "?")[0].removeprefix("::ffff:")
                logger.warning("Dropped a connection from %s: %s.", address, why)
        except asyncio.CancelledError:
            pass  # Python before 3.12 logs a server's cancelled handler as an error.
        finally:
            channel.abort()

    def _join(self, peer: Peer, patience: float, fault: Message | None) -> None:
        if peer.index not in range(len(self._plan.expected)):
            raise Closed(f"it is member {peer.index} of a job that has {len(self._plan.expected)}")
        if peer.index in self._peers:
            self._lose(self._peers[peer.index], "another process has joined in its place")
        if self._finished:
            raise Closed("the job has ended")
        self._peers[peer.index] = peer
        self._join_by = min(self._join_by, self._now + patience)
        self._observer.joining(len(self._peers), len(self._plan.expected))
        if fault:
            self._finish(Outcome(decide([Fault.from_json(fault)])))
        elif self._attempt:
            if self._plan.elastic:
                peer.channel.send("start", attempt=self._attempt.number)
        elif self._may_start:
            self._in_background(self._start_if_allowed(self._may_start))
        elif self._has_enough:
            self._start(0)

    async def _start_if_allowed(self, may_start: Callable[[bool], bool]) -> None:
        async with self._asking_to_start:
            if self._attempt or self._finished or not self._has_enough:
                return
            try:
                allowed = await _on_daemon_thread(partial(may_start, len(self._peers) == len(self._plan.expected)))
            except DistributedError as error:
                if not self._finished:
                    fault = Fault(kind=Kind.CLUSTER, summary=str(error), retryable=error.retryable)
                    self._finish(Outcome(decide([fault])))
                return
            if allowed and self._has_enough and not self._finished:
                self._start(0)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    @property
    def _has_enough(self) -> bool:
        return len(self._peers) >= self._fewest and 0 in self._peers

    @property
    def _fewest(self) -> int:
        return self._plan.elastic[0] if self._plan.elastic else len(self._plan.expected)

    def _lose(self, peer: Peer, why: str) -> None:
        peer.channel.abort()
        if self._peers.get(peer.index) is not peer:
            return
        del self._peers[peer.index]
        if self._attempt and not self._finished:
            rank = self._attempt.first_rank_of(peer)
            if rank is not None or not self._plan.elastic:
                self._attempt.fail(of_lost_host(peer.host, rank, why))

    def _handle(self, peer: Peer, message: Message) -> None:
        kind, attempt = message["type"], self._attempt
        if kind == "parted":
            self._parted.add(peer.index)
        if kind in ("beat", "parted") or (self._finished and kind != "printed"):
            return
        if kind == "host_signalled":
            self._hear_signal(peer)
        elif kind == "host_fault":
            fault = replace(Fault.from_json(message["fault"]), host=peer.host)
            if attempt is None or self._plan.elastic:
                self._finish(Outcome(decide([fault])))
            elif message["attempt"] == attempt.number:
                attempt.fail(fault)
        elif attempt and message["attempt"] == attempt.number:
            if kind == "request" and self._service:
                self._in_background(self._answer(peer, message, self._service.request(message["request"])))
            else:
                attempt.handle(peer, message)
        self._advance()

    def _hear_signal(self, peer: Peer) -> None:
        attempt = self._attempt
        if self._plan.elastic and peer.index:
            if not (attempt and attempt.is_running and attempt.first_rank_of(peer) is not None):
                peer.channel.send("dismissed")  # It has no rank with anything to save.
                return
            self._leaving.add(peer)
        if attempt:
            attempt.stop(peer)
        else:
            self._finish(Outcome(decide([replace(of_stop(), host=peer.host)])))

    def _check_deadline(self) -> None:
        if self._deadline and time.monotonic() >= self._deadline.at and not self._finished:
            fault, self._deadline = of_deadline(self._deadline.name), None
            if self._attempt:
                self._attempt.stop_at_deadline(fault)
            else:
                self._finish(Outcome(decide([fault])))

    async def _answer(self, peer: Peer, request: Message, result: Future[Any]) -> None:
        try:
            answer = {"value": await asyncio.wrap_future(result)}
        except DistributedError as error:
            answer = {"error": str(error), "retryable": error.retryable}
        except Exception:
            answer = {"error": f"Host 0 failed to answer a request:\n{traceback.format_exc()}", "retryable": False}
        if self._attempt and self._attempt.number == request["attempt"]:
            peer.channel.send("answer", only=request["rank"], id=request["id"], **answer)

    def _start(self, number: int) -> None:
        if number and self._service:
            self._service.restarting()
        self._attempt = Attempt(number, self._config, self._observer, self._broadcast, self._now)
        peers = [peer for _, peer in sorted(self._peers.items())]
        addresses = addresses_of(peers)
        first, world = 0, sum(peer.ranks for peer in peers)
        for peer in peers:
            # Only host 0 starts ranks on other hosts, and telling all hosts of all others would be quadratic.
            others = [] if peer.index else [{**p.offer, "address": addresses[p.site], "ranks": p.ranks} for p in peers]
            peer.channel.send("start", attempt=number, first_rank=first, world_size=world, hosts=others)
            first += peer.ranks

    def _advance(self) -> None:
        attempt = self._attempt
        if attempt and attempt.signalled and self._service:
            self._service.stopping()
        if attempt and attempt.signalled and attempt.has_returned and self._on_late_stop:
            self._on_late_stop()
            self._on_late_stop = None
        outcome = attempt.advance(self._now) if attempt and not self._finished else None
        if attempt is None or outcome is None:
            return
        # A stop ends the job, unless it concerns only hosts that an elastic job can do without.
        if outcome.verdict is None or attempt.signalled - self._leaving:
            self._finish(outcome)
            return
        cause = outcome.verdict.cause
        if cause.kind is Kind.RETIRED:
            logger.info("Restarting the ranks to admit a host.")
        else:
            # Ranks cannot restart in place on a host that is gone, unless the job can do without it.
            enough = self._plan.elastic or len(self._peers) == len(self._plan.expected)
            never_started = cause.kind is Kind.CLUSTER and cause.host is None
            if self._restarts == self._config.max_restarts or not enough or never_started:
                self._finish(outcome)
                return
            self._restarts += 1
            self._observer.failed(attempt.number, cause.rank, outcome.verdict.text)
            logger.warning("%s\nRestart %d of %d.", outcome.verdict.text, self._restarts, self._config.max_restarts)
        while self._leaving:
            if self._peers.get((peer := self._leaving.pop()).index) is peer:
                del self._peers[peer.index]
                peer.channel.send("dismissed")
        self._start(attempt.number + 1)

    def _finish(self, outcome: Outcome) -> None:
        self._finished = True
        self._server.close()
        verdict = outcome.verdict
        if verdict:
            self._observer.failed(self._attempt.number if self._attempt else 0, verdict.cause.rank, verdict.text)
        self._observer.finished(verdict is None)
        bare = encode("outcome", verdict=verdict and verdict.to_json(), results=[])
        full = bare if verdict else encode("outcome", verdict=None, results=list(outcome.results.items()))
        for peer in self._peers.values():
            peer.channel.send_encoded(full if peer.index == 0 or self._share_results else bare)

    def _broadcast(self, frame: bytes) -> None:
        for peer in self._peers.values():
            peer.channel.send_encoded(frame)

    async def _tick(self) -> None:
        beat_at = 0.0
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            self._now += min(time.monotonic() - before, 10 * _TICK_SECONDS)
            if self._plan.heartbeats and self._now >= beat_at:
                beat_at = self._now + network.HEARTBEAT_SECONDS
                self._beat()
            self._check_deadline()
            if self._attempt is None and not self._finished:
                self._await_members()
            self._advance()

    def _beat(self) -> None:
        self._broadcast(encode("beat"))
        for peer in list(self._peers.values()):
            peer.channel.silence += 1
            if peer.channel.silence > network.HEARTBEATS_MISSED:
                self._lose(peer, network.SILENT)

    def _await_members(self) -> None:
        if self._now < min(self._join_by, self._remind_at) or self._asking_to_start.locked():
            return
        absent = name_some([name for index, name in enumerate(self._plan.expected) if index not in self._peers])
        if self._now >= self._join_by:
            self._finish(
                Outcome(decide([of_join_timeout(f"{absent} did not join", seconds(self._config.join_timeout))]))
            )
        else:
            self._remind_at = self._now + network.REMINDER_SECONDS
            text = f"Waiting for {absent} to join ({len(self._peers)} of {len(self._plan.expected)} are here)."
            self._broadcast(encode("notice", text=text))
