"""Local runs under Flyte 2. Run as a script, it tries each case and prints its name with "passed" or a traceback."""

import asyncio
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import flyte
import flyte.report
import psutil
from flyte.errors import NonRecoverableError, RuntimeUserError
from flyte.io import Dir, File

from flytekitplugins.distributed import DISTRIBUTED_TRAINING_CONTEXT_KEY, SageMaker, get_context, load_state
from flytekitplugins.distributed.flyte2 import Distributed
from flytekitplugins.distributed.flyte2.resolver import ConfigResolver

four = flyte.TaskEnvironment("four", plugin_config=Distributed(nnodes=2, nproc_per_node=2, output_rank="all"))
two = flyte.TaskEnvironment("two", plugin_config=Distributed(nnodes=2, nproc_per_node=1, output_rank=-1))
plain = flyte.TaskEnvironment("plain", depends_on=[two, four])


def run(task, *inputs):
    return flyte.with_runcontext(mode="local").run(task, *inputs).outputs()


@dataclass
class Settings:
    rate: float


@four.task
def places(settings: Settings) -> list[str]:
    ctx, own = get_context(), flyte.ctx()
    assert own[DISTRIBUTED_TRAINING_CONTEXT_KEY] is ctx and isinstance(settings, Settings)
    assert "flytekit" not in sys.modules and "fork_server" in " ".join(psutil.Process().cmdline())
    return [f"{own.rank}/{own.world_size} on {own.node_rank}/{own.nnodes} at {settings.rate}"]


def case_ranks_are_forked_and_have_both_contexts():
    assert run(places, Settings(0.5))[0] == [f"{rank}/4 on {rank // 2}/2 at 0.5" for rank in range(4)]


@two.task
async def last_rank(text: File) -> str:
    async with text.open("rb") as file:
        return f"{bytes(await file.read()).decode()} from {get_context().rank}"


@plain.task
async def side_by_side(text: File) -> list[str]:
    three = last_rank.override(plugin_config=Distributed(nproc_per_node=3, output_rank=-1))
    return list(await asyncio.gather(last_rank(text), three(text), last_rank(text)))


def case_async_tasks_run_side_by_side_and_an_override_changes_one_call():
    Path("text").write_text("read")
    assert run(side_by_side, File(path=os.path.abspath("text")))[0] == ["read from 1", "read from 2", "read from 1"]


def case_folders_and_frames_are_joined():
    folder, frame, number = run(parts)
    assert sorted(os.listdir(folder.path)) == [f"part-{rank}" for rank in range(3)]
    assert (list(frame["rank"]), number) == ([0, 1, 2], 7)


@two.task(retries=1)
def fails(is_final: bool, tries: str) -> int:
    if get_context().rank == 1:
        with open(tries, "a") as file:
            file.write(f"{get_context().run_id}\n")
        raise (NonRecoverableError if is_final else KeyError)("batch 41")
    time.sleep(3600)


def case_the_cause_reaches_the_caller_after_the_retries_that_flyte_2_gives():
    ids = []
    for is_final, code, count in [(False, "KeyError", 2), (True, "NonRecoverableError", 1)]:
        with pytest.raises(RuntimeUserError, match=rf"(?s)rank 1 on localhost-1 raised {code}.*in fails") as caught:
            run(fails, is_final, tries := os.path.abspath(code))
        ids += Path(tries).read_text().split()
        assert (caught.value.code, len(Path(tries).read_text().split())) == (code, count)
    assert ids[0] == ids[1] != ids[2]


@two.task(retries=1, report=True)
def resumes() -> str:
    ctx = get_context()
    flyte.report.get_tab("Samples").log(f"<p>by rank {ctx.rank}</p>")
    flyte.report.flush()
    if checkpoint := ctx.load_checkpoint():
        ctx.report(checkpoint.step, loss=0.25)
        return f"step {checkpoint.step} after {ctx.restart_count} restart(s)"
    if ctx.rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    while not ctx.should_stop():
        time.sleep(0.01)
    with ctx.save_checkpoint(5) as folder:
        (folder / str(ctx.rank)).touch()
    return "stopped"


def case_a_stopped_try_saves_and_the_retry_resumes_and_has_a_report():
    ended = flyte.with_runcontext(mode="local").run(resumes)
    assert ended.outputs()[0] == "step 5 after 0 restart(s)"
    [page] = (path.read_text() for path in Path(ended.url).rglob("report.html"))
    assert page.index(">Distributed</li>") < page.index(">Samples</li>")
    assert "succeeded" in page and "0.25" in page and "by rank 0" in page and "by rank 1" not in page


@two.task
def restarts() -> int:
    assert get_context().restart_count or get_context().rank
    return get_context().restart_count


def case_ranks_restart_in_place():
    assert run(restarts.override(plugin_config=Distributed(nproc_per_node=2, max_restarts=1)))[0] == 1


@two.task
def calls_another() -> int:
    return restarts()


