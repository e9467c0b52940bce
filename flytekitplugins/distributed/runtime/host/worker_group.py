"""Manages the agent's connections to the supervisors and ranks that one round has started on its host."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakSet

from ...checkpoints.downloader import Downloader
from ...checkpoints.requests import BeginSave
from ...concurrency import Changes, WatchedTasks
from ...diagnosis.exceptions import of_exit
from ...diagnosis.faults import Fault, Kind, name_ranks
from ...diagnosis.stacks import format_stack, parse_faulthandler
from ...limits import LIMITS
from ...log import logger
from ...monitor.console import Console
from ..protocol import messages as m
from ..protocol.framing import Channel, Closed, encode
from ..rank.entry import STACK_SIGNAL
from ..run_directory import RunDirectory
from . import descendants


class WorkerGroup:
    """Relays messages to and from one host's ranks for one round, reports ranks that die, and ends them all."""

    def __init__(
        self,
        restart: int,
        member: int,
        directory: RunDirectory,
        console: Console,
        tasks: WatchedTasks,
        send: Callable[[m.FromRank], None],
        briefing: list[bytes],
        downloader: Downloader,
        *,
        runs_script: bool,
    ) -> None:
        self.restart, self._briefing, self._runs_script = restart, briefing, runs_script
        self._member, self._directory, self._console, self._tasks, self._send = member, directory, console, tasks, send
        self._downloader = downloader
        #: Each supervisor's connection, with an event that is set when it has exited.
        self._supervisors: dict[Channel, asyncio.Event] = {}
        self._supervised: set[int] = set()
        self._ranks: dict[int, Channel] = {}
        #: The process id of each running rank.
        self._pids: dict[int, int] = {}
        self._exits = Changes()
        self._without_stack: set[int] = set()
        #: The ranks that have asked for time to exit after a failure.
        self._cleaning_up: set[int] = set()
        #: The ranks whose connection has closed. If such a rank is still running, it has called ``exec``.
        self._detached: set[int] = set()
        #: The ranks that have begun a background save. They must run their exit handlers, which wait for the upload.
        self._background_savers: set[int] = set()
        self._is_ending = False

    @property
    def is_waiting(self) -> bool:
        return not self._supervisors

    async def serve(self, channel: Channel, greeting: m.Supervising | m.RankConnected) -> None:
        if self._is_ending or greeting.restart not in (None, self.restart):
            return
        if isinstance(greeting, m.Supervising):
            # A dying fork server and its replacement may both have forked a supervisor. Only the first is accepted.
            if greeting.restart is None or self._supervised.isdisjoint(greeting.ranks):
                self._supervised.update(greeting.ranks)
                await self._serve_supervisor(channel, greeting.ranks)
            return
        self._ranks[rank := greeting.rank] = channel
        for body in self._briefing:
            channel.send_bytes(body)
        downloads: WeakSet[asyncio.Task[None]] = WeakSet()
        try:
            await self._relay(rank, channel, downloads)
        finally:
            self._detached.add(rank)
            for each in downloads:
                each.cancel()

    async def _relay(self, rank: int, channel: Channel, downloads: WeakSet[asyncio.Task[None]]) -> None:
        while True:
            event = await channel.receive(m.RankEvent | m.CleaningUp | m.DownloaderRequest)
            if isinstance(event, m.DownloaderRequest):
                downloads.add(self._tasks.start(self._download(event, channel)))
                continue
            if isinstance(event, m.CleaningUp):
                self._cleaning_up.add(rank)
                continue
            if isinstance(event, m.Stack):
                self._without_stack.discard(rank)
            elif isinstance(event, m.ServiceRequest) and isinstance(event.body, BeginSave) and event.body.background:
                self._background_savers.add(rank)
            elif isinstance(event, m.Failed):
                await self._send_last_lines()
            self._send(m.FromRank(self.restart, rank, event))

    async def _download(self, request: m.DownloaderRequest, channel: Channel) -> None:
        channel.send(await m.Reply.of(request.id, self._downloader.answer(request.body)))

    def pass_on(self, message: m.ToRanks) -> None:
        body = encode(message.order)
        for rank, channel in self._ranks.items():
            if message.only in (None, rank) and message.but != rank:
                channel.send_bytes(body)
        if isinstance(message.order, m.SendStack):
            self._without_stack = self._pids.keys() - self._detached
            self._tasks.start(self._dump_missing_stacks())
        elif isinstance(message.order, m.Stop):
            for rank in self._detached & self._pids.keys():
                with suppress(OSError):
                    os.killpg(self._pids[rank], signal.SIGTERM)

    def send_lines(self) -> None:
        for rank, lines in self._console.take_latest(self._member).items():
            self._send(m.FromRank(self.restart, rank, m.Printed(lines)))

    async def end(self, succeeded: bool, time_to_exit: Callable[[], Awaitable[object]] | None) -> None:
        """Ends the ranks and supervisors. The ranks may exit by themselves until ``time_to_exit()`` returns."""
        self._is_ending = True
        # _pids lists only forked ranks, so after a failure there is no wait for a task process that is itself a rank.
        if time_to_exit and (succeeded or self._pids):
            self.pass_on(m.ToRanks(m.Exit() if succeeded else m.Abort()))
            waits = [asyncio.ensure_future(each) for each in (time_to_exit(), self._await_exits(succeeded))]
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for each in waits:
                    each.cancel()
            if busy := self._pids.keys() if succeeded else self._cleaning_up & self._pids.keys():
                advice = " Wait for such work before the function returns." if succeeded else ""
                logger.warning(
                    "Ending %s, still busy with threads or exit handlers after the job's end.%s",
                    name_ranks(busy),
                    advice,
                )
        for supervisor in self._supervisors:
            supervisor.send(m.Kill())
        await self._await_supervisors(LIMITS.clean_up)
        # If a rank is still running, its supervisor is frozen and has not killed it, so kill it from here.
        for pid in self._pids.values():
            descendants.kill_group(pid)
        for channel in self._ranks.values():
            channel.close()

    async def _await_exits(self, succeeded: bool) -> None:
        """Waits for the ranks to exit. After a failure it waits only briefly for ranks that do not ask for time.

        A rank that is frozen or blocked in native code cannot ask.
        """
        if succeeded:
            await self._exits.until(lambda: not self._pids)
        else:
            await self._exits.until(lambda: self._pids.keys().isdisjoint(self._ranks), LIMITS.abort)
            await self._exits.until(lambda: self._cleaning_up.isdisjoint(self._pids))

    async def _await_supervisors(self, seconds: float) -> None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(gone.wait() for gone in self._supervisors.values())), seconds)

    async def _serve_supervisor(self, channel: Channel, ranks: list[int]) -> None:
        gone = self._supervisors[channel] = asyncio.Event()
        running = set(ranks)
        channel.send(m.Accepted(self.restart))
        try:
            while True:
                match await channel.receive(m.FromSupervisor):
                    case m.Forked(pids=pids):
                        self._pids.update(pids)
                    case m.Exited(rank=rank, code=code):
                        running.discard(rank)
                        del self._pids[rank]
                        self._exits.notify()
                        await self._report_exit(rank, code)
                    case m.Retired():
                        while running:
                            del self._pids[rank := running.pop()]
                            self._report(rank, m.Retired())
                        self._exits.notify()
        except Closed:
            for rank in running:
                if (pid := self._pids.pop(rank, None)) and not self._is_ending:
                    descendants.kill_group(pid)
                fault = Fault(kind=Kind.LAUNCHER, summary="was lost with its supervisor process, which was killed")
                self._report(rank, m.Failed(fault))
        finally:
            gone.set()
            self._exits.notify()

    async def _report_exit(self, rank: int, code: int) -> None:
        if self._is_ending:
            return
        if code == -signal.SIGABRT:
            # Native code prints its reason as it aborts. Wait until that output has been read, so the error can quote
            # it.
            await asyncio.sleep(LIMITS.console)
        await self._send_last_lines()
        # A script that exits with code 0 and no report has ended with os._exit() or exec, which counts as success.
        if code == 0 and self._runs_script and rank not in self._background_savers:
            self._report(rank, m.Done(None))
            return
        self._report(rank, m.Failed(of_exit(code, self._read_trace(rank), self._console.recent(rank))))

    async def _send_last_lines(self) -> None:
        """Sends the ranks' latest output.

        It precedes a fault, so that the error can quote all that the rank printed.
        """
        await asyncio.wait([asyncio.wrap_future(self._console.caught_up())], timeout=LIMITS.console)
        self.send_lines()

    async def _dump_missing_stacks(self) -> None:
        """Gets the stacks of the ranks that have not answered, by a signal that makes faulthandler write to a file.

        A rank that is blocked in native code cannot answer. The other ranks get no signal, because reading a running
        interpreter's frames can crash it.
        """
        await asyncio.sleep(LIMITS.stacks / 2)
        for rank in self._without_stack & self._pids.keys():
            with suppress(OSError):
                os.truncate(self._directory.trace(rank), 0)
                os.kill(self._pids[rank], STACK_SIGNAL)
        await asyncio.sleep(LIMITS.stacks / 6)
        for rank in self._without_stack:
            self._report(rank, m.Stack(format_stack(parse_faulthandler(self._read_trace(rank)))))

    def _read_trace(self, rank: int) -> str:
        try:
            return self._directory.trace(rank).read_text(errors="replace").partition("\nExtension modules:")[0]
        except OSError:
            return ""

    def _report(self, rank: int, event: m.RankEvent) -> None:
        if not self._is_ending:
            self._send(m.FromRank(self.restart, rank, event))
