"""torch.distributed.checkpoint inside ``save_checkpoint()``."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint
from flytekit import task

from flytekitplugins.distributed import Distributed, DistributedError, RankError
from tests.checkpoints.test_ranks import context, save_text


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
