"""Jobs that are retried, and that note for themselves how long things took."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

from flytekit import Deck, task
from flytekit.deck import DeckField
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.distributed import Distributed, get_context

ATTEMPT = int(os.environ.get("FLYTE_ATTEMPT_NUMBER", 0))

# Host 1 comes a known time after host 0, however long each has taken to get this far.
if (notes := os.environ.get("NOTES")) and not os.environ.get("RANK") and ATTEMPT == 0:
    mark = Path(notes, "imported")
    if os.environ["_F_WN"].endswith("-0"):
        mark.touch()
    else:
        while not mark.exists():
            time.sleep(0.01)
        time.sleep(max(0, mark.stat().st_mtime + float(os.environ["LATE"]) - time.time()))


@contextmanager
def noted(name):
    began = time.monotonic()
    yield
    if get_context().is_main:
        with Path(os.environ["NOTES"], name).open("a") as file:
            print(time.monotonic() - began, file=file)


def train(first, count):
    for step in range(first, first + count):
        time.sleep(0.1)
        get_context().report(step, loss=100 / (step + 20), accuracy=step / (step + 30))


def fail_on_rank_1():
    ctx = get_context()
    has_noted_all = Path(os.environ["NOTES"], f"round-{ctx.restart_count}")
    if ctx.is_main:
        has_noted_all.touch()
        time.sleep(600)
    while not has_noted_all.exists():
        time.sleep(0.01)
    print(f"last words of round {ctx.restart_count}")
    raise FlyteRecoverableException("pre-empted")


@task(
    task_config=Distributed(nnodes=2, nproc_per_node=1, max_restarts=1),
    enable_deck=True,
    deck_fields=(DeckField.INPUT, DeckField.OUTPUT),
    retries=1,
)
def delayed() -> int:
    """Rank 1 fails in the first attempt, and again after its restart. The second attempt succeeds."""
    ctx = get_context()
    print("run", ctx.run_id)
    with noted("loading"):
        first = last.step + 1 if (last := ctx.load_checkpoint()) else 1
    with noted("training that was kept"):
        train(first, 15)
    with noted("pauses for checkpoints"), ctx.save_checkpoint(first + 14) as folder:
        (folder / str(ctx.rank)).touch()
        time.sleep(1.2)
    if ATTEMPT == 0:
        with noted("training that was done again"):
            train(first + 15, 15)
        fail_on_rank_1()
    if ctx.is_main:
        Deck("Mine", "a deck from rank 0")
    print(f"goodbye from rank {ctx.rank}")
    return 1


@task(task_config=Distributed(nnodes=2, nproc_per_node=1))
def endless() -> None:
    train(1, 10**6)


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, max_restarts=1), retries=1)
def tracked() -> None:
    ctx = get_context()
    print("run", ctx.run_id)
    if ctx.is_main:
        import mlflow

        earlier = mlflow.search_runs(filter_string=f"run_name = '{ctx.run_id}'", output_format="list")
        with mlflow.start_run(earlier[0].info.run_id if earlier else None, run_name=ctx.run_id):
            mlflow.log_metric("round", 2 * ATTEMPT + ctx.restart_count)
        if ATTEMPT == 0:
            raise FlyteRecoverableException("pre-empted")
