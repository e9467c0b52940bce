"""Failures of a local run."""

import os
import signal
import socket
import threading
import time
import traceback

import pytest
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.distributed import DistributedError, HangError, RankError
from tests.rigs.processes import signal_a_thread, wait_until
from tests.runtime.failures.cases import FAULTY, RANK_FAILURES, WITHOUT_TORCH, await_ranks_gone
from tests.runtime.failures.tasks import faulty, plain

TYPES = {
    "exception": ValueError,
    "late": ValueError,
    "recoverable subclass": faulty.Flaky,
    "unpicklable": faulty.Unpicklable,
    "early return": HangError,
    "hang": HangError,
}


@pytest.mark.parametrize("how", RANK_FAILURES)
def test_a_rank_failure_is_told_as_its_own(how, tmp_path, verdicts, time_limits):
    time_limits(standstill=0.2)
    name, headline, more, retryable = RANK_FAILURES[how]
    with pytest.raises(Exception) as raised:
        getattr(faulty, name)(how=how, rank=1, folder=str(tmp_path))

    assert type(raised.value) is TYPES.get(how, RankError)
    (verdict,) = verdicts
    assert verdict.text.startswith(f"rank 1 on localhost-1 {headline}")
    assert more in verdict.text
    assert verdict.cause.retryable is retryable
    assert "gloo" not in verdict.text
    await_ranks_gone(tmp_path, 2)
    if how == "exception":
        assert str(raised.value) == "rank 1 on localhost-1: the loss is not a number"
        assert traceback.extract_tb(raised.tb)[-1].line == 'raise ValueError("the loss is not a number")'


# test_chaos.py has faults on every rank, and many more of them.
def test_peers_in_a_collective_do_not_take_the_blame_from_the_rank_that_serves_their_store(tmp_path, verdicts):
    with pytest.raises(FlyteRecoverableException, match="not there yet"):
        faulty.fails.with_config(nproc_per_node=2)(how="recoverable", rank=0, folder=str(tmp_path))
    assert verdicts[0].cause.rank == 0


@pytest.mark.parametrize("how", ["cleanup first", pytest.param("slow cleanup first", marks=pytest.mark.slow)])
def test_a_finally_block_does_not_hide_the_cause(how, tmp_path, time_limits):
    time_limits(settle_after_collective=2)
    with pytest.raises(ValueError, match="rank 1 on localhost-1: the loss"):
        faulty.fails(how=how, rank=1, folder=str(tmp_path))


def test_an_abort_shows_the_ranks_last_lines():
    with pytest.raises(RankError, match=r"(?s)^rank 0 on localhost was killed by SIGABRT.*double free"):
        plain.aborts(last_words="free(): double free detected")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "seen"), [("hang", "in sleep_for_ever"), ("hang in native code", "in misbehave"), ("freeze", "no answer")]
)
def test_a_hang_shows_the_odd_stack_first(how, seen, tmp_path):
    with pytest.raises(HangError) as raised:
        faulty.hangs.with_config(nproc_per_node=2)(how=how, rank=1, folder=str(tmp_path))
    _, odd, others = str(raised.value).split("Stack of ")
    assert odd.startswith("rank 1:") and seen in odd
    assert others.startswith("ranks 0, 2-3:") and "all_reduce" in others
    assert raised.value.retryable
    await_ranks_gone(tmp_path, 4)


@pytest.mark.slow
def test_a_collective_that_fails_in_a_finally_block_does_not_hide_the_exception():
    with pytest.raises(ValueError, match="rank 0 on localhost: bad batch"):
        faulty.times_out_in_a_collective(after_raising=True)


def test_a_collectives_timeout_names_the_rank_that_did_not_come(time_limits):
    time_limits(settle_after_collective=0.2)
    with pytest.raises(
        HangError, match=r"(?s)^rank 1 on localhost did not take part.*rank 0.*sleep_for_ever"
    ) as raised:
        faulty.times_out_in_a_collective(after_raising=False)
    assert raised.value.retryable


@pytest.mark.slow
def test_the_hang_clock_starts_at_the_first_report_and_pauses_for_checkpoints_and_silence_is_logged(
    time_limits, capsys
):
    time_limits(quiet=1.5)
    assert plain.is_slow_before_the_first_report_and_in_a_save() == 1
    log = capsys.readouterr().err
    assert log.count("No progress and no output") == 1
    assert "time.sleep(3)" in log


