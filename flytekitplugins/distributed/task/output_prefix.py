"""Reports a registered task's result or error to Flyte, through the files in the attempt's output prefix.

The first pod to exit with 0 ends a PyTorchJob, and Flyte then reads the prefix: an error file means failure, and
anything else success. Any other exit code only restarts the container or the pod. A JobSet waits for all pods to exit
with 0, and any other code fails it without a file being read. The pods therefore follow these rules:

1. A host exits with 0 only once a result or an error is stored, or the task has raised IgnoreOutputs. A host stores
   nothing if the job may go on without it.
2. The first error of a run is never overwritten. Host 0 stores the error. Another host does so only if there is still
   no error after a delay that grows with the host's index (its "turn").
3. Only host 0 removes files, and only when every host has joined. No pod can have ended the job then, so the files are
   left over from before a suspension or a spot restart. Until then, the ranks do not start while an error is stored.
4. A host that finds no error, and a complete result of this or an earlier attempt, ends with that result.
"""

import atexit
import os
import secrets
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from itertools import chain, repeat
from typing import ClassVar, NoReturn

from google.protobuf.message import DecodeError

from .. import signals
from ..checkpoints.format import FORMAT, Origin
from ..checkpoints.lease import RENEWAL_SECONDS, Lease, await_save
from ..checkpoints.locations import Locations
from ..concurrency import Periodic, start_thread
from ..diagnosis.faults import Fault, Kind, of_join_timeout, of_lost_host
from ..diagnosis.verdict import Verdict, decide
from ..errors import ClusterError, DistributedError
from ..job import JobResult
from ..limits import LIMITS
from ..log import logger
from ..storage.files import Storage
from ..storage.retries import is_lasting, storage_errors

_OUTPUTS, _ERROR, _LEASE, _POINTER = "outputs.pb", "error.pb", "finishing.json", "checkpoints.json"
_SECRET = "secret.json"

#: Host N waits N time slots before it stores the job's error itself, but no more than this many slots. The cap lets a
#: large job store its error soon even if its first hosts are lost.
_MOST_TURNS = 5


@dataclass(frozen=True)
class Stored:
    """Whether the attempt's output prefix holds a complete result, and whether it holds an error."""

    result: bool = False
    error: bool = False


@dataclass(frozen=True)
class Arriving:
    """The state of a host whose process has just started, and cannot tell whether its pod is new or restarted."""

    earlier_result: bool


@dataclass(frozen=True)
class Gathered:
    """The state of host 0 once enough hosts have joined to start the ranks."""

    everyone: bool


@dataclass(frozen=True)
class Leaving:
    """The state of a host that is about to exit because the job has failed or host 0 is lost."""

    job_may_go_on: bool
    has_turn: bool
    #: Whether this host should overwrite the stored error. It should if that error dates from before a spot restart,
    #: unless the new failure is only a stop signal.
    supersedes_error: bool = False


class Step(Enum):
    """A host's next action, given what it has found in the attempt's output prefix."""

    JOIN = auto()
    #: Copy the earlier attempt's result, and exit with 0.
    ADOPT = auto()
    START = auto()
    CLEAR_AND_START = auto()
    WAIT = auto()
    #: Store the job's error for Flyte, and exit with 0.
    STORE = auto()
    #: Exit with 0, which makes Flyte end the job and read the output prefix.
    END_JOB = auto()
    #: Exit with a non-zero code, which leaves the job to the other hosts or to this host's replacement.
    STEP_ASIDE = auto()


def next_step(situation: Arriving | Gathered | Leaving, stored: Stored) -> Step:
    """Returns what a host does next, given its state and what the attempt's output prefix holds."""
    has_ending = stored.result or stored.error
    match situation:
        case Arriving() if stored.error:
            return Step.JOIN
        case Arriving() if stored.result:
            return Step.END_JOB
        case Arriving(earlier_result=earlier_result):
            return Step.ADOPT if earlier_result else Step.JOIN
        case Gathered() if not has_ending:
            return Step.START
        case Gathered(everyone=everyone):
            return Step.CLEAR_AND_START if everyone else Step.WAIT
        case Leaving(job_may_go_on=True):
            return Step.STEP_ASIDE
        case Leaving(supersedes_error=True, has_turn=True) if not stored.result:
            return Step.STORE
        case Leaving() if has_ending:
            return Step.END_JOB
    return Step.STORE if situation.has_turn else Step.WAIT


