"""A healthy local job succeeds, and a broken one says why, whatever state its caller and its machine are in."""

import contextlib
import ctypes
import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from flytekit import current_context, task

from flytekitplugins.distributed import Distributed, DistributedError, get_context
from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.runtime.coordinator.logic import Coordinator
from flytekitplugins.distributed.runtime.host.starters import forked
from flytekitplugins.distributed.runtime.host.worker_group import WorkerGroup
from flytekitplugins.distributed.runtime.rank.progress import Reports
from tests.rigs.commands import python, without_torch, write


def context():
    return current_context().distributed_training_context


@task(task_config=Distributed(nnodes=2, nproc_per_node=1))
def reports(seconds: float = 0.0) -> int:
    context().report(loss=0.5)
    time.sleep(seconds)
    return 1


@pytest.mark.parametrize("method", ["progressed", "finished"])
def test_a_broken_observer_costs_one_warning(method, monkeypatch, capsys):
    monkeypatch.setattr(History, method, lambda *_: {}["lost key"])
    assert reports() == 1
    assert capsys.readouterr().err.count("KeyError: 'lost key'") == 1


@pytest.mark.parametrize(("owner", "method"), [(Coordinator, "tick"), (WorkerGroup, "send_lines")])
def test_a_bug_in_a_background_task_shows_as_one(owner, method, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise KeyError("lost key")

    monkeypatch.setattr(owner, method, fail_once)
    with pytest.raises(DistributedError, match=r"(?s)a bug in the plugin.*in fail_once") as raised:
        reports(seconds=600.0)
    assert not raised.value.retryable


@task(task_config=Distributed(nproc_per_node=2, hang_timeout=2))
def holds_the_interpreter() -> int:
    hold = ctypes.PyDLL(None).usleep
    for step in range(4):
        context().report(step)
        hold(1_500_000)
    return 1


@pytest.mark.slow
def test_reports_count_at_once_although_the_steps_hold_the_interpreter():
    assert holds_the_interpreter() == 1


@task(task_config=Distributed(nproc_per_node=2, grace_period=15))
def floods_and_saves(folder: str) -> None:
    ctx, metrics, began = context(), {f"layer_{n}": 0.5 for n in range(10_000)}, time.monotonic()
    while not ctx.should_stop():
        ctx.report(**metrics)
        if ctx.rank == 1 and began and time.monotonic() > began + 1:
            began = os.kill(os.getpid(), signal.SIGTERM)
    with ctx.save_checkpoint(1) as saving:
        (saving / str(ctx.rank)).touch()
    Path(folder, str(ctx.rank)).touch()


@pytest.mark.slow
def test_many_metrics_do_not_delay_a_save(tmp_path):
    with pytest.raises(DistributedError, match="stopped by SIGTERM"):
        floods_and_saves(folder=str(tmp_path))
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


def test_a_batch_is_small_however_many_metrics_there_are():
    batch = Reports()
    for step in range(100):
        batch.add(step, {**{f"layer_{n}": 0.5 for n in range(10_000)}, "work_seconds": 1.0})
    samples = batch.take().samples
    assert sum(len(metrics) for _, metrics in samples) < 1000
    assert all(metrics["work_seconds"] == 1 and "layer_0" in metrics for _, metrics in samples)


@pytest.mark.slow
def test_a_caller_with_many_open_files(monkeypatch):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setenv("TZ", "Etc/GMT+7")  # A new fork server, whose socket gets a high number.
    with contextlib.ExitStack() as files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        files.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(1100):
            files.enter_context(open(os.devnull))
        assert reports() == 1


@pytest.mark.slow
def test_a_fork_server_that_was_killed_between_calls_is_replaced(monkeypatch):
    assert reports() == 1
    server, send = list(forked._servers.values())[-1], forked.BlockingChannel.send

    def die_unnoticed(channel, message):
        if channel is server.requests:
            server.process.kill()
        send(channel, message)

    monkeypatch.setattr(forked.BlockingChannel, "send", die_unnoticed)
    assert reports() == 1
    assert server.process.poll() == -signal.SIGKILL


@task(task_config=Distributed(nproc_per_node=2, max_restarts=1, join_timeout=60))
def cleans(temp: str) -> int:
    if context().restart_count == 0 and context().rank == 0:
        [folder] = Path(temp).glob("distributed-*")
        shutil.rmtree(folder)
        raise ValueError("once")
    return context().restart_count


@pytest.fixture
def short_temp():
    """A run directory needs a shorter path than pytest's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield folder


def test_the_ranks_restart_after_the_temporary_directory_was_cleaned(short_temp, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", short_temp)
    assert cleans(temp=short_temp) == 1
    assert not list(Path(short_temp).glob("distributed-*"))


@pytest.mark.parametrize("numbers", [[signal.SIGINT] * 2, [signal.SIGHUP], [signal.SIGKILL]], ids=str)
def test_no_secret_is_ever_on_disk_and_the_run_directory_goes(numbers, background, short_temp, tmp_path):
    script = write(tmp_path / "waits.py", "import time; print('waiting'); time.sleep(600)")
    command = ["flyte-distributed", "run", script]
    env = {"TMPDIR": short_temp, "API_TOKEN": "hush-hush", **without_torch(tmp_path)}
    process = background.start("env", "--default-signal", *command, env=env)
    process.wait_for("waiting")
    files = [path for path in Path(short_temp).rglob("*") if path.is_file()]
    assert files and not any(b"hush-hush" in path.read_bytes() for path in files)
    pid = process.pid
    for number in numbers:
        os.kill(pid, number)
    background.await_no_process()
    assert not [path for path in Path(short_temp).rglob("*") if not path.is_dir()]


@pytest.mark.slow
def test_the_run_directory_goes_although_a_second_ctrl_c_ends_the_clean_up(background, short_temp, tmp_path):
    source = f"""
        import os, pathlib, time
        pathlib.Path({str(tmp_path / "supervisor")!r}).write_text(str(os.getppid()))
        print("waiting")
        time.sleep(600)
    """
    command = ["flyte-distributed", "run", write(tmp_path / "waits.py", source)]
    env = {"TMPDIR": short_temp, **without_torch(tmp_path)}
    process = background.start("env", "--default-signal", *command, env=env)
    process.wait_for("waiting")
    supervisor = int((tmp_path / "supervisor").read_text())
    os.kill(supervisor, signal.SIGSTOP)  # The clean-up waits for this process.
    try:
        os.kill(process.pid, signal.SIGINT)
        time.sleep(1)
        os.kill(process.pid, signal.SIGINT)
        assert process.wait() == 130
    finally:
        with suppress(ProcessLookupError):
            os.kill(supervisor, signal.SIGCONT)
    background.await_no_process()
    assert not list(Path(short_temp).glob("distributed-*"))


def test_a_process_that_is_itself_a_rank_can_fork_workers_without_stopping_the_job(monkeypatch):
    @task(task_config=Distributed())
    def forks() -> bool:
        (worker := multiprocessing.get_context("fork").Process(target=int)).start()
        worker.join()
        with get_context().save_checkpoint(1) as folder:  # By its end, whatever the worker has sent has been heard.
            (folder / "state").touch()
        return get_context().should_stop(sync=False)

    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", "1x1")
    assert forks() is False


@pytest.mark.slow
def test_an_idle_fork_server_imports_torchs_compiler_for_restarts_and_no_word_in_the_source_matters(
    tmp_path, time_limits
):
    time_limits(idle_server=1)
    source = """
        import sys, time, torch
        from flytekit import task
        from flytekitplugins.distributed import Distributed, get_context

        @task(task_config=Distributed(max_restarts=1))
        def train() -> bool:  # It has no optimizer, and does not call run_script() or save_state().
            if get_context().restart_count:
                return "torch._dynamo" in sys.modules
            assert "torch._dynamo" not in sys.modules
            time.sleep(3)
            raise RuntimeError("This line plays a failure.")

        if __name__ == "__main__":
            print("preloaded:", train())
    """
    output = python(tmp_path / "job.py", source)
    assert "This line plays a failure" in output and "preloaded: True" in output
