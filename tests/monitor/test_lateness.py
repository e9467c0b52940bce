"""Stragglers in synchronous training, found from the ranks' arrivals at their collectives."""

import random
import re
import time
from pathlib import Path

import pytest
import torch
from flytekit import task

from flytekitplugins.distributed import Distributed, get_context
from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.monitor.stragglers import step_times
from flytekitplugins.distributed.monitor.timeline import Progress
from tests.rigs.quick_ranks import use_quick_ranks


def simulate(seed, slow, *, buckets=1, reports_per_step=1, extra=0.25):
    """Eight ranks on four hosts whose clocks are up to a day apart. A step's work is 0.2 s, give or take 5%."""
    noise, now = random.Random(seed), 0.0
    offsets = [noise.uniform(-86400, 86400) for _ in range(4)]
    history, arrivals = History(lambda: now, show_tab=print), {rank: [] for rank in range(8)}
    history.started(0, [f"host-{rank // 2}" for rank in range(8)])
    for step in range(150):
        began = now
        ends = [began + 0.2 * (noise.uniform(0.95, 1.05) + extra * (rank in slow)) for rank in range(8)]
        now = max(ends) + 0.005
        for rank, end in enumerate(ends):
            # The buckets are sent one after the other during the second half of the work.
            times = [end - 0.1 * (buckets - 1 - bucket) / buckets + offsets[rank // 2] for bucket in range(buckets)]
            arrivals[rank] += enumerate(times, start=step * buckets)
            history.read_clock(rank, now + offsets[rank // 2] - noise.expovariate(1 / 0.01))
        history.progressed(0, Progress(reports_per_step, now - began, [(step * reports_per_step, {"loss": 1.0})]))
        if history.wants_arrivals():
            for rank in range(8):
                history.arrived(rank, {"default": arrivals[rank][-256 : -noise.randrange(1, 4)]})
    return step_times(history.snapshot())


@pytest.mark.parametrize("shape", [{}, {"buckets": 20}, {"reports_per_step": 8}], ids=str)
@pytest.mark.parametrize("slow", [(), (0,), (5,), (6, 7)], ids=str)
def test_the_late_ranks_are_found_whatever_the_clocks_say(slow, shape):
    for seed in range(3):
        times = simulate(seed, slow, **shape)
        assert times.source == "waits" and sorted(times.stragglers) == list(slow)
        assert all(times.seconds[rank] / times.median == pytest.approx(1.25, abs=0.07) for rank in slow)


def test_a_small_delay_is_not_counted_again_for_each_bucket():
    assert simulate(0, (5,), buckets=20, extra=0.03).stragglers == ()


@task(task_config=Distributed(nnodes=2, nproc_per_node=2), enable_deck=True)
def trains(slow: int) -> None:
    ctx = get_context()
    ctx.init_process_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for step in range(50):
        time.sleep(0.25 if ctx.rank == slow else 0.2)
        (loss := model(torch.ones(2, 4)).sum()).backward()
        ctx.report(step, loss=loss)


@pytest.mark.slow
@pytest.mark.parametrize(("slow", "marked"), [(2, ["2"]), pytest.param(-1, [], marks=pytest.mark.soak)])
def test_a_rank_that_is_a_quarter_slower_under_ddp_is_marked_in_the_deck(slow, marked, capsys, monkeypatch):
    use_quick_ranks(monkeypatch)
    trains(slow=slow)
    page = Path(re.search(r"file://(\S+)", capsys.readouterr().err)[1]).read_text()
    assert "waits for the last one in a collective" in page
    assert re.findall(r'"rank slow"[^>]*>(\d)', page) == marked
