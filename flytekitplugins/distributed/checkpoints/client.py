"""The checkpoint calls that run in a rank. Host 0's service makes the decisions, and each host uploads its files."""

import math
import operator
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsFloat

from ..config import Keep
from ..context import as_number
from ..diagnosis.stacks import RETURNED, BarrierName
from ..errors import DamagedCheckpoint, DistributedError
from ..log import logger
from ..storage.files import Storage
from ..storage.retries import storage_errors
from . import requests as r
from .cadence import SaveTimer
from .catalog import Entry
from .copies import Host, WholeCopies
from .disk import SAVING, explaining_a_full_disk
from .downloader import Downloader, confirm_visible
from .format import Folder, Labels
from .index import look_up
from .locations import Locations
from .requests import Query

if TYPE_CHECKING:
    from ..runtime.rank.client import RankClient
    from ..runtime.rank.worker import Worker
    from .steps import Loop

#: Selects a checkpoint: the latest, the best, or the one saved at a given step.
Which = Literal["latest", "best"] | int


class _Provider(Protocol):
    """Downloads and exports the checkpoints that it has found."""

    def download(self, files: "Files") -> Path: ...

    def export(self, folder: Folder) -> str: ...


@dataclass(eq=False)
class Files:
    """Links a user's ``Checkpoint`` to its stored files. The job does not delete the files while this object lives."""

    checkpoints: _Provider
    folder: Folder
    #: Identifies the load call that returned the checkpoint. All ranks have the same id for the same call.
    call: str
    is_latest: bool

    def as_checkpoint(self, entry: Entry) -> "Checkpoint":
        return Checkpoint(self.folder.step, self.folder.files, dict(entry.labels.metrics), self)


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint, as ``load_checkpoint()`` and ``list_checkpoints()`` return it.

    The job does not delete the checkpoint while a rank still holds this object.

    Example::

        if checkpoint := ctx.load_checkpoint():
            model.load_state_dict(torch.load(checkpoint.path / "model.pt"))
            first_step = checkpoint.step + 1
    """

    step: int
    """The training step that the checkpoint was saved with."""
    uri: str
    """The checkpoint's folder in the store. A later save may delete it, so use :meth:`export` for a task's output."""
    metrics: dict[str, float] = field(compare=False)
    """The metrics that rank 0 saved with the checkpoint."""
    _files: Files = field(repr=False, compare=False)

    @property
    def name(self) -> str | None:
        """The ``name`` of the trainer's callback that saved the checkpoint, or ``None``."""
        return self._files.folder.series

    @property
    def path(self) -> Path:
        """A local folder with the checkpoint's files from all ranks.

        The files are downloaded on first use, once per host, and verified against their checksums. The host's ranks
        share the folder. It stays while a rank has this path or one that it has joined to it. Otherwise a large one is
        removed once that rank has asked for two other checkpoints' paths.

        Raises:
            DistributedError: If the download fails or a file is corrupt. A later load skips a corrupt checkpoint.
        """
        return self._files.checkpoints.download(self._files)

    def export(self) -> str:
        """Copies the checkpoint's files to the task's raw outputs, where retention does not delete them.

        Any subset of the ranks may call it, and only one copy is made.

        Returns:
            The URI of the copy. After a stop signal the task's result is discarded, so no copy is made and :attr:`uri`
                is returned.

        Raises:
            DistributedError: If the copy fails, or the caller is a process that a rank has forked.

        Example::

            return FlyteDirectory(ctx.load_checkpoint("best").export())
        """
        return self._files.checkpoints.export(self._files.folder)


