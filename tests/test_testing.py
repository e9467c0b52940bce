"""``fake_context()``, and the context's names that a job gives."""

import os
import sys
from pathlib import Path

import pytest
import torch
from flytekit import current_context, task

from flytekitplugins.distributed import Distributed, DistributedError, Keep, get_context, with_distributed_context
from flytekitplugins.distributed.testing import fake_context
from tests.rigs.commands import python
from tests.rigs.quick_ranks import use_quick_ranks


def train(steps):
    ctx = get_context()
    ctx.init_process_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    first = (ctx.load_state({"model": model}) or 0) + 1
    for step in range(first, steps + 1):
        ctx.report(step, loss=1 / step)
        if ctx.should_stop():
            break
    ctx.save_state(step, {"model": model}, background=True)
    return first, step


def test_a_training_function_stops_saves_and_resumes_with_no_task(capsys):
    before = dict(os.environ)
    with fake_context(stop_at=3) as ctx:
        assert ctx is get_context() is current_context().distributed_training_context
        assert (ctx.rank, ctx.world_size, ctx.log_dir.is_dir(), len(ctx.run_id)) == (0, 1, True, 16)
        assert [train(10), train(10)] == [(1, 3), (4, 4)]
        assert [each.step for each in ctx.list_checkpoints()] == [3, 4]
    assert "step=2 loss=0.5" in capsys.readouterr().err
    with fake_context():
        assert train(10) == (1, 10)
    assert not torch.distributed.is_initialized() and dict(os.environ) == before
    with pytest.raises(DistributedError, match="fake_context"):
        get_context()


def test_an_exception_leaves_the_block_as_it_is():
    with pytest.raises(KeyError) as caught, fake_context() as ctx, ctx.save_checkpoint(1):
        raise (error := KeyError("mine"))
    assert caught.value is error


def test_stop_at_counts_from_1():
    with pytest.raises(ValueError, match="from 1, got 0"):
        fake_context(stop_at=0)


def test_it_needs_no_flyte(tmp_path):
    source = """
        import sys
        from flytekitplugins.distributed.testing import fake_context
        with fake_context() as ctx:
            with ctx.save_checkpoint(1) as folder:
                (folder / "a").write_text("kept")
            text = (ctx.load_checkpoint().path / "a").read_text()
        print(f"{text} {'flytekit' in sys.modules}")  # In one write, since another thread prints the log.
    """
    assert "kept False" in python(tmp_path / "alone.py", source)


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, output_rank="all"), enable_deck=True)
def names() -> list[list[str]]:
    print("from", get_context().rank, file=sys.stderr)
    return [[get_context().run_id, str(get_context().log_dir)]]


@pytest.mark.slow
def test_a_call_has_one_run_id_and_each_host_a_log_dir_with_its_ranks_output(monkeypatch):
    use_quick_ranks(monkeypatch)
    first, second = names(), names()
    assert len({run for run, _ in first}) == 1 and first[0][0] != second[0][0]
    folders = [Path(folder) for _, folder in first]
    assert folders[0] == folders[1] != folders[2] == folders[3]
    assert (folders[2] / "rank-3.log").read_text() == "from 3\n"


def test_calls_with_sync_false_are_not_counted_and_hear_of_the_stop_first():
    with fake_context(stop_at=3) as ctx:
        calls = [(ctx.should_stop(sync=False), ctx.should_stop(sync=False), ctx.should_stop()) for _ in range(3)]
    assert calls == [(False, False, False), (False, False, False), (True, True, True)]


def test_it_keeps_and_loads_the_best_checkpoint():
    with fake_context(keep_checkpoints=Keep(last=1, best="loss", mode="min")) as ctx:
        for step, loss in enumerate([2, 1, 3, 4]):
            ctx.save_state(step, {"weights": torch.ones(1)}, metrics={"loss": loss})
        assert (ctx.load_checkpoint("best").step, len(ctx.list_checkpoints())) == (1, 2)


def test_get_context_works_under_the_decorator_and_not_after_it():
    @task
    @with_distributed_context
    def where() -> bool:
        return get_context() is current_context().distributed_training_context

    assert where()
    with pytest.raises(DistributedError, match="works only in a rank"):
        get_context()
