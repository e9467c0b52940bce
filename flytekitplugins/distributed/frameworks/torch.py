"""PyTorch: the store for its process group, its devices, and the errors by which its ranks notice a failed peer."""

import os
import re
import socket
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from ..clusters.accelerators import visible_gpus
from ..log import logger
from . import torch_values
from .framework import Framework, missing

if TYPE_CHECKING:
    import torch

_PEER_CLASSES = {"DistError", "DistBackendError", "DistNetworkError", "DistStoreError"}
_PEER_TEXT = re.compile(
    r"gloo.*(connection|timed out|timeout|read error|writev|socket|broken pipe)|NCCL (error|communicator was aborted)",
    re.IGNORECASE | re.DOTALL,
)


def has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


class Torch(Framework):
    """Gives rank 0 a store that is already listening. Every framework's ranks get torchrun's variables."""

    read_at_import = ("TORCH", "PYTORCH", "ATEN_", "C10_")
    _store: object = None
    _found_group = False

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
    def is_peer_error(class_names: set[str], text: str) -> bool:
        # torch.distributed.checkpoint wraps a collective's error in a CheckpointException.
        may_have_text = class_names & {"RuntimeError", "CheckpointException"}
        return bool(class_names & _PEER_CLASSES or (may_have_text and _PEER_TEXT.search(text)))

    @staticmethod
    def portable(value: Any) -> Any:
        return torch_values.portable(value)

    def start(self, reserved: socket.socket) -> None:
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