def case_a_rank_that_calls_a_task_is_told_why_it_cannot():
    with pytest.raises(RuntimeUserError, match="A rank has called another task"):
        run(calls_another)


@two.task
def starts_a_run() -> int:
    return run(restarts)[0]


def case_a_rank_cannot_start_ranks():
    with pytest.raises(RuntimeUserError, match="was called in a rank"):
        run(starts_a_run)


def case_the_pod_knows_how_many_gpus_an_override_has_asked_for():
    resolver = ConfigResolver()
    for asked, count in [("T4:2", "2"), (8, "8"), (None, "0"), (flyte.TPU("V5P", "2x2x1"), "0")]:
        overridden = restarts.override(resources=flyte.Resources(gpu=asked))
        resolver.load_task(resolver.loader_args(overridden, Path(__file__).parent))
        assert os.environ.pop("FLYTE_DISTRIBUTED_GPUS") == count


@two.task
async def sleeps(folder: str) -> int:
    Path(folder, str(os.getpid())).touch()
    await asyncio.sleep(3600)


@plain.task
async def gives_up(folder: str) -> list[bool]:
    call = asyncio.ensure_future(sleeps(folder))
    while len(os.listdir(folder)) < 2:
        await asyncio.sleep(0.05)
    call.cancel()
    await asyncio.wait([call])
    return [psutil.pid_exists(int(pid)) for pid in os.listdir(folder)]


def case_a_cancelled_call_ends_its_ranks():
    assert run(gives_up, tempfile.mkdtemp())[0] == [False, False]


def case_one_rank_can_run_in_the_callers_process():
    os.environ["FLYTE_DISTRIBUTED_LOCAL"] = "1x1"
    try:
        assert run(last_rank, File(path=os.path.abspath("text")))[0] == "read from 0"
    finally:
        del os.environ["FLYTE_DISTRIBUTED_LOCAL"]


def case_what_flyte_2_lacks_is_refused_with_a_reason():
    on_sagemaker = SageMaker(instance_type="ml.m5.large", role_arn="arn:aws:iam::123456789012:role/training")
    for fields, reason in [
        ({"target": on_sagemaker}, "connector of flytekit"),
        ({"nnodes": "2:3", "max_restarts": 1}, "JobSet, which fails as soon as it loses a pod"),
        ({"checkpoint_dir": "runs/{inputs.settings}"}, "is no number, string, bool or enum"),
    ]:
        with pytest.raises(ValueError, match=reason):
            places.override(plugin_config=Distributed(**fields))


@two.task
def shards() -> Dir:
    ctx = get_context()
    (folder := ctx.log_dir.parents[1] / ctx.current_host / "model").mkdir()  # In the host's own folder.
    (folder / str(ctx.rank)).touch()
    return Dir.from_local_sync(folder) if ctx.rank == 1 else None


def case_a_directory_has_every_hosts_files():
    assert sorted(os.listdir(run(shards)[0].path)) == ["0", "1"]


@two.task(cache="auto")
def size(call: str) -> str:
    return f"{get_context().world_size} {random.random()}"


@flyte.TaskEnvironment("caller").task(cache="auto")
def calls_size(call: str) -> str:
    return size(call)


def case_a_run_in_another_shape_is_not_cached():
    for task in (size, calls_size):
        call, os.environ["FLYTE_DISTRIBUTED_LOCAL"] = str(time.time()), "1x3"
        try:
            assert run(task, call)[0].startswith("3 ")
        finally:
            del os.environ["FLYTE_DISTRIBUTED_LOCAL"]
        assert (first := run(task, call)[0]).startswith("2 ") and run(task, call)[0] == first


@two.task(retries=1)
def loops() -> Dir:
    ctx, state = get_context(), {"batches": []}
    ctx.init_process_group()
    for step, rows in ctx.steps(4, state, ctx.batch_sampler(8, 2, shuffle=False)):
        state["batches"].append(rows[0] - ctx.rank)
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
            while not ctx.should_stop(sync=False):
                time.sleep(0.01)
    return Dir.from_existing_remote(ctx.load_checkpoint().export())


@plain.task
def reads(folder: Dir) -> list[int]:
    return [load_state(state := {"batches": []}, folder), *state["batches"]]


def case_steps_go_on_in_the_retry_and_a_plain_task_reads_their_state():
    assert run(reads, run(loops)[0])[0] == [4, 0, 2, 4, 6]


@two.task(retries=3)
def until_stopped() -> int:
    print("training")
    while not get_context().should_stop():
        time.sleep(0.01)
    print("saving")
    return 0


if __name__ == "__main__":
    # Not at the top, where every rank would import them.
    import pytest
    from local_frames import parts

    flyte.init()
    for name, case in [(name, case) for name, case in globals().items() if name.startswith("case_")]:
        try:
            case()
            print(f"{name} passed", flush=True)
        except BaseException:
            print(f"{name} failed\n{traceback.format_exc()}", flush=True)
