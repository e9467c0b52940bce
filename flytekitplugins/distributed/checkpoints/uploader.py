"""A host's part in storing a checkpoint. Its task process does it, so that a finished write outlives its rank."""

import shutil
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import DistributedError
from ..runtime import HostService, on_daemon_thread
from .failures import Clock
from .folders import Listing
from .layout import Folder
from .storage import Storage
from .transfers import LOADED, SAVING, Upload, confirm_visible


def remove_local_files(host_folder: Path, *, has_failed: bool) -> None:
    """For a job that has ended. After a success its outputs may refer to a downloaded checkpoint."""
    for name in (SAVING, LOADED) if has_failed else (SAVING,):
        shutil.rmtree(host_folder / name, ignore_errors=True)


class Uploader(HostService):
    """Hashes and uploads what a host's ranks have written, as host 0 asks. A save is known by its number."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        #: Both are by the folder that the ranks have written to. One process may stand for several hosts.
        self._uploads: dict[Path, Upload] = {}
        self._interrupts: dict[Path, threading.Event] = {}
        self._is_closed = False

    async def answer(self, request: Mapping[str, Any], folder: Path) -> Any:
        source = folder / SAVING / str(int(request["save"]))
        match request:
            case {"action": "make room", "spare": spare}:
                return self._remove([each for each in source.parent.glob("*") if each.name not in map(str, spare)])
            case {"action": "list"}:
                return await self._list(source)
            case {"action": "confirm", "uri": uri, "host": host}:
                stored = Folder.at(uri)
                return await on_daemon_thread(lambda: confirm_visible(self._storage, stored, stored.origin, host))
            case {"action": "upload", "uri": uri, "names": names}:
                interrupt = self._interrupts[source] = threading.Event()
                if self._is_closed:
                    raise DistributedError("The job has ended.", retryable=True)
                return await on_daemon_thread(partial(self._send, source, Folder.at(uri), names, interrupt))
            case {"action": "interrupt"}:
                return self._interrupts.get(source, threading.Event()).set()
            case {"action": "check"}:
                return await on_daemon_thread(self._uploads[source].check_unchanged)
            case {"action": "retire", "keep_for": uri}:
                return self._retire(source, uri)
        raise ValueError(f"Unknown request {request!r:.200}.")

    def close(self) -> None:
        """Ends the uploads that a stop signal's grace period, or Ctrl-C, has left unfinished."""
        self._is_closed = True
        for interrupt in self._interrupts.copy().values():
            interrupt.set()

    async def _list(self, source: Path) -> Listing:
        self._uploads[source] = upload = await on_daemon_thread(partial(Upload, source))
        return upload.files

    def _send(self, source: Path, folder: Folder, names: Collection[str], interrupt: threading.Event) -> None:
        def pause(seconds: float = 0) -> None:
            if interrupt.wait(seconds):
                raise DistributedError("The upload was given up.")

        upload = self._uploads[source]
        upload.send(replace(self._storage, clock=Clock(sleep=pause)), folder, upload.files.keys() & names, pause)

    def _retire(self, source: Path, uri: str | None) -> None:
        self._uploads.pop(source, None)
        self._interrupts.pop(source, None)
        with suppress(OSError):  # The files are only a cache from here on.
            if uri:
                source.rename(source.with_name(Folder.at(uri).name))
                return
        self._remove([source])

    def _remove(self, folders: list[Path]) -> None:
        """Removing gigabytes takes a while, which the ranks need not wait for."""
        for folder in folders:
            threading.Thread(target=shutil.rmtree, args=[folder, True], name="checkpoints", daemon=True).start()
