"""Failures of a local run on 2 x 2 ranks."""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from datetime import timedelta

import pytest
import torch
from flytekit import current_context, task
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.distributed import Distributed, HangError, RankError
from flytekitplugins.distributed.limits import LIMITS
from tests.rigs.processes import signal_a_thread, wait_until
from tests.runtime.failures.cases import FAULTY, RANK_FAILURES, await_ranks_gone
from tests.runtime.failures.tasks import faulty

TYPES = {
    "exception": ValueError,
    "late": ValueError,
    "recoverable subclass": faulty.Flaky,
    "unpicklable": faulty.Unpicklable,
    "early return": HangError,
    "hang": HangError,
}


@pytest.mark.parametrize("how", RANK_FAILURES)
def test_a_rank_failure_is_told_as_its_own(how, tmp_path, verdicts):
    name, headline, more, retryable = RANK_FAILURES[how]
    with pytest.raises(Exception) as raised:
        getattr(faulty, name)(how=how, rank=3, folder=str(tmp_path))

    assert type(raised.value) is TYPES.get(how, RankError)
    (verdict,) = verdicts
    assert verdict.text.startswith(f"rank 3 on localhost-1 {headline}")
    assert more in verdict.text
    assert verdict.cause.retryable is retryable
    assert "gloo" not in verdict.text
    await_ranks_gone(tmp_path)


def test_the_caller_gets_the_ranks_own_type_and_line(tmp_path):
    with pytest.raises(ValueError, match="rank 1 on localhost: the loss is not a number") as raised:
        faulty.fails(how="exception", rank=1, folder=str(tmp_path))
    assert traceback.extract_tb(raised.tb)[-1].line == 'raise ValueError("the loss is not a number")'

    with pytest.raises(FlyteRecoverableException, match="not there yet"):
        faulty.fails(how="recoverable", rank=1, folder=str(tmp_path))


def test_peers_in_a_collective_never_take_the_blame(tmp_path):
    for run in range(8):
        with pytest.raises(ValueError, match=f"rank {run % 4} on"):
            faulty.fails(how="exception", rank=run % 4, folder=str(tmp_path))


@pytest.mark.parametrize("how", ["cleanup first", "slow cleanup first"])
def test_a_finally_block_does_not_hide_the_cause(how, tmp_path):
    with pytest.raises(ValueError, match="rank 2 on localhost-1: the loss"):
        faulty.fails(how=how, rank=2, folder=str(tmp_path))


@task(task_config=Distributed(nproc_per_node=2))
def aborts(last_words: str) -> None:
    if current_context().distributed_training_context.rank == 1:
        faulty.sleep_for_ever()
    print(last_words, file=sys.stderr)
    os.abort()


def test_an_abort_shows_the_ranks_last_lines():
    with pytest.raises(RankError, match=r"(?s)^rank 0 on localhost was killed by SIGABRT.*double free"):
        aborts(last_words="free(): double free detected")


@pytest.mark.parametrize(
    ("how", "seen"), [("hang", "in sleep_for_ever"), ("hang in native code", "in misbehave"), ("freeze", "no answer")]
)
def test_a_hang_shows_the_odd_stack_first(how, seen, tmp_path):
    with pytest.raises(HangError) as raised:
        faulty.hangs(how=how, rank=1, folder=str(tmp_path))
    _, odd, others = str(raised.value).split("Stack of ")
    assert odd.startswith("rank 1:") and seen in odd
    assert others.startswith("ranks 0, 2-3:") and "all_reduce" in others
    assert raised.value.retryable
    await_ranks_gone(tmp_path)


@task(task_config=Distributed(nproc_per_node=2))
def times_out_in_a_collective(after_raising: bool) -> None:
    ctx = current_context().distributed_training_context
    ctx.init_process_group()
    torch.distributed.barrier()
    group = torch.distributed.new_group(timeout=timedelta(seconds=5))
    if ctx.rank == 1:
        faulty.sleep_for_ever()
    try:
        if after_raising:
            raise ValueError("bad batch")
    finally:
        torch.distributed.all_reduce(torch.ones(1), group=group)


def test_a_collective_that_fails_in_a_finally_block_does_not_hide_the_exception():
    with pytest.raises(ValueError, match="rank 0 on localhost: bad batch"):
        times_out_in_a_collective(after_raising=True)


def test_a_collectives_timeout_names_the_rank_that_did_not_come():
    with pytest.raises(
        HangError, match=r"(?s)^rank 1 on localhost did not take part.*rank 0.*sleep_for_ever"
    ) as raised:
        times_out_in_a_collective(after_raising=False)
    assert raised.value.retryable


@task(task_config=Distributed(nproc_per_node=2, hang_timeout=1))
def slow_before_the_first_report_and_in_a_save() -> int:
    ctx = current_context().distributed_training_context
    time.sleep(2.5)
    ctx.init_process_group()
    if ctx.rank == 1:
        ctx.report(1)
    with ctx.save_checkpoint(1):
        time.sleep(2.5)
    return 1


def test_the_hang_clock_starts_at_the_first_report_and_pauses_for_checkpoints():
    assert slow_before_the_first_report_and_in_a_save() == 1


