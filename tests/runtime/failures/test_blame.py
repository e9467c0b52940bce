"""Whose fault an error is, with peers that keep waiting as NCCL's do, and what the caller gets."""

import re
import signal
import socket
import sys
import traceback

import pytest
import torch

from flytekitplugins.distributed import HangError, RankError
from flytekitplugins.distributed.diagnosis.exceptions import capture, of_exit
from flytekitplugins.distributed.runtime.protocol import messages as m
from tests.runtime.coordinator.staging import Stage
from tests.runtime.failures.gpu_errors import ERRORS
from tests.runtime.failures.tasks import blamed, plain


def shown(error):
    return "".join(traceback.format_exception(error))


def staged_verdict(error):
    """Rank 3 has the error, rank 1 has not come to the collective, and the others wait in it."""
    try:
        fault = of_exit(-signal.SIGABRT, "", error.text) if error.how == "abort" else blamed.raise_on_a_gpu(error)
    except RuntimeError as raised:
        fault = capture(raised)
    stage = Stage(4).start()
    stage.say(3, m.Failed(fault))
    if not stage.wait(6).has_ended:
        for rank in range(3):
            stage.send_stack(rank, "in load_batch" if rank == 1 else "in all_reduce")
    return stage.verdict


@pytest.mark.parametrize("name", [name for name, error in ERRORS.items() if error.is_own])
def test_a_ranks_own_error_is_its_own_whatever_its_class(name):
    verdict = staged_verdict(error := ERRORS[name])
    raised = verdict.to_exception()

    assert (verdict.cause.rank, verdict.cause.retryable) == (3, error.retryable)
    assert bool(verdict.cause.advice) == bool(error.advice) and error.advice in verdict.cause.advice
    assert verdict.cause.advice in verdict.text and verdict.cause.advice in shown(raised)
    if error.how != "abort":
        assert type(raised).__name__ == error.how and "in raise_on_a_gpu" in verdict.text


@pytest.mark.parametrize("name", [name for name, error in ERRORS.items() if not error.is_own])
def test_a_timeout_or_a_closed_connection_moves_the_blame_to_the_absent_rank(name):
    raised = staged_verdict(ERRORS[name]).to_exception()
    assert type(raised) is HangError and raised.retryable
    assert re.match(r"rank 1 on h1 did not take part.*, where rank 3", str(raised))


def test_a_real_ranks_error_comes_with_its_advice():
    with pytest.raises(torch.distributed.DistBackendError, match=r"^rank 1 on localhost: NCCL error") as raised:
        blamed.fails_on_a_gpu(name="NCCL out of memory")
    assert "smaller batch" in shown(raised.value) and "in fails_on_a_gpu" in shown(raised.value)


def test_the_reason_of_a_real_abort_is_in_the_headline_whatever_follows_it():
    with pytest.raises(RankError, match="out of range") as raised:
        blamed.fails_on_a_gpu(name="the watchdog meets an assert")
    assert str(raised.value).splitlines()[0] == (
        "rank 1 on localhost was killed by SIGABRT: Process group watchdog thread terminated with exception: "
        "CUDA error: device-side assert triggered"
    )


def test_a_real_abort_after_a_timeout_moves_the_blame(time_limits):
    time_limits(settle_after_collective=0.2)
    with pytest.raises(HangError, match=r"^rank 0 on localhost did not take part.*, where rank 1") as raised:
        blamed.fails_on_a_gpu(name="a timeout after a recovered error")
    assert raised.value.retryable


def test_a_store_on_a_busy_port_is_the_ranks_own_error(verdicts):
    with socket.create_server(("127.0.0.1", 0)) as held, pytest.raises(torch.distributed.DistNetworkError):
        blamed.uses_a_store(port=held.getsockname()[1])
    assert (verdicts[0].cause.rank, verdicts[0].cause.retryable) == (1, False)


def test_a_timeout_stays_with_its_rank_if_the_others_are_waiting_for_that_rank(time_limits):
    time_limits(settle_after_collective=0.2)
    with pytest.raises(torch.distributed.DistStoreError, match=r"^rank 1 on localhost: wait timeout"):
        blamed.uses_a_store(port=0)


# tests/diagnosis/test_exceptions.py has other exceptions that are hard to carry.
@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 has no notes")
def test_the_exception_of_a_loaders_worker_comes_as_its_type_and_names_its_rank(verdicts):
    with pytest.raises(KeyError) as raised:
        blamed.loads_a_bad_batch()
    assert "Caught KeyError in DataLoader worker process 0.\nOriginal Traceback" in shown(raised.value)
    assert "rank 1 on localhost" in shown(raised.value) and not verdicts[0].cause.retryable


@pytest.mark.parametrize("how", ["breakpoint", "set_trace"])
def test_a_breakpoint_says_how_to_debug_and_spends_no_restart(how, capsys):
    with pytest.raises(RankError, match=r"(?s)reached a breakpoint.*FLYTE_DISTRIBUTED_LOCAL=1x1.*in is_debugged"):
        plain.is_debugged(how=how)
    assert "Restart" not in capsys.readouterr().err


def test_which_failure_came_first_does_not_rest_on_the_hosts_clocks(tmp_path, time_limits):
    time_limits(settle=30)  # The verdict then waits until all ranks have failed.
    with pytest.raises(ValueError, match="rank 1 on localhost-1: the first"):
        plain.fails_by_wrong_clocks(flag=str(tmp_path / "failing"))
