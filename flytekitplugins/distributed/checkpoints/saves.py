"""Tracks a job's saves in flight: limits their number, orders their uploads, and reports their failures."""

import asyncio
import itertools
import time
import traceback
from collections.abc import Awaitable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import TypeVar

from ..concurrency import Changes
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..monitor.figures import byte_size
from ..monitor.history import History
from ..storage.listings import Listing, unite
from . import requests as r
from .downloader import removed
from .format import Folder, Labels, Manifest
from .requests import Host
from .store import StoreThreads
from .uploader import UNAWAITED_ADVICE

T = TypeVar("T")

#: The most saves in flight: one uploads while one waits. This limits the checkpoints on the hosts' disks.
_MOST_IN_FLIGHT = 2
#: The limit on saves in flight after a stop signal. It lets the final save begin at once, even if two saves are in
#: flight and a third was already waiting to begin.
_MOST_DURING_A_STOP = 4


@dataclass(eq=False)
class _Save:
    """One checkpoint that is on its way from the hosts' disks to the store."""

    number: int
    step: int
    hosts: Sequence[Host]
    #: The checkpoint's folder in the store, which is created while the ranks write their files.
    begun: "Future[Folder]"
    labels: Labels = field(default_factory=Labels)
    began: float = field(default_factory=time.monotonic)
    #: Whether the ranks are blocked on this save, and whether they are still running. A failed save is raised in the
    #: blocked ranks, or else at their next checkpoint call. If the ranks have gone, it is only logged.
    is_awaited: bool = False
    has_ranks: bool = True

    def ask_all(self, request: r.Request[T]) -> Awaitable[list[T]]:
        return asyncio.gather(*(host.ask(request) for host in self.hosts))

    async def tell_all(self, request: r.Request[None]) -> None:
        """Sends a request to all hosts and ignores their failures, for clean-up that does not matter on a lost host."""
        with suppress(DistributedError):
            await self.ask_all(request)


