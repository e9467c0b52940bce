"""Which checkpoints are kept, how one is asked for, and its lasting copy."""

import math
import os
import shutil
import signal
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from flytekit import FlyteDirectory, task
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed import Distributed, DistributedError, Keep, get_context
from flytekitplugins.distributed.testing import fake_context
from tests.checkpoints.jobs import Job, steps_in

#: The manifests have metrics and tags. It must open in every later release.
WITH_LABELS = Path(__file__).with_name("format-1-with-labels")
LOWEST_LOSS = Keep(last=1, best="loss", mode="min")


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(
    losses=st.lists(st.sampled_from([None, math.nan, -math.inf, 0.0, 1.0, 2.0, math.inf]), min_size=1, max_size=8),
    last=st.integers(1, 3),
    mode=st.sampled_from(["min", "max"]),
    every=st.sampled_from([None, 3]),
    retry_at=st.integers(1, 8),
)
def test_exactly_those_that_keep_names_are_left(losses, last, mode, every, retry_at, tmp_path_factory):
    scratch, keep = tmp_path_factory.mktemp("keep"), Keep(last=last, best="loss", mode=mode, every=every)
    writer, steps = Job(scratch / "root", scratch, keep=keep), range(1, len(losses) + 1)
    for step, loss in zip(steps, losses, strict=True):
        if step == retry_at:
            writer.store.close()
            writer = Job(scratch / "root", scratch, keep=keep, attempt=1)
        writer.save(step, metrics={} if loss is None else {"loss": loss})

    rated = [loss for loss in losses if loss is not None and not math.isnan(loss)]
    best = losses.index({"min": min, "max": max}[mode](rated)) + 1 if rated else None
    assert writer.step("best") == best
    wanted = {*steps[-last:], best, *(step for step in steps if every and step % every == 0)}
    assert steps_in(scratch / "root") == sorted(wanted - {None})


def test_a_checkpoint_stays_while_one_of_the_last_refers_to_it(job, root):
    writer = job(keep=Keep(last=1))
    writer.save(1, tag="a")
    writer.save(2, tag="b", refers_to=["a"])
    writer.save(3, tag="c", refers_to=["a"])
    assert (steps_in(root), writer.step("tag", "a")) == ([1, 3], 1)
    writer.save(4, tag="d", refers_to=["c"])
    assert steps_in(root) == [3, 4]


def test_while_no_checkpoint_has_the_metric_the_best_by_each_other_one_is_kept(job, root):
    writer = job(keep=LOWEST_LOSS)
    for step, loss in enumerate([3.0, 1.0, 2.0, 4.0]):
        writer.save(step, metrics={"val_loss": loss})
    assert "Keep(best='loss')" in writer.warnings[0] and "val_loss" in writer.warnings[0]
    assert steps_in(root) == [1, 3]
    writer.save(4, metrics={"loss": 9.0})
    assert steps_in(root) == [4]


@pytest.mark.parametrize("later", ["val_loss", "loss"])
def test_a_task_that_got_no_best_checkpoint_fails_if_it_never_saves_that_metric(later):
    fails = pytest.raises(DistributedError, match=r"asked for the .best.*Keep.best='loss'.*val_loss")
    with fails if later == "val_loss" else nullcontext(), fake_context(keep_checkpoints=LOWEST_LOSS) as ctx:
        for step, name in enumerate(["val_loss", later]):
            with ctx.save_checkpoint(step, metrics={name: 1}) as folder:
                (folder / "state").touch()
            assert step or ctx.load_checkpoint("best") is None


def test_stored_metrics_and_tags_keep_their_meaning(job, tmp_path):
    reader = job(shutil.copytree(WITH_LABELS, tmp_path / "sample"), keep=LOWEST_LOSS)
    assert (reader.step(), reader.step("best"), reader.step("tag", "first")) == (2, 1, 1)
    assert reader.store.load().labels.refers_to == ("first",)
    assert math.isnan(reader.store.load().labels.metrics["loss"])


def save(step, loss):
    ctx = get_context()
    with ctx.save_checkpoint(step, metrics={"loss": loss + ctx.rank}, background=True) as folder:
        (folder / str(ctx.rank)).write_text(str(step))


def test_ranks_list_and_choose_and_the_export_outlasts_the_checkpoint(root):
    @task(task_config=Distributed(nnodes=2, checkpoint_dir=root, keep_checkpoints=LOWEST_LOSS, output_rank="all"))
    def train() -> tuple[FlyteDirectory, list[str]]:
        ctx = get_context()
        assert ctx.load_checkpoint("best") is None and ctx.list_checkpoints() == []
        for step, loss in enumerate([3, 1, 2, 1]):
            save(step, loss)
        assert [(each.step, each.metrics) for each in ctx.list_checkpoints()] == [(1, {"loss": 1}), (3, {"loss": 1})]
        assert (ctx.load_checkpoint(3).step, ctx.load_checkpoint(0)) == (3, None)
        uri = ctx.load_checkpoint("best").export()
        return FlyteDirectory(uri), [uri]

    folder, uris = train()
    shutil.rmtree(root)
    assert uris[0] == uris[1]
    assert {file.name: file.read_text() for file in Path(folder.download()).iterdir()} == {"0": "1", "1": "1"}


def test_a_stopped_attempt_makes_no_copy(root, tmp_path):
    @task(task_config=Distributed(checkpoint_dir=root))
    def train() -> None:
        save(1, 0)
        os.kill(os.getpid(), signal.SIGTERM)
        while not get_context().should_stop():
            time.sleep(0.01)
        (tmp_path / "uri").write_text(get_context().load_checkpoint().export())

    with pytest.raises(DistributedError, match="SIGTERM"):
        train()
    assert Path((tmp_path / "uri").read_text()).is_relative_to(root)


def test_a_bad_choice_or_metric_is_explained():
    @task(task_config=Distributed())
    def train() -> int:
        ctx = get_context()
        for which in ("newest", -1, True, 1.0, None):
            with pytest.raises(ValueError, match='"latest", "best" or its step'):
                ctx.load_checkpoint(which)
        with pytest.raises(ValueError, match=r"keep_checkpoints=Keep\(best="):
            ctx.load_checkpoint("best")
        for metrics in ({"loss": "low"}, [0.3], {1: 0.3}):
            with pytest.raises(TypeError, match="metrics"), ctx.save_checkpoint(1, metrics=metrics):
                pass
        return len(ctx.list_checkpoints())

    assert train() == 0
