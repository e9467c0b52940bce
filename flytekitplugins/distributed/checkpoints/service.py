"""The checkpoint service, which runs on host 0 and answers all ranks, so that they agree on every checkpoint."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..concurrency import on_thread
from ..config import Distributed, Keep, grace_seconds
from ..diagnosis.faults import name_some
from ..errors import DamagedCheckpoint, DistributedError
from ..log import logger
from ..monitor.history import History
from ..storage.files import Storage
from . import requests as r
from . import retention
from .cadence import Experience, save_interval
from .catalog import Catalog, Entry
from .exports import Exports
from .format import Folder, Origin
from .locations import Locations
from .requests import Query
from .saves import Saves
from .store import Store, StoreThreads


class CheckpointService:
    """Handles the ranks' requests to save, find and export checkpoints. It runs on host 0's event loop.

    ``new_output`` returns an unused folder among the task's outputs, for an export.
    """

    def __init__(
        self,
        config: Distributed,
        locations: Locations,
        storage: Storage,
        origin: Origin,
        history: History,
        new_output: Callable[[], str],
    ) -> None:
        keep, grace = config.keep_checkpoints, grace_seconds(config)
        self._threads = StoreThreads(
            lambda clock: Store(locations, replace(storage, clock=clock), origin, keep, grace, history.warned)
        )
        self._store, self._storage, self._exports = self._threads.store, storage, Exports(storage, new_output)
        self._queries, self._saves = QueryCache(self._store, keep), Saves(self._threads, history, grace)
        self._locations, self._keep, self._origin, self._history = locations, keep, origin, history
        #: The asyncio task that waits until the next save is due. A later request takes its place.
        self._timer: asyncio.Task[Any] | None = None
        self._is_kept_for_next_attempt = bool(
            config.checkpoint_dir or locations.pointer or locations.outlives_a_requeue
        )

    async def answer(self, request: r.ToService, hosts: Callable[[], Sequence[r.Host]]) -> object:
        """Handles one request from a rank, and returns the answer. The call is cancelled if the ranks fail meanwhile.

        ``hosts`` returns the hosts of the ranks that are running.
        """
        match request:
            case r.FindCheckpoints(query, call):
                await self._saves.wait()
                return await self._threads.run(partial(self._queries.resolve, query, call, self._saves.take_failure()))
            case r.FileExists(uri):
                return await self._threads.run(partial(self._store.sees, uri))
            case r.MarkDamaged(uri, file):
                await self._set_aside(Folder.at(uri), file)
            case r.Export(folder):
                return await self._export(folder, hosts())
            case r.BeginSave(step, background, series):
                self._threads.submit(self._queries.forget)
                return await self._saves.begin(step, series, hosts(), background=background)
            case r.SubmitSave(labels, held, background):
                self._threads.submit(self._queries.forget)
                if self._keep.best in labels.metrics:
                    self._queries.doubt_about_best = None
                await self._saves.submit(labels, held, background=background)
            case r.AbandonSave():
                self._saves.abandon()
            case r.AwaitSaves():
                await self._await_saves()
            case r.AwaitDueSave(_, seconds):
                await self._await_due_save(seconds)
        return None

    def restarting(self) -> None:
        """Drops the state that belongs to the failed ranks, before new ranks start."""
        self._store.lease.go_on()
        self._exports.is_pointless.clear()
        self._saves.lose_ranks()
        self._saves.reconsider()
        self._threads.submit(self._queries.forget)

    def stopping(self) -> None:
        """Records in the lease that a stop signal has come, and gives the newest save priority."""
        self._store.lease.stop()
        self._exports.is_pointless.set()
        self._threads.renew_lease()
        self._saves.reconsider()

    async def drain(self, cause: str) -> None:
        """Waits for the uploads that a failed job has left in flight."""
        self._saves.lose_ranks()
        if steps := self._saves.steps_in_flight:
            logger.warning("%s\nThe checkpoint of step %d is still being stored.", cause, steps[-1])
        await self._saves.wait()

    async def drain_host(self, name: str) -> None:
        """Waits for the uploads of a host that is leaving an elastic job."""
        await self._saves.wait_for_host(name)

    async def resume_hint(self, limit: float) -> str:
        """Returns, within ``limit`` seconds, a sentence that names the checkpoint that a retry would resume from."""
        newest, other_inputs = self._store.newest, list[str]()
        try:
            if newest is None:
                # The search gets its own thread, since the store's thread may be blocked by the outage that failed the
                # job.
                newest, other_inputs = await asyncio.wait_for(on_thread(partial(self._search, limit)), limit)
        except Exception as error:
            why = str(error) or "the store did not answer in time"
            return f"It is not known which checkpoint another attempt would resume from: {why:.300}"
        if newest is None:
            return "Another attempt would find no checkpoint of save_checkpoint() or save_state() to resume from."
        if other_inputs:
            return (
                f"Another attempt would be refused the checkpoint of step {newest.step}, whose run differed in "
                f"{name_some(other_inputs)}."
            )
        if not self._is_kept_for_next_attempt:
            return (
                f"The newest checkpoint is that of step {newest.step}, at {newest.uri}. Without checkpoint_dir, "
                "another run would not find it."
            )
        return f"Another attempt would resume from the checkpoint of step {newest.step}."

    def close(self) -> None:
        """Withdraws the job's lease, so that the next attempt does not wait. Call it when the job has ended."""
        self._threads.close()

    async def _await_saves(self) -> None:
        await self._saves.wait()
        if failure := self._saves.take_failure():
            raise failure
        if (doubt := self._queries.doubt_about_best) and not self._store.lease.stopping:
            raise DistributedError(
                f'The task asked for the "best" checkpoint and got none. {doubt} Correct the name. The best by each '
                "of those has been kept."
            )

    async def _await_due_save(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, began = asyncio.current_task(), time.monotonic()
        while True:
            await self._saves.wait()
            interval = seconds or save_interval(Experience.of(self._history.attempts()))
            if (left := began + interval - time.monotonic()) <= 0:
                return
            await asyncio.sleep(left)

    def _search(self, limit: float) -> tuple[Folder | None, list[str]]:
        """Returns the newest checkpoint, and the names of any differing inputs that forbid resuming from it."""
        storage = self._storage.with_timeout(limit / 2)
        roots = self._locations.find_roots(storage)
        found, _ = (catalog := Catalog(storage)).newest((*roots.own, *roots.recovered))
        if found is None:
            return None, []
        return found.folder, self._origin.differences_from(catalog.origin(found.folder.origin))

    async def _export(self, folder: Folder, hosts: Sequence[r.Host]) -> str:
        try:
            return await self._exports.export(folder, hosts)
        except DamagedCheckpoint as damage:
            await self._set_aside(folder, damage.file)
            raise

    async def _set_aside(self, folder: Folder, file: str) -> None:
        self._threads.submit(partial(self._queries.withdraw, folder))
        await self._threads.run(partial(self._store.mark_damaged, folder, file))


class QueryCache:
    """Answers each ``load_checkpoint()`` call when the first rank makes it, and gives later ranks the same answer.

    Ranks identify a call by counting their calls, so they need not wait for each other, and some may never call.
    """

    def __init__(self, store: Store, keep: Keep) -> None:
        self._store, self._keep = store, keep
        self._given: dict[Query, dict[str, list[Entry] | DistributedError]] = {}
        #: The warning that ``Keep(best=...)`` seems misspelt, if that is why the last query for "best" found nothing.
        self.doubt_about_best: str | None = None

    def resolve(self, query: Query, call: str, failure: DistributedError | None = None) -> list[Entry]:
        """Returns the checkpoints for a load call, from the cache if another rank has already made the call.

        ``failure`` is the error of an earlier background save. If the call is new, it raises that error on all ranks.
        """
        given = self._given.setdefault(query, {})
        if call not in given:
            earlier = [answer for answer in given.values() if not isinstance(answer, DistributedError)]
            try:
                given[call] = failure or self._decide(query, earlier[-1] if earlier else None)
            except DistributedError as error:
                given[call] = error
        if isinstance(answer := given[call], DistributedError):
            raise answer
        return answer

    def forget(self) -> None:
        """Clears the cached answers. Call it only where all ranks are in step: around a save, and at a restart."""
        self._given.clear()

    def withdraw(self, folder: Folder) -> None:
        """Drops the cached answers that include a checkpoint which has turned out to be damaged."""
        for given in self._given.values():
            for call, answer in given.copy().items():
                if isinstance(answer, list) and any(each.folder == folder for each in answer):
                    del given[call]

    def _decide(self, query: Query, earlier: list[Entry] | None) -> list[Entry]:
        if query.kind == "latest":
            found = [latest] if (latest := self._store.load(query.series)) else []
        else:
            found = query.choose(entries := self._store.candidates(query), self._keep)
            if query.kind == "best":
                self.doubt_about_best = retention.doubt_about_best(
                    [each for each in entries if query.covers(each.folder)], self._keep
                )
        # Ranks may repeat a load unequally often, and must still get the same checkpoint. So a repeated load ignores a
        # checkpoint that an earlier attempt of this run has committed meanwhile. It does return a new checkpoint of
        # another run, so that a job can poll for another job's checkpoints.
        if earlier is not None:
            new = {each.folder for each in found} - {each.folder for each in earlier}
            if new and all(map(self._store.is_of_this_run, new)):
                return earlier
        for entry in found:
            self._store.refuse_other_inputs(entry.folder)
        return found
