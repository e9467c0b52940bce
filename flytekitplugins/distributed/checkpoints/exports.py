"""Copying a checkpoint to where a task's outputs are kept, since the store removes its own in time."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from ..concurrency import in_parallel
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from .failures import explained
from .layout import Folder
from .storage import Storage
from .transfers import fetch, files_of, removed


def export(storage: Storage, folder: Folder, destination: str, is_wanted: Callable[[], bool]) -> str:
    """Returns ``destination``, or the checkpoint's own files if the copy stops being wanted."""
    with explained(f"export the checkpoint at {folder.uri} to {destination}", checkpoints=False):
        files, is_one_store = files_of(storage, folder), storage.is_one_store(folder.uri, destination)

        def copy(name: str) -> bool:
            if not is_wanted():
                return False
            if "://" not in destination:  # The bytes pass through this host in any case, so they are checked.
                fetch(storage, folder, name, files, Path(destination), None)
                return True
            if is_one_store:
                try:
                    storage.copy(f"{folder.files}/{name}", f"{destination}/{name}")
                    return True
                except FileNotFoundError:
                    if storage.size(folder.manifest) is None:
                        raise removed(folder) from None
                    raise
            with tempfile.TemporaryDirectory() as scratch:
                fetch(storage, folder, name, files, Path(scratch), None)
                storage.upload(Path(scratch, name), f"{destination}/{name}")
            return True

        if not all(in_parallel(copy, files)):
            return folder.files
        if not files:
            storage.make_folder(destination)
        if absent := storage.absent(destination, {name: file["size"] for name, file in files.items()}):
            raise DistributedError(
                f"The copy of the checkpoint in {destination} lacks {name_some(absent)}. Another attempt may succeed.",
                retryable=True,
            )
    return destination
