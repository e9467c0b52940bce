"""Whose fault an error is, with peers that keep waiting as NCCL's do, and what the caller gets."""

import builtins
import os
import socket
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from flytekit import task
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.distributed import Distributed, HangError, RankError, get_context
from flytekitplugins.distributed.limits import LIMITS
from tests.rigs.processes import wait_until
from tests.runtime.failures.gpu_errors import ERRORS

FOUR = Distributed(nnodes=2, nproc_per_node=2)


def shown(error):
    return "".join(traceback.format_exception(error))


def wait_in_a_collective():
    """NCCL's peers notice nothing when a rank fails."""
    time.sleep(3600)


@task(task_config=FOUR)
def fails_on_a_gpu(name: str, folder: str) -> None:
    error, rank = ERRORS[name], get_context().rank
    Path(folder, str(rank)).touch()
    while rank == 1 and not error.is_own:
        time.sleep(1)  # This rank is the one that has not come.
    if rank != 3:
        wait_in_a_collective()
    wait_until(lambda: len(os.listdir(folder)) == 4, "the other ranks to be where their stacks will show them")
    if error.how == "abort":
        sys.stderr.write(error.text)
        os.abort()
    classes = {**vars(builtins), **vars(torch), **vars(torch.distributed)}
    raise classes[error.how](error.text)


@pytest.mark.parametrize("name", [name for name, error in ERRORS.items() if error.is_own])
def test_a_ranks_own_error_is_its_own_whatever_its_class(name, tmp_path, verdicts):
    error = ERRORS[name]
    with pytest.raises(Exception) as raised:
        fails_on_a_gpu(name=name, folder=str(tmp_path))

    [verdict] = verdicts
    assert (verdict.cause.rank, verdict.cause.retryable) == (3, error.retryable)
    assert bool(verdict.cause.advice) == bool(error.advice) and error.advice in verdict.cause.advice
    assert verdict.cause.advice in verdict.text and verdict.cause.advice in shown(raised.value)
    if error.how != "abort":
        assert type(raised.value).__name__ == error.how and "in fails_on_a_gpu" in verdict.text


def test_the_reason_of_an_abort_is_in_the_headline_whatever_follows_it(tmp_path):
    with pytest.raises(RankError) as raised:
        fails_on_a_gpu(name="the watchdog meets an assert", folder=str(tmp_path))
    assert str(raised.value).splitlines()[0] == (
        "rank 3 on localhost-1 was killed by SIGABRT: Process group watchdog thread terminated with exception: "
        "CUDA error: device-side assert triggered"
    )


@pytest.mark.parametrize("name", [name for name, error in ERRORS.items() if not error.is_own])
def test_a_timeout_or_a_closed_connection_moves_the_blame_to_the_absent_rank(name, tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "settle_after_collective", 0.5)
    with pytest.raises(HangError, match=r"^rank 1 on localhost did not take part.*, where rank 3") as raised:
        fails_on_a_gpu(name=name, folder=str(tmp_path))
    assert raised.value.retryable


@task(task_config=Distributed(nproc_per_node=2))
def uses_a_store(port: int) -> None:
    ctx = get_context()
    ctx.init_process_group()
    if ctx.rank == 1:
        store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, timeout=timedelta(seconds=1))
        store.get("a key that no one sets")
    torch.distributed.barrier()


def test_a_store_on_a_busy_port_is_the_ranks_own_error(verdicts):
    with socket.create_server(("127.0.0.1", 0)) as held, pytest.raises(torch.distributed.DistNetworkError):
        uses_a_store(port=held.getsockname()[1])
    assert (verdicts[0].cause.rank, verdicts[0].cause.retryable) == (1, False)


def test_a_timeout_stays_with_its_rank_if_the_others_are_waiting_for_that_rank(monkeypatch):
    monkeypatch.setattr(LIMITS, "settle_after_collective", 0.2)
    with pytest.raises(torch.distributed.DistStoreError, match=r"^rank 1 on localhost: wait timeout"):
        uses_a_store(port=0)


class Keyed(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return {}["label"]


@task(task_config=Distributed(nproc_per_node=2))
def raises(what: str) -> None:
    class NotYet(FlyteRecoverableException):
        pass

    if get_context().rank == 0:
        wait_in_a_collective()
    match what:
        case "group":
            raise builtins.ExceptionGroup("two batches", [ValueError("no label"), NotYet("no file")])
        case "loader":
            next(iter(torch.utils.data.DataLoader(Keyed(), num_workers=1)))
        case "local class":
            raise NotYet("no file")
        case "300 MB":
            raise ValueError("the batch: " + "x" * 300_000_000)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 has neither groups nor notes")
@pytest.mark.parametrize(
    ("what", "kind", "words"),
    [
        ("group", "ExceptionGroup", "ValueError: no label"),
        ("loader", "KeyError", "Caught KeyError in DataLoader worker process 0.\nOriginal Traceback"),
        ("local class", "FlyteRecoverableException", "NotYet was raised by rank 1"),
        ("300 MB", "ValueError", "the batch: xxx"),
    ],
)
def test_an_exception_comes_as_its_type_or_the_nearest_base_and_names_its_rank(what, kind, words, verdicts):
    with pytest.raises(Exception) as raised:
        raises(what=what)
    assert type(raised.value).__name__ == kind
    assert words in shown(raised.value) and "rank 1 on localhost" in shown(raised.value)
    assert verdicts[0].cause.retryable is (what == "local class")


@task(task_config=Distributed(nproc_per_node=2, max_restarts=3))
def is_debugged(how: str) -> None:
    import pdb

    breakpoint() if how == "breakpoint" else pdb.set_trace()
    wait_in_a_collective()


@pytest.mark.parametrize("how", ["breakpoint", "set_trace"])
def test_a_breakpoint_says_how_to_debug_and_spends_no_restart(how, capsys):
    with pytest.raises(RankError, match=r"(?s)reached a breakpoint.*FLYTE_DISTRIBUTED_LOCAL=1x1.*in is_debugged"):
        is_debugged(how=how)
    assert "Restart" not in capsys.readouterr().err


@task(task_config=FOUR)
def fails_by_wrong_clocks() -> None:
    ctx, real = get_context(), time.time
    time.time = lambda: real() + (3600 if ctx.rank == 3 else -3600)
    ctx.init_process_group()
    torch.distributed.barrier()
    time.sleep(0 if ctx.rank == 3 else 1)
    raise ValueError("the first" if ctx.rank == 3 else "a later one")


def test_which_failure_came_first_does_not_rest_on_the_hosts_clocks(monkeypatch):
    monkeypatch.setattr(LIMITS, "settle", 30)  # The verdict then waits until all ranks have failed.
    with pytest.raises(ValueError, match="rank 3 on localhost-1: the first"):
        fails_by_wrong_clocks()
