"""Helpers for unit tests of code that uses the distributed context."""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from . import clusters, job
from .checkpoints.locations import Locations
from .clusters.sagemaker import TESTING
from .concurrency import start_thread
from .config import Distributed, Keep
from .context import checkpoints_of, get_context, log_report, running_as
from .log import logger
from .runtime.plan import plan_in_process
from .runtime.rank.client import RankClient
from .runtime.rank.worker import Worker
from .runtime.spec import JobSpec
from .storage.files import Storage

if TYPE_CHECKING:
    from .context import RankContext

__all__ = ["fake_context", "setup_envars_for_testing"]


def fake_context(
    stop_at: int | None = None, *, keep_checkpoints: Keep | None = None
) -> "AbstractContextManager[RankContext]":
    """Returns a context manager that makes this process the only rank of a job, for unit tests.

    In the block, ``get_context()`` returns the yielded context. ``report()`` logs its metrics, and checkpoints go to a
    temporary folder that is deleted when the block ends.

    Args:
        stop_at: Simulates a stop signal: ``should_stop()`` is true from this call on, counted from 1. Calls with
            ``sync=False`` are not counted, and are true once the next counted call would be. The same number of calls
            of ``should_save()``, or of steps of ``steps()``, brings the stop too.
        keep_checkpoints: Which checkpoints are kept. By default the last two.

    Raises:
        ValueError: If ``stop_at`` is not a whole number from 1.

    Example::

        with fake_context(stop_at=3) as ctx:
            train(steps=100)
            assert ctx.load_checkpoint().step == 3
    """
    if stop_at is not None and (not isinstance(stop_at, int) or stop_at < 1):
        raise ValueError(f"stop_at counts the calls of should_stop() from 1, got {stop_at!r}.")

    return _as_the_only_rank(stop_at, Keep() if keep_checkpoints is None else keep_checkpoints)


def setup_envars_for_testing() -> None:
    """Sets environment variables that make this process look like the first of two SageMaker hosts.

    The hosts are ``host1`` and ``host2``. A ``Distributed`` task that is called afterwards runs once, in this process,
    with that context. The variables stay set unless you restore the environment.

    Example::

        with unittest.mock.patch.dict(os.environ):
            setup_envars_for_testing()
            assert DistributedTrainingContext.from_env().hosts == ["host1", "host2"]
    """
    os.environ.update(SM_CURRENT_HOST="host1", SM_HOSTS='["host1", "host2"]', SM_NETWORK_INTERFACE_NAME="nw")
    os.environ[TESTING] = "1"


@contextmanager
def _as_the_only_rank(stop_at: int | None, keep: Keep) -> Iterator["RankContext"]:
    with ExitStack() as running:
        worker = running.enter_context(_lent_worker(Distributed(keep_checkpoints=keep)))
        context = replace(worker.context(Storage()), _client=cast(RankClient, _FakeClient(worker.client, stop_at)))
        checkpoints_of(context).may_repeat_loops = True
        running.enter_context(running_as(context))
        if "flytekit" in sys.modules:
            from .flyte1.context import with_context

            running.enter_context(with_context(context))
        yield get_context()
        checkpoints_of(context).finish()


class _FakeClient:
    """Replaces ``RankClient`` in ``fake_context()``: logs each report at once, and simulates a stop signal."""

    def __init__(self, real: RankClient, stop_at: int | None) -> None:
        self._real, self._stop_at = real, stop_at
        #: The calls of ``should_stop()`` and of ``should_save()``, which are counted apart, since a step may have both.
        self._calls = [0, 0]
        self.warn, self.gather, self.broadcast = logger.warning, real.gather, real.broadcast

    def report(self, step: float | None, metrics: Mapping[str, float]) -> None:
        self._real.note_metrics(metrics)
        log_report(0, step, metrics)

    def should_stop(self, sync: bool, *, for_a_save: bool = False) -> bool:
        self._calls[for_a_save] += sync
        # As in a real job, ``sync=False`` sees the stop signal one call before the ranks agree to stop.
        return self._stop_at is not None and max(self._calls) >= (self._stop_at if sync else self._stop_at - 1)


@contextmanager
def _lent_worker(config: Distributed) -> Iterator[Worker]:
    """Runs a real job of one rank on another thread, and yields the rank's ``Worker`` to the calling thread."""
    lent: Future[Worker] = Future()
    returned = threading.Event()

    def work(worker: Worker) -> None:
        lent.set_result(worker)
        returned.wait()

    def end(result: job.JobResult) -> None:
        result.close()
        if result.verdict:
            raise result.verdict.to_exception()

    with tempfile.TemporaryDirectory(prefix="distributed-") as folder:
        plan, locations = plan_in_process(config, clusters.local(), os.environ), Locations(f"{folder}/checkpoints")
        spec = JobSpec(plan=plan, work=work, folder=Path(folder), name="fake_context", locations=locations)
        ended = start_thread(lambda: job.run(spec, end))
        try:
            wait(list[Future[Any]]([lent, ended]), return_when=FIRST_COMPLETED)
            if lent.done():
                yield lent.result()
        finally:
            returned.set()
            wait([ended])
        ended.result()
