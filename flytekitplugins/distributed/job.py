"""Assembles and runs one job, for a task, a script, ``flyte-distributed doctor`` and ``fake_context()`` alike.

The task process on each host describes its part in a ``JobSpec``, and calls :func:`run`. A control thread then connects
to host 0, starts the ranks and waits for the outcome, while the calling thread handles signals. If the process is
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
from .monitor.display_errors import guarded
from .monitor.history import History
from .monitor.record import RecordKeeper
from .runtime.control_thread import ControlThread
from .runtime.rank.entry import run_in_place
from .runtime.rank.stdio import flush_output
from .runtime.spec import JobSpec

T = TypeVar("T")


class JobResult:
    """The ranks' results, or the cause of the job's failure. The hosts stay connected until :meth:`close` is called."""

    def __init__(
        self, control: ControlThread, own_error: BaseException | None = None, *, is_stuck: bool = False
    ) -> None:
        outcome = control.outcome.result()
        #: The root cause of the job's failure, or ``None`` after a success.
        self.verdict = outcome.verdict
        #: What each rank returned, by rank. Ranks that returned ``None`` are left out.
        self.results = outcome.results
        #: False if the verdict is this host's own and not the coordinator's, as when host 0 was lost.
        self.is_agreed = outcome.is_agreed
        #: The exception that this process raised, if it was itself a rank.
        self.own_error = own_error
        #: Whether this process is a rank that is stuck in the user's code, so that no exception can reach its caller.
        self.is_stuck = is_stuck
        #: The first of the job's ``stop_signals`` that this process has received.
        self.stop_signal = control.stop_signal
        self._control = control

    def await_release(self) -> bool:
        """Waits until host 0 lets this host exit, or is lost. Returns whether host 0 has stored the job's result."""
        self._control.released.wait()
        return self._control.agents[0].is_result_stored

    def host_0_answers(self) -> bool:
        """Returns whether host 0 is still running the job, after this host has left it or lost its connection."""
        return self._control.coordinator_answers()

    def close(self, *, is_result_stored: bool = True) -> None:
        """Disconnects from the job. On host 0, this also lets the other hosts exit.

        If ``is_result_stored`` is false, the other hosts first check the store for the result.
        """
        self._control.close(is_result_stored)


def run(
    job: JobSpec,
    end: Callable[[JobResult], T],
    history: History | None = None,
    alongside: AbstractContextManager[object] | None = None,
) -> T:
    """Runs this process's part of the job, and returns the value of ``end(result)``.

    A process that is itself a rank may be stuck in a collective when the job fails. ``end`` is then called on another
    thread, and the process exits after it: with the code of its ``SystemExit``, or else with that of the failure.

    Args:
        job: What to run.
        end: Reports or stores the result, and closes it. It is called once, after this host's ranks have exited.
        history: Records the job's events on host 0.
        alongside: A context manager that is entered before the ranks start, and left before ``end`` is called.
    """
    _fill_standard_descriptors()
    history = history or History()
    with ExitStack() as after_end, ExitStack() as running:
        running.enter_context(alongside or nullcontext())
        FRAMEWORKS[job.config.framework].check_installed()
        events = guarded(history)
        if service := _checkpoint_service(job, events):
            running.callback(service.close)
        folders = [job.folder / member.host for member in job.plan.members]
        uploaders = [running.enter_context(closing(Uploader(job.storage, folder))) for folder in folders]
        record = after_end.enter_context(closing(RecordKeeper(job, history)))
        if job.on_late_stop:
            job = replace(job, on_late_stop=_marking_urgent(record, job.on_late_stop))

        def finish(result: JobResult) -> T:
            has_failed = result.verdict is not None
            # Run the cleanup callbacks here too, since a rank that is stuck in user code never leaves the outer `with`
            # block.
            with after_end:
                if job.on_late_stop and job.plan.leads and not has_failed:
                    # The Flyte deck and the outputs are still to be uploaded, so a SIGTERM from now on calls
                    # on_late_stop.
                    signals.forward_sigterm(job.on_late_stop)
                record.job_ended(has_failed=has_failed)
                running.close()
                for uploader in uploaders:
                    after_end.callback(uploader.remove_local_files, has_failed=has_failed)
                return end(result)

        return finish(_await_result(job, ControlThread(job, events, service, uploaders), finish))


def _fill_standard_descriptors() -> None:
    """Opens /dev/null in place of a closed stdin, stdout or stderr.

    Otherwise the next socket would take that descriptor, and printed text would corrupt its messages.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _checkpoint_service(job: JobSpec, history: History) -> CheckpointService | None:
    """Returns the checkpoint service, or ``None`` if the job has no checkpoint storage.

    Host 0's service answers the ranks. On other hosts it only finds where a retry would resume if host 0 is lost.
    """
    if not (locations := job.locations):
        return None
    new_output = job.new_output or (lambda: f"{locations.root}/exported/{secrets.token_hex(8)}")
    return CheckpointService(job.config, locations, job.storage, job.origin, history, new_output)


def _marking_urgent(record: RecordKeeper, on_late_stop: Callable[[], None]) -> Callable[[], None]:
    """Wraps ``on_late_stop`` so that it runs only once, and also stops the job from waiting for log uploads.

    That leaves time to store the result before the process is killed.
    """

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
    except BaseException as error:
        # Cancel the job on any exception, even one that a signal handler raises, such as a test's timeout.
        control.cancel()
        if isinstance(error, KeyboardInterrupt | SystemExit):  # flytekit turns Ctrl-C into SystemExit.
            logger.warning("Interrupted. All ranks have been ended.")
        raise


def _work_as_rank(job: JobSpec, control: ControlThread, finish: Callable[[JobResult], object]) -> BaseException | None:
    """Runs this process's rank on the calling thread, and returns the exception that it raised, if any."""
    host, variables = control.own_rank.result(), dict(os.environ)
    has_left_work = threading.Event()
    finishing = threading.Lock()  # The first thread to acquire this lock finishes the job.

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
        # Restore the environment, or the next task would mistake RANK and the like for an outer launcher's variables.
        if not job.work_ends_at_exit:
            for name in os.environ.keys() - variables.keys():
                del os.environ[name]
            os.environ.update(variables)
