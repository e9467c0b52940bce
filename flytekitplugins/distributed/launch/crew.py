"""One attempt's processes on one host, as its agent sees them: supervisors and ranks, each on its own connection."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict

from ..diagnosis.faults import Fault, Kind, name_ranks, of_exit
from ..diagnosis.stacks import format_frames, parse_faulthandler, users_part
from ..log import logger
from . import family
from .rank import STACK_SIGNAL
from .spec import Desk
from .wire import Channel, Closed, Message, encode

#: How long ranks have for their exit handlers after a success.
_EXIT_SECONDS = 120
_KILL_SECONDS = 15


class Crew:
    def __init__(
        self,
        attempt: int,
        desk: Desk,
        tell: Callable[[bytes], None],
        recent: Callable[[int], str],
        flush_lines: Callable[[], Awaitable[None]],
    ) -> None:
        self._flush_lines = flush_lines
        self.attempt = attempt
        self._desk = desk
        self._tell = tell
        self._recent_lines = recent
        self._supervisors: dict[Channel, asyncio.Event] = {}
        self._ranks: dict[int, Channel] = {}
        self._pids: dict[int, int] = {}
        self._without_stack: set[int] = set()
        self._dumping: asyncio.Task[None] | None = None
        self._ending = False

    @property
    def is_waiting(self) -> bool:
        return not self._supervisors

    async def serve(self, channel: Channel, first: Message) -> None:
        if self._ending or first["attempt"] not in (None, self.attempt):
            return
        if first["type"] == "supervising":
            await self._serve_supervisor(channel, first["ranks"])
            return
        self._ranks[first["rank"]], message = channel, first
        while True:
            if message["type"] == "stack":
                self._without_stack.discard(message["rank"])
            elif message["type"] == "fault":
                await self._flush_lines()  # So that the verdict has the rank's last lines.
            self._tell(encode(message["type"], **message))
            message = await channel.receive()

    def pass_on(self, message: Message) -> None:
        """From the coordinator to the ranks."""
        frame = encode(message["type"], **message)
        for rank, channel in self._ranks.items():
            if message.get("only", rank) == rank and message.get("but") != rank:
                channel.send_encoded(frame)
        if message["type"] == "stacks":
            self._without_stack = set(self._pids)
            self._dumping = asyncio.create_task(self._dump_stacks())

    async def end(self, succeeded: bool) -> None:
        """Returns once every process has gone."""
        self._ending = True
        if succeeded:
            self.pass_on({"type": "leave"})
            await self._await_supervisors(_EXIT_SECONDS)
            if self._pids:
                logger.warning(
                    "Ending %s, still busy with threads or exit handlers %d s after the job's end. Wait for such work "
                    "before the function returns.",
                    *(name_ranks(self._pids), _EXIT_SECONDS),
                )
        for supervisor in self._supervisors:
            supervisor.send("kill")
        await self._await_supervisors(_KILL_SECONDS)
        for pid in self._pids.values():  # Those of a supervisor that is frozen.
            family.kill_group(pid)
        for channel in self._ranks.values():
            channel.close()

    async def _await_supervisors(self, seconds: float) -> None:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(gone.wait() for gone in self._supervisors.values())), seconds)

    async def _serve_supervisor(self, channel: Channel, ranks: list[int]) -> None:
        gone = self._supervisors[channel] = asyncio.Event()
        running = set(ranks)
        channel.send("accepted", attempt=self.attempt)
        try:
            while True:
                message = await channel.receive()
                if message["type"] == "forked":
                    self._pids.update(message["pids"])
                elif message["type"] == "exited":
                    running.discard(rank := message["rank"])
                    self._pids.pop(rank)
                    if message["code"] == -signal.SIGABRT:
                        await asyncio.sleep(0.1)  # For the console to read why.
                    if not self._ending:
                        await self._flush_lines()
                    fault = of_exit(message["code"], self._read_trace(rank), self._recent_lines(rank))
                    self._report(rank, "fault", fault=asdict(fault))
                else:
                    while running:
                        self._pids.pop(rank := running.pop())
                        self._report(rank, "retired")
        except Closed:
            for rank in running:
                if (pid := self._pids.pop(rank, None)) and not self._ending:
                    family.kill_group(pid)
                fault = Fault(kind=Kind.LAUNCHER, summary="was lost with its supervisor process, which was killed")
                self._report(rank, "fault", fault=asdict(fault))
        finally:
            gone.set()

    async def _dump_stacks(self) -> None:
        # Only for ranks that do not answer: reading the frames of a running interpreter from a signal can crash it.
        await asyncio.sleep(1.5)
        for rank in self._without_stack & self._pids.keys():
            with suppress(OSError):
                os.truncate(self._desk.trace(rank), 0)
                os.kill(self._pids[rank], STACK_SIGNAL)
        await asyncio.sleep(0.5)
        for rank in self._without_stack:
            self._report(rank, "stack", stack=format_frames(users_part(parse_faulthandler(self._read_trace(rank)))))

    def _read_trace(self, rank: int) -> str:
        try:
            return self._desk.trace(rank).read_text(errors="replace").partition("\nExtension modules:")[0]
        except OSError:
            return ""

    def _report(self, rank: int, kind: str, **fields: object) -> None:
        if not self._ending:
            self._tell(encode(kind, rank=rank, attempt=self.attempt, **fields))
