import os
import socket
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from ..clusters.accelerators import visible_gpus
from ..log import logger
from .framework import Framework, missing

if TYPE_CHECKING:
    import torch


def has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


class Torch(Framework):
    """torchrun's variables are set for every framework; torch also gets a store that is already listening."""

    _store: object = None
    _found_group = False

    def start(self, reserved: socket.socket) -> None:
        self._found_group = has_process_group()
        if self.place.world_size != 1 and not _may_have_accelerator():
            # Without it accelerate lets every CPU rank train alone, silently.
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
        if self.place.rank != 0 or self._found_group or "torch" not in sys.modules:
            return
        distributed = _torch().distributed
        if distributed.is_available():
            # init_process_group() on rank 0 shares this server. The port was never free for another process to take,
            # and a local run listens on loopback alone.
            reserved.listen(socket.SOMAXCONN)
            self._store = distributed.TCPStore(
                self.place.master_addr,
                self.place.master_port,
                is_master=True,
                wait_for_workers=False,
                multi_tenant=True,
                master_listen_fd=reserved.detach(),
                use_libuv=_torch().__version__ >= (2, 8),  # In older releases that backend may refuse a socket.
            )

    def finish(self) -> None:
        if has_process_group() and not self._found_group:
            _torch().distributed.destroy_process_group()
        self._store = None


def device(local_rank: int) -> "torch.device":
    gpus = _count_gpus()
    return cast("torch.device", _torch().device(f"cuda:{local_rank % gpus}" if gpus else "cpu"))


def init_process_group(backend: str | None, local_rank: int, local_ranks: int, arguments: Mapping[str, Any]) -> None:
    torch, gpus = _torch(), _count_gpus()
    if gpus:
        torch.cuda.set_device(device(local_rank))
    if has_process_group():
        return
    if backend is None:
        backend = choose_backend(gpus, local_ranks, os.environ)
        if gpus and backend == "gloo" and local_rank == 0:
            logger.warning("%d ranks share %d GPU(s), which NCCL cannot do: using gloo.", local_ranks, gpus)
    torch.distributed.init_process_group(backend, **arguments)


def choose_backend(gpus: int, local_ranks: int, env: Mapping[str, str]) -> str:
    # Slurm can show each task only the GPU that is its own.
    bound = "SLURM_GPUS_PER_TASK" in env or "SLURM_GPU_BIND" in env
    return "nccl" if gpus and (gpus >= local_ranks or bound) else "gloo"


def _may_have_accelerator() -> bool:
    build = getattr(sys.modules.get("torch"), "version", None)
    for_another_maker = getattr(build, "hip", None) or getattr(build, "xpu", None) or find_spec("torch_xla")
    return bool(for_another_maker or visible_gpus(os.environ))


def _count_gpus() -> int:
    cuda = _torch().cuda
    return int(cuda.device_count()) if cuda.is_available() else 0


def _torch() -> ModuleType:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise missing("torch", "torch") from None
    return torch
