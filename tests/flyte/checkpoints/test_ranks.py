import os
from pathlib import Path

import pytest
import torch
from flytekit import current_context, task

from flytekitplugins.distributed import Distributed, DistributedError, RankError
from tests.rigs.commands import write


def context():
    return current_context().distributed_training_context


def counter(checkpoint_dir):
    """A task that loads a step, and saves the next one with `size` bytes for each rank."""

    @task(task_config=Distributed(nnodes=2, nproc_per_node=2, checkpoint_dir=checkpoint_dir))
    def count(size: int) -> int:
        ctx, step = context(), 1
        if checkpoint := ctx.load_checkpoint():
            assert checkpoint.uri.startswith(str(checkpoint_dir))
            assert {file.name: file.read_bytes()[:1] for file in checkpoint.path.iterdir()} == {
                str(rank): bytes([checkpoint.step + rank]) for rank in range(4)
            }
            step += checkpoint.step
        with ctx.save_checkpoint(step) as folder:
            (folder / str(ctx.rank)).write_bytes(bytes([step + ctx.rank]) * size)
        return step

    return count


def test_each_ranks_files_come_back_in_a_rerun(tmp_path):
    assert [counter(tmp_path)(size=1) for _ in range(3)] == [1, 2, 3]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_failing_store_is_explained_and_the_last_checkpoint_stays(blobstore, monkeypatch):
    for name, value in blobstore.local_env.items():
        monkeypatch.setenv(name, str(value))
    count = counter(f"{blobstore.prefix}/run")
    assert count(size=1) == 1
    failure = blobstore.fail("*/files/3")
    with pytest.raises(DistributedError, match=r"^rank 2 on .*Could not store the checkpoint at s3://"):
        count(size=1)
    failure.lift()
    assert count(size=1) == 2


FILLS = """
    import os
    from flytekit import current_context, task
    from flytekitplugins.distributed import Distributed

    @task(task_config=Distributed(nnodes=int(os.environ["HOSTS"]), checkpoint_dir="/run/small"))
    def fill(sizes: list[int]) -> int:
        ctx = current_context().distributed_training_context
        for size in sizes:
            with ctx.save_checkpoint(size) as folder:
                (folder / str(ctx.rank)).write_bytes(bytes(size))
        checkpoint = ctx.load_checkpoint()
        return len((checkpoint.path / "0").read_bytes())
"""


def test_a_full_disk_is_explained_and_the_last_checkpoint_stays(network, tmp_path):
    host, file = network.add("laptop"), write(tmp_path / "fills.py", FILLS)
    script = """mkdir /run/small && mount -t tmpfs -o size=1m tmpfs /run/small
        ! pyflyte run "$0" fill --sizes '[1000, 2000000]' && pyflyte run "$0" fill --sizes '[]'"""
    output = host.run(["sh", "-c", script, file], env={"HOSTS": 1, "COLUMNS": 300})
    assert "No space left on device" in output and "Earlier checkpoints are untouched" in output
    assert output.endswith("\n1000\n")


def test_hosts_with_no_common_store_are_told_to_set_checkpoint_dir(cluster, tmp_path):
    file = write(tmp_path / "source" / "fills.py", FILLS)
    verdict = cluster.run(file, "fill", {"sizes": [1]}, env={"HOSTS": 2}, registration_env={"HOSTS": "2"})
    assert verdict.phase == "permanent"
    assert "no common store" in verdict.message and "Set checkpoint_dir" in verdict.message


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


def test_torchs_distributed_checkpoint_survives_a_restart():
    assert sharded() == list(range(8))


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, output_rank="all"))
def carries_on() -> list[str]:
    ctx, caught = context(), []
    for step in (1, 2, 3):
        try:
            with ctx.save_checkpoint(step) as folder:
                (folder / f"{step}-{ctx.rank}").touch()
                if step == 1 and ctx.rank == 3:
                    raise OSError("no space")
                if step == 2 and ctx.local_rank == 0:
                    (folder / "clash").write_text(ctx.current_host)
        except (OSError, DistributedError) as error:
            caught.append(str(error))
    assert sorted(os.listdir(ctx.load_checkpoint().path)) == ["3-0", "3-1", "3-2", "3-3"]
    return caught


def test_a_failed_save_raises_on_every_rank_so_that_all_can_carry_on():
    caught = carries_on()
    assert ["no space" in text for text in caught] == [True, False] * 4
    assert ["different bytes" in text for text in caught] == [False, True] * 4


@task(task_config=Distributed(nnodes=2, nproc_per_node=1))
def misuses(how: str) -> None:
    ctx = context()
    if how == "only rank 0" and ctx.rank:
        return
    with ctx.save_checkpoint({"other steps": ctx.rank, "no number": "1"}.get(how, 1)) as folder:
        Path(folder, "state").write_text(str(ctx.rank))


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("only rank 0", RankError, r"returned from the function.*Every rank must call save_checkpoint"),
        ("other steps", RankError, r"save_checkpoint\(\d\), but rank \d has called save_checkpoint\(\d\)"),
        ("no number", ValueError, "whole number"),
        ("one name", DistributedError, "different bytes under one name in a checkpoint: state"),
    ],
)
def test_misuse_is_an_error_and_never_a_hang(how, kind, message):
    with pytest.raises(kind, match=message):
        misuses(how=how)
