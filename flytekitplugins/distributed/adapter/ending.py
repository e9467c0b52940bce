"""How a task process ends its part in a job: for a caller in Python, or for Flyte's backend."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import NoReturn

from .. import signals
from ..checkpoints.failures import explained, is_lasting
from ..concurrency import start_thread
from ..diagnosis.faults import Fault, Kind, of_lost_host
from ..diagnosis.verdict import Verdict, decide
from ..errors import DistributedError
from ..job import JobResult
from ..limits import LIMITS
from ..log import logger
from .facts import TaskCall
from .prefix import Prefix
from .prefix_rules import Arriving, Gathered, Leaving, Step, Stored, next_step

#: In a large job the hosts after this one share its turn, so that the error is stored soon even if the first are lost.
_MOST_TURNS = 5


def _packed(result: JobResult) -> str | None:
    """The task's outputs as its SDK has packed them, or ``None`` if the task has asked for them to be ignored."""
    (returned,) = result.results.values()
    packed: str | None = returned["outputs"]
    return packed


def return_or_raise(call: TaskCall, result: JobResult, rank: int | None) -> str | None:
    """Ends a local run. ``rank`` is this process's own, if it was itself a rank."""
    if (verdict := result.verdict) and result.is_stuck:
        logger.error("%s", verdict.text)
        return None
    result.close()
    if verdict:
        raise call.error_for(verdict, result.own_error if verdict.cause.rank == rank else None)
    return _packed(result)


class ForBackend:
    """A registered task's process, in its pod. It carries out the steps that ``prefix_rules`` decides."""

    def __init__(self, prefix: Prefix, index: int = 0, *, elastic: bool = False, has_operator: bool = False) -> None:
        self._prefix, self._index, self._has_operator = prefix, index, has_operator
        self._can_be_spared = elastic and index > 0
        self._arrived_beside_error = False
        #: Keeps a slow :meth:`may_start` from clearing the verdict that this host stores meanwhile.
        self._clearing = threading.Lock()
        self._is_leaving = False

    def arrive(self) -> None:
        """Exits if the task's work is already done."""
        signals.exit_on_sigterm()
        with explained(f"look for a result in {self._prefix.uri}", checkpoints=False):
            found = ((each, result) for each in self._prefix.earlier() if (result := each.await_result()) is not None)
            earlier = next(found, None)
            stored = self._prefix.look()
            step, self._arrived_beside_error = next_step(Arriving(earlier is not None), stored), stored.error
            if step is Step.ADOPT and earlier:
                logger.info("Attempt %d finished the task, so its result is used.", earlier[0].attempt)
                self._prefix.adopt(*earlier)
        if step is not Step.JOIN:
            sys.exit(0)

    def may_start(self, everyone: bool) -> bool:
        """Called on host 0 when enough hosts have joined; ``everyone`` says whether all have."""
        with explained(f"clear the output prefix {self._prefix.uri}", checkpoints=False):
            step = next_step(Gathered(everyone), self._prefix.look())
            with self._clearing:
                if step is Step.CLEAR_AND_START and not self._is_leaving:
                    self._prefix.clear()
        return step is not Step.WAIT

    def finish(self, result: JobResult) -> str | None:
        """Returns the packed outputs on host 0 after a success. In every other case the process exits."""
        if self._index == 0 and result.verdict is None:
            # The SDK uploads the outputs after the task has returned. After IgnoreOutputs there is no outputs.pb,
            # so the other hosts must not wait for one.
            atexit.register(result.close, is_result_stored=_packed(result) is None)
            atexit.register(signals.ignore_sigterm)
            return _packed(result)
        code = self._conclude(result)
        signals.ignore_sigterm()
        sys.exit(code)

    def refuse(self, error: DistributedError) -> NoReturn:
        """Ends this process with an error that came before the job could be launched."""
        logger.error("%s", error)
        verdict = decide([Fault(kind=Kind.CLUSTER, summary=str(error), retryable=error.retryable)])
        sys.exit(self._leave(verdict, self._can_be_spared and error.retryable, lambda: False))

    def _conclude(self, result: JobResult) -> int:
        """Returns this process's exit code, once it may exit."""
        verdict = result.verdict
        if verdict:
            # On a thread, because a log that nobody reads must not keep the error from being stored.
            wait([start_thread(partial(logger.error, "%s", verdict.text_with_last_lines))], LIMITS.log_stall)
        try:
            if verdict and (self._index == 0 or not result.is_agreed):
                # If the coordinator did not decide on the stop, it concerns this host alone: the signal came before
                # the host had joined, or the host has left an elastic job.
                steps_aside = not result.is_agreed and verdict.cause.kind is Kind.STOPPED
                return self._leave(verdict, steps_aside, result.host_0_answers)
            is_result_stored = result.await_release()
        finally:
            result.close()
        signals.take_pending()  # From here on a signal is the operator's clean-up, so host 0 has exited.
        lost = decide([of_lost_host("host 0", None, "it ended before it had stored the result")])
        code = 0 if is_result_stored and verdict is None else self._leave(verdict or lost, False, result.host_0_answers)
        if code == 0 and self._has_operator:
            signals.take_pending(within=LIMITS.head_start)
        return code

    def _leave(self, verdict: Verdict, steps_aside: bool, host_0_answers: Callable[[], bool]) -> int:
        turn = LIMITS.turn * min(self._index, _MOST_TURNS)
        prefix = self._prefix.hurried(LIMITS.store_error if self._index else LIMITS.store_error_on_host_0)

        def leave() -> int:
            try:
                return self._leave_in_turn(prefix, verdict, turn, steps_aside, host_0_answers)
            except Exception as error:
                logger.error("The error could not be stored in %s: %s", prefix.uri, error)
                return 1

        leaving = start_thread(leave)  # The store's client can take minutes to give up.
        return leaving.result() if wait([leaving], LIMITS.store_error + turn if self._index else None).done else 1

    def _leave_in_turn(
        self, prefix: Prefix, verdict: Verdict, turn: float, steps_aside: bool, host_0_answers: Callable[[], bool]
    ) -> int:
        with self._clearing:
            self._is_leaving = True
        # Without an operator, a host's error ends all hosts at once. One that was there at the start is an older run's.
        is_stale = self._arrived_beside_error and self._index == 0 and not self._has_operator
        supersedes = is_stale and verdict.cause.kind is not Kind.STOPPED
        turn_at = time.monotonic() + turn
        while True:
            has_turn = time.monotonic() >= turn_at
            # An elastic job may have dropped this host while it was frozen or cut off.
            may_go_on = steps_aside or (has_turn and self._can_be_spared and host_0_answers())
            stored = Stored() if may_go_on else self._look_before_leaving(prefix)
            if (step := next_step(Leaving(may_go_on, has_turn, supersedes), stored)) is not Step.WAIT:
                break
            time.sleep(0.5)
        if step is Step.STEP_ASIDE:
            return verdict.cause.exit_code
        if step is Step.STORE:
            prefix.store(verdict)
        # SageMaker goes by the exit code, and sets this variable.
        fails_on_error = os.environ.get("FLYTE_FAIL_ON_ERROR", "").lower() in ("true", "t", "1")
        return int((step is Step.STORE or stored.error) and fails_on_error)

    def _look_before_leaving(self, prefix: Prefix) -> Stored:
        try:
            return prefix.look()
        except Exception as error:
            if self._index == 0 and is_lasting(error):  # It may have the right to write and not the right to list.
                return Stored()
            raise
