"""What a rank knows about its place in the job, and what it can ask of the job."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, cast

from . import clusters
from .clusters import sagemaker_job
from .errors import ClusterError, DistributedError
from .frameworks import torch as pytorch
from .frameworks.devices import GpuShare
from .log import logger
from .placement import DEFAULT_PORT, Placement, RankPlace, host_port

if TYPE_CHECKING:
    import torch

    from .checkpoints.client import Checkpoint, CheckpointClient, Which
    from .runtime.rank.client import RankClient

DISTRIBUTED_TRAINING_CONTEXT_KEY = "DISTRIBUTED_TRAINING_CONTEXT"


@dataclass(frozen=True)
class DistributedTrainingContext:
    """Where this process stands in a distributed job.

    In a task, :func:`get_context` and ``current_context().distributed_training_context`` give it with every field set.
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
    #: The same on all ranks, restarts and retries of one call, and different for another call.
    run_id: str | None = field(default=None, compare=False)
    #: A folder for each host, which is stored with the task's raw data while the job runs and when it ends.
    log_dir: Path | None = field(default=None, compare=False)
    _client: "RankClient | None" = field(default=None, repr=False, compare=False)
    _checkpoints: "CheckpointClient | None" = field(default=None, repr=False, compare=False)
    _gpus: GpuShare | None = field(default=None, repr=False, compare=False)
    #: The names that ``report()`` has warned of.
    _not_numbers: set[str] = field(default_factory=set, repr=False, compare=False)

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
        return {**self.__dict__, "_client": None, "_checkpoints": None}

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
        return pytorch.device(self._gpu_share())

    def init_process_group(self, backend: str | None = None, **kwargs: Any) -> None:
        """Start torch's default group, with NCCL for GPU tensors and gloo for others, and select :attr:`device`.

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
        pytorch.init_process_group(backend, self._gpu_share(), arguments)

    def report(self, /, step: SupportsFloat | None = None, **metrics: object) -> None:
        """Mark progress and record numbers for the deck. It waits for no one, and any ranks may call it.

        A value that is no number, such as ``None`` or a string, is left out with one warning.
        """
        numbers = {name: read for name, value in metrics.items() if (read := self._number(name, value)) is not None}
        at = None if step is None else self._number("step", step)
        if self._client is not None:
            self._client.report(at, numbers)
        else:
            log_report(self.rank, at, numbers)

    def should_stop(self, sync: bool = True) -> bool:
        """Whether to save and return. Call it on every rank once a step: it turns true at the same call on all.

        Ranks that work independently may never reach that call. With ``sync=False`` it is true as soon as this rank
        has heard of a stop signal, and the call is not counted.
        """
        return self._job("should_stop").should_stop(sync)

    def save_checkpoint(
        self, step: int, *, metrics: Mapping[str, SupportsFloat] | None = None, background: bool = False
    ) -> AbstractContextManager[Path]:
        """``with ctx.save_checkpoint(step) as folder:`` on every rank. The ranks of a host share ``folder``.

        The checkpoint counts once the files of all ranks are stored, and leaving the block waits for that. With
        ``background`` it waits only until all ranks have written them. Rank 0's ``metrics`` are the checkpoint's.
        """
        return checkpoints_of(self, "save_checkpoint").save(step, metrics, background)

    def load_checkpoint(self, which: "Which" = "latest") -> "Checkpoint | None":
        """The newest complete checkpoint of any restart or attempt, the ``"best"``, or that of a step; or ``None``.

        It first waits for the background saves. Any ranks may call it, and they get the same answer.
        """
        return checkpoints_of(self, "load_checkpoint").load(which)

    def list_checkpoints(self) -> "list[Checkpoint]":
        """The complete checkpoints, oldest first. None of them is removed while you hold it."""
        return checkpoints_of(self, "list_checkpoints").load_all()

    def save_state(
        self,
        step: int,
        state: Mapping[str, Any],
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        background: bool = False,
    ) -> None:
        """On every rank: save torch modules, optimizers, tensors and other objects with ``state_dict()``, by name.

        What is equal on all ranks is stored once, and what differs is stored for each, as the random generators are.
        ``metrics`` and ``background`` are those of :meth:`save_checkpoint`. NaN in a trainable parameter is refused.
        """
        checkpoints_of(self, "save_state").save_state(step, state, metrics, background)

    def load_state(self, state: Mapping[str, Any], which: "Which" = "latest", *, strict: bool = True) -> int | None:
        """On every rank: restore in place what :meth:`save_state` saved, and return its step, or ``None``.

        Anything that cannot be restored is an error, such as an entry that was added since, or what differed between
        the ranks if their number has changed. With ``strict=False`` the rest is restored, and a warning names it.
        """
        return checkpoints_of(self, "load_state").load_state(state, which, strict=strict)

    def _number(self, name: str, value: object) -> float | None:
        try:
            return as_number("report()", name, value)
        except TypeError:
            if name not in self._not_numbers:
                self._not_numbers.add(name)
                warn(f"report() takes numbers and one-element tensors, and leaves out {name}: {type(value).__name__}.")
            return None

    def _gpu_share(self) -> GpuShare:
        return self._gpus or pytorch.share_outside_a_job(self.local_rank or 0, self.local_world_size or 1)

    def _job(self, method: str) -> "RankClient":
        if self._client is None:
            raise DistributedError(
                f"{method}() works only in a rank of a task with task_config=Distributed(...) or of `flyte-distributed "
                "run`, on the context from get_context() or current_context().distributed_training_context."
            )
        return self._client


if TYPE_CHECKING:

    @dataclass(frozen=True, kw_only=True)
    class RankContext(DistributedTrainingContext):
        """For type checkers: a running rank knows every part of its place."""

        rank: int
        local_rank: int
        node_rank: int
        world_size: int
        local_world_size: int
        nnodes: int
        master_addr: str
        run_id: str
        log_dir: Path


_running: DistributedTrainingContext | None = None
_when_asked: Callable[[], None] | None = None


def get_context() -> "RankContext":
    """The context of the rank that is running, on any of its threads."""
    if _running is None:
        raise DistributedError(
            "get_context() works only in a rank: in the function of a task with task_config=Distributed(...), in a "
            "script under run_script() or `flyte-distributed run`, or under @with_distributed_context or "
            "testing.fake_context(). Elsewhere, DistributedTrainingContext.detect() finds the place."
        )
    if _when_asked:
        _when_asked()
    return cast("RankContext", _running)


@contextmanager
def running_as(context: DistributedTrainingContext) -> Iterator[None]:
    """Makes ``context`` what :func:`get_context` gives."""
    global _running
    before, _running = _running, context
    try:
        yield
    finally:
        _running = before


def run_as(context: DistributedTrainingContext, when_asked: Callable[[], None]) -> None:
    """Like :func:`running_as`, for the rest of the process's life. :func:`get_context` also calls ``when_asked``."""
    global _running, _when_asked
    _running, _when_asked = context, when_asked


