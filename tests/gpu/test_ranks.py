"""Ranks start on their devices, and their collectives work and are recorded."""

import re
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from flytekitplugins.distributed.frameworks.torch.recorder import FlightRecorder
from tests.gpu.jobs import RANKS, join, needs_the_recorder, only_on_a_gpu, run
from tests.rigs import commands


def starts_its_device(device: str) -> list[float]:
    assert "fork_server" in " ".join(psutil.Process().cmdline()), "The rank has not been forked."
    assert not torch.cuda.is_initialized()
    ctx = join(device)
    matrix = torch.ones(4, 4, device=ctx.device)
    # The loader forks once more, now from a process that has started CUDA.
    loader = torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=4, num_workers=2, pin_memory=device == "cuda")
    return [(batch.to(ctx.device) @ matrix).sum().item() for batch in loader]


def test_a_rank_that_is_forked_after_torchs_import_starts_its_device(device):
    assert run(starts_its_device, device=device) == [64, 64]
    torch.ones(1, device=device)  # The caller's own use of CUDA must not reach the ranks of its next call.
    assert run(starts_its_device, device=device) == [64, 64]


def communicates(device: str) -> list[str]:
    ctx = join(device)
    for where in (ctx.device, "cpu"):
        dist.all_reduce(total := torch.tensor([ctx.rank + 1.0], device=where))
        dist.broadcast(first := torch.tensor([ctx.rank + 7.0], device=where), 0)
        parts = [torch.empty(1, device=where) for _ in range(ctx.world_size)]
        dist.all_gather(parts, torch.tensor([float(ctx.rank)], device=where))
        assert (total.item(), first.item()) == (sum(range(1, ctx.world_size + 1)), 7)
        assert torch.cat(parts).tolist() == list(range(ctx.world_size))
    dist.barrier()
    backends = (group._get_backend(ctx.device) for group in (dist.group.WORLD, dist.new_group()))
    return [f"{each.name()} {each.options._timeout}" for each in backends]


@pytest.mark.parametrize("ranks", RANKS)
def test_collectives_work_on_the_device_and_on_the_cpu_with_the_backends_own_timeout(device, ranks):
    expected = "nccl 0:10:00" if device == "cuda" else "gloo 0:30:00"
    assert run(communicates, ranks, device=device) == [expected] * 2 * ranks


SHARING = """
    import sys
    import torch
    from flytekitplugins.distributed import get_context

    ctx = get_context()
    ctx.init_process_group(*sys.argv[1:])
    torch.distributed.all_reduce(total := torch.tensor([ctx.rank + 1.0], device=ctx.device))
    print("sum", total.item(), "on", total.device.type, "with", torch.distributed.get_backend())
"""


def two_ranks_on_one_device(folder, *backend, code=0):
    """A local call of a task would hide the GPU from two ranks, so this runs a script, as on a cluster's host."""
    script = commands.write(folder / "sharing.py", SHARING)
    return commands.run("flyte-distributed", "run", "--nproc-per-node", 2, script, *backend, code=code)


def test_two_ranks_that_share_a_device_use_gloo(device, tmp_path):
    output = two_ranks_on_one_device(tmp_path)
    assert output.count(f"sum 3.0 on {device} with gloo") == 2
    assert ("NCCL needs a GPU for every rank" in output) == (device == "cuda")


@only_on_a_gpu
def test_two_ranks_that_share_a_gpu_and_insist_on_nccl_are_told_so(device, tmp_path):
    assert "Two ranks use one GPU" in two_ranks_on_one_device(tmp_path, "nccl", code=None)


def reads_its_record(device: str) -> list[str]:
    ctx = join(device)
    recorder = FlightRecorder(ctx.rank, ctx.world_size)
    # The CPU goes first, so that the default group is read once while it has carried only gloo's calls.
    dist.all_reduce(torch.ones(4))
    assert list(recorder.read().groups) == ["gloo:0"]
    for _ in range(2):
        dist.all_reduce(total := torch.ones(8, device=ctx.device))
    total.cpu()
    while (record := recorder.read()).has_open:  # NCCL's watchdog marks a collective as finished a moment later.
        time.sleep(0.05)
    name = "nccl:0" if device == "cuda" else "gloo:0"
    assert record.is_complete and recorder.counters() and len(recorder.arrivals()[name]) >= 2
    first, second = record.groups[name].collectives[-2:]
    assert second.number == first.number + 1 == record.groups[name].last_number
    return [f"{second.signature} at {second.line}"]


@needs_the_recorder
def test_the_recorder_has_the_devices_collectives(device):
    [call] = run(reads_its_record, device=device)
    assert re.fullmatch(r"allreduce 8 x Float at \S+/test_ranks.py:\d+", call)


def replays_a_graph(device: str) -> list[float]:
    ctx = join(device)
    total = torch.ones(8, device=ctx.device)
    dist.all_reduce(torch.ones(8, device=ctx.device))  # NCCL connects at its first call, which cannot be captured.
    torch.cuda.synchronize()
    # Until NCCL's watchdog has seen that call finish, it queries an event, which would break the capture.
    time.sleep(1)
    # The graph outlives the function, as one in a global or in torch.compile's cache does.
    torch.kept_graph = graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        dist.all_reduce(total)
        time.sleep(2)  # The rank's listener thread polls the recorder meanwhile.
        total += 1
    for step in range(3):
        graph.replay()
        ctx.report(step, total=total[0])
    assert FlightRecorder(ctx.rank, ctx.world_size).read() is None
    return [total[0].item()]


@only_on_a_gpu
@pytest.mark.parametrize("ranks", RANKS)
def test_a_rank_captures_a_collective_replays_it_and_exits_with_the_graph_alive(device, ranks, capsys):
    assert run(replays_a_graph, ranks, device=device) == {1: [4], 2: [15, 15]}[ranks]
    assert "still busy" not in capsys.readouterr().err
