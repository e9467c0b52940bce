"""The context that training code uses: its rank and hosts, and the calls for metrics, stopping and checkpoints."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeVar, cast, overload

from . import clusters
from .clusters import sagemaker
from .config.values import checked_interval
from .errors import ClusterError, DistributedError
from .frameworks import torch as pytorch
from .frameworks.devices import GpuShare
from .log import logger
from .placement import DEFAULT_PORT, Placement, RankPlace, host_port

if TYPE_CHECKING:
    import torch

    from .checkpoints.client import Checkpoint, CheckpointClient, Which
    from .runtime.rank.client import RankClient
    from .sampler import BatchSampler

Batch = TypeVar("Batch")

DISTRIBUTED_TRAINING_CONTEXT_KEY = "DISTRIBUTED_TRAINING_CONTEXT"
"""The key of the distributed context in flytekit's ``current_context().get(...)``."""


@dataclass(frozen=True)
class DistributedTrainingContext:
    """Describes this process's rank and hosts, and has the calls for metrics, stopping and checkpoints.

    In a task, :func:`get_context` and ``current_context().distributed_training_context`` return the context with its
    ranks, sizes and addresses filled in. Elsewhere, use :meth:`detect`, which leaves ``None`` where the environment
    gives no value. A context that is built from only the first three fields describes one process on each host.

    Two contexts are equal when their hosts, network interface, rank and world size are equal.

    Example::

        ctx = get_context()
        ctx.init_process_group()
        state = {"model": model, "optimizer": optimizer}
        for step in ctx.steps(1000, state):
            ctx.report(step, loss=train_step())
    """

    current_host: str
    """The name of this process's host."""
    hosts: list[str]
    """The names of all hosts, in order of ``node_rank``. It is empty if :meth:`detect` could not find them."""
    network_interface_name: str | None = None
    """The network interface for traffic between hosts, if the platform prescribes one."""
    _: KW_ONLY
    rank: int | None = None
    """This process's index among all ranks of the job, from 0."""
    local_rank: int | None = None
    """This process's index among the ranks on its host, from 0."""
    node_rank: int | None = None
    """This host's index among all hosts, from 0."""
    world_size: int | None = None
    """The number of ranks in the job."""
    local_world_size: int | None = None
    """The number of ranks on this host."""
    nnodes: int | None = None
    """The number of hosts in the job."""
    restart_count: int = 0
    """How often the ranks have been restarted in place. Flyte's retries are not counted."""
    master_addr: str | None = None
    """The address of rank 0's rendezvous store, like torch's ``MASTER_ADDR``."""
    master_port: int = DEFAULT_PORT
    """The port of rank 0's rendezvous store. If the plugin starts the ranks, each restart has a new port."""
    platform: str | None = None
    """The name of the platform or launcher that was detected, such as ``"slurm"`` or ``"local"``."""
    run_id: str | None = field(default=None, compare=False)
    """A short id for this call of the task. All of the call's ranks, restarts and retries share it."""
    log_dir: Path | None = field(default=None, compare=False)
    """A local folder for logs and traces, one per host. It is uploaded while the job runs and when it ends or fails."""
    _client: "RankClient | None" = field(default=None, repr=False, compare=False)
    _checkpoints: "CheckpointClient | None" = field(default=None, repr=False, compare=False)
    _gpus: GpuShare | None = field(default=None, repr=False, compare=False)
    #: The world size to which an elastic job can grow, or 0.
    _most_ranks: int = field(default=0, repr=False, compare=False)
    #: The metrics that ``report()`` has already warned about because their values were not numbers.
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
        # The platform is not compared, so that a detected context equals a context built by hand from the same hosts.
        if not isinstance(other, DistributedTrainingContext):
            return NotImplemented
        place = ("current_host", "hosts", "network_interface_name", "rank", "world_size")
        return all(getattr(self, name) == getattr(other, name) for name in place)

    def __getstate__(self) -> dict[str, Any]:
        # A pickled copy, such as a DataLoader worker's, keeps the rank's numbers but not its connection to the job.
        return {**self.__dict__, "_client": None, "_checkpoints": None}

    @classmethod
    def from_env(cls, *, tries: int = 10, delay: float = 1) -> "DistributedTrainingContext":
        """Returns the context that SageMaker's environment variables describe.

        The variables are ``SM_CURRENT_HOST``, ``SM_HOSTS`` and ``SM_NETWORK_INTERFACE_NAME``.

        Args:
            tries: How often to look for the variables.
            delay: The seconds between two tries.

        Raises:
            KeyError: If a variable is still missing after the last try.
        """
        return context_of(sagemaker.from_variables(os.environ, tries=tries, delay=delay))

    @classmethod
    def from_sagemaker_context_file(cls, *, tries: int = 10, delay: float = 1) -> "DistributedTrainingContext":
        """Returns the context that SageMaker's ``resourceconfig.json`` describes.

        The file is looked for under ``SAGEMAKER_BASE_DIR``, which is ``/opt/ml`` by default.

        Args:
            tries: How often to look for the file.
            delay: The seconds between two tries.

        Raises:
            FileNotFoundError: If the file is still missing after the last try.
        """
        return context_of(sagemaker.from_file(os.environ, tries=tries, delay=delay))

    @classmethod
    def local_execute(cls) -> "DistributedTrainingContext":
        """Returns the context of a job that has a single rank on ``localhost``."""
        return context_of(clusters.local())

    @classmethod
    def detect(cls) -> "DistributedTrainingContext":
        """Detects the platform, such as Slurm, SageMaker or torchrun, and returns this process's context there.

        Detection reads environment variables and files, and never uses the network. A field that they do not give is
        ``None``. If no platform is found, the result equals :meth:`local_execute`.

        Raises:
            ClusterError: If the platform's variables or files are invalid.
        """
        return context_of(clusters.detect())

    @property
    def is_main(self) -> bool:
        """Whether this process is rank 0."""
        return self.rank == 0

    @property
    def init_method_url(self) -> str | None:
        """The ``init_method`` for ``torch.distributed.init_process_group``, or ``None`` if the master is unknown."""
        return None if self.master_addr is None else f"tcp://{host_port(self.master_addr, self.master_port)}"

    def describe(self) -> str:
        """Returns one line for a log, with this process's rank, host, master address and platform."""

        def of(index: int | None, count: int | None) -> str:
            return f"{'?' if index is None else index} of {count or '?'}"

        return (
            f"rank {of(self.rank, self.world_size)} on {self.current_host} (host {of(self.node_rank, self.nnodes)}, "
            f"local rank {of(self.local_rank, self.local_world_size)}), "
            f"master {host_port(self.master_addr or '?', self.master_port)}, platform {self.platform or '?'}"
        )

    @property
    def device(self) -> "torch.device":
        """The torch device that this rank should use: its own GPU, or the CPU if it has no GPU."""
        return pytorch.device(self._gpu_share())

    def init_process_group(self, backend: str | None = None, **kwargs: Any) -> None:
        """Initializes torch's default process group, and makes :attr:`device` the current device.

        Call it on every rank; the plugin never starts the group by itself. If the group already exists, it is kept.

        Args:
            backend: The torch backend. The default is NCCL for GPU tensors and gloo for CPU tensors.
            **kwargs: Passed to ``torch.distributed.init_process_group``, for example ``timeout``.

        Raises:
            ClusterError: If the rank, the world size or the master's address is neither detected nor given.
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
        # AWS's torchrun driver sets the network interface only for NCCL, so gloo would advertise 127.0.0.1.
        place = replace(clusters.local(), network_interface_name=self.network_interface_name)
        os.environ.update(clusters.network.defaults(place, os.environ))
        pytorch.init_process_group(backend, self._gpu_share(), arguments)

    @overload
    def steps(
        self, total: int, state: dict[str, Any], loader: None = None, *, save_every: int | timedelta | None = None
    ) -> Iterator[int]: ...

    @overload
    def steps(
        self, total: int, state: dict[str, Any], loader: Iterable[Batch], *, save_every: int | timedelta | None = None
    ) -> Iterator[tuple[int, Batch]]: ...

    def steps(
        self,
        total: int,
        state: MutableMapping[str, Any],
        loader: Iterable[Any] | None = None,
        *,
        save_every: int | timedelta | None = None,
    ) -> Iterator[Any]:
        """Loads ``state``, and yields the steps that are left, from 1 to ``total``, saving between them.

        Call it once, on every rank, after :meth:`init_process_group`. It saves in the background when a save is due,
        and at the steps that ``Keep`` asks for. It also saves the last step. A save has the metrics that were reported
        for its step. An exception or a ``break`` saves nothing.

        Args:
            total: The number of the last step.
            state: What to save and restore, as in :meth:`save_state`.
            loader: Makes it yield ``(step, batch)``, through as many epochs as that takes. It is a ``DataLoader`` with
                :meth:`batch_sampler`, that sampler itself, or a loader with ``state_dict()``.
            save_every: A number of steps or a ``timedelta``, in place of the interval that the plugin chooses.

        Raises:
            SystemExit: After a stop signal, once the state is saved, so that no later line sees a half-trained model.
            TypeError: If the loader could not be resumed.
            DistributedError: If :meth:`load_state` or :meth:`save_state` would raise it, or the checkpoint is past
                ``total``, or the task has already had such a loop.

        Example::

            loader = DataLoader(dataset, batch_sampler=ctx.batch_sampler(len(dataset), 256))
            for step, batch in ctx.steps(1000, {"model": model, "optimizer": optimizer}, loader):
                ctx.report(step, loss=train_step(batch))
        """
        return checkpoints_of(self, "steps").steps(self._job("steps"), total, state, loader, save_every)

    def batch_sampler(
        self, size: int, global_batch: int, *, shuffle: bool = True, seed: int = 0, drop_last: bool = True
    ) -> "BatchSampler":
        """Returns a sampler of this rank's part of each global batch, for a ``DataLoader``'s ``batch_sampler``.

        The samples of a step follow from its number alone, so they are the same at any world size, and the loader's
        workers may read ahead. The ranks' parts differ by at most one sample. Each pass is the next epoch.

        Args:
            size: The number of samples in the dataset.
            global_batch: The number of samples in one step of all ranks together.
            shuffle: Whether each epoch has a random order of its own.
            seed: Decides those orders, and the random numbers in the loader's workers. It must be equal on all ranks.
            drop_last: Whether to leave out the samples that do not fill an epoch's last batch.

        Raises:
            ValueError: If some batch would have no sample for some rank, also once an elastic job has grown.
            ClusterError: If the rank or the world size is unknown.
        """
        from .sampler import BatchSampler, SampleOrder

        if self.rank is None or self.world_size is None:
            raise ClusterError(f"batch_sampler() needs a rank's context, such as get_context()'s ({self.describe()}).")
        order = SampleOrder(size, global_batch, shuffle, seed, drop_last)
        order.check_fills(max(self.world_size, self._most_ranks))
        return BatchSampler(order, self.rank, self.world_size)

    def report(self, /, step: SupportsFloat | None = None, **metrics: object) -> None:
        """Records metrics for the task's deck, and marks progress so that ``hang_timeout`` starts again.

        Any subset of the ranks may call it, and it waits for no other rank. Outside a job it logs the metrics.

        Args:
            step: The training step that the metrics belong to. In :meth:`steps` it is the running step by default.
            **metrics: Numbers or one-element tensors, by name. A GPU tensor is read at once, as by ``.item()``. Any
                other value, such as ``None`` or a string, is left out with one warning.

        Example::

            ctx.report(step, loss=loss, lr=scheduler.get_last_lr()[0])
        """
        numbers = {name: read for name, value in metrics.items() if (read := self._number(name, value)) is not None}
        at = None if step is None else self._number("step", step)
        if self._checkpoints and self._checkpoints.loop:
            at = self._checkpoints.loop.note_report(at, numbers)
        if self._client is not None:
            self._client.report(at, numbers)
        else:
            log_report(self.rank, at, numbers)

    def should_stop(self, sync: bool = True) -> bool:
        """Returns whether the job has had a stop signal, such as a preemption, and should save and return.

        Call it on every rank once per step. It turns true at the same call on all ranks, and needs no communication
        until a signal has come. The ranks then have ``grace_period`` to save. The attempt ends as retryable, whatever
        the function returns.

        Args:
            sync: Pass ``False`` if the ranks work independently and may be many calls apart. The result is then true as
                soon as the signal reaches this rank, and the call is not matched with other ranks' calls.

        Raises:
            DistributedError: If this context is not that of a running rank.

        Example::

            if ctx.should_stop():
                ctx.save_state(step, state)
                return
        """
        return self._job("should_stop").should_stop(sync)

    def should_save(self, every: int | timedelta | None = None) -> bool:
        """Returns whether a save is due or a stop signal has come, for a loop that does not use :meth:`steps`.

        Call it on every rank once per step. It is true at the same call on all ranks, and needs no communication in
        between. By default the first save is due at once, and later ones as often as pays, given the pause for a save
        and the failures so far. No save is due by the clock while an upload runs.

        Args:
            every: A number of calls or a ``timedelta``, in place of the interval that the plugin chooses.

        Raises:
            DistributedError: If this context is not that of a running rank.

        Example::

            if ctx.should_save():
                ctx.save_state(step, state, background=True)
            if ctx.should_stop():
                break
        """
        is_due = checkpoints_of(self, "should_save").timer.is_due(checked_interval("every", every))
        return self._job("should_save").should_stop(True, for_a_save=True) or is_due

    def save_checkpoint(
        self, step: int, *, metrics: Mapping[str, SupportsFloat] | None = None, background: bool = False
    ) -> AbstractContextManager[Path]:
        """Returns a context manager that yields a local folder, and stores the files written there as a checkpoint.

        Every rank must enter the block with the same step, and finish writing inside it. The ranks of a host share the
        folder. The checkpoint is complete once the files of all hosts are stored.

        Args:
            step: The training step, a whole number from 0.
            metrics: Numbers to store with the checkpoint, such as the metric of ``Keep(best=...)``. Only rank 0's are
                used.
            background: Upload while training goes on. Leaving the block then waits only until all ranks have written
                their files, and a failed upload is raised by the next save or load.

        Raises:
            DistributedError: If the save fails on another rank or in the store, or if two hosts wrote different bytes
                under one name. Earlier checkpoints are untouched.

        Example::

            with ctx.save_checkpoint(step) as folder:
                torch.save(model.state_dict(), folder / f"rank-{ctx.rank}.pt")
        """
        return checkpoints_of(self, "save_checkpoint").save_files(step, metrics, background)

    def load_checkpoint(self, which: "Which" = "latest") -> "Checkpoint | None":
        """Returns a complete checkpoint from this or an earlier restart or attempt, or ``None`` if there is none.

        It first waits for the background saves. Any subset of the ranks may call it, and all get the same checkpoint.

        Args:
            which: ``"latest"`` for the checkpoint that was saved last, ``"best"`` for the best by ``Keep(best=...)``,
                or the number of a step.

        Raises:
            DistributedError: If the store cannot be read, a background save has failed, the checkpoint was saved with
                other task inputs, or the requested checkpoint or every checkpoint is damaged.
            ValueError: If ``which`` is invalid, or is ``"best"`` and ``Keep`` names no metric.

        Example::

            if checkpoint := ctx.load_checkpoint():
                model.load_state_dict(torch.load(checkpoint.path / f"rank-{ctx.rank}.pt"))
                first_step = checkpoint.step + 1
        """
        return checkpoints_of(self, "load_checkpoint").load(which)

    def list_checkpoints(self) -> "list[Checkpoint]":
        """Returns all complete checkpoints, oldest first, including those of trainers' callbacks that have a name.

        This job does not delete a checkpoint while a rank still holds its ``Checkpoint`` object.
        """
        return checkpoints_of(self, "list_checkpoints").load_all()

    def save_state(
        self,
        step: int,
        state: Mapping[str, Any],
        *,
        metrics: Mapping[str, SupportsFloat] | None = None,
        background: bool = False,
    ) -> None:
        """Saves torch objects and the random generators as a checkpoint that :meth:`load_state` can restore.

        Call it on every rank with the same step, after :meth:`init_process_group`. A value that is equal on all ranks
        is stored once, and a value that differs is stored for each rank.

        Args:
            step: The training step, a whole number from 0.
            state: By name: modules, optimizers, tensors, ``torch.Generator`` objects, any other objects with
                ``state_dict()`` and ``load_state_dict()``, and plain values such as numbers, dicts and dataclasses. A
                plain ``DataLoader`` and FSDP1 are refused.
            metrics: Numbers to store with the checkpoint, as in :meth:`save_checkpoint`.
            background: Upload while training goes on, as in :meth:`save_checkpoint`.

        Raises:
            DistributedError: If a trainable parameter has a NaN, or if the save fails on another rank or in the store.
                Earlier checkpoints are untouched.

        Example::

            ctx.save_state(step, {"model": model, "optimizer": optimizer}, metrics={"val_loss": loss})
        """
        checkpoints_of(self, "save_state").save_state(step, state, metrics, background)

    def load_state(self, state: Mapping[str, Any], which: "Which" = "latest", *, strict: bool = True) -> int | None:
        """Restores, in place, the objects and the random generators that :meth:`save_state` saved.

        Call it on every rank, after :meth:`init_process_group`. At another world size, modules, optimizers and tensors
        are resharded. Loading unpickles the files, so use only a store that you trust.

        Args:
            state: The objects to restore, under the names that they were saved with. Numbers, strings and ``None`` are
                replaced in ``state`` itself.
            which: ``"latest"``, ``"best"`` or the number of a step, as in :meth:`load_checkpoint`.
            strict: Pass ``False`` to restore what can be restored, and get a warning that names the rest.

        Returns:
            The checkpoint's step, or ``None`` if there is no checkpoint.

        Raises:
            DistributedError: If :meth:`load_checkpoint` would raise it, or if ``strict`` is true and something cannot
                be restored, such as an entry that the checkpoint lacks, or per-rank state at another world size.

        Example::

            first_step = (ctx.load_state({"model": model, "optimizer": optimizer}) or 0) + 1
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
        """The context of a running rank. It exists for type checkers, which then see ``rank`` as ``int``."""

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
    """Returns the distributed context of the running rank. Any of the rank's threads may call it.

    It works in the function of a ``Distributed`` task, in a script under :func:`run_script` or
    ``flyte-distributed run``, and under ``@with_distributed_context`` or ``testing.fake_context()``.

    Raises:
        DistributedError: If this process is not a rank. Use :meth:`DistributedTrainingContext.detect` there.

    Example::

        ctx = get_context()
        shard = files[ctx.rank :: ctx.world_size]
    """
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
    """Makes :func:`get_context` return ``context`` until the block ends."""
    global _running
    before, _running = _running, context
    try:
        yield
    finally:
        _running = before