def test_all_ranks_restart_until_the_restarts_are_spent_and_a_held_master_port_does_not_matter(monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as held:
        monkeypatch.setenv("MASTER_PORT", str(held.getsockname()[1]))
        assert faulty.recovers(failures=2) == [2] * 4
    assert "Restart 2 of 2." in capsys.readouterr().err
    with pytest.raises(KeyError) as raised:
        faulty.recovers.with_config(max_restarts=1)(failures=2)
    assert raised.value.args == (1,)


def start(background, name, folder, *arguments):
    process = background.start("pyflyte", "run", FAULTY, name, "--folder", folder, *arguments, env=WITHOUT_TORCH)
    for rank in range(4):
        process.wait_for(rf"\[rank {rank}\] training")
    return process


def once_all_ranks_run(folder, act):
    """For a task that the test's own thread is about to call."""

    def wait_and_act():
        wait_until(lambda: sum(bool(file.read_text()) for file in folder.glob("pids-*")) == 4, "the ranks to start")
        act()

    threading.Thread(target=wait_and_act).start()


def terminate_rank(folder, rank):
    os.kill(int((folder / f"pids-{rank}").read_text().split()[0]), signal.SIGTERM)


def assert_all_stopped_at_one_step(folder):
    assert len({(folder / f"stopped-{rank}").read_text() for rank in range(4)}) == 1
    assert len(list(folder.glob("handled-*"))) == 4


def test_sigterm_to_any_thread_of_the_task_process_stops_all_ranks_at_one_step_and_is_no_success(background, tmp_path):
    process = start(background, "stops", tmp_path, "--finish_at", 0)
    signal_a_thread(process.pid)

    assert process.wait() == 1
    assert "rank 0 on localhost" in process.output and "was stopped by SIGTERM" in process.output
    assert "Restart" not in process.output
    assert_all_stopped_at_one_step(tmp_path)
    background.await_no_process()


@pytest.mark.slow
def test_so_does_sigterm_to_a_rank_of_another_host(tmp_path, capsys):
    once_all_ranks_run(tmp_path, lambda: terminate_rank(tmp_path, 2))
    with pytest.raises(DistributedError, match=r"^rank 2 on localhost-1 was stopped by SIGTERM"):
        faulty.stops(folder=str(tmp_path), finish_at=0)

    assert "Restart" not in capsys.readouterr().err
    assert_all_stopped_at_one_step(tmp_path)
    await_ranks_gone(tmp_path, 4)


@pytest.mark.slow
def test_ranks_that_ignore_a_stop_end_after_the_grace_period(tmp_path):
    once_all_ranks_run(tmp_path, lambda: terminate_rank(tmp_path, 0))
    with pytest.raises(DistributedError, match="was stopped by SIGTERM"):
        faulty.trains_for_ever(folder=str(tmp_path))
    await_ranks_gone(tmp_path, 4)


@pytest.mark.slow
def test_a_suspended_run_goes_on_when_it_is_resumed_and_ctrl_c_is_one_line(background, tmp_path):
    process = start(background, "trains_for_ever", tmp_path)
    before = process.output
    process.signal(signal.SIGSTOP)
    time.sleep(2)
    process.signal(signal.SIGCONT)
    for _ in range(10):
        (tmp_path / "stepped-3").unlink(missing_ok=True)
        wait_until((tmp_path / "stepped-3").exists, "another step")

    process.signal(signal.SIGINT)
    assert process.wait() != 0
    assert process.output.removeprefix(before) == "[distributed] Interrupted. All ranks have been ended.\n"
    background.await_no_process()


def test_an_exception_in_the_waiting_caller_ends_the_ranks(tmp_path):
    before = signal.signal(signal.SIGUSR2, lambda *_: 1 / 0)
    once_all_ranks_run(tmp_path, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2))
    with pytest.raises(ZeroDivisionError):
        faulty.trains_for_ever(folder=str(tmp_path))
    signal.signal(signal.SIGUSR2, before)
    await_ranks_gone(tmp_path, 4)


@pytest.mark.slow
def test_nothing_outlives_a_killed_task_process(background, tmp_path):
    process = start(background, "trains_for_ever", tmp_path)
    assert len(background.processes()) >= 12
    process.signal(signal.SIGKILL)
    background.await_no_process()


def test_a_killed_simulated_host_is_named(tmp_path):
    with pytest.raises(RankError, match=r"^rank 1 on localhost-1 was lost with its supervisor"):
        faulty.loses_a_supervisor(folder=str(tmp_path))
    await_ranks_gone(tmp_path, 2)
