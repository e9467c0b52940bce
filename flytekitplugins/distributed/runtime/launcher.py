"""A job as its task process sees it. The agents and the coordinator share one event loop on a thread of their own."""

import asyncio
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ..frameworks import FRAMEWORKS
from ..limits import LIMITS
from ..log import logger
from ..monitor.console import Console
from ..monitor.history import History
from ..monitor.status import status_line
from .coordinator.server import CoordinatorServer
from .host.agent import Agent
from .host.starters.elastic import TorchrunStarter
from .host.starters.forked import ForkServerStarter, InterpreterStarter
from .host.starters.in_place import InPlaceStarter
from .host.starters.mpirun import MpirunStarter
from .host.starters.starter import HostContext, Starter
from .job import Job, Outcome
from .protocol.framing import Closed
from .rank import entry, exiting


class Run:
    """Call :meth:`wait` once and :meth:`close` at last. Between them host 0 can store the result before others leave.

    A process that is already a rank may be stuck in a collective when the job fails. Then ``abandon`` is called on
    another thread in place of a return from :meth:`wait`, and the process exits with the code it gives.
    """

    def __init__(self, job: Job, history: History, abandon: Callable[["Run", Outcome], int]) -> None:
        self._job, self._history, self._abandon = job, history, abandon
        self._outcome: Future[Outcome] = Future()
        self._started: Future[HostContext] = Future()
        self._released = threading.Event()
        self._left_work = threading.Event()
        #: Whoever takes it tells the outcome: the thread that called wait(), or the one that abandons it.
        self._telling = threading.Lock()
        self._agents: list[Agent] = []
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._vouch = False
        self._main = self._loop.create_task(self._run())
        self._thread = threading.Thread(target=self._run_loop, name="distributed-agent", daemon=True)
        #: What this process raised as a rank.
        self.own_error: BaseException | None = None

    def wait(self) -> Outcome:
        try:
            with self._stopping_on_sigterm():
                self._thread.start()
                wait(list[Future[Any]]([self._outcome, self._started]), return_when=FIRST_COMPLETED)
            if self._started.done():
                self._work_in_place(self._started.result())
            with self._stopping_on_sigterm():
                return self._outcome.result()
        except BaseException as error:  # Also whatever a signal handler raises, such as a test's time limit.
            self._on_loop(self._main.cancel)
            self._thread.join()
            if isinstance(error, KeyboardInterrupt | SystemExit):  # flytekit turns Ctrl-C into SystemExit.
                logger.warning("Interrupted. All ranks have been ended.")
            raise

    def await_release(self) -> bool:
        """On the other hosts: wait until host 0 has closed its run or is lost. Returns whether it has vouched."""
        self._released.wait()
        return self._agents[0].is_vouched_for

    def host_0_answers(self) -> bool:
        """On the other hosts: whether the coordinator that this host has left or lost is still running the job."""
        return asyncio.run(self._agents[0].coordinator_answers())

    def close(self, *, vouch: bool = True) -> None:
        """Without ``vouch``, host 0 does not know whether the result was stored, and the other hosts must look."""
        self._vouch = vouch
        self._on_loop(self._closing.set)
        self._thread.join()

    def _work_in_place(self, host: HostContext) -> None:
        plan, before = self._job.plan, dict(os.environ)
        number, world_size = plan.members[0].index, len(plan.membership.names)
        try:
            with suppress(Closed):  # The job has already failed.
                spec, work = host.directory.read_spec(), self._job.work
                self.own_error = entry.run(
                    host.directory, spec, lambda: work, number, world_size, 0, self._left_work.set
                )
        finally:
            self._left_work.set()
            self._telling.acquire()
            # Or the next task in this process would take our variables for a launcher's.
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)

    @contextmanager
    def _stopping_on_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, lambda *_: self._on_loop(self._stop))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)

    def _stop(self) -> None:
        if self._agents and not self._outcome.done():
            self._agents[0].stop()

    def _on_loop(self, function: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function)

    def _run_loop(self) -> None:
        try:
            self._loop.run_until_complete(self._main)
        except BaseException as error:
            if not self._outcome.done():
                self._outcome.set_exception(error)
        finally:
            self._released.set()
            for task in (tasks := asyncio.all_tasks(self._loop)):
                task.cancel()
            self._loop.run_until_complete(asyncio.wait([*tasks, self._loop.create_task(asyncio.sleep(0))], timeout=5))
            self._loop.close()

    def _make_starter(self, host: HostContext) -> Starter:
        if self._job.plan.in_place:
            return InPlaceStarter(host, self._started)
        host.directory.work.write_bytes(pickle.dumps(self._job.work))
        if self._job.plan.membership.is_elastic:
            return TorchrunStarter(host)
        if self._job.config.framework == "mpi":
            return MpirunStarter(host)
        return InterpreterStarter(host) if InterpreterStarter.is_needed(host.env) else ForkServerStarter(host)

    async def _run(self) -> None:
        job, plan, coordinator = self._job, self._job.plan, None
        FRAMEWORKS[job.config.framework].check_installed()
        for notice in plan.notices:
            logger.info("%s", notice)
        has_status = plan.leads and not plan.in_place
        console = Console(job.config.log_ranks, partial(status_line, self._history) if has_status else str)
        try:
            try:
                for member in plan.members:
                    self._agents.append(Agent(job, member, console, self._make_starter))
                ports = plan.ports
                if plan.leads:
                    opening = CoordinatorServer(job, self._history)
                    ports = (await opening.open(self._agents[0].starter.invite()),)
                    coordinator = opening
                outcome = await self._run_agents(ports)
            finally:
                await asyncio.to_thread(console.finish)
            for agent in self._agents:
                agent.part()
            if coordinator:
                await coordinator.await_last_lines()
            if not outcome.agreed:
                self._agents[0].close()  # At once, so that the coordinator knows.
            self._outcome.set_result(outcome)
            if self._started.done() and outcome.verdict:
                threading.Thread(target=self._abandon_if_stuck, args=[outcome], daemon=True).start()
            watching = asyncio.create_task(self._watch_release())
            await self._closing.wait()
            watching.cancel()
        finally:
            if coordinator:
                await coordinator.close(is_result_stored=self._vouch)
            for agent in self._agents:
                agent.close()

    async def _run_agents(self, ports: tuple[int, ...]) -> Outcome:
        running = [asyncio.create_task(agent.run(ports)) for agent in self._agents]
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

    async def _watch_release(self) -> None:
        await self._agents[0].await_release()
        self._released.set()

    def _abandon_if_stuck(self, outcome: Outcome) -> None:
        if not self._left_work.wait(LIMITS.stuck) and self._telling.acquire(blocking=False):
            code = self._abandon(self, outcome)
            exiting.flush_output()
            os._exit(code)
