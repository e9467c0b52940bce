"""A host's agent, in its task process: it joins the coordinator, has the ranks started, and relays between them."""

import asyncio
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from .. import clusters
from ..config import seconds
from ..diagnosis.exceptions import capture
from ..diagnosis.faults import Fault, of_join_timeout, of_lost_host, of_stop
from ..diagnosis.verdict import Verdict, decide
from ..log import logger
from . import network
from .console import Console
from .crew import Crew
from .job import Job, Outcome
from .link import BATCH_SECONDS
from .plan import Member
from .spec import Desk, Spec
from .starters.base import Site, Starter
from .wire import Channel, Closed, Message

#: A socket's path may have about 100 bytes, and mpirun splits its ssh command at spaces and colons.
_LONGEST_TEMP = 60
_PROBE_SECONDS = 3
_LAST_LINES_SECONDS = 0.1


def _make_desk() -> Desk:
    temp = tempfile.gettempdir()
    usable = len(os.fsencode(temp)) <= _LONGEST_TEMP and not set(temp) & set(" :%")
    return Desk(Path(tempfile.mkdtemp(prefix="distributed-", dir=temp if usable else "/tmp")))


def _make_spec(job: Job, member: Member) -> Spec:
    plan = job.plan
    env = {**clusters.without_launcher(os.environ), **member.env}
    if sum(each.ranks for each in plan.members) > 1:
        env.setdefault("OMP_NUM_THREADS", "1")  # As torchrun: every rank taking every core stalls them all.
    # torchrun's own store is on the master port.
    keeps_port = plan.in_place and not plan.alone and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return Spec(
        placement=plan.placement,
        framework=job.config.framework,
        max_restarts=job.config.max_restarts,
        in_place=plan.in_place,
        loopback=plan.loopback,
        port=plan.placement.master_port if keeps_port else 0,
        preload=job.preload,
        env=env,
        cwd=os.getcwd(),
        path=list(sys.path),
        argv=list(sys.argv),
    )


