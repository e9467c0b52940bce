"""The saves that a job has in flight: how many there may be, in which order they are uploaded, and their failures."""

import asyncio
import itertools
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
from ..monitor.history import History
from ..storage.listings import Listing, unite
from . import requests as r
from .downloads import removed
from .format import Folder, Labels, Manifest
from .requests import Host
from .store import StoreThreads
from .uploader import UNAWAITED_ADVICE

T = TypeVar("T")

#: One is uploaded and one waits. This bounds what the hosts' disks hold.
_MOST_IN_FLIGHT = 2
#: The save that answers a stop signal must wait neither for those two nor for a third that was waiting for room.
_MOST_DURING_A_STOP = 4


@dataclass(eq=False)
class _Save:
    """One checkpoint on its way from the hosts' disks to the store, as host 0's task process follows it."""

    number: int
    step: int
    hosts: Sequence[Host]
    #: The store makes the folder while the ranks write.
    begun: "Future[Folder]"
    labels: Labels = field(default_factory=Labels)
    #: Where its failure goes: to the ranks that wait for it, to their next call, or, once they have gone, to the log.
    is_awaited: bool = False
    has_ranks: bool = True

    def ask_all(self, request: r.Request[T]) -> Awaitable[list[T]]:
        return asyncio.gather(*(host.ask(request) for host in self.hosts))

    async def tell_all(self, request: r.Request[None]) -> None:
        """Like :meth:`ask_all`, for a request that does not matter on a host that is lost."""
        with suppress(DistributedError):
            await self.ask_all(request)


