"""How a registered task's pods tell Flyte the attempt's result, through the files in its output prefix.

The first pod to exit with 0 ends a PyTorchJob, and Flyte then believes whatever is in the prefix: an error file if
there is one, and otherwise success. Any other exit code only gets the container or the pod started again. A JobSet
waits for all pods to exit with 0, and any other code fails it with no file being read. So:

1. A host exits with 0 only once a result or an error is stored, or the task has raised IgnoreOutputs. One whose job may
   go on without it stores nothing.
2. The first error of a run stands. Host 0 stores the verdict, and another host does so only if its turn comes and none
   is there.
3. Only host 0 removes anything, and only when every host has joined. No pod can have ended the job then, so what is
   there is left from before a suspension or a spot restart. Until then a job does not start beside an error.
4. A host that finds no error, and a whole result of this or an earlier attempt, ends with that result.
"""

import atexit
import os
import secrets
import sys
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from itertools import chain, repeat
from pathlib import Path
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

#: In a large job the hosts after this one share its turn, so that the error is stored soon even if the first are lost.
_MOST_TURNS = 5


@dataclass(frozen=True)
class Stored:
    """What a task process has found in the output prefix."""

    result: bool = False
    error: bool = False


@dataclass(frozen=True)
class Arriving:
    """The task process has just started. Its pod may be new, re-created or restarted; it cannot tell which."""

    earlier_result: bool


@dataclass(frozen=True)
class Gathered:
    """On host 0: enough hosts have joined to start the ranks."""

    everyone: bool


@dataclass(frozen=True)
class Leaving:
    """The task process has a verdict, or has lost host 0."""

    job_may_go_on: bool
    has_turn: bool
    #: The stored error is known to be from before a spot restart, and this host's verdict says more than a stop.
    supersedes_error: bool = False


class Step(Enum):
    """What a task process does next about the output prefix."""

    JOIN = auto()
    #: Copy the earlier attempt's result, and exit with 0.
    ADOPT = auto()
    START = auto()
    CLEAR_AND_START = auto()
    WAIT = auto()
    #: Store the verdict, and exit with 0.
    STORE = auto()
    #: Exit with 0, which ends the job.
    END_JOB = auto()
    #: Exit with another code, which leaves the job to the other hosts or to this one's replacement.
    STEP_ASIDE = auto()