class Saves:
    """Uploads and commits the checkpoints that the ranks have written. It runs on host 0's event loop."""

    def __init__(self, threads: StoreThreads, history: History, grace: float) -> None:
        self._threads, self._store, self._history = threads, threads.store, history
        self._numbers = itertools.count(1)
        #: How long a save may take before a warning says that it is too slow for a stop. It is 0 once that is said.
        self._grace = grace
        #: The save that the ranks are writing, if any, and the save that they began most recently.
        self._writing: _Save | None = None
        self._newest: _Save | None = None
        #: The saves that are written but not yet stored, oldest first, each with the asyncio task that stores it.
        self._in_flight: dict[_Save, asyncio.Task[DistributedError | None]] = {}
        #: The save that is being uploaded. All other saves wait for its upload, even after a stop signal.
        self._uploading: _Save | None = None
        self._changes = Changes()
        self._failure: DistributedError | None = None
        self._held: Collection[str] = ()
        #: The checkpoint tags whose latest save has failed.
        self._lost: set[str | None] = set()
        #: How many hosts are leaving an elastic job, and have only their grace period to upload.
        self._departures = 0

    @property
    def steps_in_flight(self) -> list[int]:
        return [save.step for save in self._in_flight]

    async def begin(self, step: int, series: str | None, hosts: Sequence[Host], *, background: bool) -> int:
        """Waits for room on the hosts' disks, and returns the number of the new save."""
        # A rank may have left the previous save unfinished, by raising SystemExit or the like in its block.
        self.abandon()
        await self._changes.until(self._has_room)
        # An earlier save's failure is not raised after a stop signal: this is the last chance to save, and the failure
        # has been logged.
        if (failure := self.take_failure()) and not self._is_stopping:
            raise failure
        begun = self._threads.submit(partial(self._store.begin, step, series))
        save = self._writing = self._newest = _Save(next(self._numbers), step, hosts, begun)
        await save.tell_all(r.MakeRoom([each.number for each in self._in_flight]))
        if not background:
            await _result(begun)  # If the store is not writable, the save fails before the ranks write anything.
        return save.number

    async def submit(self, labels: Labels, held: Collection[str], *, background: bool) -> None:
        """Starts storing the checkpoint that all ranks have written, and waits for it unless ``background`` is set.

        From this point on, the save goes on even if the ranks crash.
        """
        save, self._writing, self._held = self._writing, None, held
        assert save
        save.labels, save.is_awaited = labels, not background
        self._lost.discard(labels.tag)
        storing = self._in_flight[save] = asyncio.create_task(self._run(save))
        self.reconsider()
        if save.is_awaited and (failure := await asyncio.shield(storing)):
            raise failure

    def abandon(self) -> None:
        """Gives up the save that the ranks were writing, if there is one."""
        if save := self._writing:
            self._writing = None
            self._give_up(save)

    def lose_ranks(self) -> None:
        """Detaches the saves in flight from ranks that have failed.

        The uploads go on, but a failed upload is only logged, and is not raised in the restarted ranks.
        """
        self.abandon()
        self._failure = None
        for save in self._in_flight:
            save.has_ranks = False

    async def wait(self) -> None:
        await self._changes.until(lambda: not self._in_flight)

    async def wait_for_host(self, name: str) -> None:
        """Waits for the saves that have files on a departing host. Meanwhile the newest save is uploaded first."""
        self._departures += 1
        self.reconsider()
        try:
            await self._changes.until(lambda: all(host.name != name for save in self._in_flight for host in save.hosts))
        finally:
            self._departures -= 1
            self.reconsider()

    def take_failure(self) -> DistributedError | None:
        """Returns and clears the failure of a background save that has not been raised yet, if any."""
        failure, self._failure = self._failure, None
        return failure

    def reconsider(self) -> None:
        """Wakes every coroutine that waits on the saves in flight. Call it also when a stop begins or ends."""
        self._changes.notify()

    @property
    def _is_stopping(self) -> bool:
        return self._store.lease.stopping

    def _has_room(self) -> bool:
        return len(self._in_flight) < (_MOST_DURING_A_STOP if self._is_stopping else _MOST_IN_FLIGHT)

    def _has_turn(self, save: _Save) -> bool:
        """Returns whether a save may start its upload.

        The oldest save normally goes first, to free its disk space. After a stop signal there may be time for only one,
        so the newest goes first. A running upload is never preempted, since the newer one might not finish either.
        """
        if self._uploading in self._in_flight:
            return False
        saves = list(self._in_flight)
        if self._is_stopping or self._departures:
            # Resuming from the newest checkpoint needs the checkpoints that it refers to, so they are uploaded first.
            saves = [each for each in saves if each is saves[-1] or each.labels.tag in saves[-1].labels.refers_to]
        return save is saves[0]

    async def _run(self, save: _Save) -> DistributedError | None:
        folder = failure = None
        try:
            folder = await self._store_files(save)
        except DistributedError as error:
            failure = error
        except Exception:
            failure = DistributedError(f"A bug in flytekitplugins-distributed:\n{traceback.format_exc()}")
        if failure:
            self._lost.add(save.labels.tag)
            self._give_up(save)
            self._announce_failure(save, failure)
        # The hosts keep the newest checkpoint's files, so that restarted ranks can load it without a download.
        await save.tell_all(r.RetireSave(save.number, keep_for=folder if save is self._newest else None))
        del self._in_flight[save]
        self.reconsider()
        return failure

    async def _store_files(self, save: _Save) -> Folder:
        listings, shards = zip(*await save.ask_all(r.ListFiles(save.number)), strict=True)
        # The files are hashed as they are sent, so until then only their names and sizes can be compared.
        sizes, shares = _assemble(hosts := [host.name for host in save.hosts], listings)
        if absent := set().union(*shards) - sizes.keys():
            raise DistributedError(
                f"The checkpoint would lack a part of its model, so it does not count: its .metadata names "
                f"{name_some(sorted(absent))}, which no host has. Have every rank save into the checkpoint's folder."
            )
        folder = await _result(save.begun)
        await self._confirm_visible(save, folder)
        hashed = await self._upload_in_turn(save, folder, shares, sum(each["size"] for each in sizes.values()))
        await save.ask_all(r.CheckUnchanged(save.number))
        files, _ = _assemble(hosts, hashed)
        if lost := self._lost.intersection(save.labels.refers_to):
            raise DistributedError(
                f"The checkpoint with the trainer's best model, {lost.pop()}, could not be stored, and this one is of "
                "no use without it. Another attempt resumes from the checkpoint before that.",
                retryable=True,
            )
        await self._threads.run(lambda: self._store.commit(folder, Manifest(files, save.labels), self._held))
        self._history.checkpointed(save.step, folder.files)
        if not files:
            self._history.warned(
                "A checkpoint has no files. It counts as a marker of its step, so load_checkpoint() will return it. "
                f"{UNAWAITED_ADVICE}"
            )
        return folder

    async def _confirm_visible(self, save: _Save, folder: Folder) -> None:
        try:
            await asyncio.gather(*(host.ask(r.ConfirmVisible(folder, host.name)) for host in save.hosts))
        except DistributedError as error:
            if error.retryable or await self._threads.run(partial(self._store.sees, folder.origin)):
                raise
            raise removed(folder) from None

    async def _upload_in_turn(
        self, save: _Save, folder: Folder, shares: Sequence[list[str]], size: int
    ) -> list[Listing]:
        time_left = self._grace - (time.monotonic() - save.began)
        await self._changes.until(lambda: self._has_turn(save))
        self._uploading = save
        failures: list[DistributedError] = []

        async def upload(host: Host, names: list[str]) -> Listing:
            try:
                return await host.ask(r.UploadFiles(save.number, folder, names))
            except DistributedError as error:
                failures.append(DistributedError(f"On {host.name}: {error}", retryable=error.retryable))
                if len(failures) == 1:  # Once one host's upload has failed, the other hosts' files are useless.
                    await save.tell_all(r.InterruptUpload(save.number))
                return {}

        alarm = asyncio.get_running_loop().call_later(time_left, self._warn_of_slowness, save, size)
        # All uploads must end before a failed checkpoint's folder is deleted, or a late upload would leave files.
        listings = await asyncio.gather(*map(upload, save.hosts, shares))
        alarm.cancel()
        if failures:
            raise failures[0]
        return listings

    def _warn_of_slowness(self, save: _Save, size: int) -> None:
        if self._grace and not self._is_stopping:
            self._history.warned(
                f"Saving the checkpoint of step {save.step} ({byte_size(size)}) is taking longer than grace_period "
                f"({self._grace:g} s). A save that answers a stop signal would be cut off, and the job would resume "
                "from an earlier one. Raise grace_period as far as the platform allows, and save at intervals too."
            )
            self._grace = 0

    def _give_up(self, save: _Save) -> None:
        def abandon() -> None:
            # The store's thread runs its calls in order, so the call that creates the folder has already finished.
            if save.begun.exception() is None:
                self._store.abandon(save.begun.result())

        self._threads.submit(abandon)

    def _announce_failure(self, save: _Save, failure: DistributedError) -> None:
        if save.is_awaited and save.has_ranks:
            return
        text = f"The checkpoint of step {save.step} was not stored. {failure}"
        self._history.warned(text)
        if save.has_ranks and not self._failure:
            self._failure = DistributedError(text, retryable=failure.retryable)


