"""Loads, commits and deletes one job's checkpoints, in a store that other attempts and runs may be using too."""

import asyncio
import queue
import secrets
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice, repeat
from typing import Any, TypeVar

from ..concurrency import Periodic, start_thread
from ..config import Keep
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..limits import LIMITS
from ..log import logger
from ..storage.files import Storage
from ..storage.retries import Clock, is_lasting, storage_errors
from . import retention
from .catalog import Catalog, Contents, Entry, State
from .format import FORMAT, Folder, Manifest, Origin, Writer, encode_manifest, next_generation
from .index import Index, key_of
from .lease import RENEWAL_SECONDS, Lease, await_save
from .locations import Locations, Roots
from .requests import Query

T = TypeVar("T")


class Store:
    """Finds, commits and deletes a job's checkpoints. It runs on host 0, and only one thread at a time may call it."""

    def __init__(
        self,
        locations: Locations,
        storage: Storage,
        origin: Origin,
        keep: Keep,
        grace: float,
        warn: Callable[[str], None],
    ) -> None:
        self._locations, self._storage, self._origin, self._warn = locations, storage, origin, warn
        #: The name of the corrupt file in each checkpoint that this job has found to be damaged.
        self._damaged: dict[Folder, str] = {}
        self._catalog, self._keep = Catalog(storage, self._damaged), keep
        self.lease = Lease(storage, origin, grace)
        self._writer = Writer(locations.root, 0, secrets.token_hex(4))
        self._saves = 0
        #: The checkpoints that this job has tried to commit and has not deleted, newest first.
        self._own: list[Folder] = []
        self._index = Index()
        #: The checkpoints that this job has begun and may still commit.
        self._in_flight: list[Folder] = []
        #: The checkpoints that this job gave up before trying to commit them, so that they have no manifest.
        self._abandoned: list[Folder] = []
        #: Earlier jobs' checkpoints that this job found when it began and has not deleted, newest first. It never
        #: deletes any other job's checkpoint that is not listed here.
        self._inherited: list[Folder] = []
        #: All the earlier jobs' checkpoints that this job found when it began, including those that it has deleted.
        self._found: set[Folder] = set()
        self._earlier: list[Writer] = []
        self._is_superseded = False
        #: The newest checkpoint that this job has loaded or committed. Any thread may read it.
        self.newest: Folder | None = None

    def load(self, series: str | None = None) -> Entry | None:
        """Returns this job's newest complete checkpoint in a series, or else the newest of any job, or ``None``."""
        own = [folder for folder in self._own if folder.series == series]
        with storage_errors(f"look for checkpoints in {self._locations.root}"):
            for folder in own:
                if (entry := self._catalog.entry(folder)).counts:
                    return entry
            self._await_earlier_jobs()
            roots = (*self._roots.own, *self._roots.recovered)
            found, seen = self._catalog.newest(roots, lambda folder: folder.series == series)
            if not self._saves:
                self._inherit(seen)
            if found and own:
                self._warn(
                    f"This job's own checkpoints in {self._locations.root} are damaged, or another run with the same "
                    f"checkpoint_dir has removed them. It resumes from {found.folder.uri}, which another job "
                    "saved."
                )
            self.newest = found.folder if found else None
            return found

    def candidates(self, query: Query) -> list[Entry]:
        """Returns the checkpoints to choose from, newest first, with this job's own before those of other jobs."""
        with storage_errors(f"look for checkpoints in {self._locations.root}"):
            self._await_earlier_jobs()
            seen = self._catalog.contents(roots := (*self._roots.own, *self._roots.recovered)).folders
            self._index.recall(self._storage, roots, seen)
            if not self._saves:
                self._inherit(seen)
            own = sorted({*self._own, *(each for each in seen if each.writer == self._writer)}, reverse=True)
            return self._index.candidates(self._catalog, list(dict.fromkeys([*own, *seen])), query, self._keep)

    def sees(self, uri: str) -> bool:
        with storage_errors(f"read {uri}"):
            return self._storage.size(uri) is not None

    def is_of_this_run(self, folder: Folder) -> bool:
        with storage_errors(f"read the checkpoint at {folder.uri}"):
            origin = self._origin_of(folder.writer, folder.origin)
        return origin is not None and origin.run == self._origin.run

    def refuse_other_inputs(self, folder: Folder) -> None:
        """Raises if the checkpoint was saved with other task inputs, since it would be another experiment's model."""
        with storage_errors(f"read the checkpoint at {folder.uri}"):
            differing = self._differences(folder)
        if differing:
            self.newest = None if self.newest == folder else self.newest
            raise DistributedError(
                f"The checkpoint of step {folder.step} in {folder.writer.root} was saved by a run with other inputs: "
                f"it differed in {name_some(differing)}. Nothing has been loaded or removed. If this run is another "
                "experiment, give it its own checkpoint_dir, for example with {inputs} in it. If it continues that "
                f"run, set inputs_may_change={tuple(sorted({*differing, *self._origin.may_change}))!r}, or for a "
                "script --inputs-may-change."
            )

    def mark_damaged(self, folder: Folder, file: str) -> None:
        """Makes this job skip a damaged checkpoint, and marks the manifest, if it can, so that later jobs skip it."""
        self._damaged[folder] = file
        self._index.forget(folder)
        self.newest = None if self.newest == folder else self.newest
        try:
            if folder.writer.root in self._roots.own and (manifest := self._catalog.manifest(folder)):
                self._storage.write(folder.manifest, encode_manifest(folder.step, replace(manifest, damaged=file)))
        except Exception as error:
            logger.warning("The checkpoint at %s could not be marked as damaged: %s", folder.uri, error)

    def begin(self, step: int, series: str | None = None) -> Folder:
        """Creates the folder for a new checkpoint.

        It counts as newer than this job's earlier ones, whatever its step.
        """
        with storage_errors(f"begin a checkpoint in {self._locations.root}"):
            self._join()
            if not self._saves and any(map(self._differences, self._inherited)):
                # The root has checkpoints of a run with other inputs. If this job saved newer ones there, that run
                # could no longer resume, so the save is refused.
                for folder in islice((each for each in self._inherited if self._catalog.entry(each).counts), 1):
                    self.refuse_other_inputs(folder)
            self._remove_abandoned()  # Abandoned saves are deleted first, since they may have filled the disk.
            self._saves += 1
            folder = self._writer.folder(self._saves, step, series)
            try:
                self._storage.write(folder.origin, FORMAT.encode(**asdict(self._origin)))
            except Exception:
                self._abandoned.append(folder)
                raise
            self._in_flight.append(folder)
            self.lease.saving = True
            return folder

    def abandon(self, folder: Folder) -> None:
        """Gives up a save that is not committed. Its folder is deleted when the next save begins or the job ends."""
        if folder in self._in_flight:
            self._in_flight.remove(folder)
            self._abandoned.append(folder)
        self.lease.saving = bool(self._in_flight)

    def commit(self, folder: Folder, manifest: Manifest, held: Collection[str] = ()) -> None:
        """Commits a checkpoint by writing its manifest, then deletes the expired checkpoints that are not ``held``."""
        try:
            with storage_errors(f"store the checkpoint at {folder.uri}"):
                if absent := self._catalog.absent(folder, manifest.files):
                    raise DistributedError(
                        f"The checkpoint at {folder.uri} lost {name_some(absent)} while it was being stored, so it "
                        "does not count. Something else removes files there, such as a clean-up job or a later job "
                        "with the same checkpoint_dir. Give each run a checkpoint_dir of its own.",
                        retryable=True,
                    )
                self._in_flight.remove(folder)
                # Commits can be out of order, because after a stop signal the newest save is committed first.
                self._own = sorted([folder, *self._own], reverse=True)
                document = encode_manifest(folder.step, replace(manifest, keep=self._keep))
                self._storage.write(folder.manifest, document)
                self.newest = max(folder, self.newest) if self.newest and self.newest in self._own else folder
        finally:
            self.abandon(folder)
        self._tidy(lambda storage: self._prune(storage, folder.series, held))

    def close(self) -> None:
        """Withdraws the lease and deletes the unfinished checkpoints. Call it when the ranks have exited."""
        self._tidy(lambda _: self.lease.withdraw())
        self._abandoned, self._in_flight = [*self._abandoned, *self._in_flight], []
        self._remove_abandoned()

    @cached_property
    def _roots(self) -> Roots:
        return self._locations.find_roots(self._storage)

    def _await_earlier_jobs(self) -> None:
        self._join(may_be_read_only=True)
        while self._earlier:
            await_save(self._storage, self._earlier[-1].lease, self.lease.uri)
            self._earlier.pop()

    def _join(self, *, may_be_read_only: bool = False) -> None:
        """Registers this job in the store, once: picks its generation number and posts its lease for later jobs."""
        if self.lease.uri:
            return
        contents = self._catalog.contents(self._roots.own)
        self._index.recall(self._storage, self._roots.own, contents.folders)
        others = self._others(contents)
        self._is_superseded = any(map(self._origin.is_superseded_by, others.values()))
        self._writer = replace(self._writer, generation=next_generation(self._origin, others))
        self._earlier = [] if self._is_superseded else contents.writers
        self._inherit(contents.folders)
        try:
            self._locations.write_pointer(self._storage)
            self.lease.post(self._writer.lease)
        except Exception as error:
            if not (may_be_read_only and is_lasting(error)):
                raise

    def _inherit(self, folders: list[Folder]) -> None:
        self._inherited = [
            folder
            for folder in folders
            if folder.writer.root in self._roots.own and folder.writer.generation < self._writer.generation
        ]
        self._found = set(self._inherited)

    def _others(self, contents: Contents) -> dict[Writer, Origin | None]:
        """Returns the origin of each job that has a lease or a checkpoint folder in the listing.

        A job that was killed may have left a folder with no origin.json, so its files are tried until one has it.
        """
        sources = [(writer, writer.lease) for writer in contents.writers]
        sources += [(folder.writer, folder.origin) for folder in contents.folders]
        return {writer: self._origin_of(writer, uri) for writer, uri in sources}

    def _origin_of(self, writer: Writer, uri: str) -> Origin | None:
        origins, key = self._index.origins, key_of(writer)
        # Generation 0 is that of the first release, which wrote no origins.
        if key not in origins and writer.generation and (origin := self._catalog.origin(uri)):
            origins[key] = origin
        return origins.get(key)

    def _differences(self, folder: Folder) -> list[str]:
        is_own = folder.writer == self._writer
        return [] if is_own else self._origin.differences_from(self._origin_of(folder.writer, folder.origin))

    def _with_rule(self, entry: Entry) -> Entry:
        """Returns the entry with the retention rule that applies to it.

        A checkpoint that was saved with other inputs gets no rule, and so is never deleted. A checkpoint of this run
        that has no recorded rule gets this job's rule.
        """
        if self._differences(entry.folder):
            return replace(entry, keep=None)
        return replace(entry, keep=self._keep) if not entry.keep and self.is_of_this_run(entry.folder) else entry

    def _prune(self, storage: Storage, series: str | None, held: Collection[str]) -> None:
        catalog = Catalog(storage, self._damaged)
        self._look_for_other_jobs(storage, catalog)
        if self._is_superseded:
            return

        def decisive(known: list[Entry]) -> set[Folder]:
            return retention.decisive(list(map(self._with_rule, known)), self._keep)

        # All reads come before the first deletion, so that a failed read deletes nothing.
        folders = [each for each in (*self._own, *self._inherited) if each.series == series]
        entries = list(map(self._with_rule, self._index.survey(catalog, folders, decisive)))
        unfinished = (each.folder for each in entries if each.state is State.UNFINISHED and each.folder in self._found)
        in_flight = [folder for folder in unfinished if storage.read(folder.writer.lease) is not None]
        needless = [each for each in retention.expendable(entries, self._keep) if each.uri not in held]
        if needless and (doubt := retention.doubt_about_best(entries, self._keep)):
            self._warn(f"{doubt} Until one has it, the best by each of those is kept.")
        for name, good in retention.last_before_nan(entries).items():
            self._warn(
                f"{name} has turned to NaN, so the newer checkpoints may be of no use. The last one from before, of "
                f"step {good.folder.step}, is kept beside them at {good.folder.uri}."
            )
        self._tidy(lambda _: self._index.store(storage, self._locations.root), "The index in %s was not updated: %s")
        for folder in (each for each in needless if each not in in_flight):
            # The manifest is deleted first, so that an interrupted deletion leaves no checkpoint that looks complete.
            self._index.forget(folder)
            storage.remove(folder.manifest)
            storage.remove_tree(folder.uri)
            (self._own if folder in self._own else self._inherited).remove(folder)

    def _look_for_other_jobs(self, storage: Storage, catalog: Catalog) -> None:
        # A job needs to know whether a retry has replaced it. In Flyte's storage the retry saves to another root, so
        # the only sign of it is the pointer file in which it records that root.
        if self._locations.next_pointer:
            self._is_superseded = self._is_superseded or storage.read(self._locations.next_pointer) is not None
            return
        contents = catalog.contents([self._locations.root])
        new = [each for each in contents.folders if each.writer != self._writer and each not in self._found]
        others = self._others(Contents(new, [each for each in contents.writers if each != self._writer]))
        self._is_superseded = self._is_superseded or any(map(self._origin.is_superseded_by, others.values()))
        if any((origin := others[folder.writer]) and origin.run != self._origin.run for folder in new):
            self._warn(
                f"Another run is saving checkpoints to {self._locations.root} at the same time. A new attempt of "
                "either run gets those of whichever started later, and is refused if its inputs differ. Give "
                "each run its own checkpoint_dir."
            )

    def _remove_abandoned(self) -> None:
        def remove(storage: Storage) -> None:
            while self._abandoned:
                storage.remove_tree(self._abandoned[-1].uri)
                self._abandoned.pop()

        self._tidy(remove)

    def _tidy(self, work: Callable[[Storage], None], failure: str = "Old files in %s could not be removed: %s") -> None:
        try:
            work(self._storage.with_timeout(LIMITS.removal_timeout))
        except Exception as error:
            logger.warning(failure, self._locations.root, error)