def next_step(situation: Arriving | Gathered | Leaving, stored: Stored) -> Step:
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
    """One attempt's output prefix in the store, as a task process reads and writes it."""

    uri: str
    storage: Storage
    attempt: int = 0
    #: What the attempts' prefixes have in common, if each ends in its attempt's number.
    node: str | None = None

    #: The file with the task's page, and the number in which the first attempt's prefix ends.
    deck_file: ClassVar[str]
    first_number: ClassVar[int]

    @abstractmethod
    def _stored_beside(self, outputs: bytes) -> list[str]:
        """The URIs of the large values that the outputs refer to. Raises ``DecodeError`` if they are damaged."""

    @abstractmethod
    def _error_document(self, verdict: Verdict) -> bytes:
        """The SDK's own document would begin with a traceback of the plugin, and hold the text twice."""

    def earlier(self) -> list["OutputPrefix"]:
        """Those of the earlier attempts, newest first."""
        attempts = reversed(range(self.attempt)) if self.node else ()
        return [replace(self, uri=self._uri_of(attempt), attempt=attempt) for attempt in attempts]

    def with_timeout(self, timeout: float) -> "OutputPrefix":
        return replace(self, storage=self.storage.with_timeout(timeout))

    def look(self) -> Stored:
        names = self.storage.names(self.uri)
        return Stored(_OUTPUTS in names and self.whole_result() is not None, any(map(_is_error, names)))

    def whole_result(self) -> bytes | None:
        """The bytes of the outputs, unless they or a large value that is stored beside them are missing."""
        if (data := self.storage.read(f"{self.uri}/{_OUTPUTS}")) is None:
            return None
        try:
            beside = self._stored_beside(data)
        except DecodeError:
            return None
        return data if all(self.storage.size(uri) for uri in beside) else None

    def announce_result(self, grace: float) -> None:
        """Tells the next attempt, until this process exits, that a result is on its way. It does not block."""
        lease = Lease(self.storage, Origin(run=""), grace)
        lease.stop()

        def keep_posted() -> None:
            lease.renew() if lease.uri else lease.post(f"{self.uri}/{_LEASE}")

        # A failure is not reported, since without the lease the next attempt only does more work.
        Periodic(keep_posted, chain([0], repeat(RENEWAL_SECONDS)))

    def await_result(self) -> bytes | None:
        """Like :meth:`whole_result`, but waits for a result that the attempt has announced."""
        if (result := self.whole_result()) is not None:
            return result
        await_save(self.storage, f"{self.uri}/{_LEASE}", None, until=lambda: self.whole_result() is not None)
        return self.whole_result()

    def adopt(self, earlier: "OutputPrefix", result: bytes) -> None:
        if self.storage.size(deck := f"{earlier.uri}/{self.deck_file}"):
            with tempfile.TemporaryDirectory() as folder:  # The store takes the content type from a file's name.
                self.storage.download(deck, Path(folder, self.deck_file))
                self.storage.upload(Path(folder, self.deck_file), f"{self.uri}/{self.deck_file}")
        self.storage.write(f"{self.uri}/{_OUTPUTS}", result)

    def clear(self) -> None:
        for name in self.storage.names(self.uri):
            if name == _OUTPUTS or _is_error(name):
                self.storage.remove(f"{self.uri}/{name}")

    def store(self, verdict: Verdict) -> None:
        self.storage.write(f"{self.uri}/{_ERROR}", self._error_document(verdict))

    def secret(self, *, is_host_0: bool, join_timeout: float) -> str:
        """Returns a random value that only this attempt's hosts know. Host 0 makes it, and the others wait for that."""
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
        """For checkpoints in ``root``. ``previous`` is the last attempt's root, or that of a recovered execution."""
        # Raw prefixes are sharded by a hash, but output prefixes are numbered, so that is where the pointers go.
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
    """With Flyte's error aggregation, flytekit adds a random suffix to the name."""
    return name.startswith("error") and name.endswith(".pb")


def _packed(result: JobResult) -> str | None:
    """The task's outputs as its SDK has packed them, or ``None`` if the task has asked for them to be ignored."""
    (returned,) = result.results.values()
    packed: str | None = returned["outputs"]
    return packed


class PodEnding:
    """A registered task's process, in its pod. It carries out the steps that ``prefix_rules`` decides."""

    def __init__(
        self, prefix: OutputPrefix, index: int = 0, *, elastic: bool = False, has_operator: bool = False
    ) -> None:
        self._prefix, self._index, self._has_operator = prefix, index, has_operator
        self._can_be_spared = elastic and index > 0
        self._arrived_beside_error = False
        #: Keeps a slow :meth:`may_start` from clearing the verdict that this host stores meanwhile.
        self._clearing = threading.Lock()
        self._is_leaving = False

    def arrive(self) -> None:
        """Exits if the task's work is already done."""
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
        """Called on host 0 when enough hosts have joined; ``everyone`` says whether all have."""
        with storage_errors(f"clear the output prefix {self._prefix.uri}", checkpoints=False):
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
        prefix = self._prefix.with_timeout(LIMITS.store_error if self._index else LIMITS.store_error_on_host_0)

        def leave() -> int:
            try:
                return self._leave_in_turn(prefix, verdict, turn, steps_aside, host_0_answers)
            except Exception as error:
                logger.error("The error could not be stored in %s: %s", prefix.uri, error)
                return 1

        leaving = start_thread(leave)  # The store's client can take minutes to give up.
        return leaving.result() if wait([leaving], LIMITS.store_error + turn if self._index else None).done else 1

    def _leave_in_turn(
        self, prefix: OutputPrefix, verdict: Verdict, turn: float, steps_aside: bool, host_0_answers: Callable[[], bool]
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

    def _look_before_leaving(self, prefix: OutputPrefix) -> Stored:
        try:
            return prefix.look()
        except Exception as error:
            if self._index == 0 and is_lasting(error):  # It may have the right to write and not the right to list.
                return Stored()
            raise
