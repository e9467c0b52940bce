"""Assembles and runs one job, for a task, a script, the doctor and ``fake_context()`` alike.

Each task process of the job describes its part in a ``JobSpec``, and calls :func:`run`. A control thread then joins
host 0, has the ranks started and waits for the verdict, while the calling thread takes the signals. If the process is
itself a rank, the calling thread also does that rank's work.
"""

import os
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from typing import TypeVar

from . import signals
from .checkpoints.service import CheckpointService
from .checkpoints.uploader import Uploader
from .concurrency import start_thread
from .frameworks import FRAMEWORKS
from .limits import LIMITS
from .log import logger
from .monitor.guard import guarded
from .monitor.history import History
from .monitor.record import RecordKeeper
from .runtime.control_thread import ControlThread
from .runtime.rank.entry import run_in_place
from .runtime.rank.stdio import flush_output
from .runtime.spec import JobSpec

T = TypeVar("T")


class JobResult:
    """How a job ended, as one task process knows it. The hosts stay connected until :meth:`close` is called."""

    def __init__(
        self, control: ControlThread, own_error: BaseException | None = None, *, is_stuck: bool = False
    ) -> None:
        outcome = control.outcome.result()
        #: The cause of the failure, or ``None`` after a success.
        self.verdict = outcome.verdict
        #: By rank, what the work returned, if it returned anything.
        self.results = outcome.results
        #: False if the coordinator could not be heard, so that the verdict is only this host's view.
        self.is_agreed = outcome.is_agreed
        #: What this process raised, if it was itself a rank.
        self.own_error = own_error
        #: Whether this process is a rank that is still in the user's code, so that no caller can be given an error.
        self.is_stuck = is_stuck
        #: The first of the job's ``stop_signals`` that this process has had.
        self.stop_signal = control.stop_signal
        self._control = control

    def await_release(self) -> bool:
        """Waits, on another host, until host 0 has closed or is lost. Returns host 0's ``is_result_stored``."""
        self._control.released.wait()
        return self._control.agents[0].is_result_stored

    def host_0_answers(self) -> bool:
        """Returns whether the coordinator that this host has left or lost is still running the job."""
        return self._control.coordinator_answers()

    def close(self, *, is_result_stored: bool = True) -> None:
        """On host 0 this lets the other hosts exit. If ``is_result_stored`` is false, they check the store first."""
        self._control.close(is_result_stored)


def run(
    job: JobSpec,
    end: Callable[[JobResult], T],
    history: History | None = None,
    alongside: AbstractContextManager[object] | None = None,
) -> T:
    """Runs this process's part of the job, and returns what ``end`` makes of the result.

    A process that is itself a rank may be stuck in a collective when the job fails. ``end`` is then called on another
    thread, and the process exits after it: with the code of its ``SystemExit``, or else with that of the failure.

    Args:
        job: What to run.
        end: Reports or stores the result, and closes it. It is called once, when this host's ranks have gone.
        history: Gets the job's events on host 0.
        alongside: Is entered before the ranks start, and left before ``end`` is called.
    """
    FRAMEWORKS[job.config.framework].check_installed()
    _fill_standard_descriptors()
    history = history or History()
    with ExitStack() as last_uploads, ExitStack() as running:
        running.enter_context(alongside or nullcontext())
        events = guarded(history)
        if service := _checkpoint_service(job, events):
            running.callback(service.close)
        folders = [job.folder / member.host for member in job.plan.members]
        uploaders = [running.enter_context(closing(Uploader(job.storage, folder))) for folder in folders]
        record = last_uploads.enter_context(closing(RecordKeeper(job, history)))
        if job.on_late_stop:
            job = replace(job, on_late_stop=_marking_urgent(record, job.on_late_stop))

        def finish(result: JobResult) -> T:
            has_failed = result.verdict is not None
            with last_uploads:  # A stuck process never leaves the outer block.
                if job.on_late_stop and job.plan.leads and not has_failed:
                    signals.forward_sigterm(job.on_late_stop)  # The deck and the outputs are still to be uploaded.
                record.job_ended(has_failed=has_failed)
                running.close()
                for uploader in uploaders:
                    uploader.remove_local_files(has_failed=has_failed)
                return end(result)

        return finish(_await_result(job, ControlThread(job, events, service, uploaders), finish))


def _fill_standard_descriptors() -> None:
    """If one of them is closed, the next socket takes its number, and whatever is printed there breaks the job."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _checkpoint_service(job: JobSpec, history: History) -> CheckpointService | None:
    """Host 0's service answers the ranks. Another host's only says where to resume if host 0 is lost."""
    if not (locations := job.locations):
        return None
    new_output = job.new_output or (lambda: f"{locations.root}/exported/{secrets.token_hex(8)}")
    return CheckpointService(job.config, locations, job.storage, job.origin, history, new_output)


def _marking_urgent(record: RecordKeeper, on_late_stop: Callable[[], None]) -> Callable[[], None]:
    """After a stop signal, the time that is left belongs to the result and not to the logs."""

    def mark_urgent() -> None:
        if not record.is_urgent:
            record.is_urgent = True
            on_late_stop()

    return mark_urgent


def _await_result(job: JobSpec, control: ControlThread, finish: Callable[[JobResult], object]) -> JobResult:
    own_error, cancelled = None, job.cancellation or Future()
    passed_to_ranks = () if job.plan.in_place else (*signals.USER_SIGNALS, *job.stop_signals)
    try:
        with signals.deferring_sigterm(), signals.listening_for(passed_to_ranks, control.forward_signal):
            with signals.forwarding_sigterm(control.forward_stop):
                control.start()
                signals.wait_for_any(control.outcome, control.own_rank, cancelled)
            if cancelled.done():
                raise CancelledError
            if control.own_rank.done():
                own_error = _work_as_rank(job, control, finish)
            with signals.forwarding_sigterm(control.forward_stop):
                signals.wait_for_any(control.outcome)
                return JobResult(control, own_error)
    except BaseException as error:  # Also whatever a signal handler raises, such as a test's time limit.
        control.cancel()
        if isinstance(error, KeyboardInterrupt | SystemExit):  # flytekit turns Ctrl-C into SystemExit.
            logger.warning("Interrupted. All ranks have been ended.")
        raise


def _work_as_rank(job: JobSpec, control: ControlThread, finish: Callable[[JobResult], object]) -> BaseException | None:
    """Does the work on the calling thread, and returns what it raised."""
    host, variables = control.own_rank.result(), dict(os.environ)
    has_left_work = threading.Event()
    finishing = threading.Lock()  # Whichever thread takes it finishes the job.

    def exit_if_stuck() -> None:
        if control.outcome.exception() or not (verdict := control.outcome.result().verdict):
            return
        if has_left_work.wait(LIMITS.stuck) or not finishing.acquire(blocking=False):
            return
        code = verdict.cause.exit_code
        try:
            finish(JobResult(control, is_stuck=True))
        except SystemExit as exit_:
            code = int(exit_.code or 0)
        finally:
            flush_output()
            os._exit(code)

    start_thread(exit_if_stuck)
    try:
        rank, world_size = host.member.index, len(job.plan.membership.names)
        return run_in_place(host.directory, host.setup, job.work, rank, world_size, has_left_work.set)
    finally:
        has_left_work.set()
        finishing.acquire()
        # The next task in this process would take the rank's variables for those of an outer launcher.
        if not job.work_ends_at_exit:
            for name in os.environ.keys() - variables.keys():
                del os.environ[name]
            os.environ.update(variables)
