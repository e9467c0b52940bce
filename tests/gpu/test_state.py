"""State on a device comes back exactly and in place, through saves, kills and stops."""

import hashlib
import os
import shutil
import signal
import time
from statistics import median

import psutil
import pytest

torch = pytest.importorskip("torch", minversion="2.6", reason="FSDP2 needs torch 2.6.")

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch import nn, optim  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

from flytekitplugins.distributed import DistributedError, Keep  # noqa: E402
from tests.checkpoints.state_cases import snapshot  # noqa: E402
from tests.gpu.jobs import RANKS, join, only_on_a_gpu, run  # noqa: E402
from tests.rigs.processes import wait_until  # noqa: E402

MIB = 2**20


def training(ctx, kind, width=16, layers=2):
    """Returns a state on the rank's device, and a function for one step. Each step draws from two generators."""
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1), nn.GELU()) for _ in range(layers))
    model = nn.Sequential(*blocks).to(ctx.device, torch.bfloat16 if kind == "bfloat16" else torch.float32)
    if kind == "FSDP2":
        fully_shard(model, mesh=init_device_mesh(ctx.device.type, (ctx.world_size,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    # torch has no capturable optimizer for the CPU, where that kind only has a tensor as its rate.
    capturable = {"capturable": ctx.device.type == "cuda", "lr": torch.tensor(0.01, device=ctx.device)}
    optimizer = optim.AdamW(model.parameters(), **{"fused": {"fused": True}, "capturable": capturable}.get(kind, {}))
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    noise = torch.Generator(ctx.device).manual_seed(torch.initial_seed() + ctx.rank)

    def step(batch=0):
        inputs = batch + torch.randn(4, width, generator=noise, device=ctx.device)
        model(inputs.to(next(model.parameters()).dtype)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "noise": noise}, step


def digest(state):
    """Returns a text that is equal only for states with the same bits on the same devices."""
    optimizer = state["optimizer"]
    slots = [each for slots in optimizer.state.values() for _, each in sorted(slots.items())]
    tensors = [*state["model"].parameters(), *slots, torch.as_tensor(optimizer.param_groups[0]["lr"])]
    content = snapshot([*tensors, state["noise"].get_state()]), [each.device for each in tensors]
    return hashlib.sha256(repr(content).encode()).hexdigest()


def inexact_kinds(device: str) -> list[str]:
    ctx, inexact = join(device), []
    for kind in ("DDP", "bfloat16", "FSDP2", "fused", "capturable"):
        endings = set()
        # The first run saves. The second loads into a new optimizer, and the third into one that has stepped.
        for seed, steps_before in enumerate([3, 0, 2]):
            torch.manual_seed(seed)
            state, step = training(ctx, kind)
            for _ in range(steps_before):
                step()
            assert ctx.load_state(state) == 3 if seed else not ctx.save_state(3, state)
            for _ in range(3):
                step()
            endings.add(digest(state))
        inexact += [kind] * (len(endings) - 1)
    return inexact


@pytest.mark.parametrize("ranks", RANKS)
def test_a_resumed_state_equals_an_undisturbed_one(device, ranks):
    assert run(inexact_kinds, ranks, device=device) == []


def peak_added(call):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / MIB


def peaks(device: str, kind: str) -> list[float]:
    ctx = join(device)
    state, step = training(ctx, kind, width=1024, layers=32)
    step()
    return [peak_added(lambda: ctx.save_state(1, state)), peak_added(lambda: ctx.load_state(state))]


@only_on_a_gpu
@pytest.mark.parametrize("kind", ["FSDP2", "fused"])
def test_saving_and_loading_need_no_second_copy_on_the_gpu(device, kind, record_property):
    """The state has 384 MiB in tensors of 4 MiB."""
    saving, loading = run(peaks, device=device, kind=kind)
    record_property(f"GPU memory added for 384 MiB, {kind}", f"{saving:.1f} MiB to save, {loading:.1f} MiB to load")
    assert max(saving, loading) < 32


def loads_under_a_graph(device: str) -> list[bool]:
    ctx = join(device)
    weight, rate = nn.Parameter(torch.randn(64, device=ctx.device)), torch.tensor(0.1, device=ctx.device)
    weight.grad, optimizer = torch.randn_like(weight), optim.Adam([weight], rate, capturable=True)
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
        rate *= 0.5
    state, endings = {"weight": weight, "optimizer": optimizer}, []
    ctx.save_state(1, state)
    for _ in range(2):
        for _ in range(3):
            graph.replay()
        endings.append(snapshot(state))
        ctx.load_state(state)
    return [endings[0] == endings[1], endings[0] == snapshot(state)]


@only_on_a_gpu
def test_a_graph_that_was_captured_before_a_load_works_on_the_loaded_state(device):
    assert run(loads_under_a_graph, device=device) == [True, False]


def trains(device: str, is_disturbed: bool) -> list[str]:
    ctx = join(device)
    torch.manual_seed(0)
    state, train = training(ctx, "FSDP2")
    loader = torch.utils.data.DataLoader(torch.arange(64.0).view(64, 1), batch_sampler=ctx.batch_sampler(64, 4))
    steps = []
    for step, batch in ctx.steps(12, state, loader, save_every=2):
        train(batch.to(ctx.device).mean())
        steps.append(step)
        if is_disturbed and step == 5 and ctx.restart_count == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        if is_disturbed and step == 9:
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: ctx.should_stop(sync=False), "the stop signal")
    return [digest(state), f"from step {steps[0]}"]


def test_steps_goes_on_exactly_through_a_kill_and_a_stop(device, tmp_path, capsys):
    config = {"checkpoint_dir": tmp_path, "max_restarts": 1}
    with pytest.raises(DistributedError, match="SIGTERM"):
        run(trains, config=config, device=device, is_disturbed=True)
    assert "was killed by SIGKILL" in capsys.readouterr().err
    expected, _ = run(trains, device=device, is_disturbed=False)
    assert run(trains, config=config, device=device, is_disturbed=False) == [expected, "from step 10"]


def pauses(device: str, mebibytes: int, folder: str) -> list[float]:
    """Returns the median pause of each way to save. The ways take turns, and each starts with no save under way."""
    ctx = join(device)
    state = {f"part{index}": torch.randn(mebibytes * MIB // 4 // 64, device=ctx.device) for index in range(64)}
    sums = [each.sum().item() for each in state.values()]
    ours, theirs = [], []
    for step in range(1, 3):
        began = time.perf_counter()
        ctx.save_state(step, state, background=True)
        ours.append(time.perf_counter() - began)
        wait_until(lambda step=step: step in [each.step for each in ctx.list_checkpoints()], "the upload")
        began = time.perf_counter()
        saving = dcp.async_save(state, checkpoint_id=folder)
        theirs.append(time.perf_counter() - began)
        saving.result()
        shutil.rmtree(folder)
    for each in state.values():
        each.zero_()
    assert ctx.load_state(state) == 2 and [each.sum().item() for each in state.values()] == sums
    return [median(ours), median(theirs)]


def test_a_large_background_save_comes_back_and_its_pause_is_shown(device, tmp_path, record_property):
    """The pause is only reported. No speed is asserted."""
    size = 8192 if device == "cuda" else 16
    room = {
        "the disk": (shutil.disk_usage(tmp_path).free, 4 * size),
        "memory": (psutil.virtual_memory().available, 2 * size),
        **({"the GPU": (torch.cuda.mem_get_info()[0], 1.25 * size)} if device == "cuda" else {}),
    }
    for where, (free, needed) in room.items():
        if free < needed * MIB:
            pytest.skip(f"It needs {needed / 1024:.0f} GiB free in {where}, which has {free / 2**30:.0f} GiB.")
    config = {"checkpoint_dir": tmp_path / "ours", "keep_checkpoints": Keep(last=1)}
    try:
        ours, theirs = run(pauses, config=config, device=device, mebibytes=size, folder=str(tmp_path / "theirs"))
    finally:
        shutil.rmtree(tmp_path)  # pytest would keep the gigabytes for three more runs.
    figure = f"{ours:.2f} s, against {theirs:.2f} s with dcp.async_save ({ours / theirs:.2f} times as long)"
    record_property(f"Pause of a background save of {size} MiB", figure)