def warn(text: str) -> None:
    """Shows a warning in the log, and in a rank also in the deck."""
    (_running._client.warn if _running and _running._client else logger.warning)(text)


def checkpoints_of(context: DistributedTrainingContext, method: str = "save_checkpoint") -> "CheckpointClient":
    context._job(method)
    if context._checkpoints is None:  # A temporary folder would take the saves and then lose them.
        raise DistributedError(
            "The script uses checkpoints, but they have no place. Add --checkpoint-dir with a folder or a URI."
        )
    return context._checkpoints


def context_of(placement: Placement | RankPlace, **of_the_job: Any) -> DistributedTrainingContext:
    names = [each.name for each in fields(DistributedTrainingContext) if each.compare]
    values = {name: getattr(placement, name) for name in names}
    return DistributedTrainingContext(**{**values, "hosts": list(placement.hosts)}, **of_the_job)


def log_report(rank: int | None, step: float | None, numbers: Mapping[str, float]) -> None:
    """What ``report()`` does where there is no deck to draw."""
    shown = numbers if step is None else {"step": step, **numbers}
    logger.info("rank %s: %s", rank, " ".join(f"{name}={value:.10g}" for name, value in shown.items()))


def as_number(taker: str, name: str, value: Any) -> float:
    if type(value) is float:
        return value
    try:
        # float() of a tensor that requires a gradient warns, and that of a string parses it.
        return float(value.item()) if hasattr(value, "item") else float(value.__float__())
    except (AttributeError, TypeError, ValueError, OverflowError, RuntimeError):
        raise TypeError(f"{taker} takes numbers and one-element tensors, got {name}={value!r:.80}.") from None
