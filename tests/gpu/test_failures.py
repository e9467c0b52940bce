"""Real failures on a device are blamed on the right rank, with the right advice."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from flytekitplugins.distributed import HangError, RankError
from tests.gpu.jobs import join, needs_the_recorder, on_two_gpus, run


def errs(device: str, how: str) -> None:
    ctx = join(device)
    dist.all_reduce(values := torch.ones(8, device=ctx.device))
    if how == "memory":
        torch.empty(2**50, dtype=torch.uint8, device=ctx.device)
    values.gather(0, torch.tensor([8], device=ctx.device)).item()


@pytest.mark.parametrize(("how", "advice"), [("memory", "smaller batch"), ("index", "out of range")])
def test_the_programs_own_error_has_advice_and_is_not_retried(device, how, advice, verdicts):
    # NCCL's watchdog may meet a device-side assert first, and abort the rank.
    with pytest.raises((RuntimeError, RankError), match="rank 0 on localhost"):
        run(errs, device=device, how=how)
    cause = verdicts[0].cause
    assert (cause.rank, cause.retryable, advice in cause.advice) == (0, False, device == "cuda")


def goes_astray(device: str, how: str) -> None:
    ctx = join(device)
    for step in range(5):
        values = torch.ones(8, device=ctx.device)
        if ctx.rank == 1 and step == 3:
            if how == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            return
        dist.all_reduce(values)
        ctx.report(step, value=values[0])


@on_two_gpus
def test_a_dead_rank_is_blamed_and_not_the_peer_that_waits_for_it(device):
    with pytest.raises(RankError, match=r"^rank 1 on localhost was killed by SIGKILL"):
        run(goes_astray, 2, device=device, how="dies")


@on_two_gpus
@needs_the_recorder
def test_a_deadlock_is_proved(device):
    told = r"^rank 1 on localhost has returned from the function, but rank 0 waits for it in .* all_reduce of 8 x Float"
    with pytest.raises(HangError, match=told):
        run(goes_astray, 2, device=device, how="returns")