def run_as(context: DistributedTrainingContext, when_asked: Callable[[], None]) -> None:
    """Makes :func:`get_context` call ``when_asked`` and return ``context``, for the rest of the process's life."""
    global _running, _when_asked
    _running, _when_asked = context, when_asked


def warn(text: str) -> None:
    """Logs a warning. In a running rank, the warning is also shown in the task's deck."""
    (_running._client.warn if _running and _running._client else logger.warning)(text)


def own_checkpoints() -> "CheckpointClient | None":
    """Returns the checkpoint client of the running rank, if this process is one and has checkpoints."""
    return _running._checkpoints if _running else None


def checkpoints_of(context: DistributedTrainingContext, method: str = "save_checkpoint") -> "CheckpointClient":
    context._job(method)
    # There is no fallback to a temporary folder, which would accept the checkpoints and then lose them.
    if context._checkpoints is None:
        raise DistributedError(
            "The script uses checkpoints, but they have no place. Add --checkpoint-dir with a folder or a URI."
        )
    return context._checkpoints


def context_of(placement: Placement | RankPlace, **of_the_job: Any) -> DistributedTrainingContext:
    names = [each.name for each in fields(DistributedTrainingContext) if each.compare]
    values = {name: getattr(placement, name) for name in names}
    return DistributedTrainingContext(**{**values, "hosts": list(placement.hosts)}, **of_the_job)


def log_report(rank: int | None, step: float | None, numbers: Mapping[str, float]) -> None:
    """Logs the metrics of a ``report()`` call that is made outside a job, where there is no deck."""
    shown = numbers if step is None else {"step": step, **numbers}
    logger.info("rank %s: %s", rank, " ".join(f"{name}={value:.10g}" for name, value in shown.items()))


def as_number(taker: str, name: str, value: Any) -> float:
    if type(value) is float:
        return value
    try:
        # A plain float(value) would warn for a tensor that requires a gradient, and would accept a string.
        return float(value.item()) if hasattr(value, "item") else float(value.__float__())
    except (AttributeError, TypeError, ValueError, OverflowError, RuntimeError):
        raise TypeError(f"{taker} takes numbers and one-element tensors, got {name}={value!r:.80}.") from None
