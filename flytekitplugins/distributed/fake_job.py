"""The job behind ``testing.fake_context()``. It is a real one, whose only rank lends its place to the caller."""

import os
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import clusters
from .checkpoints.layout import Origin
from .checkpoints.locations import Locations
from .checkpoints.ranks import Checkpoints
from .checkpoints.service import CheckpointService
from .checkpoints.uploader import Uploader
from .config import Distributed, Keep
from .context import get_context, log_report, running_as
from .job_handles import Runtime
from .log import logger
from .monitor.history import History
from .runtime import JobSpec, Worker, launch, plan_in_process
from .script_work import plain_storage

if TYPE_CHECKING:
    from .context import RankContext


@contextmanager
def as_the_only_rank(stop_at: int | None, keep: Keep) -> Iterator["RankContext"]:
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="distributed-")))
        config = Distributed(keep_checkpoints=keep)
        run_id, locations = secrets.token_hex(8), Locations(str(folder / "checkpoints"))
        worker = running.enter_context(_lent_worker(config, folder, locations, run_id))
        checkpoints = Checkpoints(plain_storage(), locations, config.keep_checkpoints, worker)

        def report(step: float | None, metrics: Mapping[str, float]) -> None:
            worker.client.note_metrics(metrics)
            log_report(0, step, metrics)

        runtime = Runtime(report, _stopping_at(stop_at), logger.warning, checkpoints)
        running.enter_context(running_as(context := replace(worker.context(checkpoints, run_id), _runtime=runtime)))
        if "flytekit" in sys.modules:
            from .flyte1.state import with_context

            running.enter_context(with_context(context))
        yield get_context()
        checkpoints.finish()


def _stopping_at(call: int | None) -> Callable[[bool], bool]:
    calls = 0

    def should_stop(sync: bool) -> bool:
        nonlocal calls
        calls += sync
        # As in a real job, the signal has come before the call at which the ranks agree to stop.
        return call is not None and calls >= (call if sync else call - 1)

    return should_stop


@contextmanager
def _lent_worker(config: Distributed, folder: Path, locations: Locations, run_id: str) -> Iterator[Worker]:
    """Runs the job on another thread, where the rank's work is to wait until the block has ended."""
    lent: Future[Worker] = Future()
    returned, history, storage = threading.Event(), History(), plain_storage()

    def work(worker: Worker) -> None:
        lent.set_result(worker)
        returned.wait()

    def new_output() -> str:
        return str(folder / secrets.token_hex(8))

    service = CheckpointService(config, locations, storage, Origin(run_id), history, new_output)
    plan, uploader = plan_in_process(config, clusters.local(), os.environ), Uploader(storage)
    job = JobSpec(
        config=config, plan=plan, work=work, name="fake_context", folder=folder, service=service, host_service=uploader
    )

    def run() -> None:
        with closing(service), closing(uploader), closing(launch(job, history, lambda _: 1)) as result:
            if result.verdict:
                raise result.verdict.to_exception()

    with ThreadPoolExecutor(1) as thread:
        ended = thread.submit(run)
        try:
            wait(list[Future[Any]]([lent, ended]), return_when=FIRST_COMPLETED)
            if lent.done():
                yield lent.result()
        finally:
            returned.set()
        ended.result()
