"""PyTorch support: serves the rendezvous store, chooses each rank's device, and starts the process group."""

import atexit
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import wrapt

from ...log import logger
from ...placement import RankPlace
from ..collectives import Recorder
from ..devices import GpuShare, UsableGpus, guess_share
from ..framework import Framework, missing
from . import values
from .errors import KNOWN_ERRORS
from .graphs import GRAPHS
from .patches import MIXED_BACKEND, keep_groups_beyond_models, keep_nccls_timeout, stores_on
from .recorder import FlightRecorder

if TYPE_CHECKING:
    import torch


class Torch(Framework):
    """Sets up a torch rank. Rank 0 serves the rendezvous ``TCPStore`` on the port that was reserved for it."""

    read_at_import = ("TORCH", "PYTORCH", "ATEN_", "C10_")
    known_errors = KNOWN_ERRORS
    _found_group = False
    _store: object = None
    _patches: ExitStack | None = None

    @staticmethod
    def preload() -> tuple[str, ...]:
        return tuple(name for name in ("torch", "torch._dynamo") if sys.modules.get(name))

    @staticmethod
    def preload_when_idle() -> tuple[str, ...]:
        # The first optimizer or DDP model imports torch._dynamo, which takes as long as importing torch.
        return ("torch._dynamo",) if sys.modules.get("torch") else ()

    @staticmethod
    def binds_late() -> bool:
        return find_spec("torch") is not None

    @staticmethod
    def usable_gpus() -> UsableGpus | None:
        if not find_spec("torch"):
            return None
        torch = _torch()
        made_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm" if torch.version.hip else None
        try:
            torch.cuda.init()  # Until then torch counts with NVML, which also lists GPUs on which CUDA cannot start.
            count, reason = torch.cuda.device_count(), ""
        except Exception as error:
            count, reason = 0, str(error) if made_for else ""
        return UsableGpus(count, f"torch {torch.__version__} for {made_for or 'the CPU'}", bool(made_for), reason)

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
        return _has_process_group()

    @staticmethod
    def portable(value: Any) -> Any:
        return values.portable(value)

    @staticmethod
    def recorder(rank: int, world_size: int) -> Recorder:
        return FlightRecorder(rank, world_size)

    def start(self, reserved: socket.socket) -> None:
        self._found_group, self._patches = _has_process_group(), ExitStack()
        if self.place.world_size != 1 and not (self.gpus.visible or _is_for_another_accelerator()):
            # Without this variable, Accelerate silently lets every CPU rank train alone.
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
        patches, is_loaded = self._patches, bool(sys.modules.get("torch"))
        own = patches.enter_context(reserved.dup()) if self.place.rank == 0 and self.binds_late() else None

        def patch(torch: ModuleType) -> None:
            # This import hook stays registered after the job. If the task process was itself a rank, it may import
            # torch after the job has ended, and then nothing must be patched.
            has_ended = self._patches is not patches
            if has_ended or "torch.distributed" not in sys.modules or not torch.distributed.is_available():
                return
            patches.callback(keep_groups_beyond_models(torch.nn.parallel.DistributedDataParallel))
            patches.enter_context(GRAPHS.watching(torch))
            if own and not self._found_group:
                patches.enter_context(stores_on(torch, own))
                # If torch is already imported, the rendezvous TCPStore starts now, so that no rank has to retry its
                # connection. Otherwise init_process_group() starts it.
                self._store = serve_store(self.place) if is_loaded else None

        if is_loaded:
            patch(_torch())
        elif self.binds_late():
            wrapt.register_post_import_hook(patch, "torch")

    def finish(self, *, is_exiting: bool) -> None:
        if not self._found_group:
            if is_exiting or not GRAPHS.alive:
                _destroy_process_group()
            else:  # The process may replay its graphs later, and they may call NCCL.
                atexit.register(_destroy_process_group)
        Torch.abandon(self)

    def abandon(self) -> None:
        if self._patches:
            self._patches.close()
            self._patches = self._store = None


FRAMEWORK = Torch


def serve_store(place: RankPlace) -> object:
    """Starts a ``TCPStore`` server on the master port, for rank 0. It runs for as long as the result is referenced."""
    return _torch().distributed.TCPStore(place.master_addr, place.master_port, is_master=True, wait_for_workers=False)


def share_outside_a_job(local_rank: int, local_ranks: int) -> GpuShare:
    return guess_share(_count_gpus(), local_rank, local_ranks, os.environ)


def device(share: GpuShare) -> "torch.device":
    gpus = _count_gpus()  # The GPUs are counted again, since the user's code may have hidden some.
    return cast("torch.device", _torch().device(f"cuda:{share.index % gpus}" if gpus else "cpu"))


def init_process_group(backend: str | None, share: GpuShare, arguments: Mapping[str, Any]) -> None:
    torch, has_gpu = _torch(), _count_gpus() > 0
    if has_gpu:
        torch.cuda.set_device(device(share))
    if _has_process_group():
        return
    if backend is None:
        # gloo is added for CPU tensors, or a CPU collective that works on a laptop would fail on the cluster.
        backend = MIXED_BACKEND if has_gpu and share.has_each_rank_its_own else "gloo"
        if backend == MIXED_BACKEND:
            keep_nccls_timeout(torch.distributed.distributed_c10d)
        elif has_gpu and share.index == 0:
            logger.warning(
                "NCCL needs a GPU for every rank of the job, so gloo is used. Here %d rank(s) see the same %d GPU(s).",
                share.sharers,
                share.visible,
            )
    torch.distributed.init_process_group(backend, **arguments)


@contextmanager
def loading_onto_own_gpu(share: GpuShare) -> Iterator[None]:
    """In the block, ``torch.load(map_location="cuda:0")`` loads onto this rank's GPU instead."""
    if not (share.index and share.visible and sys.modules.get("torch")):
        yield
        return
    torch = cast(Any, _torch())
    load = torch.load

    def load_here(file: object, map_location: object = None, **options: Any) -> Any:
        return load(file, device(share) if map_location == "cuda:0" else map_location, **options)

    torch.load = load_here
    try:
        yield
    finally:
        torch.load = load


@contextmanager
def noticing_late_variables(warn: Callable[[str], None]) -> Iterator[None]:
    """Warns if the block sets an environment variable that torch has already read, such as ``OMP_NUM_THREADS``."""
    before = dict(os.environ) if sys.modules.get("torch") else None
    try:
        yield
    finally:
        pattern = r"(OMP|MKL|OPENBLAS)_NUM_THREADS|TORCH_(DISTRIBUTED_DEBUG|CPP_LOG_LEVEL|LOGS)"
        for name, value in os.environ.items():
            if before is not None and re.fullmatch(pattern, name) and before.get(name) != value:
                warn(
                    f"The script set {name}={value} too late, since torch had been imported before it began. Set it "
                    "with @task(environment=...), or do not import torch in the task's file."
                )


def _has_process_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def _destroy_process_group() -> None:
    if _has_process_group():
        try:
            GRAPHS.release()
            _torch().distributed.destroy_process_group()
        # After an error in a kernel every CUDA call raises, and that must not take the place of the rank's own error.
        except RuntimeError as error:
            logger.warning("The process group could not be shut down: %s", str(error).partition("\n")[0])


def _is_for_another_accelerator() -> bool:
    """Returns whether torch is set up for Intel XPUs or for XLA, whose devices this plugin does not count."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("torch").endswith("+xpu") or find_spec("torch_xla") is not None
    return False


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
