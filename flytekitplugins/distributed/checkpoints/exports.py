"""Copies checkpoints to the task's outputs. Every host copies a share, so an export takes about as long as a save.

The stores' own copy is not used. It verifies no checksum, S3 limits it to 5 GB, and Azure's returns before it is done.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial

from ..concurrency import on_thread
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..storage.files import Storage, is_remote
from ..storage.listings import Listing
from ..storage.retries import storage_errors
from . import requests as r
from .downloader import files_of, largest_first
from .format import Folder


class Exports:
    """Makes one copy of each exported checkpoint. It runs on host 0's event loop."""

    def __init__(self, storage: Storage, new_output: Callable[[], str]) -> None:
        self._storage, self._new_output = storage, new_output
        #: The asyncio task that copies each checkpoint, by the checkpoint's URI.
        self._copies: dict[str, asyncio.Task[str]] = {}
        #: Set while the job is stopping. The task's result is then discarded, so its outputs need no copy.
        self.is_pointless = asyncio.Event()

    async def export(self, folder: Folder, hosts: Sequence[r.Host]) -> str:
        """Returns the URI of the copy, or after a stop signal that of the checkpoint's own files."""
        if self.is_pointless.is_set():
            return folder.files
        copy = self._copies.get(folder.uri)
        if copy is None or (copy.done() and (copy.exception() or copy.result() == folder.files)):
            copy = self._copies[folder.uri] = asyncio.create_task(self._copy_until_a_stop(folder, hosts))
        return await asyncio.shield(copy)

    async def _copy_until_a_stop(self, folder: Folder, hosts: Sequence[r.Host]) -> str:
        copying, stop = asyncio.create_task(self._copy(folder, hosts)), asyncio.create_task(self.is_pointless.wait())
        try:
            await asyncio.wait([copying, stop], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stop.cancel()
            is_given_up = copying.cancel()
        if is_given_up or copying.exception():
            with suppress(DistributedError):
                await asyncio.gather(*(host.ask(r.InterruptExport(folder)) for host in hosts))
        return folder.files if is_given_up else copying.result()

    async def _copy(self, folder: Folder, hosts: Sequence[r.Host]) -> str:
        destination = self._new_output()
        with export_errors(folder, destination):
            files = await on_thread(partial(files_of, self._storage, folder))
            # The other hosts may not see a destination on a file system.
            shares = _share_out(files, len(hosts) if is_remote(destination) else 1)
            requests = (r.ExportFiles(folder, share, destination) for share in shares)
            await asyncio.gather(*map(r.Host.ask, hosts, requests))
        return destination


def export_errors(folder: Folder, destination: str) -> AbstractContextManager[None]:
    return storage_errors(f"export the checkpoint at {folder.uri} to {destination}", checkpoints=False)


def confirm_exported(storage: Storage, files: Listing, destination: str) -> None:
    storage.make_folder(destination)
    if absent := storage.absent(destination, {name: file["size"] for name, file in files.items()}):
        raise DistributedError(
            f"The copy of the checkpoint in {destination} lacks {name_some(absent)}. Another attempt may succeed.",
            retryable=True,
        )


def _share_out(files: Listing, hosts: int) -> list[Listing]:
    shares: list[Listing] = [{} for _ in range(hosts)]
    loads = [0] * hosts
    for name in largest_first(files):
        least = loads.index(min(loads))
        shares[least][name] = files[name]
        loads[least] += files[name]["size"]
    return shares
