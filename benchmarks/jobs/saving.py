"""Workloads that save and resume an FSDP2 model with Adam, whose state has ``size`` MiB.

torchrun runs this file as a script, with torch's own functions: saving.py NAME FOLDER SIZE.
"""

import itertools
import json
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

SETTINGS = json.loads(os.environ["BENCHMARK_SAVING"])
LAYERS = 16


def run(workload: str, folder: str, size: int, saver_class: Any) -> None:
    """A saver has ``save(step)``, ``wait()`` for the saves in flight, and ``load()``, which gives a step or 0."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    width = math.isqrt(size * 2**20 // (3 * 4 * LAYERS))
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS)))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    globals()[workload](Path(folder), saver_class(model, optimizer))
    dist.barrier()
    dist.destroy_process_group()


def pause(folder: Path, saver: Any) -> None:
    pauses = []
    for step in range(SETTINGS["saves"]):
        dist.barrier()
        began = time.perf_counter()
        saver.save(step)
        dist.barrier()
        pauses.append(time.perf_counter() - began)
        saver.wait()
    if dist.get_rank() == 0:
        (folder / "pause").write_text(str(median(pauses)))


def resume(folder: Path, saver: Any) -> None:
    if not saver.load():
        saver.save(1)
        dist.barrier()
        os._exit(1)


def endure(folder: Path, saver: Any) -> None:
    """Trains for a fixed time from the first start. A step waits 50 ms, as if for an accelerator."""
    interval = SETTINGS["save_every"]  # Without one, the saver's own loop resumes and saves.
    steps = itertools.count(saver.load() + 1) if interval else saver.steps()
    if dist.get_rank() == 0 and not (folder / "began").exists():
        (folder / "began").write_text(str(time.time()))
    dist.barrier()
    began, saved = float((folder / "began").read_text()), time.time()
    ahead = [began + kill - time.time() for kill in SETTINGS["kills"] if began + kill > time.time()]
    if ahead and dist.get_rank() == len(ahead) % dist.get_world_size():
        threading.Timer(ahead[0], os.kill, [os.getpid(), signal.SIGKILL]).start()
    for step in steps:
        now = torch.tensor(time.time(), dtype=torch.float64)
        dist.all_reduce(now, dist.ReduceOp.MAX)
        if now >= began + SETTINGS["seconds"]:
            break
        if interval and now >= saved + interval:
            saved = now.item()
            saver.save(step - 1)
        time.sleep(0.05)
    saver.wait()
    if dist.get_rank() == 0:
        (folder / "steps").write_text(str(step - 1))


class TorchSaver:
    """A folder per step, and at most one ``async_save`` in flight, on a group of its own."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import state_dict

        self._dcp, self._state_dicts, self._objects = dcp, state_dict, (model, optimizer)
        self._group, self._in_flight = dist.new_group(backend="gloo"), None

    def save(self, step: int) -> None:
        self.wait()
        options = {"checkpoint_id": f"{SETTINGS['uri']}/{step}", "process_group": self._group}
        if SETTINGS["background"]:
            self._in_flight = self._dcp.async_save(self._state(), **options)
        else:
            self._dcp.save(self._state(), **options)

    def wait(self) -> None:
        if self._in_flight:
            self._in_flight.result()

    def load(self) -> int:
        import fsspec

        finished = fsspec.filesystem("s3").glob(f"{SETTINGS['uri']}/*/.metadata")
        if step := max((int(path.split("/")[-2]) for path in finished), default=0):
            self._dcp.load(state := self._state(), checkpoint_id=f"{SETTINGS['uri']}/{step}")
            self._state_dicts.set_state_dict(
                *self._objects, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
            )
        return step

    def _state(self) -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), self._state_dicts.get_state_dict(*self._objects), strict=True))


if __name__ == "__main__":
    run(sys.argv[1], sys.argv[2], int(sys.argv[3]), TorchSaver)
