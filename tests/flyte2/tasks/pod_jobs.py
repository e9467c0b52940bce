"""Small jobs that end in each way that a JobSet can end them."""

import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import flyte
from flyte.errors import NonRecoverableError
from flyte.io import Dir

from flytekitplugins.distributed import get_context
from flytekitplugins.distributed.flyte2 import Distributed

if os.environ.get("LATE_POD", "none") == os.environ.get("JOB_COMPLETION_INDEX"):
    time.sleep(10)

IMAGE = os.environ.get("SUITE_IMAGE", "example/image:1")
TWO = Distributed(nnodes=2, nproc_per_node=1, output_rank="all", host_timeout=15)
two = flyte.TaskEnvironment("two", image=IMAGE, plugin_config=TWO)
plain = flyte.TaskEnvironment("plain", image=IMAGE, depends_on=[two])


@two.task(report=True)
def places() -> list[str]:
    ctx = get_context()
    assert "flytekit" not in sys.modules
    ctx.report(1, loss=0.5)
    return [f"{ctx.rank} of {ctx.world_size} on {ctx.current_host}"]


@two.task
def shards() -> tuple[Dir, Dir]:
    """Every rank returns the first folder, and rank 0 alone the second."""
    rank, folders = get_context().rank, [Path(tempfile.gettempdir(), name) for name in ("of-all", "of-one")]
    for folder in folders:
        folder.mkdir()
        (folder / str(rank)).touch()
        (folder / "config").write_text(str(rank))
    return Dir.from_local_sync(folders[0]), None if rank else Dir.from_local_sync(folders[1])


shards_of_rank_0 = shards.override(plugin_config=replace(TWO, output_rank=0))


@plain.task(report=True)
def places_and_shards() -> tuple[list[str], Dir, Dir]:
    return places.func(), *shards.func()


@plain.task
def counts() -> int:
    return get_context().world_size


late = places.override(env_vars={"LATE_POD": "0"})
late_and_resized = places_and_shards.override(plugin_config=TWO, env_vars={"LATE_POD": "0"})
resized = counts.override(plugin_config=Distributed(nnodes=3, nproc_per_node=1))


@two.task(retries=2)
def fails() -> int:
    if get_context().rank == 1:
        print("batch 41 looks odd")
        raise (NonRecoverableError if flyte.ctx().attempt_number else ValueError)("the loss is not a number")
    time.sleep(3600)


def save(steps, seconds=0):
    with get_context().save_checkpoint(steps) as folder:
        time.sleep(seconds)
        (folder / f"rank-{get_context().rank}").write_text(str(steps))
    print(f"saved {steps} steps")


@two.task(retries=1)
def trains() -> int:
    """Returns at once, with the count of its steps, if it resumes."""
    ctx = get_context()
    if checkpoint := ctx.load_checkpoint():
        return int((checkpoint.path / "rank-1").read_text())
    steps, is_stopping = 0, False
    while not is_stopping:
        steps, is_stopping = steps + 1, steps > 0 and ctx.should_stop()
        if steps == 1 or is_stopping:
            save(steps, seconds=3 * is_stopping)
        time.sleep(0.1)
    return -1


@two.task(retries=4)
def endures() -> int:
    """Two attempts save as they start and as they are stopped. The later ones fail."""
    ctx, attempt = get_context(), flyte.ctx().attempt_number
    checkpoint = ctx.load_checkpoint()
    steps = int((checkpoint.path / "rank-1").read_text()) if checkpoint else 0
    if attempt >= 2:
        if ctx.rank == 1:
            print("batch 41 looks odd")
            raise (ValueError if attempt == 2 else NonRecoverableError)(f"the loss of step {steps} is not a number")
        time.sleep(3600)
    save(steps + 1)
    while not ctx.should_stop():
        time.sleep(0.1)
    save(steps + 2, seconds=1)
    return -1
