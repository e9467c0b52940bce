"""What a rank knows about its place in the job, and what it can ask of the job."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

from . import clusters
from .clusters import sagemaker_job
from .errors import ClusterError, DistributedError
from .frameworks import torch as pytorch
from .log import logger
from .placement import DEFAULT_PORT, Placement, host_port

if TYPE_CHECKING:
    import torch

DISTRIBUTED_TRAINING_CONTEXT_KEY = "DISTRIBUTED_TRAINING_CONTEXT"


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint: the ``step`` it was saved at and the ``uri`` of the folder that holds its files."""

    step: int
    uri: str
    _download: Callable[[], Path] = field(repr=False, compare=False)

    @property
    def path(self) -> Path:
        """A local folder with every rank's files. It is downloaded on first use, once per host."""
        return self._download()


class Runtime(Protocol):
    """The running job, as a rank's context needs it."""

    def report(self, step: float | None, metrics: Mapping[str, float]) -> None: ...
    def should_stop(self) -> bool: ...
    def save_checkpoint(self, step: int) -> AbstractContextManager[Path]: ...
    def load_checkpoint(self) -> Checkpoint | None: ...


@dataclass(frozen=True)
class DistributedTrainingContext:
    """Where this process stands in a distributed job.

    In a task, read it from ``current_context().distributed_training_context``; there every field has a value.
    Elsewhere, use :meth:`detect`; a value that the environment does not tell is then ``None``. Built from its first
    three fields alone, it describes one process on each of ``hosts``.
    """

    current_host: str
    hosts: list[str]
    network_interface_name: str | None = None
    _: KW_ONLY
    rank: int | None = None
    local_rank: int | None = None
    node_rank: int | None = None
    world_size: int | None = None
    local_world_size: int | None = None
    nnodes: int | None = None
    restart_count: int = 0
    master_addr: str | None = None
    master_port: int = DEFAULT_PORT
    platform: str | None = None
    _runtime: Runtime | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.platform is not None:
            return
        if self.current_host not in self.hosts:
            raise ClusterError(f"current_host {self.current_host!r} is not among hosts {self.hosts!r}. Add it.")
        index, count = self.hosts.index(self.current_host), len(self.hosts)
        implied = {"rank": index, "node_rank": index, "world_size": count, "nnodes": count, "local_rank": 0}
        for name, value in {**implied, "local_world_size": 1, "master_addr": self.hosts[0]}.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        # How the place was found is no part of it, so a detected context equals one built from the same hosts.
        if not isinstance(other, DistributedTrainingContext):
            return NotImplemented
        place = ("current_host", "hosts", "network_interface_name", "rank", "world_size")
        return all(getattr(self, name) == getattr(other, name) for name in place)

    def __getstate__(self) -> dict[str, Any]:
        # A copy, in a DataLoader worker for one, knows its place but is not the rank.
        return {**self.__dict__, "_runtime": None}

    @classmethod
    def from_env(cls, *, tries: int = 10, delay: float = 1) -> "DistributedTrainingContext":
        """Read ``SM_CURRENT_HOST``, ``SM_HOSTS`` and ``SM_NETWORK_INTERFACE_NAME``; ``KeyError`` if they never come."""
        return context_of(sagemaker_job.from_variables(os.environ, tries=tries, delay=delay))

    @classmethod
    def from_sagemaker_context_file(cls, *, tries: int = 10, delay: float = 1) -> "DistributedTrainingContext":
        """Read SageMaker's ``resourceconfig.json``; ``FileNotFoundError`` if it never comes."""
        return context_of(sagemaker_job.from_file(os.environ, tries=tries, delay=delay))

    @classmethod
    def local_execute(cls) -> "DistributedTrainingContext":
        """One rank on ``localhost``."""
        return context_of(clusters.local())

    @classmethod
    def detect(cls) -> "DistributedTrainingContext":
        """Find the platform from variables and files alone. With no sign of one, this is :meth:`local_execute`."""
        return context_of(clusters.detect())

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def init_method_url(self) -> str | None:
        """The ``init_method`` for ``torch.distributed.init_process_group``."""
        return None if self.master_addr is None else f"tcp://{host_port(self.master_addr, self.master_port)}"

    def describe(self) -> str:
        """One line for a log."""

        def of(index: int | None, count: int | None) -> str:
            return f"{'?' if index is None else index} of {count or '?'}"

        return (
            f"rank {of(self.rank, self.world_size)} on {self.current_host} (host {of(self.node_rank, self.nnodes)}, "
            f"local rank {of(self.local_rank, self.local_world_size)}), "
            f"master {host_port(self.master_addr or '?', self.master_port)}, platform {self.platform or '?'}"
        )

    @property
    def device(self) -> "torch.device":
        """This rank's GPU, or the CPU."""
        return pytorch.device(self.local_rank or 0)

    def init_process_group(self, backend: str | None = None, **kwargs: Any) -> None:
        """Start torch's default process group, with NCCL on GPUs and gloo otherwise, and select :attr:`device`.

        Does nothing if the group exists. ``kwargs`` go to ``torch.distributed.init_process_group``.
        """
        known = {"init_method": self.init_method_url, "rank": self.rank, "world_size": self.world_size}
        if "store" in kwargs:
            del known["init_method"]
        arguments = {**known, **kwargs}
        if unknown := [name for name in known if arguments[name] is None]:
            raise ClusterError(
                f"The environment does not tell {' or '.join(unknown)} ({self.describe()}). Pass them, or use the "
                "context of a task, which fills them in."
            )
        # AWS's torchrun driver pins only NCCL, and gloo would offer its peers 127.0.0.1.
        place = replace(clusters.local(), network_interface_name=self.network_interface_name)
        os.environ.update(clusters.network.defaults(place, os.environ))
        pytorch.init_process_group(backend, self.local_rank or 0, self.local_world_size or 1, arguments)

    def report(self, step: SupportsFloat | None = None, **metrics: SupportsFloat) -> None:
        """Mark progress and record numbers for the deck. It waits for no one, and any ranks may call it."""
        numbers = {name: _number(name, value) for name, value in metrics.items()}
        at = None if step is None else _number("step", step)
        if self._runtime is not None:
            self._runtime.report(at, numbers)
        else:
            shown = numbers if at is None else {"step": at, **numbers}
            logger.info("rank %s: %s", self.rank, " ".join(f"{name}={value:.10g}" for name, value in shown.items()))

    def should_stop(self) -> bool:
        """Whether to save and return. Call it on every rank once a step: it turns true at the same call on all."""
        return self._job("should_stop").should_stop()

    def save_checkpoint(self, step: int) -> AbstractContextManager[Path]:
        """``with ctx.save_checkpoint(step) as folder:`` on every rank. The ranks of a host share ``folder``.

        Leaving the block returns once the files of all ranks are stored; only then does the checkpoint count.
        """
        return self._job("save_checkpoint").save_checkpoint(step)

    def load_checkpoint(self) -> Checkpoint | None:
        """The newest complete checkpoint of any restart or earlier attempt, or ``None``."""
        return self._job("load_checkpoint").load_checkpoint()

    def _job(self, method: str) -> Runtime:
        if self._runtime is None:
            raise DistributedError(
                f"{method}() works only in a rank of a task with task_config=Distributed(...), on the context from "
                "current_context().distributed_training_context."
            )
        return self._runtime


def context_of(placement: Placement, runtime: Runtime | None = None) -> DistributedTrainingContext:
    names = [each.name for each in fields(DistributedTrainingContext) if each.compare]
    values = {name: getattr(placement, name) for name in names}
    return DistributedTrainingContext(**{**values, "hosts": list(placement.hosts)}, _runtime=runtime)


def _number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    try:
        # float() of a tensor that requires a gradient warns, and that of a string parses it.
        return float(value.item()) if hasattr(value, "item") else float(value.__float__())
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise TypeError(f"report() takes numbers and one-element tensors, got {name}={value!r:.80}.") from None
