"""A host's part in storing a checkpoint. Its task process does it, so that a finished write outlives its rank."""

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
from ..storage.listings import list_files, names_in
from ..storage.retries import Clock, storage_errors
from . import requests as r
from .downloads import LOADED, SAVING, confirm_visible
from .format import Folder

UNAWAITED_ADVICE = "Finish writing before the block ends; wait there for the result of dcp.async_save()."


class Upload:
    """The files that a host's ranks have written to ``source``, as its task process found them at the block's end."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._before = self._stamps()
        try:
            with storage_errors(f"read the checkpoint's files in {source}"):
                self.files = list_files(source)
        except DistributedError:
            self.check_unchanged()  # A file that has vanished explains the failure.
            raise

    def send(
        self, storage: Storage, folder: Folder, names: Collection[str], on_progress: Callable[[], object] = lambda: None
    ) -> None:
        """If ``on_progress`` raises, the upload ends."""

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
    """Hashes and uploads what one host's ranks have written to ``host_folder``, as the service on host 0 asks."""

    def __init__(self, storage: Storage, host_folder: Path) -> None:
        self._storage, self._host_folder = storage, host_folder
        # Both are by the number of the save.
        self._uploads: dict[int, Upload] = {}
        self._interrupts: dict[int, threading.Event] = {}
        self._is_closed = False

    async def answer(self, request: r.ToUploader) -> object:
        match request:
            case r.MakeRoom(in_flight):
                _remove({*(self._host_folder / SAVING).glob("*")} - {*map(self._source, in_flight)})
            case r.ListFiles(save):
                self._uploads[save] = upload = await on_thread(partial(Upload, self._source(save)))
                return upload.files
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
        """Ends the uploads that a stop signal's grace period, or Ctrl-C, has left unfinished."""
        self._is_closed = True
        for interrupt in self._interrupts.copy().values():
            interrupt.set()

    def remove_local_files(self, *, has_failed: bool) -> None:
        """Downloaded checkpoints stay after a success, because the task's outputs may refer to them."""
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
        with suppress(OSError):  # The files are only a cache from here on.
            if keep_for:
                source.rename(source.with_name(keep_for.name))
                return
        _remove([source])


def _remove(folders: Collection[Path]) -> None:
    """Removes the folders in the background, since gigabytes take a while."""
    for folder in folders:
        start_thread(partial(shutil.rmtree, folder, ignore_errors=True))