@pytest.mark.parametrize("hang_timeout", [None, 1])
def test_a_quiet_job_with_no_hang_clock_running_logs_its_stacks_once_and_goes_on(hang_timeout, monkeypatch, capsys):
    @task(task_config=Distributed(nproc_per_node=2, hang_timeout=hang_timeout))
    def quiet() -> int:
        time.sleep(4)
        return 1

    monkeypatch.setattr(LIMITS, "quiet", 1)
    assert quiet() == 1
    log = capsys.readouterr().err
    assert log.count("No progress and no output") == 1
    assert "time.sleep(4)" in log


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, max_restarts=2, output_rank="all"))
def recovers(failures: int) -> list[int]:
    ctx = current_context().distributed_training_context
    ctx.init_process_group()
    if ctx.restart_count < failures and ctx.rank == 3 - ctx.restart_count:
        raise KeyError(ctx.restart_count)
    torch.distributed.barrier()
    return [ctx.restart_count, int(os.environ["TORCHELASTIC_RESTART_COUNT"])]


def test_all_ranks_restart_until_the_restarts_are_spent(capsys):
    assert recovers(failures=2) == [2] * 8
    assert "Restart 2 of 2." in capsys.readouterr().err
    with pytest.raises(KeyError) as raised:
        recovers(failures=3)
    assert raised.value.args == (2,)


def test_a_held_master_port_does_not_matter_locally(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as held:
        monkeypatch.setenv("MASTER_PORT", str(held.getsockname()[1]))
        assert recovers(failures=0) == [0] * 8


def start(background, name, folder, *arguments):
    process = background.start("pyflyte", "run", FAULTY, name, "--folder", folder, *arguments)
    for rank in range(4):
        process.wait_for(rf"\[rank {rank}\] training")
    return process


def pid_of(folder, rank):
    return int((folder / f"pids-{rank}").read_text().split()[0])


@pytest.mark.parametrize("target", ["the task process", "a rank of host 1"])
def test_sigterm_stops_all_ranks_at_one_step_and_is_no_success(target, background, tmp_path):
    process = start(background, "stops", tmp_path, "--finish_at", 0)
    os.kill(process.pid if target == "the task process" else pid_of(tmp_path, 2), signal.SIGTERM)

    assert process.wait() == 1
    assert f"rank {0 if target == 'the task process' else 2} on localhost" in process.output
    assert "was stopped by SIGTERM" in process.output
    assert "Restart" not in process.output
    assert len({(tmp_path / f"stopped-{rank}").read_text() for rank in range(4)}) == 1
    assert len(list(tmp_path.glob("handled-*"))) == 4
    background.await_no_process()


@pytest.mark.slow
def test_any_thread_may_take_the_stop_and_ranks_that_ignore_it_end_after_the_grace_period(background, tmp_path):
    process = start(background, "trains_for_ever", tmp_path)
    signal_a_thread(process.pid)
    assert process.wait() == 1
    assert "was stopped by SIGTERM" in process.output
    background.await_no_process()


def test_ctrl_c_is_one_line(background, tmp_path):
    process = start(background, "trains_for_ever", tmp_path)
    before = process.output
    process.signal(signal.SIGINT)
    assert process.wait() != 0
    assert process.output.removeprefix(before) == "[distributed] Interrupted. All ranks have been ended.\n"
    background.await_no_process()


def test_an_exception_in_the_waiting_caller_ends_the_ranks(tmp_path):
    def interrupt_once_running():
        wait_until(lambda: len([file for file in tmp_path.iterdir() if file.read_text()]) == 4, "the ranks to start")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)

    before = signal.signal(signal.SIGUSR2, lambda *_: 1 / 0)
    threading.Thread(target=interrupt_once_running).start()
    with pytest.raises(ZeroDivisionError):
        faulty.trains_for_ever(folder=str(tmp_path))
    signal.signal(signal.SIGUSR2, before)
    await_ranks_gone(tmp_path)


def test_nothing_outlives_a_killed_task_process(background, tmp_path):
    process = start(background, "trains_for_ever", tmp_path)
    assert len(background.processes()) >= 12
    process.signal(signal.SIGKILL)
    background.await_no_process()


@pytest.mark.slow
def test_a_suspended_run_goes_on_when_it_is_resumed(background, tmp_path):
    process = background.start("pyflyte", "run", FAULTY, "computes_for_long", "--folder", tmp_path, "--seconds", 1)
    wait_until(lambda: len(list(tmp_path.glob("pids-*"))) == 4, "the ranks to start")
    process.signal(signal.SIGSTOP)
    time.sleep(2)
    process.signal(signal.SIGCONT)
    assert process.wait() == 0


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def loses_a_supervisor(folder: str) -> None:
    ctx = faulty.take_part(folder)
    if ctx.rank == 2:
        os.kill(os.getppid(), signal.SIGKILL)
    faulty.sleep_for_ever()


def test_a_killed_simulated_host_is_named(tmp_path):
    with pytest.raises(RankError, match=r"^rank 2 on localhost-1 was lost with its supervisor"):
        loses_a_supervisor(folder=str(tmp_path))
    await_ranks_gone(tmp_path)