@dataclass(frozen=True)
class OutputPrefix(ABC):
    """Reads and writes the folder in the blob store where Flyte looks for one attempt's outputs or error."""

    uri: str
    storage: Storage
    attempt: int = 0
    #: The parent folder of all attempts' output prefixes, or ``None`` if they are not named by attempt number.
    node: str | None = None

    #: The deck's file name, and the number at the end of the first attempt's output prefix. Each SDK sets both.
    deck_file: ClassVar[str]
    first_number: ClassVar[int]

    @abstractmethod
    def _stored_beside(self, outputs: bytes) -> list[str]:
        """Returns the URIs of the large values that ``outputs.pb`` has offloaded to other files.

        Raises ``DecodeError`` if the outputs are damaged.
        """

    @abstractmethod
    def _error_document(self, verdict: Verdict) -> bytes:
        """Returns the content of ``error.pb`` for a failed job.

        The SDK's own error document would begin with a traceback of the plugin, and hold the message twice.
        """

    def earlier(self) -> list["OutputPrefix"]:
        """Returns the output prefixes of the earlier attempts, newest first."""
        attempts = reversed(range(self.attempt)) if self.node else ()
        return [replace(self, uri=self._uri_of(attempt), attempt=attempt) for attempt in attempts]

    def with_timeout(self, timeout: float) -> "OutputPrefix":
        return replace(self, storage=self.storage.with_timeout(timeout))

    def look(self) -> Stored:
        names = self.storage.names(self.uri)
        return Stored(_OUTPUTS in names and self.whole_result() is not None, any(map(_is_error, names)))

    def whole_result(self) -> bytes | None:
        """Returns the content of ``outputs.pb``, or ``None`` if it is missing, damaged or lacks an offloaded value."""
        if (data := self.storage.read(f"{self.uri}/{_OUTPUTS}")) is None:
            return None
        try:
            beside = self._stored_beside(data)
        except DecodeError:
            return None
        return data if all(self.storage.size(uri) for uri in beside) else None

    def announce_result(self, grace: float) -> None:
        """Holds a lease until this process exits, so that the next attempt waits for the outputs being uploaded.

        The lease is written and renewed on a background thread.
        """
        lease = Lease(self.storage, Origin(run=""), grace)
        lease.stop()

        def keep_posted() -> None:
            lease.renew() if lease.uri else lease.post(f"{self.uri}/{_LEASE}")

        # Errors in writing the lease are ignored, since without it the next attempt only repeats some work.
        Periodic(keep_posted, chain([0], repeat(RENEWAL_SECONDS)))

    def await_result(self) -> bytes | None:
        """Returns this attempt's complete ``outputs.pb``, or ``None``. Waits if the attempt is still uploading it."""
        if (result := self.whole_result()) is not None:
            return result
        await_save(self.storage, f"{self.uri}/{_LEASE}", None, until=lambda: self.whole_result() is not None)
        return self.whole_result()

    def adopt(self, earlier: "OutputPrefix", result: bytes) -> None:
        """Copies an earlier attempt's outputs and deck into this attempt's output prefix."""
        if self.storage.size(deck := f"{earlier.uri}/{self.deck_file}"):
            self.storage.copy(deck, f"{self.uri}/{self.deck_file}")
        self.storage.write(f"{self.uri}/{_OUTPUTS}", result)

    def clear(self) -> None:
        for name in self.storage.names(self.uri):
            if name == _OUTPUTS or _is_error(name):
                self.storage.remove(f"{self.uri}/{name}")

    def store(self, verdict: Verdict) -> None:
        self.storage.write(f"{self.uri}/{_ERROR}", self._error_document(verdict))

    def secret(self, *, is_host_0: bool, join_timeout: float) -> str:
        """Returns a random secret shared by this attempt's hosts. Host 0 stores it, and the others wait to read it."""
        uri, deadline = f"{self.uri}/{_SECRET}", time.monotonic() + join_timeout
        with storage_errors(f"share the job's secret through {uri}", checkpoints=False):
            while (data := self.storage.read(uri)) is None:
                if is_host_0:
                    self.storage.write(uri, FORMAT.encode(secret=secrets.token_hex(32)))
                elif time.monotonic() < deadline:
                    time.sleep(0.5)
                else:
                    raise ClusterError(of_join_timeout("Host 0 did not start", join_timeout).summary, retryable=True)
            return str(FORMAT.decode(uri, data, secret=str)["secret"])

    def locations(self, root: str, previous: str | None) -> Locations:
        """Returns where this attempt saves checkpoints (``root``), and where it looks for those of other attempts.

        ``previous`` is the checkpoint root of the last attempt, or of the execution that is being recovered.
        """
        # An attempt's raw data prefix contains a hash, so other attempts cannot derive it. Its output prefix ends in
        # the attempt's number, so a file that points to the attempt's checkpoints is stored there.
        return Locations(
            root,
            previous=previous if self.attempt else None,
            recovered=None if self.attempt else previous,
            pointer=f"{self.uri}/{_POINTER}",
            earlier_pointers=tuple(f"{each.uri}/{_POINTER}" for each in self.earlier()),
            next_pointer=self.node and f"{self._uri_of(self.attempt + 1)}/{_POINTER}",
        )

    def _uri_of(self, attempt: int) -> str:
        return f"{self.node}/{self.first_number + attempt}"