async def _result(begun: "Future[Folder]") -> Folder:
    """Awaits the checkpoint's folder. Cancelling this wait does not cancel the folder's creation, which others need."""
    return await asyncio.shield(asyncio.wrap_future(begun))


def _assemble(hosts: Sequence[str], listings: Sequence[Listing]) -> tuple[Listing, list[list[str]]]:
    """Merges the hosts' listings. Returns the checkpoint's files, and for each host the names that it must upload."""
    owners, conflicts = unite(dict(enumerate(listings)))
    if conflicts:
        name, index = conflicts[0]
        other = hosts[owners[name]] if name in owners else "another host"
        raise DistributedError(
            f"The ranks of {other} and {hosts[index]} wrote different bytes under one name in a checkpoint: "
            f"{name_some(sorted({name for name, _ in conflicts}))}. Put the rank in the file's name, or write it on "
            "rank 0 alone."
        )
    if shards := _shards_without_metadata(owners):
        raise DistributedError(
            f"torch.distributed.checkpoint had not finished when the block ended, so the checkpoint does not count: "
            f"there is no .metadata file beside {name_some(shards)}. {UNAWAITED_ADVICE}"
        )
    shares = [[name for name in listing if owners[name] == index] for index, listing in enumerate(listings)]
    return {name: listings[index][name] for name, index in owners.items()}, shares


def _shards_without_metadata(names: Collection[str]) -> list[str]:
    """Returns the ``.distcp`` shards that have no ``.metadata`` beside them, which shows that torch had not finished.

    torch writes the metadata last, and may wait for other ranks before that without changing any file.
    """
    finished = {PurePosixPath(name).parent for name in names if name.endswith(".metadata")}
    return [name for name in names if name.endswith(".distcp") and PurePosixPath(name).parent not in finished]