class Agent:
    def __init__(self, job: Job, member: Member, console: Console, make_starter: Callable[[Site], Starter]) -> None:
        self._job, self._member, self._console = job, member, console
        self._coordinator: Channel | None = None
        self._crew: Crew | None = None
        #: From the coordinator, and this host's own verdict if it cannot hear the coordinator.
        self._inbox: asyncio.Queue[Message | Fault] = asyncio.Queue()
        self._tasks: list[asyncio.Task[None]] = []
        self._leader_rank: int | None = None
        self._announced: Message | None = None
        self._released = asyncio.Event()
        self.is_vouched_for = False
        self._desk = _make_desk()
        try:
            spec = _make_spec(job, member)
            self._desk.write_spec(spec)
            site = Site(job, member, self._desk, spec.env, console.show, self._fail, self._is_waiting)
            self.starter = make_starter(site)
        except BaseException:
            shutil.rmtree(self._desk.path)
            raise

    async def run(self, ports: tuple[int, ...]) -> Outcome:
        """Returns when the job has its outcome and this host's ranks have gone."""
        outcome = None
        server = await asyncio.start_unix_server(self._serve, self._desk.agent)
        self._console.listen(self._desk.console, self._member.index)
        self._tasks.append(asyncio.create_task(self._follow_coordinator(ports)))
        try:
            outcome = await self._obey()
        finally:
            server.close()
            await self._end_attempt(succeeded=outcome is not None and outcome.verdict is None)
            await self.starter.close()
        return outcome

    async def await_release(self) -> None:
        """Until host 0 has stored the job's result, or is lost."""
        await self._released.wait()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._coordinator:
            self._coordinator.close()
        shutil.rmtree(self._desk.path, ignore_errors=True)

    def stop(self) -> None:
        """This host has received SIGTERM."""
        if self._coordinator:
            self._coordinator.send("host_signalled")
        else:
            self._give_up(replace(of_stop(), host=self._member.host))

    async def coordinator_answers(self) -> bool:
        plan = self._job.plan
        try:
            channel, announced = await network.dial(
                plan.address, plan.ports, self._job.key, time.monotonic() + _PROBE_SECONDS
            )
        except Closed:
            return False
        channel.abort()
        # Host 0 of an elastic job announces the port of torchrun's store, which differs if it was started again.
        return self._announced in (None, announced)

    def part(self) -> None:
        """Send the ranks' last lines."""
        self._send_lines()
        if self._coordinator:
            self._coordinator.send("parted")

    def _send_lines(self) -> None:
        for rank, lines in self._console.take_latest(self._member.index).items():
            if self._coordinator and self._crew:
                self._coordinator.send("printed", rank=rank, attempt=self._crew.attempt, lines=lines)

    async def _flush_lines(self) -> None:
        """Send what the ranks have printed up to now, unless the console is held up by the reader of its output."""
        await asyncio.wait([asyncio.wrap_future(self._console.caught_up())], timeout=_LAST_LINES_SECONDS)
        self._send_lines()

    async def _obey(self) -> Outcome:
        while True:
            message = await self._inbox.get()
            if isinstance(message, Fault):
                return Outcome(decide([message]), agreed=False)
            match message["type"]:
                case "outcome":
                    verdict = message["verdict"] and Verdict.from_json(message["verdict"])
                    return Outcome(verdict, dict(message["results"]))
                case "start":
                    await self._end_attempt(succeeded=False)
                    assert self._coordinator
                    send = self._coordinator.send_encoded
                    self._crew = Crew(message["attempt"], self._desk, send, self._console.recent, self._flush_lines)
                    await self.starter.start(message)
                case "dismissed":
                    return Outcome(decide([replace(of_stop(), host=self._member.host)]), agreed=False)
                case "notice":
                    logger.info("%s", message["text"])
                case _ if self._crew:
                    if message["type"] == "go":
                        self._leader_rank = None if self._job.plan.elastic else 0
                    self._crew.pass_on(message)

    async def _end_attempt(self, succeeded: bool) -> None:
        if self._crew:
            await asyncio.gather(self._crew.end(succeeded), self.starter.end_attempt(succeeded))

    async def _follow_coordinator(self, ports: tuple[int, ...]) -> None:
        plan, limit = self._job.plan, seconds(self._job.config.join_timeout)
        deadline = time.monotonic() + limit
        leader = plan.expected[0] if not plan.placement.hosts else plan.placement.hosts[0]
        try:
            channel, announced = await network.dial(plan.address, ports, self._job.key, deadline)
        except Closed as obstacle:
            at = "" if leader == plan.address else f" at {plan.address}"
            self._give_up(of_join_timeout(f"{leader} could not be reached{at} ({obstacle})", limit))
            return
        try:
            await self._join(channel, announced, deadline)
            while (message := await channel.receive())["type"] != "released":
                if message["type"] != "beat":
                    self._inbox.put_nowait(message)
            why, self.is_vouched_for = "it left", message["vouch"]
        except Closed as error:
            why = network.SILENT if channel.silence > network.HEARTBEATS_MISSED else str(error)
        channel.close()
        self._give_up(of_lost_host(leader, self._leader_rank, why))

    async def _join(self, channel: Channel, announced: Message, deadline: float) -> None:
        own, dialled = (channel.writer.get_extra_info(end)[0] for end in ("sockname", "peername"))
        member, job, self._announced = self._member, self._job, announced
        offer, failure = {}, None
        try:
            offer = await self.starter.prepare(announced, dialled, own)
        except Exception as error:
            failure = replace(capture(error), host=member.host)
        about = {"index": member.index, "host": member.host, "ranks": member.ranks, "offer": offer}
        about |= {"node": job.plan.placement.node_rank if job.plan.in_place else None}
        about |= {"folder": str(job.folder / member.host), "own_address": own, "dialled_address": dialled}
        channel.send("join", member=about, patience=deadline - time.monotonic(), fault=failure and asdict(failure))
        self._coordinator = channel
        self._tasks.append(asyncio.create_task(self._keep_in_touch(channel)))

    async def _keep_in_touch(self, channel: Channel) -> None:
        while channel.silence <= network.HEARTBEATS_MISSED:
            for _ in range(round(network.HEARTBEAT_SECONDS / BATCH_SECONDS)):
                await asyncio.sleep(BATCH_SECONDS)
                self._send_lines()
            if self._job.plan.heartbeats:
                channel.send("beat")
                channel.silence += 1
        channel.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer)
        with suppress(Closed, asyncio.CancelledError):
            first = await channel.receive()
            # mpirun, on host 0, may be quicker than the order to start.
            while self._crew is None or (first["attempt"] or 0) > self._crew.attempt:
                await asyncio.sleep(0.01)
            await self._crew.serve(channel, first)
        channel.close()

    def _give_up(self, fault: Fault) -> None:
        self._inbox.put_nowait(fault)
        self._released.set()

    def _fail(self, fault: Fault) -> None:
        if self._job.plan.elastic and not self._job.plan.leads:
            self._give_up(replace(fault, host=self._member.host))
        elif self._coordinator:
            self._coordinator.send("host_fault", attempt=self._crew.attempt if self._crew else 0, fault=asdict(fault))

    def _is_waiting(self) -> bool:
        return self._crew is not None and self._crew.is_waiting
