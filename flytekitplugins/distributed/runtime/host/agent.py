"""A host's agent, in its task process: it joins the coordinator, has the ranks started, and relays between them."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from ... import clusters
from ...config import seconds
from ...diagnosis.exceptions import capture, of_bug
from ...diagnosis.faults import Fault, of_join_timeout, of_lost_host, of_stop
from ...diagnosis.verdict import decide
from ...limits import LIMITS
from ...log import logger
from ...monitor.console import Console
from ..background import WatchedTasks, tick
from ..job import JobSpec, Outcome
from ..plan import Member
from ..protocol import handshake
from ..protocol import messages as m
from ..protocol.framing import Channel, Closed
from ..rank.environment import RankSetup
from ..run_directory import RunDirectory
from .starters.starter import HostContext, Starter
from .worker_group import WorkerGroup


def _make_setup(job: JobSpec, member: Member) -> RankSetup:
    plan = job.plan
    env = {**clusters.without_launcher(os.environ), **member.env}
    if sum(each.ranks for each in plan.members) > 1:
        env.setdefault("OMP_NUM_THREADS", "1")  # As torchrun: every rank taking every core stalls them all.
    # torchrun's own store is on the master port.
    keeps_port = plan.in_place and not plan.alone and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return RankSetup(
        placement=plan.placement,
        framework=job.config.framework,
        max_restarts=job.config.max_restarts,
        in_place=plan.in_place,
        loopback=plan.loopback,
        port=plan.placement.master_port if keeps_port else 0,
        preload=job.preload,
        work_ends_at_exit=job.work_ends_at_exit,
        env=env,
        cwd=os.getcwd(),
        path=list(sys.path),
        argv=list(sys.argv),
    )


class Agent:
    def __init__(
        self, job: JobSpec, key: bytes, member: Member, console: Console, make_starter: Callable[[HostContext], Starter]
    ) -> None:
        self._job, self._key, self._member, self._console = job, key, member, console
        self._coordinator: Channel | None = None
        self._workers: WorkerGroup | None = None
        #: From the coordinator, and this host's own verdict if it cannot hear the coordinator.
        self._inbox: asyncio.Queue[m.ToAgent | Fault] = asyncio.Queue()
        self._tasks = WatchedTasks(self._crash)
        self._leader_rank: int | None = None
        self._invitation: m.Invitation | None = None
        self.released: asyncio.Future[None] = asyncio.Future()
        self.is_result_stored = False
        self._directory = RunDirectory.create()
        try:
            setup = _make_setup(job, member)
            host = HostContext(
                job, member, self._directory, setup, console.show, self._fail, self._is_waiting, self._tasks
            )
            self.starter = make_starter(host)
            self._briefing = self.starter.briefing()
        except BaseException:
            self._directory.remove()
            raise

    async def run(self, ports: tuple[int, ...]) -> Outcome:
        """Returns when the job has its outcome and this host's ranks have gone."""
        outcome = None
        server = await asyncio.start_unix_server(self._accept, self._directory.agent)
        self._console.listen(self._directory.console, self._member.index)
        self._tasks.start(self._follow_coordinator(ports))
        try:
            outcome = await self._obey()
        finally:
            server.close()
            await self._end_round(succeeded=outcome is not None and outcome.verdict is None)
            await self.starter.close()
        return outcome

    def close(self) -> None:
        self._tasks.cancel()
        if self._coordinator:
            self._coordinator.close()
        self._directory.remove()

    def stop(self) -> None:
        """This host has received SIGTERM."""
        if self._coordinator:
            self._coordinator.send(m.HostSignalled())
        else:
            self._give_up(replace(of_stop(), host=self._member.host))

    async def coordinator_answers(self) -> bool:
        plan = self._job.plan
        try:
            channel, invitation = await handshake.dial(
                plan.address, plan.ports, self._key, time.monotonic() + LIMITS.probe
            )
        except Closed:
            return False
        channel.abort()
        # Host 0 of an elastic job names the port of torchrun's store, which differs if it was started again.
        return self._invitation in (None, invitation)

    def send_last_lines(self) -> None:
        """Send the ranks' last lines."""
        if self._workers:
            self._workers.send_lines()
        if self._coordinator:
            self._coordinator.send(m.LinesSent())

    async def _obey(self) -> Outcome:
        while True:
            match message := await self._inbox.get():
                case Fault():
                    return Outcome(decide([message]), is_agreed=False)
                case m.Finished():
                    return Outcome(message.verdict, message.results)
                case m.Start():
                    await self._end_round(succeeded=False)
                    assert self._coordinator
                    self._workers = WorkerGroup(
                        message.restart,
                        self._member.index,
                        self._directory,
                        self._console,
                        self._tasks,
                        self._coordinator.send,
                        self._briefing,
                    )
                    await self.starter.start(message)
                case m.Dismissed():
                    return Outcome(decide([replace(of_stop(), host=self._member.host)]), is_agreed=False)
                case m.Waiting():
                    logger.info("%s", message.text)
                case m.ToRanks() if self._workers:
                    if isinstance(message.order, m.Assignment):
                        self._leader_rank = None if self._job.plan.membership.is_elastic else 0
                    self._workers.pass_on(message)

    async def _end_round(self, succeeded: bool) -> None:
        if self._workers:
            await asyncio.gather(self._workers.end(succeeded), self.starter.end_round(succeeded))

    async def _follow_coordinator(self, ports: tuple[int, ...]) -> None:
        plan, limit = self._job.plan, seconds(self._job.config.join_timeout)
        deadline = time.monotonic() + limit
        leader = plan.membership.names[0] if not plan.placement.hosts else plan.placement.hosts[0]
        try:
            channel, invitation = await handshake.dial(plan.address, ports, self._key, deadline)
        except Closed as obstacle:
            at = "" if leader == plan.address else f" at {plan.address}"
            self._give_up(of_join_timeout(f"{leader} could not be reached{at} ({obstacle})", limit))
            return
        try:
            await self._join(channel, invitation, deadline)
            while not isinstance(message := await channel.receive(m.ToAgent), m.Released):
                self._inbox.put_nowait(message)
            why, self.is_result_stored = "it left", message.is_result_stored
        except Closed as error:
            why = handshake.silent_for(LIMITS.host_timeout) if channel.silence > LIMITS.host_timeout else str(error)
        channel.close()
        self._give_up(of_lost_host(leader, self._leader_rank, why))

    async def _join(self, channel: Channel, invitation: m.Invitation, deadline: float) -> None:
        own, dialled = (channel.writer.get_extra_info(end)[0] for end in ("sockname", "peername"))
        member, job, self._invitation = self._member, self._job, invitation
        mpi, fault = None, None
        try:
            mpi = await self.starter.prepare(invitation, dialled, own)
        except Exception as error:
            fault = replace(capture(error), host=member.host)
        peer = m.Peer(
            index=member.index,
            host=member.host,
            node=job.plan.placement.node_rank if job.plan.in_place else None,
            ranks=member.ranks,
            folder=str(job.folder / member.host),
            own_address=own,
            dialled_address=dialled,
            mpi=mpi,
        )
        channel.send(m.Join(peer, deadline - time.monotonic(), fault))
        self._coordinator = channel
        self._tasks.start(self._keep_in_touch(channel))

    async def _keep_in_touch(self, channel: Channel) -> None:
        since_heartbeat = 0.0
        while channel.silence <= LIMITS.host_timeout + LIMITS.heartbeat:
            since_heartbeat += await tick(LIMITS.batch)
            if self._workers:
                self._workers.send_lines()
            if self._job.plan.heartbeats and since_heartbeat >= LIMITS.heartbeat:
                channel.send(m.Heartbeat())
                channel.silence, since_heartbeat = channel.silence + since_heartbeat, 0
        channel.abort()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.start(self._serve(Channel(reader, writer)))

    async def _serve(self, channel: Channel) -> None:
        with suppress(Closed), closing(channel):
            greeting = await channel.receive(m.Supervising | m.RankConnected)
            # mpirun, on host 0, may be quicker than the order to start.
            while self._workers is None or (greeting.restart or 0) > self._workers.restart:
                await asyncio.sleep(0.01)
            await self._workers.serve(channel, greeting)

    def _crash(self, error: BaseException) -> None:
        fault = of_bug(error)
        if self._coordinator:
            self._coordinator.send(m.HostFailed(0, fault))
        self._give_up(fault)

    def _give_up(self, fault: Fault) -> None:
        self._inbox.put_nowait(fault)
        if not self.released.done():
            self.released.set_result(None)

    def _fail(self, fault: Fault) -> None:
        if self._job.plan.membership.can_spare(self._member.index):
            self._give_up(replace(fault, host=self._member.host))
        elif self._coordinator:
            self._coordinator.send(m.HostFailed(self._workers.restart if self._workers else 0, fault))

    def _is_waiting(self) -> bool:
        return self._workers is not None and self._workers.is_waiting
