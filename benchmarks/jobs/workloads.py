"""What a rank does, the same under every launcher. Each workload leaves its findings as files in ``folder``.

torchrun runs this file as a script: workloads.py NAME FOLDER SIZE.
"""

import itertools
import mmap
import os
import re
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

FAILING_RANK = 1


def run(workload: str, folder: str, size: int, ctx: Any = None) -> None:
    """``ctx`` is this plugin's context, which only its own ranks have."""
    globals()[workload](Path(folder), size, ctx)
    if dist.is_initialized():
        dist.destroy_process_group()


def idle(folder: Path, size: int, ctx: Any) -> None:
    (folder / f"ran-{_rank()}").touch()


def all_reduce(folder: Path, size: int, ctx: Any) -> None:
    total = torch.ones(1)
    if "WORLD_SIZE" in os.environ:  # A plain task has no peers.
        dist.init_process_group("gloo")
        dist.all_reduce(total)
    if total.item() != size:
        raise RuntimeError(f"Expected {size} ranks, but {total.item():.0f} took part.")


def hold(folder: Path, size: int, ctx: Any) -> None:
    """Stay alive until the memory has been measured."""
    all_reduce(folder, size, ctx)
    idle(folder, size, ctx)
    _wait_for(folder / "measured")


def fail(folder: Path, size: int, ctx: Any) -> None:
    """One rank raises while the others sit in a collective."""
    all_reduce(folder, size, ctx)
    if _rank() == FAILING_RANK:
        time.sleep(0.2)
        _raise(folder)
    dist.all_reduce(torch.ones(1))


def fail_once(folder: Path, size: int, ctx: Any) -> None:
    """One rank raises in the first attempt, and every rank notes when its second attempt began."""
    if (folder / f"ran-{_rank()}").exists():
        (folder / f"resumed-{_rank()}").write_text(str(time.time()))
        return
    idle(folder, size, ctx)
    if _rank() == FAILING_RANK:
        _wait_for(*(folder / f"ran-{rank}" for rank in range(size)))
        _raise(folder)
    time.sleep(300)


def train(folder: Path, size: int, ctx: Any) -> None:
    """Steps of a few milliseconds, on which any cost per step shows. A save is always far off."""
    dist.init_process_group("gloo")
    layers = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    images, labels = torch.rand(64, 64), torch.randint(10, (64,))
    # The benchmark reads the step from the first number, and writes the last step to the second.
    with (folder / "progress").open("r+b") as file:
        progress = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    rank, state = _rank(), {"model": model, "optimizer": optimizer}
    for step in ctx.steps(10**9, state, save_every=timedelta(days=1)) if ctx else itertools.count(1):
        if 0 < progress[1] < step:
            break
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        value = loss.item()
        if ctx:
            ctx.report(step, loss=value)
        if rank == 0:
            progress[0] = step
    if not ctx:  # Under torchrun a rank now and then aborts as it exits, when gloo's thread frees the model's work.
        dist.barrier()
        os._exit(0)


def lines(folder: Path, size: int, ctx: Any) -> None:
    for number in range(size // ctx.world_size):
        print(f"step {number}: a line about as long as those in a training log, loss 0.12345")
    _note_peak_memory(folder)


def reports(folder: Path, size: int, ctx: Any) -> None:
    for step in range(size // ctx.world_size):
        ctx.report(step, loss=1 / (step + 1))
    _note_peak_memory(folder)


def _note_peak_memory(folder: Path) -> None:
    """Sum the kernel's high-water marks over the job's processes, once all ranks have done their work."""
    idle(folder, 0, None)
    if _rank() == 0:
        import psutil

        _wait_for(*(folder / f"ran-{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))))
        caller = psutil.Process(int(os.environ["BENCHMARK_CALLER"]))
        statuses = "".join(
            Path(f"/proc/{p.pid}/status").read_text() for p in (caller, *caller.children(recursive=True))
        )
        (folder / "peak").write_text(str(1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses)))))
    _wait_for(folder / "peak")


def _rank() -> int:
    return int(os.environ.get("RANK", 0))


def _raise(folder: Path) -> None:
    (folder / "raised").write_text(str(time.time()))
    raise ValueError("failing on purpose")


def _wait_for(*paths: Path) -> None:
    deadline = time.monotonic() + 300
    while not all(path.exists() for path in paths):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not all of {paths} appeared.")
        time.sleep(0.01)


if __name__ == "__main__":
    run(sys.argv[1], sys.argv[2], int(sys.argv[3]))
