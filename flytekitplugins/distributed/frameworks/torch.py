"""PyTorch: the store for its process group, and its devices."""

import os
import socket
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from ..clusters.accelerators import visible_gpus
from ..log import logger
from . import torch_values
from .collectives import Recorder
from .framework import Framework, missing
from .torch_ddp import keep_groups_beyond_models
from .torch_errors import KNOWN_ERRORS
from .torch_recorder import FlightRecorder

if TYPE_CHECKING:
    import torch


def has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


class Torch(Framework):
    """Gives rank 0 a store that is already listening. Every framework's ranks get torchrun's variables."""

    read_at_import = ("TORCH", "PYTORCH", "ATEN_", "C10_")
    known_errors = KNOWN_ERRORS
    _store: object = None
    _found_group = False
    _restore_ddp: Callable[[], None] | None = None

    @staticmethod
    def preload(is_mentioned: Callable[..., bool]) -> tuple[str, ...]:
        is_used = "torch" in sys.modules or is_mentioned("torch", "init_process_group", "run_script")
        if not (is_used and find_spec("torch")):
            return ()
        if is_mentioned("save_state", "load_state"):
            return ("torch", "torch._dynamo", f"{__package__}.torch_state.sharded")
        # The first optimizer or DDP model imports torch._dynamo, which takes as long as torch itself.
        return ("torch", "torch._dynamo") if is_mentioned("optim", "DistributedDataParallel", "Trainer") else ("torch",)

    @staticmethod
    def is_safe_to_fork() -> bool:
        loaded = sys.modules.get("torch")
        return not (loaded and loaded.cuda.is_initialized())

    @staticmethod
    def reseed() -> None:
        if loaded := sys.modules.get("torch"):
            loaded.default_generator.seed()

    @staticmethod
    def is_connected() -> bool:
        return has_process_group()

    @staticmethod
    def portable(value: Any) -> Any:
        return torch_values.portable(value)

    @staticmethod
    def recorder(rank: int, world_size: int) -> Recorder:
        return FlightRecorder(rank, world_size)

    def start(self, reserved: socket.socket) -> None:
        if sys.modules.get("torch"):
            self._restore_ddp = keep_groups_beyond_models(_torch().nn.parallel.DistributedDataParallel)
        self._found_group = has_process_group()
        if self.place.world_size != 1 and not _may_have_accelerator():
            # Without it accelerate lets every CPU rank train alone, silently.
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
        if self.place.rank != 0 or self._found_group or not sys.modules.get("torch"):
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
        if self._restore_ddp:
            self._restore_ddp()

    def abandon(self) -> None:
        if self._restore_ddp:
            self._restore_ddp()


FRAMEWORK = Torch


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
