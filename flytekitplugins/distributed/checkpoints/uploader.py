"""Uploads a host's checkpoint files. The task process does this, so that an upload survives the crash of a rank."""

import shutil
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..concurrency import in_parallel, on_thread, start_thread
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..storage.files import Storage
from ..storage.listings import list_files, names_in, shards_named_in
from ..storage.retries import Clock, storage_errors
from . import requests as r
from .downloads import LOADED, SAVING, confirm_visible
from .format import Folder

UNAWAITED_ADVICE = "Finish writing before the block ends; wait there for the result of dcp.async_save()."


class Upload:
    """Hashes and uploads the files that a host's ranks have written to ``source`` for one checkpoint."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._before = self._stamps()
        try:
            with storage_errors(f"read the checkpoint's files in {source}"):
                self.files = list_files(source)
                self.shards = shards_named_in(source, *self.files)
        except DistributedError:
            # The read may have failed because a file was changed or deleted meanwhile. If so, that is raised instead.
            self.check_unchanged()
            raise

    def send(
        self, storage: Storage, folder: Folder, names: Collection[str], on_progress: Callable[[], object] = lambda: None
    ) -> None:
        """Uploads the named files to the checkpoint's folder. If ``on_progress`` raises, the upload ends."""

        def send_file(name: str) -> None:
            on_progress()
            storage.upload(self._source / name, f"{folder.files}/{name}", on_progress)

        try:
            with storage_errors(f"store the checkpoint at {folder.uri}"):
                in_parallel(send_file, names)
        except DistributedError:
            self.check_unchanged()
            raise

    def check_unchanged(self) -> None:
        if differing := sorted({name for name, _ in self._before.items() ^ self._stamps().items()}):
            raise DistributedError(
                f"Files changed or appeared while the checkpoint was being stored, so it does not count: "
                f"{name_some(differing)}. {UNAWAITED_ADVICE}"
            )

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
    """Handles host 0's requests to hash and upload the checkpoints that one host's ranks write to ``host_folder``."""

    def __init__(self, storage: Storage, host_folder: Path) -> None:
        self._storage, self._host_folder = storage, host_folder
        # The uploads and the events that cancel them are keyed by the save's number.
        self._uploads: dict[int, Upload] = {}
        self._interrupts: dict[int, threading.Event] = {}
        self._is_closed = False

    async def answer(self, request: r.ToUploader) -> object:
        match request:
            case r.MakeRoom(in_flight):
                _remove({*(self._host_folder / SAVING).glob("*")} - {*map(self._source, in_flight)})
            case r.ListFiles(save):
                self._uploads[save] = upload = await on_thread(partial(Upload, self._source(save)))
                return upload.files, upload.shards
            case r.ConfirmVisible(folder, host):
                await on_thread(partial(confirm_visible, self._storage, folder, folder.origin, host))
            case r.UploadFiles(save, folder, names):
                interrupt = self._interrupts[save] = threading.Event()
                if self._is_closed:
                    raise DistributedError("The job has ended.", retryable=True)
                await on_thread(partial(self._send, self._uploads[save], folder, names, interrupt))
            case r.InterruptUpload(save) if save in self._interrupts:
                self._interrupts[save].set()
            case r.CheckUnchanged(save):
                await on_thread(self._uploads[save].check_unchanged)
            case r.RetireSave(save, keep_for):
                self._retire(save, keep_for)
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

    def _send(self, upload: Upload, folder: Folder, names: Collection[str], interrupt: threading.Event) -> None:
        def pause(seconds: float = 0) -> None:
            if interrupt.wait(seconds):
                raise DistributedError("The upload was given up.")

        upload.send(replace(self._storage, clock=Clock(sleep=pause)), folder, upload.files.keys() & names, pause)

    def _retire(self, save: int, keep_for: Folder | None) -> None:
        self._uploads.pop(save, None)
        self._interrupts.pop(save, None)
        source = self._source(save)
        with suppress(OSError):  # The local files are only a cache, so they are deleted if they cannot be renamed.
            if keep_for:
                source.rename(source.with_name(keep_for.name))
                return
        _remove([source])


def _remove(folders: Collection[Path]) -> None:
    """Deletes folders on background threads, since deleting gigabytes takes a while."""
    for folder in folders:
        start_thread(partial(shutil.rmtree, folder, ignore_errors=True))
