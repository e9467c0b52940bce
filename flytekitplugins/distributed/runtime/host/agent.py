"""The agent, which connects a host to the coordinator, starts the host's ranks, and relays their messages."""

import asyncio
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from ...checkpoints.downloader import Downloader
from ...checkpoints.uploader import Uploader
from ...concurrency import Changes, WatchedTasks, on_thread
from ...config import grace_seconds, seconds
from ...diagnosis.exceptions import capture, of_bug
from ...diagnosis.faults import Fault, Kind, of_join_timeout, of_loopback_master, of_lost_host, of_stop
from ...diagnosis.verdict import decide
from ...errors import ClusterError
from ...frameworks import devices
from ...limits import LIMITS
from ...log import logger
from ...monitor.console import Console
from ..plan import Member
from ..protocol import messages as m
from ..protocol.framing import Channel, Closed
from ..protocol.key import ADVICE, secret_in_home
from ..run_directory import RunDirectory
from ..spec import JobSpec, Outcome, make_setup
from .folder_link import FolderLink
from .starters.starter import HostContext, Starter
from .uplink import Uplink
from .worker_group import WorkerGroup


class Agent:
    """Carries out the coordinator's orders on one host: starts and ends its ranks, and relays their messages."""

    def __init__(
        self,
        job: JobSpec,
        key: bytes,
        member: Member,
        uploader: Uploader,
        console: Console,
        make_starter: Callable[[HostContext], Starter],
    ) -> None:
        self._job, self._member, self._uploader, self._console = job, member, uploader, console
        #: The coordinator's messages, and a ``Fault`` if this host has to give up without the coordinator.
        self._inbox: asyncio.Queue[m.ToAgent | Fault] = asyncio.Queue()
        self._tasks = WatchedTasks(self._crash)
        self._uplink = Uplink(job.plan, key, member.index, self._tasks, self._deliver, self._lose_host_0)
        self.coordinator_answers = self._uplink.coordinator_answers
        self._has_joined = False
        #: The host's GPUs. Once it has joined, these are only the ones that the framework can use.
        self._gpus = member.gpus
        #: The check of those GPUs before a restart. The new ranks wait for it.
        self._gpu_check: asyncio.Task[None] | None = None
        self._was_signalled = asyncio.Event()
        #: When the grace period of this host's first stop signal ends, by ``time.monotonic()``.
        self._grace_ends = math.inf
        self._is_dismissed = False
        self._workers: WorkerGroup | None = None
        self._rounds = Changes()
        self._server: asyncio.Server | None = None
        self._restoring = asyncio.Lock()
        #: The rank to blame if host 0 is lost. It stays ``None`` in an elastic job, where rank 0 may be elsewhere.
        self._rank_of_host_0: int | None = None
        #: Resolved when host 0 has allowed this host to exit, or is lost.
        self.released: asyncio.Future[None] = asyncio.Future()
        #: Set when host 0's checkpoint service needs no more uploads from this host, or host 0 is lost.
        self.drained = asyncio.Event()
        self.resume_hint = ""
        self.is_result_stored = False
        self._link = FolderLink(member.host, job.folder / member.host)
        self._directory, setup = RunDirectory.create(), make_setup(job, member)
        self._env = setup.env
        try:
            self.starter = make_starter(
                HostContext(
                    job, member, self._directory, setup, console.show, self._fail, self._is_waiting, self._tasks
                )
            )
            self._briefing = self.starter.briefing()
        except BaseException:
            self._directory.remove()
            raise

    async def run(self, ports: tuple[int, ...]) -> Outcome:
        """Joins the job and follows the coordinator. Returns the job's outcome once this host's ranks have exited."""
        outcome = None
        await self._listen()
        self._tasks.start(self._join(ports))
        keeping_house = self._tasks.start(self._keep_house())
        try:
            outcome = await self._obey()
        finally:
            keeping_house.cancel()
            if self._server:
                self._server.close()
            await self._end_round(outcome is not None and outcome.verdict is None, is_cancelled=outcome is None)
            await self.starter.close()
        # A host that has left an elastic job stays for its checkpoint uploads, until its grace period ends.
        if self._is_dismissed:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.drained.wait(), self._grace_ends - time.monotonic())
        return outcome

    def stop(self) -> None:
        """Begins a graceful stop of the job, because this host has received SIGTERM."""
        self._was_signalled.set()
        self._grace_ends = min(self._grace_ends, time.monotonic() + grace_seconds(self._job.config))
        if self._has_joined:
            self._uplink.send(m.HostSignalled())
        else:
            self._give_up(replace(of_stop(), host=self._member.host))

    def pass_signal(self, number: int, *, stops: bool) -> None:
        if self._workers:
            self._workers.pass_on(m.ToRanks(m.PassSignal(number, stops)))

    def send_last_lines(self) -> None:
        if self._workers:
            self._workers.send_lines()
        self._uplink.send(m.LinesSent())

    def close(self) -> None:
        self._uplink.close()
        self._tasks.cancel()
        self.remove_directory()

    def remove_directory(self) -> None:
        """Removes the host's temporary run directory. Unlike the other methods, it may be called from any thread."""
        self._directory.remove()
        self._link.remove()

    async def _join(self, ports: tuple[int, ...]) -> None:
        job, member, limit = self._job, self._member, seconds(self._job.config.join_timeout)
        deadline = time.monotonic() + limit
        timeout = min(limit, LIMITS.loopback_join) if job.plan.doubts_address else limit
        try:
            invitation, dialled, own = await self._uplink.connect(ports, time.monotonic() + timeout)
        except Closed as obstacle:
            at = "" if self._host_0 == job.plan.address else f" at {job.plan.address}"
            unreached = f"{self._host_0} could not be reached{at} ({obstacle})"
            late = of_loopback_master(unreached) if timeout < limit else of_join_timeout(unreached, limit)
            may_lack_secret = job.plan.has_logins and job.secret is secret_in_home and not late.advice
            self._give_up(replace(late, advice=ADVICE) if may_lack_secret else late)
            return
        except ClusterError as error:
            self._give_up(Fault(kind=Kind.CLUSTER, summary=str(error)))
            return
        mpi, fault, warning = None, None, None
        try:
            self._gpus, warning = await on_thread(partial(devices.check, job.config.framework, member.gpus, self._env))
            mpi = await self.starter.prepare(invitation, dialled, own)
        except ClusterError as error:  # Its text says all, so the traceback is left out.
            fault = replace(capture(error), host=member.host, detail="")
        except Exception as error:
            fault = replace(capture(error), host=member.host)
        peer = m.Peer(
            index=member.index,
            host=member.host,
            node=member.node,
            ranks=member.ranks,
            folder=str(job.folder / member.host),
            own_address=own,
            dialled_address=dialled,
            mpi=mpi,
            gpus=self._gpus.ids,
        )
        warnings = (*(job.plan.warnings if member.index == 0 else ()), *filter(None, [warning]))
        self._uplink.send(m.Join(peer, deadline - time.monotonic(), fault, warnings))
        self._has_joined = True

    async def _obey(self) -> Outcome:
        while True:
            match message := await self._inbox.get():
                case Fault():
                    return Outcome(decide([message]), is_agreed=False)
                case m.Finished():
                    return Outcome(message.verdict, message.results)
                case m.Start():
                    await self._start_round(message)
                case m.Dismissed():
                    self._is_dismissed = True
                    return Outcome(decide([replace(of_stop(), host=self._member.host)]), is_agreed=False)
                case m.Waiting():
                    logger.info("%s", message.text)
                case m.ToRanks() if self._workers:
                    if isinstance(message.order, m.Assignment):
                        self._link.follow(message.order)
                        self._rank_of_host_0 = None if self._job.plan.membership.is_elastic else 0
                    self._workers.pass_on(message)

    async def _start_round(self, order: m.Start) -> None:
        await self._end_round(succeeded=False)
        if self._workers and self._gpus:
            self._gpu_check = self._tasks.start(self._check_gpus_again())
        await self._listen()
        self._link.claim()
        self._workers = WorkerGroup(
            order.restart,
            self._member.index,
            self._directory,
            self._console,
            self._tasks,
            self._uplink.send,
            self._briefing,
            Downloader(self._job.storage, self._job.folder / self._member.host),
            runs_script=self._job.work_ends_at_exit,
        )
        self._rounds.notify()
        await self.starter.start(order)

    async def _check_gpus_again(self) -> None:
        if loss := await on_thread(partial(devices.describe_loss, self._job.config.framework, self._gpus, self._env)):
            self._fail(Fault(kind=Kind.CLUSTER, summary=loss, retryable=True, restartable=False))

    async def _end_round(self, succeeded: bool, *, is_cancelled: bool = False) -> None:
        if self._workers:
            time_to_exit = None if is_cancelled else partial(self._time_to_exit, succeeded)
            ending = asyncio.ensure_future(self._workers.end(succeeded, time_to_exit))
            await asyncio.gather(ending, self.starter.end_round(succeeded, ending))

    async def _time_to_exit(self, succeeded: bool) -> None:
        """Acts as the timeout for the ranks' exit. SIGTERM shortens it, so that the result is stored before SIGKILL."""
        with suppress(asyncio.TimeoutError):
            limit = None if self._job.work_ends_at_exit else LIMITS.exit_handlers
            await asyncio.wait_for(self._was_signalled.wait(), limit if succeeded else LIMITS.exit_after_failure)
            await asyncio.sleep(LIMITS.exit_after_signal)

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(LIMITS.batch)
            await self._listen()
            if self._workers:
                self._workers.send_lines()

    async def _listen(self) -> None:
        """Opens the Unix sockets for the ranks in the run directory, or reopens them if their files were removed."""
        directory = self._directory
        async with self._restoring:
            if not os.path.exists(directory.console):
                directory.restore()
                self._console.listen(directory.console, self._member.index)
            if not os.path.exists(directory.agent):
                directory.restore()
                if self._server:
                    self._server.close()
                self._server = await asyncio.start_unix_server(self._accept, directory.agent, backlog=socket.SOMAXCONN)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.start(self._serve(Channel(reader, writer)))

    async def _serve(self, channel: Channel) -> None:
        with suppress(Closed), closing(channel):
            greeting = await channel.receive(m.Supervising | m.RankConnected)
            # Host 0's mpirun may start a supervisor on this host before the coordinator's Start message has arrived.
            await self._rounds.until(lambda: self._workers and self._workers.restart >= (greeting.restart or 0))
            if self._gpu_check and isinstance(greeting, m.RankConnected):
                await asyncio.wait([self._gpu_check])
            assert self._workers
            await self._workers.serve(channel, greeting)

    def _deliver(self, message: m.ToAgent) -> None:
        """Handles the coordinator's messages that can also arrive after the job's end, and queues all others."""
        match message:
            case m.UploaderRequest():
                self._tasks.start(self._answer(message))
            case m.Drained():
                self.resume_hint = message.resume_hint
                self.drained.set()
            case m.Released():
                self.is_result_stored = message.is_result_stored
                self._uplink.close()
                # Count host 0 as lost. This has no effect if its Finished message, with the job's outcome, is already
                # queued.
                self._lose_host_0("it left")
            case _:
                self._inbox.put_nowait(message)

    async def _answer(self, request: m.UploaderRequest) -> None:
        self._uplink.send(await m.Reply.of(request.id, self._uploader.answer(request.body)))

    @property
    def _host_0(self) -> str:
        plan = self._job.plan
        return plan.placement.hosts[0] if plan.placement.hosts else plan.membership.names[0]

    def _lose_host_0(self, why: str) -> None:
        self._give_up(of_lost_host(self._host_0, self._rank_of_host_0, why))

    def _fail(self, fault: Fault) -> None:
        if self._job.plan.membership.can_spare(self._member.index):
            self._tasks.start(self._leave_elastic_job(fault))
        else:
            self._uplink.send(m.HostFailed(self._workers.restart if self._workers else 0, fault))

    async def _leave_elastic_job(self, fault: Fault) -> None:
        # This host's torchrun also fails when host 0 dies. So report the fault only once host 0 is known to be
        # reachable. If it is not, the loss of host 0 becomes the root cause instead.
        await self._uplink.await_connection()
        self._give_up(replace(fault, host=self._member.host))

    def _crash(self, error: BaseException) -> None:
        self._uplink.send(m.HostFailed(0, fault := of_bug(error)))
        self._give_up(fault)

    def _give_up(self, fault: Fault) -> None:
        """Ends this host's part in the job with ``fault`` as the cause, without waiting for the coordinator."""
        self._inbox.put_nowait(fault)
        self.drained.set()
        if not self.released.done():
            self.released.set_result(None)

    def _is_waiting(self) -> bool:
        return self._workers is not None and self._workers.is_waiting
