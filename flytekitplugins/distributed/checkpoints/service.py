"""Answers the ranks' checkpoint requests from one place, so that all ranks get the same answer."""

import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import DistributedError
from ..limits import LIMITS
from ..runtime import Service
from .failures import Clock
from .layout import Folder, Origin
from .locations import Locations
from .notices import RENEWAL_SECONDS
from .storage import Storage
from .store import Store


class _Closed(BaseException):
    """Ends a wait or a series of retries when the job is over."""


class Answers:
    """Decides each call of ``load_checkpoint()`` once, in host 0's task process, when the first rank makes it.

    Ranks name a call by counting, so they need not wait for each other, and some may never ask.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._given: dict[str, Folder | DistributedError | None] = {}

    def to(self, call: str) -> Folder | None:
        if call not in self._given:
            try:
                self._given[call] = self._decide()
            except DistributedError as error:
                self._given[call] = error
        if isinstance(answer := self._given[call], DistributedError):
            raise answer
        return answer

    def forget(self) -> None:
        """Drops the remembered answers. Call it when a save begins or ends, and when the ranks restart."""
        self._given.clear()

    def _decide(self) -> Folder | None:
        found = self._store.load()
        earlier = [answer for answer in self._given.values() if not isinstance(answer, DistributedError)]
        # A rank may ask once more than its peers, so a late save of an earlier attempt must not change the answer.
        # Another run's save does change it: a job may poll for the checkpoints that another one writes.
        if earlier and found and found != earlier[-1] and self._store.is_of_this_run(found):
            return earlier[-1]
        return found


class CheckpointService(Service):
    """Answers the ranks' requests in host 0's task process. One thread does the work, another renews the notice."""

    def __init__(
        self, locations: Locations, storage: Storage, origin: Origin, grace: float, warn: Callable[[str], None]
    ) -> None:
        self._closed, self._wake = threading.Event(), threading.Event()
        self._store = Store(locations, replace(storage, clock=Clock(sleep=self._sleep)), origin, grace, warn)
        self._answers = Answers(self._store)
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        # Not an executor, whose threads would hold up the process's exit for as long as the store does not answer.
        self._threads = [
            threading.Thread(target=target, name="checkpoints", daemon=True) for target in (self._work, self._renew)
        ]

    def request(self, request: Mapping[str, Any]) -> Future[Any]:
        if not self._is_started:
            for thread in self._threads:
                thread.start()
        return self._submit(lambda: self._answer(request))

    def restarting(self) -> None:
        self._store.notice.go_on()
        if self._is_started:
            self._submit(self._end_save)

    def stopping(self) -> None:
        if not self._store.notice.stopping:
            self._store.notice.stop()
            self._wake.set()

    def close(self) -> None:
        """Call it when the ranks have gone. The next attempt then has nothing to wait for."""
        if self._is_started and not self._closed.is_set():
            self._closed.set()
            self._wake.set()
            self._queue.put(None)
            self._threads[0].join(LIMITS.store_closing)

    @property
    def _is_started(self) -> bool:
        return self._threads[0].ident is not None

    def _answer(self, request: Mapping[str, Any]) -> Any:
        match request:
            case {"action": "load", "call": call}:
                found = self._answers.to(call)
                return found and found.uri
            case {"action": "begin", "step": step}:
                self._answers.forget()
                return self._store.begin(step).uri
            case {"action": "commit", "uri": uri, "files": files, "held": held}:
                self._answers.forget()
                return self._store.commit(Folder.at(uri), files, held)
            case {"action": "sees", "uri": uri}:
                return self._store.sees(uri)
            case {"action": "abandon"}:
                return self._end_save()
        raise ValueError(f"Unknown checkpoint request {request!r:.200}.")

    def _end_save(self) -> None:
        self._answers.forget()
        self._store.notice.saving = False

    def _submit(self, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._queue.put((call, future))
        return future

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
                self._wake.set()  # A save may have begun or ended.
        with suppress(_Closed):
            self._store.close()

    def _renew(self) -> None:
        with suppress(_Closed):
            while not self._closed.is_set():
                self._store.notice.renew()
                self._wake.wait(RENEWAL_SECONDS)
                self._wake.clear()

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise _Closed
