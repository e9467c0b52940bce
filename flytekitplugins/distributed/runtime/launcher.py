"""``launch()``, in a task process. The process's agents and the coordinator share an event loop on another thread."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import replace
from functools import partial

from .. import signals
from ..diagnosis.faults import Kind
from ..frameworks import FRAMEWORKS
from ..limits import LIMITS
from ..log import logger
from ..monitor.console import Console
from ..monitor.history import History
from ..monitor.rank_logs import RankLogs
from ..monitor.status import status_line
from .coordinator.server import CoordinatorServer
from .host.agent import Agent
from .host.starters import make_starter
from .host.starters.starter import HostContext
from .job import JobSpec, Outcome, make_key
from .rank.entry import run_in_place
from .rank.stdio import flush_output


class JobResult:
    """How a job ended, in one task process. The hosts stay connected until :meth:`close`, which must be called."""

    def __init__(self, outcome: Outcome, own_error: BaseException | None, control: "_ControlThread") -> None:
        #: ``None`` after a success.
        self.verdict = outcome.verdict
        #: By rank, what the work returned, if it returned anything.
        self.results = outcome.results
        #: False if the coordinator could not be heard, so that the verdict is only this host's view.
        self.is_agreed = outcome.is_agreed
        #: What this process raised, if it was itself a rank.
        self.own_error = own_error
        #: The first of the job's ``stop_signals`` that this process has had.
        self.stop_signal = control.stop_signal
        self._control = control

    def await_release(self) -> bool:
        """Waits, on another host, until host 0 has closed or is lost. Returns host 0's ``is_result_stored``."""
        self._control.released.wait()
        return self._control.agents[0].is_result_stored

    def host_0_answers(self) -> bool:
        """Whether the coordinator that this host has left or lost is still running the job."""
        return asyncio.run(self._control.agents[0].coordinator_answers())

    def close(self, *, is_result_stored: bool = True) -> None:
        """On host 0 this lets the other hosts exit. If ``is_result_stored`` is false, they check the store first."""
        self._control.close(is_result_stored)


def launch(job: JobSpec, history: History, on_stuck: Callable[[JobResult], int]) -> JobResult:
    """Runs this process's part of a job, and returns when the job has ended and this host's ranks have gone.

    A process that is itself a rank may be stuck in a collective when the job fails, so that it cannot return. Then
    ``on_stuck`` is called on another thread, and the process exits with the code that it gives.
    """
    FRAMEWORKS[job.config.framework].check_installed()
    _fill_standard_descriptors()
    control, own_error = _ControlThread(job, history), None
    passed = () if job.plan.in_place else (*signals.USER_SIGNALS, *job.stop_signals)
    try:
        with signals.deferring_sigterm(), signals.listening_for(passed, control.forward_signal):
            with signals.forwarding_sigterm(control.forward_stop):
                control.start()
                cancelled = job.cancellation or Future()
                signals.wait_for_any(control.outcome, control.own_rank, cancelled)
            if cancelled.done():
                raise CancelledError
            if control.own_rank.done():
                own_error = _work_in_place(job, control, on_stuck)
            with signals.forwarding_sigterm(control.forward_stop):
                signals.wait_for_any(control.outcome)
                return JobResult(control.outcome.result(), own_error, control)
    except BaseException as error:  # Also whatever a signal handler raises, such as a test's time limit.
        control.cancel()
        if isinstance(error, KeyboardInterrupt | SystemExit):  # flytekit turns Ctrl-C into SystemExit.
            logger.warning("Interrupted. All ranks have been ended.")
        raise


def _fill_standard_descriptors() -> None:
    """If one of them is closed, the next socket takes its number, and whatever is printed there breaks the job."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _work_in_place(
    job: JobSpec, control: "_ControlThread", on_stuck: Callable[[JobResult], int]
) -> BaseException | None:
    """Makes the calling thread the member's rank. Returns what the work raised."""
    host, variables = control.own_rank.result(), dict(os.environ)
    has_left_work = threading.Event()
    # Ensures that one thread reports the result: this one, or the watchdog that ends a stuck rank.
    reporting = threading.Lock()

    def end_if_stuck() -> None:
        if control.outcome.exception() or not (outcome := control.outcome.result()).verdict:
            return
        if not has_left_work.wait(LIMITS.stuck) and reporting.acquire(blocking=False):
            code = on_stuck(JobResult(outcome, None, control))
            flush_output()
            os._exit(code)

    threading.Thread(target=end_if_stuck, name="distributed-watchdog", daemon=True).start()
    try:
        rank, world_size = host.member.index, len(job.plan.membership.names)
        return run_in_place(host.directory, host.setup, job.work, rank, world_size, has_left_work.set)
    finally:
        has_left_work.set()
        reporting.acquire()
        # The next task in this process would take the rank's variables for those of an outer launcher.
        if not job.work_ends_at_exit:
            for name in os.environ.keys() - variables.keys():
                del os.environ[name]
            os.environ.update(variables)