def _is_error(name: str) -> bool:
    """Returns whether a file is a Flyte error document. With error aggregation, its name has a random suffix."""
    return name.startswith("error") and name.endswith(".pb")


def packed_outputs(result: JobResult) -> str | None:
    """Returns the task's serialised outputs, or ``None`` if the task raised ``IgnoreOutputs``."""
    (returned,) = result.results.values()
    packed: str | None = returned["outputs"]
    return packed


class PodEnding:
    """Starts and ends a registered task's pod, storing the error and choosing the exit code as ``next_step()`` says."""

    def __init__(
        self, prefix: OutputPrefix, index: int = 0, *, elastic: bool = False, has_operator: bool = False
    ) -> None:
        self._prefix, self._index, self._has_operator = prefix, index, has_operator
        self._can_be_spared = elastic and index > 0
        self._arrived_beside_error = False
        #: This lock keeps :meth:`may_start`, which clears stale files from the output prefix, from deleting an error
        #: that this host stores at the same time.
        self._clearing = threading.Lock()
        self._is_leaving = False

    def arrive(self) -> None:
        """Exits with 0 if this attempt or an earlier one has already stored the task's result."""
        signals.exit_on_sigterm()
        with storage_errors(f"look for a result in {self._prefix.uri}", checkpoints=False):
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
        """Returns whether host 0 may start the ranks, which it may not while an old result or error is stored.

        Once all hosts have joined (``everyone``), this deletes those stale files from the output prefix.
        """
        with storage_errors(f"clear the output prefix {self._prefix.uri}", checkpoints=False):
            step = next_step(Gathered(everyone), self._prefix.look())
            with self._clearing:
                if step is Step.CLEAR_AND_START and not self._is_leaving:
                    self._prefix.clear()
        return step is not Step.WAIT

    def finish(self, result: JobResult) -> str | None:
        """Returns the serialised outputs on host 0 after a success. On other hosts, or after a failure, it exits."""
        if self._index == 0 and result.verdict is None:
            # The SDK uploads the outputs after the task has returned. After IgnoreOutputs there is no outputs.pb,
            # so the other hosts must not wait for one.
            atexit.register(result.close, is_result_stored=packed_outputs(result) is None)
            atexit.register(signals.ignore_sigterm)
            return packed_outputs(result)
        code = self._conclude(result)
        signals.ignore_sigterm()
        sys.exit(code)

    def refuse(self, error: DistributedError) -> NoReturn:
        """Reports an error that occurred before the job could be launched, and exits the process."""
        logger.error("%s", error)
        verdict = decide([Fault(kind=Kind.CLUSTER, summary=str(error), retryable=error.retryable)])
        sys.exit(self._leave(verdict, self._can_be_spared and error.retryable, lambda: False))

    def _conclude(self, result: JobResult) -> int:
        """Waits until the job's result or error is stored, storing the error if needed, and returns the exit code."""
        verdict = result.verdict
        if verdict:
            # The error is logged on a thread, so that a blocked log pipe cannot keep it from being stored.
            wait([start_thread(partial(logger.error, "%s", verdict.text_with_last_lines))], LIMITS.log_stall)
        try:
            if verdict and (self._index == 0 or not result.is_agreed):
                # If only this host was told to stop, it exits without storing an error, so the job can go on. That
                # happens when the signal came before the host had joined, or when it leaves an elastic job.
                steps_aside = not result.is_agreed and verdict.cause.kind is Kind.STOPPED
                return self._leave(verdict, steps_aside, result.host_0_answers)
            is_result_stored = result.await_release()
        finally:
            result.close()
        # Discard any SIGTERM received so far, so that the wait below ends only on a new one. The Kubeflow operator
        # sends that one when it cleans up the pods after host 0 has exited.
        signals.take_pending()
        lost = decide([of_lost_host("host 0", None, "it ended before it had stored the result")])
        code = 0 if is_result_stored and verdict is None else self._leave(verdict or lost, False, result.host_0_answers)
        if code == 0 and self._has_operator:
            signals.take_pending(within=LIMITS.head_start)
        return code

    def _leave(self, verdict: Verdict, steps_aside: bool, host_0_answers: Callable[[], bool]) -> int:
        turn = LIMITS.turn * min(self._index, _MOST_TURNS)
        prefix = self._prefix.with_timeout(LIMITS.store_error if self._index else LIMITS.store_error_on_host_0)

        def leave() -> int:
            try:
                return self._leave_in_turn(prefix, verdict, turn, steps_aside, host_0_answers)
            except Exception as error:
                logger.error("The error could not be stored in %s: %s", prefix.uri, error)
                return 1

        # The error is stored on a thread, so that this host can give up on a blob store client that hangs for minutes.
        leaving = start_thread(leave)
        return leaving.result() if wait([leaving], LIMITS.store_error + turn if self._index else None).done else 1

    def _leave_in_turn(
        self, prefix: OutputPrefix, verdict: Verdict, turn: float, steps_aside: bool, host_0_answers: Callable[[], bool]
    ) -> int:
        with self._clearing:
            self._is_leaving = True
        # Without a Kubernetes operator, as on SageMaker, one host's error ends all hosts at once. So an error that was
        # already stored when host 0 started must be from an earlier run.
        is_stale = self._arrived_beside_error and self._index == 0 and not self._has_operator
        supersedes = is_stale and verdict.cause.kind is not Kind.STOPPED
        turn_at = time.monotonic() + turn
        while True:
            has_turn = time.monotonic() >= turn_at
            # If host 0 still answers, an elastic job may be going on without this host, having dropped it while it was
            # frozen or cut off. This host must then store no error.
            may_go_on = steps_aside or (has_turn and self._can_be_spared and host_0_answers())
            stored = Stored() if may_go_on else self._look_before_leaving(prefix)
            if (step := next_step(Leaving(may_go_on, has_turn, supersedes), stored)) is not Step.WAIT:
                break
            time.sleep(0.5)
        if step is Step.STEP_ASIDE:
            return verdict.cause.exit_code
        if step is Step.STORE:
            prefix.store(verdict)
        # SageMaker judges a job by its exit code, so FLYTE_FAIL_ON_ERROR is set there to make a failure exit with 1.
        fails_on_error = os.environ.get("FLYTE_FAIL_ON_ERROR", "").lower() in ("true", "t", "1")
        return int((step is Step.STORE or stored.error) and fails_on_error)

    def _look_before_leaving(self, prefix: OutputPrefix) -> Stored:
        try:
            return prefix.look()
        except Exception as error:
            # The task's role may be allowed to write to the bucket but not to list it. Host 0 then treats the output
            # prefix as empty, so that it still stores the error.
            if self._index == 0 and is_lasting(error):
                return Stored()
            raise
