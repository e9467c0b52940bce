"""Uploads a host's checkpoint files. The task process does this, so that an upload survives the crash of a rank."""

import shutil
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..concurrency import in_parallel, on_thread
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..storage.files import Storage
from ..storage.listings import Listing, describe, names_in, shards_named_in
from ..storage.parts import REQUESTS_PER_HOST
from ..storage.retries import storage_errors
from . import requests as r
from .disk import LOADED, SAVING, partial_copies
from .downloader import confirm_visible, copy_files, largest_first
from .exports import confirm_exported, export_errors
from .format import Folder

T = TypeVar("T")

UNAWAITED_ADVICE = "Finish writing before the block ends; wait there for the result of dcp.async_save()."


class Upload:
    """Uploads the files that a host's ranks have written to ``source`` for one checkpoint."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._before = self._stamps()
        #: The size of each file.
        self.files: Listing = {name: {"size": stamp[0] if stamp else 0} for name, stamp in self._before.items()}
        self.shards = self._reading(
            f"read the checkpoint's files in {source}", lambda: shards_named_in(source, *self.files)
        )

    def send(self, storage: Storage, folder: Folder, names: Collection[str]) -> Listing:
        """Uploads the named files to the checkpoint's folder, and returns the sizes and checksums of all files.

        Another host uploads the files that are not named. They are hashed, so that host 0 can compare the two.
        """

        def send_file(name: str) -> dict[str, Any]:
            file = self._source / name
            return storage.copy(file, f"{folder.files}/{name}") if name in names else describe(file)

        order = largest_first(self.files)
        send_all = partial(in_parallel, send_file, order, REQUESTS_PER_HOST)
        found = dict(zip(order, self._reading(f"store the checkpoint at {folder.uri}", send_all), strict=True))
        return {name: found[name] for name in self.files}

    def check_unchanged(self) -> None:
        if differing := sorted({name for name, _ in self._before.items() ^ self._stamps().items()}):
            raise DistributedError(
                f"Files changed or appeared while the checkpoint was being stored, so it does not count: "
                f"{name_some(differing)}. {UNAWAITED_ADVICE}"
            )

    def _reading(self, doing: str, read: Callable[[], T]) -> T:
        try:
            with storage_errors(doing):
                return read()
        except DistributedError:
            # The read may have failed because a file was changed or deleted meanwhile. If so, that is raised instead.
            self.check_unchanged()
            raise

    def _stamps(self) -> dict[str, tuple[int, int] | None]:
        with storage_errors(f"read the checkpoint's files in {self._source}"):
            return {name: _stamp(self._source / name) for name in names_in(self._source)}


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


class Uploader:
    """Handles host 0's requests to store the checkpoints that one host's ranks write to ``host_folder``."""

    def __init__(self, storage: Storage, host_folder: Path) -> None:
        self._storage, self._host_folder = storage, host_folder
        self._uploads: dict[int, Upload] = {}
        #: The events that end the running transfers, by the save's number or by the folder that is being exported.
        self._interrupts: dict[int | Folder, threading.Event] = {}
        self._is_closed = False

    async def answer(self, request: r.ToUploader) -> object:
        match request:
            case r.MakeRoom(in_flight):
                old = {*(self._host_folder / SAVING).glob("*")} - {*map(self._source, in_flight)}
                await on_thread(partial(_remove, [*old, *partial_copies(self._host_folder)]))
            case r.ListFiles(save):
                self._uploads[save] = upload = await on_thread(partial(Upload, self._source(save)))
                return upload.files, upload.shards
            case r.ConfirmVisible(folder, host):
                sees = partial(self._storage.size, folder.origin)
                await on_thread(partial(confirm_visible, folder, host, sees, lambda: True, self._storage.clock))
            case r.UploadFiles(save, folder, names):
                return await self._transfer(save, lambda storage: self._uploads[save].send(storage, folder, {*names}))
            case r.ExportFiles(folder):
                await self._transfer(folder, partial(_export, request))
            case r.InterruptUpload(key) | r.InterruptExport(key) if key in self._interrupts:
                self._interrupts[key].set()
            case r.CheckUnchanged(save):
                await on_thread(self._uploads[save].check_unchanged)
            case r.RetireSave(save, keep_for):
                self._uploads.pop(save, None)
                self._interrupts.pop(save, None)
                await on_thread(partial(self._retire, save, keep_for))
        return None

    def close(self) -> None:
        """Cancels the uploads that are still running, as after Ctrl-C or at the end of the grace period."""
        self._is_closed = True
        for interrupt in self._interrupts.copy().values():
            interrupt.set()

    def remove_local_files(self, *, has_failed: bool) -> None:
        """Deletes the host's local checkpoint files.

        If the job has succeeded, downloaded checkpoints are kept, since the task's outputs may point to them.
        """
        for name in (SAVING, LOADED) if has_failed else (SAVING,):
            shutil.rmtree(self._host_folder / name, ignore_errors=True)

    def _source(self, save: int) -> Path:
        return self._host_folder / SAVING / str(save)

    async def _transfer(self, key: int | Folder, transfer: Callable[[Storage], T]) -> T:
        interrupt = self._interrupts[key] = threading.Event()
        if self._is_closed:
            raise DistributedError("The job has ended.", retryable=True)
        return await on_thread(partial(transfer, self._storage.until(interrupt)))

    def _retire(self, save: int, keep_for: Folder | None) -> None:
        source = self._source(save)
        with suppress(OSError):  # The local files are only a cache, so they are deleted if they cannot be renamed.
            if keep_for:
                source.rename(source.with_name(keep_for.name))
                return
        _remove([source])


def _remove(folders: Collection[Path]) -> None:
    in_parallel(partial(shutil.rmtree, ignore_errors=True), folders)


def _export(request: r.ExportFiles, storage: Storage) -> None:
    with export_errors(request.folder, request.destination):
        copy_files(storage, request.folder, request.files, request.destination)
        confirm_exported(storage, request.files, request.destination)