class Saves:
    """Takes each checkpoint from "written" to "committed", on the event loop of host 0's task process."""

    def __init__(self, threads: StoreThreads, history: History) -> None:
        self._threads, self._store, self._history = threads, threads.store, history
        self._numbers = itertools.count(1)
        #: The save whose files the ranks are writing, and the last one that they have begun.
        self._writing: _Save | None = None
        self._newest: _Save | None = None
        #: The saves that are written, oldest first, with the task that stores each.
        self._in_flight: dict[_Save, asyncio.Task[DistributedError | None]] = {}
        #: Of those, the one that has begun its upload. The others wait for it, also during a stop.
        self._uploading: _Save | None = None
        self._changes = Changes()
        self._failure: DistributedError | None = None
        self._held: Collection[str] = ()
        #: The tags whose latest save has failed.
        self._lost: set[str | None] = set()
        #: How many hosts are leaving an elastic job, and have only their grace period to upload.
        self._departures = 0

    @property
    def steps_in_flight(self) -> list[int]:
        return [save.step for save in self._in_flight]

    async def begin(self, step: int, hosts: Sequence[Host], *, background: bool) -> int:
        """Waits for room on the hosts' disks, and returns the number of the new save."""
        self.abandon()  # A rank may have left the last block by an exception that is no error, such as SystemExit.
        await self._changes.until(self._has_room)
        # During a stop this is the last chance to save, and the earlier failure has been logged.
        if (failure := self.take_failure()) and not self._is_stopping:
            raise failure
        begun = self._threads.submit(partial(self._store.begin, step))
        save = self._writing = self._newest = _Save(next(self._numbers), step, hosts, begun)
        await save.tell_all(r.MakeRoom([each.number for each in self._in_flight]))
        if not background:
            await _result(begun)  # A store that cannot be written fails the save before the ranks write anything.
        return save.number

    async def submit(self, labels: Labels, held: Collection[str], *, background: bool) -> None:
        """All ranks have written their files. From here on the save does not depend on them."""
        save, self._writing, self._held = self._writing, None, held
        assert save
        save.labels, save.is_awaited = labels, not background
        self._lost.discard(labels.tag)
        storing = self._in_flight[save] = asyncio.create_task(self._run(save))
        self.reconsider()
        if save.is_awaited and (failure := await asyncio.shield(storing)):
            raise failure

    def abandon(self) -> None:
        """The ranks will not finish writing."""
        if save := self._writing:
            self._writing = None
            self._give_up(save)

    def lose_ranks(self) -> None:
        """The ranks have failed. Their finished writes are still stored, but new ranks do not answer for them."""
        self.abandon()
        self._failure = None
        for save in self._in_flight:
            save.has_ranks = False

    async def wait(self) -> None:
        await self._changes.until(lambda: not self._in_flight)

    async def wait_for_host(self, name: str) -> None:
        """Waits for the saves that have files on a host which is leaving, and meanwhile takes the newest first."""
        self._departures += 1
        self.reconsider()
        try:
            await self._changes.until(lambda: all(host.name != name for save in self._in_flight for host in save.hosts))
        finally:
            self._departures -= 1
            self.reconsider()

    def take_failure(self) -> DistributedError | None:
        """The failure of a background save that no call has raised yet."""
        failure, self._failure = self._failure, None
        return failure

    def reconsider(self) -> None:
        """Wakes all that wait for room, for their turn or for the end. Call it when a stop begins or ends."""
        self._changes.notify()

    @property
    def _is_stopping(self) -> bool:
        return self._store.lease.stopping

    def _has_room(self) -> bool:
        return len(self._in_flight) < (_MOST_DURING_A_STOP if self._is_stopping else _MOST_IN_FLIGHT)

    def _has_turn(self, save: _Save) -> bool:
        """The oldest goes first, so that it frees its disk. During a stop there may be time for only the newest.

        An upload that is running is never overtaken, since the newer one might not finish either.
        """
        if self._uploading in self._in_flight:
            return False
        saves = list(self._in_flight)
        if self._is_stopping or self._departures:
            # The newest cannot be resumed from without those that it refers to.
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
        # After a restart in place, the ranks read the newest checkpoint from their own host's disk.
        await save.tell_all(r.RetireSave(save.number, keep_for=folder if save is self._newest else None))
        del self._in_flight[save]
        self.reconsider()
        return failure

    async def _store_files(self, save: _Save) -> Folder:
        listings = await save.ask_all(r.ListFiles(save.number))
        files, shares = assemble([host.name for host in save.hosts], listings)
        folder = await _result(save.begun)
        await self._confirm_visible(save, folder)
        await self._upload_in_turn(save, folder, shares)
        await save.ask_all(r.CheckUnchanged(save.number))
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

    async def _upload_in_turn(self, save: _Save, folder: Folder, shares: Sequence[list[str]]) -> None:
        await self._changes.until(lambda: self._has_turn(save))
        self._uploading = save
        failures: list[DistributedError] = []

        async def upload(host: Host, names: list[str]) -> None:
            try:
                await host.ask(r.UploadFiles(save.number, folder, names))
            except DistributedError as error:
                failures.append(DistributedError(f"On {host.name}: {error}", retryable=error.retryable))
                if len(failures) == 1:  # The other hosts' files are of no use now.
                    await save.tell_all(r.InterruptUpload(save.number))

        # Every host has ended its upload before the folder is given up, so that none leaves files behind.
        await asyncio.gather(*map(upload, save.hosts, shares))
        if failures:
            raise failures[0]

    def _give_up(self, save: _Save) -> None:
        def abandon() -> None:
            # The store's thread takes its calls in order, so by now the folder has been made or has failed to be.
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
    """A request that is cancelled must not cancel the store's call, which others wait for too."""
    return await asyncio.shield(asyncio.wrap_future(begun))


def assemble(hosts: Sequence[str], listings: Sequence[Listing]) -> tuple[Listing, list[list[str]]]:
    """Returns the checkpoint's files, and for each host the names that it uploads."""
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
    """torch writes its metadata last, and can wait for its peers before that with no file changing."""
    finished = {PurePosixPath(name).parent for name in names if name.endswith(".metadata")}
    return [name for name in names if name.endswith(".distcp") and PurePosixPath(name).parent not in finished]
