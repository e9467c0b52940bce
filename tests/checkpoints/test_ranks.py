import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from flytekit import current_context, task

from flytekitplugins.distributed import Distributed, DistributedError, RankError
from tests.checkpoints.jobs import Job
from tests.rigs.commands import write


def context():
    return current_context().distributed_training_context


def counter(checkpoint_dir, per_host=2):
    """A task that loads a step, and saves the next one with `size` bytes for each rank."""

    @task(task_config=Distributed(nnodes=2, nproc_per_node=per_host, checkpoint_dir=checkpoint_dir))
    def count(size: int) -> int:
        ctx, step = context(), 1
        if checkpoint := ctx.load_checkpoint():
            assert checkpoint.uri.startswith(str(checkpoint_dir))
            assert {file.name: file.read_bytes()[:1] for file in checkpoint.path.iterdir()} == {
                str(rank): bytes([checkpoint.step + rank]) for rank in range(2 * per_host)
            }
            step += checkpoint.step
        with ctx.save_checkpoint(step) as folder:
            (folder / str(ctx.rank)).write_bytes(bytes([step + ctx.rank]) * size)
        return step

    return count


def test_each_ranks_files_come_back_in_a_rerun(tmp_path):
    assert [counter(tmp_path)(size=1) for _ in range(3)] == [1, 2, 3]
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
def test_a_failing_store_is_explained_and_the_last_checkpoint_stays(bucket):
    count = counter(f"{bucket.prefix}/run", per_host=1)
    assert count(size=1) == 1
    failure = bucket.fail("*/files/1")
    with pytest.raises(DistributedError, match=r"^rank 0 on .*On localhost-1: Could not store the checkpoint at s3://"):
        count(size=1)
    failure.lift()
    assert count(size=1) == 2


FILLS = """
    from flytekit import current_context, task
    from flytekitplugins.distributed import Distributed

    @task(task_config=Distributed(checkpoint_dir="/run/small", inputs_may_change=True))
    def fill(sizes: list[int]) -> int:
        ctx = current_context().distributed_training_context
        for size in sizes:
            with ctx.save_checkpoint(size) as folder:
                (folder / str(ctx.rank)).write_bytes(bytes(size))
        checkpoint = ctx.load_checkpoint()
        return len((checkpoint.path / "0").read_bytes())
"""


@pytest.mark.slow
def test_a_full_disk_is_explained_and_the_last_checkpoint_stays(network, tmp_path):
    host, file = network.add("laptop"), write(tmp_path / "fills.py", FILLS)
    script = """mkdir /run/small && mount -t tmpfs -o size=1m tmpfs /run/small
        ! pyflyte run "$0" fill --sizes '[1000, 2000000]' && pyflyte run "$0" fill --sizes '[]'"""
    output = host.run(["sh", "-c", script, file], env={"COLUMNS": 300})
    assert "No space left on device" in output and "Earlier checkpoints are untouched" in output
    assert output.endswith("\n1000\n")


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
        ("only rank 0", RankError, r"rank 0 .* has called save_checkpoint\(1\), but rank 1 has returned"),
        ("other steps", RankError, r"save_checkpoint\(\d\), but rank \d has called save_checkpoint\(\d\)"),
        ("no number", ValueError, "whole number"),
        ("one name", DistributedError, "different bytes under one name in a checkpoint: state"),
    ],
)
def test_misuse_is_an_error_and_never_a_hang(how, kind, message):
    with pytest.raises(kind, match=message):
        misuses(how=how)


def save_text(step, text):
    with context().save_checkpoint(step) as folder:
        if context().is_main:
            (folder / "state").write_text(text)


def test_all_ranks_get_one_answer_also_if_a_save_lands_between_their_loads_or_only_some_ask(tmp_path):
    root = tmp_path / "root"
    Job(root, tmp_path, run="other").save(1)

    @task(task_config=Distributed(nnodes=2, nproc_per_node=2, checkpoint_dir=root, output_rank="all"))
    def loads() -> list[int]:
        ctx, steps = context(), []
        ctx.init_process_group()
        for turn in (3, 0, 2):
            if ctx.rank == turn:
                steps.append(ctx.load_checkpoint().step)
                Job(root, tmp_path, run="other").save(10 + turn, held=[str(path) for path in root.iterdir()])
            torch.distributed.barrier()
        return steps

    assert loads() == [1, 1, 1]


def step_in_a_worker(results):
    results.put((context().load_checkpoint().path / "state").read_text())


@task(task_config=Distributed(nproc_per_node=2))
def loads_elsewhere() -> list[str]:
    ctx, forking = context(), multiprocessing.get_context("fork")
    save_text(1, "saved")
    results = forking.SimpleQueue()
    (worker := forking.Process(target=step_in_a_worker, args=[results])).start()
    worker.join()
    assert worker.exitcode == 0
    return [results.get(), (ThreadPoolExecutor().submit(ctx.load_checkpoint).result().path / "state").read_text()]


def test_a_thread_and_a_forked_worker_can_load():
    assert loads_elsewhere() == ["saved", "saved"]


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, output_rank=1))
def holds() -> tuple[str, bool]:
    ctx = context()
    save_text(1, "the first")
    checkpoint = ctx.load_checkpoint() if ctx.rank == 1 else None
    for step in (2, 3, 4):
        save_text(step, "a later one")
    text, uri = (checkpoint and (checkpoint.path / "state").read_text()), (checkpoint and checkpoint.uri)
    del checkpoint
    save_text(5, "the last")
    return text, bool(uri and os.path.exists(uri))


def test_a_checkpoint_stays_while_any_rank_holds_it():
    assert holds() == ("the first", False)


@task(task_config=Distributed(nproc_per_node=2, max_restarts=6))
def restarts() -> int:
    ctx = context()
    ctx.init_process_group()
    if checkpoint := ctx.load_checkpoint():
        assert (checkpoint.path / "state").read_text() == "saved"
        torch.distributed.barrier()
        (checkpoint.path / "state").write_text("spoilt")
    if ctx.restart_count == 6:
        return len(list(checkpoint.path.parent.iterdir()))
    if ctx.restart_count % 2 == 0:
        save_text(ctx.restart_count, "saved")
    torch.distributed.barrier()
    os._exit(1)


@pytest.mark.slow
def test_restarts_keep_one_copy_and_never_get_a_changed_one(capsys):
    assert restarts() == 1
    assert "AssertionError" not in capsys.readouterr().err