class _ControlThread(threading.Thread):
    """The thread of a task process that runs its agents and, on host 0, the coordinator."""

    def __init__(self, job: JobSpec, history: History) -> None:
        super().__init__(name="distributed-agent", daemon=True)
        self._job, self._history, self._key = job, history, make_key(job)
        self.agents: list[Agent] = []
        self.outcome: Future[Outcome] = Future()
        #: Set when the thread that called ``launch()`` is to do a rank's work.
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
                raise KeyboardInterrupt  # A second Ctrl-C does not wait for the ranks.
            self.stop_signal = self.stop_signal or number
            self.forward_stop()
        self._call_soon(partial(self._pass_signal, number, stops))

    def close(self, is_result_stored: bool) -> None:
        self._is_result_stored = is_result_stored
        self._call_soon(self._closing.set)
        self.join()

    def cancel(self) -> None:
        try:
            self._call_soon(self._main.cancel)
            if self.is_alive():
                self.join()
        finally:  # A second Ctrl-C ends the wait, and the process may then exit before this thread has cleaned up.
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
        # Thread has a _stop() of its own, which Python calls in each forked child, such as a DataLoader's worker.
        # _run_job() makes the agents before it first yields to the loop, so no signal can come too early for them.
        if self.agents and not self.outcome.done():
            self.agents[0].stop()

    def _pass_signal(self, number: int, stops: bool) -> None:
        for agent in self.agents:
            agent.pass_signal(number, stops=stops)

    def _call_soon(self, function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function)

    async def _run_job(self) -> None:
        job, plan, server = self._job, self._job.plan, None
        for notice in plan.notices:
            logger.info("%s", notice)
        has_status = plan.leads and not plan.in_place
        files = RankLogs({each.index: job.log_dir(each.host) for each in plan.members} if job.keeps_output else {})
        console = Console(job.config.log_ranks, partial(status_line, self._history) if has_status else str, files)
        try:
            try:
                starter_for = partial(make_starter, own_rank=self.own_rank)
                for member in plan.members:
                    self.agents.append(Agent(job, self._key, member, console, starter_for))
                if plan.leads:
                    server = CoordinatorServer(job, self._key, self._history, self.agents[0].starter.invite())
                outcome = await self._run_agents((server.port,) if server else plan.ports)
            finally:
                await asyncio.to_thread(console.finish)
            for agent in self.agents:
                agent.send_last_lines()
            if server:
                await server.await_last_lines()
            if not outcome.is_agreed:
                self.agents[0].close()  # This host leaves at once, so that the coordinator does not wait for it.
            if verdict := outcome.verdict:
                outcome = replace(outcome, verdict=verdict.with_outlook(await self._drain(outcome, server)))
            self.outcome.set_result(outcome)
            self.agents[0].released.add_done_callback(lambda _: self.released.set())
            await self._closing.wait()
        finally:
            if server:
                await server.close(is_result_stored=self._is_result_stored)
            for agent in self.agents:
                agent.close()

    async def _drain(self, failed: Outcome, server: CoordinatorServer | None) -> str:
        """Waits for the uploads that a failure has left in flight. Returns where another attempt would resume."""
        assert failed.verdict
        if failed.is_agreed and server:
            return await server.drain(failed.verdict.cause)
        if failed.is_agreed:
            await self.agents[0].drained.wait()
            return self.agents[0].outlook
        if not self._job.service or failed.verdict.cause.kind is Kind.STOPPED:  # The job may go on without this host.
            return ""
        return await self._job.service.outlook(LIMITS.hurried_outlook if self._job.plan.in_place else LIMITS.outlook)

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
