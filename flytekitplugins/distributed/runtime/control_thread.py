"""The background thread whose event loop runs a host's agent and, on host 0, the job's coordinator."""

import asyncio
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..checkpoints.service import CheckpointService
from ..checkpoints.uploader import Uploader
from ..diagnosis.faults import Kind
from ..limits import LIMITS
from ..log import logger
from ..monitor.console import Console, RankLogs
from ..monitor.history import History
from ..monitor.status import status_line
from .coordinator.server import CoordinatorServer
from .host.agent import Agent
from .host.starters import make_starter
from .host.starters.starter import HostContext
from .spec import JobSpec, Outcome, make_key


class ControlThread(threading.Thread):
    """Runs this process's agents, and on host 0 the coordinator. ``uploaders`` matches ``job.plan.members``."""

    def __init__(
        self, job: JobSpec, history: History, service: CheckpointService | None, uploaders: Sequence[Uploader]
    ) -> None:
        super().__init__(name="distributed-agent", daemon=True)
        self._job, self._history, self._key = job, history, make_key(job)
        self._service, self._uploaders = service, uploaders
        self.agents: list[Agent] = []
        self.outcome: Future[Outcome] = Future()
        #: Resolved when this process is itself a rank and the calling thread should start that rank's work.
        self.own_rank: Future[HostContext] = Future()
        self.released = threading.Event()
        self.stop_signal: int | None = None
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._is_result_stored = False
        self._main = self._loop.create_task(self._run_job())

    def forward_stop(self) -> None:
        self._call_soon(self._stop_job)

    def forward_signal(self, number: int) -> None:
        if stops := number in self._job.stop_signals:
            if self.stop_signal == number == signal.SIGINT:
                raise KeyboardInterrupt  # A second Ctrl-C ends the job at once, without a graceful stop.
            self.stop_signal = self.stop_signal or number
        self._call_soon(partial(self._pass_signal, number, stops))

    def coordinator_answers(self) -> bool:
        return asyncio.run(self.agents[0].coordinator_answers())

    def close(self, is_result_stored: bool) -> None:
        self._is_result_stored = is_result_stored
        self._call_soon(self._closing.set)
        self.join()

    def cancel(self) -> None:
        try:
            self._call_soon(self._main.cancel)
            if self.is_alive():
                self.join()
        finally:  # A second Ctrl-C ends the wait, and the process may then exit before the control thread cleans up.
            for agent in self.agents:
                agent.remove_directory()

    def run(self) -> None:
        try:
            self._loop.run_until_complete(self._main)
        except BaseException as error:
            if not self.outcome.done():
                self.outcome.set_exception(error)
        finally:
            self.released.set()
            for task in (tasks := asyncio.all_tasks(self._loop)):
                task.cancel()
            unwinding = [*tasks, self._loop.create_task(asyncio.sleep(0))]
            self._loop.run_until_complete(asyncio.wait(unwinding, timeout=LIMITS.clean_up))
            self._loop.close()

    def _stop_job(self) -> None:
        # This method must not be named _stop(), since Python calls Thread._stop() in each forked child.
        # No signal can arrive before the agents exist, since _run_job() makes them before it first yields.
        if self.agents and not self.outcome.done():
            self.agents[0].stop()

    def _pass_signal(self, number: int, stops: bool) -> None:
        # Both happen in one turn of the event loop. Otherwise the stop's own SIGTERM could reach the ranks first.
        if stops:
            self._stop_job()
        for agent in self.agents:
            agent.pass_signal(number, stops=stops)

    def _call_soon(self, function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The event loop has already closed.
            self._loop.call_soon_threadsafe(function)

    async def _run_job(self) -> None:
        job, plan, server = self._job, self._job.plan, None
        for note in plan.notes:
            logger.info("%s", note)
        has_status = plan.leads and not plan.in_place
        files = RankLogs({each.index: job.log_dir(each.host) for each in plan.members} if job.keeps_output else {})
        console = Console(job.config.log_ranks, partial(status_line, self._history) if has_status else str, files)
        try:
            try:
                starter_for = partial(make_starter, own_rank=self.own_rank)
                for member, uploader in zip(plan.members, self._uploaders, strict=True):
                    self.agents.append(Agent(job, self._key, member, uploader, console, starter_for))
                if plan.leads:
                    invitation = self.agents[0].starter.invite()
                    server = CoordinatorServer(job, self._key, self._history, self._service, invitation)
                outcome = await self._run_agents((server.port,) if server else plan.ports)
            finally:
                await asyncio.to_thread(console.finish)
            for agent in self.agents:
                agent.send_last_lines()
            if server:
                await server.await_last_lines()
            if not outcome.is_agreed:
                self.agents[0].close()  # Disconnect now, so that the coordinator does not wait for this host.
            if verdict := outcome.verdict:
                outcome = replace(outcome, verdict=verdict.with_resume_hint(await self._drain(outcome, server)))
            self.outcome.set_result(outcome)
            self.agents[0].released.add_done_callback(lambda _: self.released.set())
            await self._closing.wait()
        finally:
            if server:
                await server.close(is_result_stored=self._is_result_stored)
            for agent in self.agents:
                agent.close()

    async def _drain(self, failed: Outcome, server: CoordinatorServer | None) -> str:
        """Waits for a failed job's checkpoint uploads. Returns a sentence that says where a retry would resume."""
        assert failed.verdict
        if failed.is_agreed and server:
            return await server.drain(failed.verdict.cause)
        if failed.is_agreed:
            await self.agents[0].drained.wait()
            return self.agents[0].resume_hint
        # A host that was only stopped says nothing about where a retry would resume: the job may go on without it.
        if not self._service or failed.verdict.cause.kind is Kind.STOPPED:
            return ""
        return await self._service.resume_hint(
            LIMITS.urgent_resume_hint if self._job.plan.in_place else LIMITS.resume_hint
        )

    async def _run_agents(self, ports: tuple[int, ...]) -> Outcome:
        running = [asyncio.create_task(agent.run(ports)) for agent in self.agents]
        try:
            await asyncio.wait(running, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for task in running:
                task.cancel()
            await asyncio.wait(running)
        errors = [task.exception() for task in running if not task.cancelled()]
        if error := next(filter(None, errors), None):
            raise error
        return running[0].result()
