"""torch.distributed.checkpoint inside ``save_checkpoint()``."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint
from flytekit import task

from flytekitplugins.distributed import Distributed, DistributedError, Keep, RankError
from tests.checkpoints.jobs import Job, steps_in
from tests.checkpoints.test_ranks import context, save_text
from tests.rigs.processes import wait_until


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, max_restarts=1))
def sharded() -> list[float]:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    ctx = context()
    ctx.init_process_group()
    values = torch.zeros(8) if ctx.restart_count else torch.arange(8.0)
    state = {"values": distribute_tensor(values, init_device_mesh("cpu", (4,)), [Shard(0)])}
    if not ctx.restart_count:
        with ctx.save_checkpoint(7) as folder:
            dcp.save(state, checkpoint_id=folder)
        os._exit(1)
    dcp.load(state, checkpoint_id=ctx.load_checkpoint().path)
    return state["values"].full_tensor().tolist()


@pytest.mark.slow
def test_torchs_distributed_checkpoint_survives_a_restart():
    assert sharded() == list(range(8))


class SlowWriter(torch.distributed.checkpoint.FileSystemWriter):
    """Stands for a large model: it pauses before the files, or between them and the metadata."""

    def __init__(self, folder, pause_in):
        super().__init__(folder)
        self.pause_in = pause_in

    def prepare_local_plan(self, plan):
        time.sleep(60 * (self.pause_in == "files"))
        return super().prepare_local_plan(plan)

    def finish(self, *args, **kwargs):
        Path(self.path).parent.parent.joinpath("finishing").touch()
        time.sleep(60)


@pytest.mark.parametrize("pause_in", ["files", "metadata"])
def test_an_async_save_that_is_not_awaited_evicts_nothing(pause_in, tmp_path, capsys):
    @task(task_config=Distributed(checkpoint_dir=tmp_path))
    def forgets_to_wait() -> None:
        for step in (1, 2):
            save_text(step, "good")
        try:
            for step in (3, 4):
                with context().save_checkpoint(step) as folder:
                    writer = SlowWriter(folder, pause_in)
                    torch.distributed.checkpoint.async_save({"x": torch.ones(2)}, storage_writer=writer, no_dist=True)
                    while pause_in == "metadata" and not (folder.parent.parent / "finishing").exists():
                        time.sleep(0.05)
        except DistributedError as error:
            print(error, flush=True)
        os._exit(3)

    with pytest.raises(RankError, match="code 3"):
        forgets_to_wait()
    said = "".join(capsys.readouterr())
    assert "wait there for the result of dcp.async_save()" in said
    assert ("has no files" if pause_in == "files" else "no .metadata file beside __0_0.distcp") in said
    assert [path.read_text() for path in tmp_path.glob("*/files/state")] == ["good", "good"]


def test_a_checkpoint_whose_metadata_names_a_missing_shard_evicts_nothing(tmp_path):
    @task(task_config=Distributed(nnodes=2, checkpoint_dir=tmp_path / "root", keep_checkpoints=Keep(last=1)))
    def saves_beside_the_folder() -> None:
        (ctx := context()).init_process_group()
        save_text(1, "good")
        with ctx.save_checkpoint(2) as folder:
            target = folder / "model" if ctx.is_main else tmp_path / "elsewhere"
            torch.distributed.checkpoint.save({f"of {ctx.rank}": torch.ones(2)}, checkpoint_id=target)

    with pytest.raises(DistributedError, match=r"its \.metadata names model/__1_0\.distcp, which no host has"):
        saves_beside_the_folder()
    assert steps_in(tmp_path / "root") == [1]


def test_one_that_is_already_stored_is_set_aside_for_the_one_before(tmp_path):
    earlier = Job(tmp_path / "root", tmp_path)
    earlier.save(1)
    earlier.save(2, {"model/.metadata": "__0_0.distcp __1_0.distcp", "model/__0_0.distcp": "half"})
    earlier.store.close()

    @task(task_config=Distributed(checkpoint_dir=tmp_path / "root"))
    def resumes() -> str:
        return (context().load_checkpoint().path / "state").read_text()

    assert resumes() == "1"


def test_ranks_that_stand_still_inside_a_save_get_their_stacks_logged(time_limits, tmp_path, capfd):
    time_limits(least_quiet=0.5)

    @task(task_config=Distributed(nnodes=2, hang_timeout=60))
    def waits_for_a_folder() -> None:
        context().report(1)
        with context().save_checkpoint(1):
            wait_until((tmp_path / "made").exists, "a folder that only another host would make")

    def make_it_once_the_stacks_are_logged():
        said = []
        wait_until(lambda: said.append(capfd.readouterr().err) or "in wait_until" in "".join(said), "the stacks")
        (tmp_path / "made").touch()

    with ThreadPoolExecutor() as pool:
        made = pool.submit(make_it_once_the_stacks_are_logged)
        waits_for_a_folder()
    assert made.exception() is None