class CheckpointClient:
    """Implements the context's checkpoint calls in one rank."""

    def __init__(self, storage: Storage, locations: Locations, keep: Keep, worker: "Worker") -> None:
        self.storage, self._locations, self.keep = storage, locations, keep
        self._worker, self._client, self._place = worker, worker.client, worker.place
        self.copies = WholeCopies(worker.folder, worker.place.restart_count)
        self._pid, self._stopwatch = os.getpid(), _Stopwatch(worker)
        #: The number of barriers that this rank has passed, and how often it has made each checkpoint query since the
        #: last one. Together they give each load call an id that is the same on all ranks. Every save passes a barrier.
        self._asked: tuple[int, Counter[Query]] = (0, Counter())
        self._held: weakref.WeakSet[Files] = weakref.WeakSet()
        #: The step that this rank last passed to ``save_state()`` or got from ``load_state()``.
        self._last_good_step: int | None = None
        #: Whether the last ``load_state()`` had ``strict=True``. Such a load refuses per-rank state at another world
        #: size, so in an elastic job ``save_state()`` then raises for per-rank state.
        self._loads_strictly = False
        #: The series that trainers' callbacks have taken, each for one model.
        self.taken_series: set[str | None] = set()
        self.is_elastic, self.folder, self.timer = worker.is_elastic, worker.folder, SaveTimer(worker)
        #: The last call of ``steps()``, and whether another may follow it, as when a unit test plays a retry.
        self.loop: Loop | None = None
        self.may_repeat_loops = False

    @contextmanager
    def save(
        self,
        step: int,
        metrics: Mapping[str, SupportsFloat] | None = None,
        background: bool = False,
        *,
        series: str | None = None,
        tag: str | None = None,
        refers_to: Sequence[str] = (),
        call: str = "save_checkpoint",
    ) -> Iterator[Path]:
        """Yields a local folder, and stores the files that all ranks write there as one checkpoint.

        Args:
            series: The name of the trainer's callback. Each series of checkpoints is loaded and pruned on its own.
            tag: A name by which :meth:`find` can find the checkpoint.
            refers_to: The tags of other checkpoints that must be kept while this checkpoint is among the newest.
            call: The public method that the user called, for reports of a hang.
        """
        client, decides, background = self._client, self._place.rank == 0, bool(background)
        with client.together():
            if not hasattr(step, "__index__") or (step := operator.index(step)) < 0:
                raise ValueError(f"A checkpoint's step is a whole number from 0, got {step!r}.")
            labels = Labels(_checked(metrics) if decides else {}, tag, refers_to)
        client.note_metrics(labels.metrics)
        # hang_timeout is paused only after this barrier, so that it still catches a rank that never joins the save.
        client.barrier(BarrierName(f"called {call}({step})", "call"))
        with self._resetting_timer(), self._stopwatch.timing("saving"), client.busy(), client.together():
            try:
                # If the save cannot begin, no rank enters the user's block, where it might hang in a collective.
                number = client.request(r.BeginSave(step, background, series)) if decides else None
                source = self._worker.folder / SAVING / str(client.broadcast(f"begun checkpoint {step}", number))
                with storage_errors(f"make a folder for the checkpoint in {source.parent}"):
                    source.mkdir(parents=True, exist_ok=True)
                with (
                    client.busy(is_writing=True),
                    explaining_a_full_disk(f"write the checkpoint of step {step}", source),
                ):
                    yield source
                own = [each.folder.uri for each in self._held], list(client.nan_metrics)
                by_rank = client.gather(f"written checkpoint {step}", own)
            except Exception:
                if decides:
                    client.request(r.AbandonSave())
                raise
            if decides:
                held, turned_nan = (sorted(set().union(*each)) for each in zip(*by_rank, strict=True))
                client.request(r.SubmitSave(replace(labels, turned_nan=turned_nan), held, background))
            client.gather(f"handed over checkpoint {step}")
            self._stopwatch.step = step

    def save_files(
        self, step: int, metrics: Mapping[str, SupportsFloat] | None, background: bool
    ) -> AbstractContextManager[Path]:
        if self.loop:
            self.loop.complete({})  # In the loop's body, this refuses a checkpoint that has no state.
        return self.save(step, metrics, background)

    def save_state(
        self, step: int, state: Mapping[str, Any], metrics: Mapping[str, SupportsFloat] | None, background: bool
    ) -> None:
        state = self.loop.complete(state) if self.loop else state
        with self.save(step, metrics, background, call="save_state") as folder:
            # This import loads torch's compiler, which is slow, so it is done here while hang_timeout is paused.
            from .torch_state.state import FOR_ELASTIC_STATE, refuse_in_an_elastic_job, save

            of_each_rank = save(operator.index(step), state, folder, self._worker, self._last_good_step)
        self._last_good_step = operator.index(step)
        if self._worker.is_elastic and self._loads_strictly:
            names = self._client.broadcast("compared its state", [] if self._client.stopping else of_each_rank)
            refuse_in_an_elastic_job(names, FOR_ELASTIC_STATE)

    def load(self, which: Which = "latest") -> Checkpoint | None:
        return self.find(self._query(which))

    def find(self, query: Query) -> Checkpoint | None:
        return next(iter(self._find(query)), None)

    def load_all(self) -> list[Checkpoint]:
        return self._find(Query("all"))

    def load_state(self, state: Mapping[str, Any], which: Which, *, strict: bool) -> int | None:
        client, self._loads_strictly = self._client, strict
        with client.together():
            query = self._query(which)

        def find() -> Folder | None:
            return next((each._files.folder for each in self._find(query)), None)

        argument = "" if which == "latest" else repr(query.value or which)
        client.barrier(BarrierName(f"called load_state({argument})", "call"))
        with self._stopwatch.timing("loading"), client.busy(), client.together():
            from .torch_state.state import load

            step = load(state, find, self._worker, strict=strict)
        self._last_good_step = self._last_good_step if step is None else step
        return step

    def steps(
        self,
        client: "RankClient",
        total: int,
        state: MutableMapping[str, Any],
        loader: Any,
        save_every: int | timedelta | None,
    ) -> Iterator[Any]:
        from .steps import Loop

        loop = Loop(self, client, total, state, loader, save_every)
        if self.loop and not self.may_repeat_loops and (self.loop.has_finished or self.loop.state is not state):
            raise DistributedError(
                "This task has already called steps(), so a second loop would resume from the first one's checkpoint. "
                "Give each model or stage a task of its own, or write one loop whose body looks at the step."
            )
        steps, self.loop = loop.start(), loop
        return steps

    def finish(self) -> None:
        """Waits for the other ranks to return, and then for the background saves. Call it when the rank's work ends."""
        self._client.barrier(RETURNED)
        if self._place.rank == 0:
            self.await_saves()

    def await_saves(self) -> None:
        """Waits for the background saves, and raises any failure of theirs that has not been raised yet."""
        with self._stopwatch.timing("saving"):
            self._client.request(r.AwaitSaves())

    def download(self, files: Files) -> Path:
        with self._stopwatch.timing("loading"), self.busy():
            try:
                return self.copies.path(self.host, files.folder, files.call)
            except DamagedCheckpoint as damage:
                if not self._is_forked:
                    self._client.request(r.MarkDamaged(damage.uri, damage.file))
                    # Other ranks may already have resumed from the damaged checkpoint, so all ranks must restart.
                    damage.needs_restart = files.is_latest
                raise

    def export(self, folder: Folder) -> str:
        if self._is_forked:
            raise DistributedError("export() was called in a process that a rank has forked. Call it in the rank.")
        with self._stopwatch.timing("saving"), self.busy():
            return self._client.request(r.Export(folder))

    @contextmanager
    def _resetting_timer(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.timer.reset()

    @property
    def _is_forked(self) -> bool:
        """Whether this process is a fork of the rank, such as a DataLoader worker, which cannot query host 0."""
        return os.getpid() != self._pid

    @property
    def host(self) -> Host:
        return Downloader(self.storage, self._worker.folder) if self._is_forked else self._client

    def busy(self) -> AbstractContextManager[None]:
        return nullcontext() if self._is_forked else self._client.busy()

    def _query(self, which: Any) -> Query:
        if hasattr(which, "__index__") and not isinstance(which, bool) and operator.index(which) >= 0:
            return Query("step", operator.index(which))
        if which not in ("latest", "best"):
            raise ValueError(f'A checkpoint is chosen by "latest", "best" or its step, got {which!r:.80}.')
        if which == "best" and not self.keep.best:
            raise ValueError(
                'The task does not say which checkpoint is the "best". Name a metric, as in '
                'Distributed(keep_checkpoints=Keep(best="val_loss", mode="min")), and save it in metrics=. '
                "fake_context() takes keep_checkpoints too."
            )
        return Query(which)

    def _find(self, query: Query) -> list[Checkpoint]:
        if self._asked[0] != self._client.barriers_passed:
            self._asked = (self._client.barriers_passed, Counter())
        barriers, counts = self._asked
        counts[query] += 1
        call = f"{query.kind}-{barriers}-{counts[query]}"
        if self._is_forked:
            call, found = f"{call}-{os.getpid()}", self._read_the_store(query)
        else:
            found = self._ask(query, call)
        if found and query.kind != "all" and self._place.rank == 0 and not self._is_forked:
            logger.info("Found the checkpoint of step %d at %s.", found[0].folder.step, found[0].folder.uri)
            if query.kind == "latest":
                self._client.note_metrics(dict.fromkeys(found[0].labels.nan_metrics, math.nan))
        files = [Files(self, each.folder, f"{call}-{each.folder.name}", query.kind == "latest") for each in found]
        self._held.update(files)
        return list(map(Files.as_checkpoint, files, found))

    def _ask(self, query: Query, call: str) -> list[Entry]:
        with self._stopwatch.timing("loading"), self._client.busy():
            if found := self._client.request(r.FindCheckpoints(query, call)):
                folder = found[-1].folder
                sees, host_0_sees = (
                    partial(self._client.request, each) for each in (r.IsVisible(folder), r.FileExists(folder.manifest))
                )
                confirm_visible(folder, self._place.current_host, sees, host_0_sees, self.storage.clock)
                self._stopwatch.step = folder.step
        return found

    def _read_the_store(self, query: Query) -> list[Entry]:
        with storage_errors(f"look for checkpoints in {self._locations.root}"):
            found = self._locations.find_roots(self.storage)
            return look_up(self.storage, (*found.own, *found.recovered), query, self.keep)


class _Stopwatch:
    """Measures the time that the job spends saving and loading checkpoints, on the thread that does rank 0's work.

    A timed call that is nested in another timed call is counted once.
    """

    def __init__(self, worker: "Worker") -> None:
        self._worker, self._owner = worker, (os.getpid(), threading.get_ident())
        self._is_running = False
        #: The step of the checkpoint that the call being timed has saved or found.
        self.step: int | None = None

    @contextmanager
    def timing(self, activity: Literal["saving", "loading"]) -> Iterator[None]:
        if self._is_running or self._worker.place.rank != 0 or self._owner != (os.getpid(), threading.get_ident()):
            yield
            return
        self._is_running, self.step, began = True, None, time.monotonic()
        try:
            yield
        finally:
            self._is_running = False
            self._worker.client.spent(activity, time.monotonic() - began, self.step)


def _checked(metrics: Mapping[str, SupportsFloat] | None) -> dict[str, float]:
    if metrics is None:
        return {}
    if not (isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)):
        raise TypeError(f'metrics maps names to numbers, as in {{"val_loss": 0.3}}, got {metrics!r:.80}.')
    return {name: as_number("metrics", name, value) for name, value in metrics.items()}