class _Closed(BaseException):
    """Raised on the checkpoint store's thread to interrupt a wait or a series of retries when the job has ended."""


class StoreThreads:
    """Runs the calls of a ``Store`` in order on one thread, and renews the job's lease on a second thread.

    It uses no executor, because an executor's threads would block the process's exit while the store does not answer.
    """

    def __init__(self, make_store: Callable[[Clock], Store]) -> None:
        self._closed = threading.Event()
        self.store = make_store(Clock(sleep=self._sleep))
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        # The worker and lease threads start at the first call, so that a job without checkpoints starts neither.
        self._working: Future[None] | None = None
        self._renewing: Periodic | None = None

    def submit(self, call: Callable[[], T]) -> "Future[T]":
        if not self._working:
            self._renewing = Periodic(self.store.lease.renew, repeat(RENEWAL_SECONDS))
            self._working = start_thread(self._work)
        future: Future[T] = Future()
        self._queue.put((call, future))
        return future

    async def run(self, call: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(call))

    def renew_lease(self) -> None:
        if self._renewing:
            self._renewing.wake()

    def close(self) -> None:
        if self._working and self._renewing and not self._closed.is_set():
            self._closed.set()
            self._renewing.stop()
            self._queue.put(None)
            wait([self._working], LIMITS.store_closing)

    def _work(self) -> None:
        while item := self._queue.get():
            call, future = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except _Closed:
                    break
                except Exception as error:
                    future.set_exception(error)
                # The store call that has just run may have begun or ended a save. The lease tells a retry whether this
                # job is saving, so it is updated now.
                self.renew_lease()
        self.store.close()

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise _Closed
