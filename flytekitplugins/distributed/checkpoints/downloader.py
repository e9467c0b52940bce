"""Reads checkpoints from the store for a host's ranks.

The host's task process does this, so that all its ranks share one budget of requests. It also keeps obstore out of the
ranks. A process that has used obstore cannot use it in a child that it forks, such as a ``DataLoader``'s worker.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from ..concurrency import in_parallel, on_thread
from ..errors import DamagedCheckpoint, DistributedError
from ..limits import LIMITS
from ..storage.files import Storage
from ..storage.listings import Listing
from ..storage.parts import REQUESTS_PER_HOST
from ..storage.retries import Clock, storage_errors
from . import requests as r
from .catalog import Catalog
from .disk import SAVING, explaining_a_full_disk
from .format import Folder

T = TypeVar("T")


class Downloader:
    """Answers the requests of the ranks that share ``host_folder``."""

    def __init__(self, storage: Storage, host_folder: Path) -> None:
        self._storage, self._host_folder = storage, host_folder

    async def answer(self, request: r.ToDownloader) -> object:
        """Answers on a thread. Cancelling the call, as when the rank has died, ends the download."""
        cancelled = threading.Event()
        try:
            return await on_thread(partial(self._serve, self._storage.until(cancelled), request))
        finally:
            cancelled.set()

    def request(self, request: r.Request[T]) -> T:
        """Answers in the calling thread, for a process that has no connection to its host's task process."""
        return cast(T, self._serve(self._storage, cast(r.ToDownloader, request)))

    def _serve(self, storage: Storage, request: r.ToDownloader) -> object:
        folder = request.folder
        with storage_errors(doing := f"download the checkpoint at {folder.uri}"):
            match request:
                case r.IsVisible():
                    return storage.size(folder.manifest) is not None
                case r.ReadManifest():
                    return files_of(storage, folder)
                case r.FetchFiles(_, files, into):
                    with explaining_a_full_disk(
                        doing, Path(into), lambda: sum(each["size"] for each in files.values())
                    ):
                        copy_files(storage, folder, files, Path(into), self._host_folder / SAVING / folder.name)
                case r.FetchSpans(_, name, spans, into, needed):
                    with explaining_a_full_disk(doing, Path(into), lambda: needed):
                        try:
                            storage.copy_spans(f"{folder.files}/{name}", spans, Path(into, name))
                        except FileNotFoundError:
                            raise removed(folder) from None
        return None


def files_of(storage: Storage, folder: Folder) -> Listing:
    if folder.is_export:  # It has no manifest, so only torch's own checksums protect it.
        return {name: {"size": size} for name, size in storage.sizes(folder.files).items()}
    if (manifest := Catalog(storage).manifest(folder)) is None:
        raise removed(folder)
    return manifest.files


def copy_files(storage: Storage, folder: Folder, files: Listing, into: str | Path, cache: Path | None = None) -> None:
    """Copies files of a checkpoint, and verifies their checksums. An intact file in ``cache`` is used instead."""

    def copy(name: str) -> None:
        source, target = f"{folder.files}/{name}", into / name if isinstance(into, Path) else f"{into}/{name}"
        with suppress(OSError):
            if cache and (cache / name).is_file() and storage.with_timeout(0).copy(cache / name, target) == files[name]:
                return
        try:
            # A checksum mismatch may come from the transfer, so the copy is tried twice.
            if not any(storage.copy(source, target).items() >= files[name].items() for _ in range(2)):
                raise changed(folder, name)
        except FileNotFoundError:
            if storage.size(source) is None:
                raise removed(folder) from None
            raise

    in_parallel(copy, largest_first(files), REQUESTS_PER_HOST)


def largest_first(files: Listing) -> list[str]:
    return sorted(files, key=lambda name: -files[name]["size"])


def confirm_visible(
    folder: Folder, host: str, sees: Callable[[], Any], host_0_sees: Callable[[], bool], clock: Clock
) -> None:
    """Waits until this host can see a checkpoint that host 0 has seen, and raises if it never can."""
    deadline = clock.now() + LIMITS.visibility
    with storage_errors(f"read the checkpoint at {folder.uri}"):
        while not sees():
            if not host_0_sees():
                raise removed(folder)
            if clock.now() >= deadline:
                raise DistributedError(
                    f"The hosts have no common store for checkpoints: host 0 sees {folder.uri}, but {host} does not. "
                    "Set checkpoint_dir to a URI or a shared folder that all hosts reach."
                )
            clock.sleep(0.5)


def changed(folder: Folder, name: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"{name} in the checkpoint at {folder.uri} has changed since it was saved, so the checkpoint is set aside as "
        "damaged. The next load gets the one before it.",
        folder.uri,
        name,
    )


def removed(folder: Folder) -> DistributedError:
    return DistributedError(
        f"The checkpoint at {folder.uri} was removed while this job was using it, most likely by another run that "
        "saves there. Try again, and give each run its own checkpoint_dir.",
        retryable=True,
    )
