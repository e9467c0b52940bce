"""How a task process ends its part in a job: for a caller in Python, or for Flyte's backend."""

import atexit
import os
import signal
import sys
import threading
import time
from typing import Any, NoReturn

from flyteidl.core import errors_pb2, execution_pb2
from flytekit import FlyteContext
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.constants import ERROR_FILE_NAME, OUTPUT_FILE_NAME
from flytekit.core.utils import str2bool
from flytekit.models.literals import LiteralMap

from ..checkpoints.failures import explained
from ..checkpoints.storage import Storage
from ..diagnosis.faults import Fault, Kind, of_lost_host
from ..diagnosis.verdict import Verdict, decide
from ..errors import DistributedError
from ..launch.job import Outcome
from ..launch.run import Run
from ..log import logger
from . import internals
from .checkpointing import storage_of
from .state import params_of
from .work import unpack

#: Without host 0, each host waits this much longer than the one before it, so that the lowest writes the error.
_TURN_SECONDS = 3
_MOST_TURNS = 5
#: A host that is cut off may not reach the store either.
_STORE_SECONDS = 20
#: After this long host 0 exits with 1 instead, and Flyte retries the task without knowing the cause.
_HOST_0_STORE_SECONDS = 60


def _packed(outcome: Outcome) -> str | None:
    (result,) = outcome.results.values()
    packed: str | None = result["outputs"]
    return packed


def _literals(outcome: Outcome) -> LiteralMap:
    if (packed := _packed(outcome)) is None:
        raise IgnoreOutputs("The rank whose value is the task's raised IgnoreOutputs.")
    return unpack(packed)


class ForCaller:
    """A local run: the result is returned, and the cause is raised."""

    def finish(self, run: Run, outcome: Outcome, rank: int | None) -> LiteralMap:
        run.close()
        verdict = outcome.verdict
        if verdict is None:
            return _literals(outcome)
        own = run.own_error
        if isinstance(own, Exception) and verdict.cause.rank == rank and verdict.cause.exception:
            logger.error("%s", verdict.cause.headline)
            raise own
        error = verdict.to_exception()
        if verdict.cause.exception and str(error) != verdict.text:
            # The rebuilt exception shows its traceback itself, but not the exceptions that led to it.
            logger.error("%s", verdict.text if verdict.cause.exception["chained"] else verdict.cause.headline)
        raise error

    def abandon(self, run: Run, outcome: Outcome) -> int:
        assert outcome.verdict
        logger.error("%s", outcome.verdict.text)
        return outcome.verdict.cause.exit_code


class ForBackend:
    """Under pyflyte-execute. The first pod to exit ends the job, and Flyte reads the error file only after a 0."""

    def __init__(self, ctx: FlyteContext, index: int = 0, *, elastic: bool = False) -> None:
        self._prefix = internals.output_prefix(params_of(ctx))
        self._storage = storage_of(ctx)
        self._index, self._elastic = index, elastic

    def clear(self) -> None:
        """A spot restart runs again on the same prefix, where an old error would spoil a new success."""
        with explained(f"clear the output prefix {self._prefix}", checkpoints=False):
            for name in self._stored(self._storage) if self._index == 0 else ():
                self._storage.remove(f"{self._prefix}/{name}")

    def finish(self, run: Run, outcome: Outcome, rank: int | None) -> LiteralMap:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: None)  # What is left is short, and is what the job was for.
        if self._index == 0 and outcome.verdict is None:
            # flytekit uploads the outputs after the task has returned. Ignored ones leave nothing to look for.
            atexit.register(run.close, vouch=_packed(outcome) is None)
            return _literals(outcome)
        sys.exit(self.abandon(run, outcome))

    def abandon(self, run: Run, outcome: Outcome) -> int:
        """Returns this process's exit code, once it may exit."""
        verdict = outcome.verdict
        if verdict:
            logger.error("%s", verdict.text)
        try:
            if verdict and (self._index == 0 or not outcome.agreed):
                return self._settle(verdict)
            if run.await_release() and verdict is None:
                return 0
            lost = of_lost_host("host 0", None, "it ended before it had stored the result")
            return self._settle(verdict or decide([lost]))
        finally:
            run.close()

    def refuse(self, error: DistributedError) -> NoReturn:
        """The job could not even begin."""
        logger.error("%s", error)
        sys.exit(self._settle(decide([Fault(kind=Kind.CLUSTER, summary=str(error), retryable=error.retryable)])))

    def _settle(self, verdict: Verdict) -> int:
        codes: list[int] = []
        storing = threading.Thread(target=lambda: codes.append(self._store_in_turn(verdict)), daemon=True)
        storing.start()
        storing.join(_STORE_SECONDS + _TURN_SECONDS * min(self._index, _MOST_TURNS) if self._index else None)
        return codes[0] if codes else 1

    def _store_in_turn(self, verdict: Verdict) -> int:
        failed = int(str2bool(os.environ.get("FLYTE_FAIL_ON_ERROR")))
        turn = time.monotonic() + _TURN_SECONDS * min(self._index, _MOST_TURNS)
        storage = self._storage.hurried(_STORE_SECONDS if self._index else _HOST_0_STORE_SECONDS)
        try:
            while self._index:
                if stored := self._stored(storage):
                    return 0 if stored == [OUTPUT_FILE_NAME] else failed
                if self._elastic:
                    return verdict.cause.exit_code  # The job may go on without this host.
                if time.monotonic() >= turn:
                    break
                time.sleep(0.5)
            storage.write(f"{self._prefix}/{ERROR_FILE_NAME}", _document(verdict).SerializeToString())
        except Exception as error:
            logger.error("The error could not be stored in %s: %s", self._prefix, error)
            return 1
        # Host 0 is lost: its pod may be frozen rather than failed, and a failed pod makes the operator clean up.
        return 1 if self._index and verdict.cause.kind is Kind.CLUSTER and verdict.cause.host else failed

    def _stored(self, storage: Storage) -> list[str]:
        names = storage.names(self._prefix)
        return [
            name for name in names if name == OUTPUT_FILE_NAME or (name.startswith("error") and name.endswith(".pb"))
        ]


def _document(verdict: Verdict) -> Any:
    """flytekit's own would begin with a traceback of the plugin, and hold the text twice."""
    cause = verdict.cause
    kinds = errors_pb2.ContainerError
    default_code = "USER:Recoverable" if cause.retryable else "USER:RuntimeError"
    error = errors_pb2.ContainerError(
        code=(cause.exception or {}).get("code") or default_code,
        message=verdict.text,
        kind=kinds.RECOVERABLE if cause.retryable else kinds.NON_RECOVERABLE,
        origin=execution_pb2.ExecutionError.USER,
        worker=cause.host or "",
    )
    error.timestamp.FromNanoseconds(int(cause.time * 1e9))
    return errors_pb2.ErrorDocument(error=error)
