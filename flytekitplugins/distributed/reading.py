"""``list_checkpoints()`` and ``load_state()``, which read any run's checkpoints in any process and never write."""

import atexit
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

from .checkpoints.catalog import Catalog, State
from .checkpoints.client import Checkpoint, Files
from .checkpoints.copies import Host, PartialCopy, WholeCopies, shared_scratch
from .checkpoints.disk import LOADED
from .checkpoints.downloader import Downloader
from .checkpoints.format import Folder
from .checkpoints.index import look_up
from .checkpoints.requests import Query
from .config import Keep
from .config.distributed import checked_location
from .context import own_checkpoints
from .errors import DamagedCheckpoint, DistributedError
from .frameworks.content import content_hash
from .storage.backend import local_path
from .storage.files import Storage, as_root, is_remote
from .storage.retries import storage_errors


def list_checkpoints(location: "str | os.PathLike[str]") -> list[Checkpoint]:
    """Returns the complete checkpoints in a ``checkpoint_dir``, oldest first. Any process may call it.

    A run that is still saving there may remove a checkpoint at any time, so use each one promptly.

    Args:
        location: A path or a URI. If nothing is there yet, the list is empty.

    Raises:
        DistributedError: If the store cannot be read, or every checkpoint is damaged.

    Example::

        for checkpoint in list_checkpoints("s3://bucket/runs/first"):
            print(checkpoint.step, checkpoint.metrics)
    """
    root, reader = as_root(checked_location("location", location)), _Reader()
    with storage_errors(f"list the checkpoints in {root}", checkpoints=False):
        found = look_up(reader.storage, [root], Query("all"), Keep())
    return [Files(reader, each.folder, secrets.token_hex(8), False).as_checkpoint(each) for each in found]


def load_state(state: Mapping[str, Any], source: object, *, strict: bool = True) -> int | None:
    """Restores, in place, the entries that ``state`` names from a checkpoint of ``save_state()`` or ``steps()``.

    Any process may call it: a plain task, a notebook, or a rank that starts from another run's weights. The objects
    need not have the wrappers or the sharding that they were saved with. The global random generators are left as they
    are. Loading unpickles the files, so use only a source that you trust.

    Args:
        state: The objects to restore, under the names that they were saved with. Only their bytes are downloaded.
        source: A ``Checkpoint``, its ``uri``, or a folder, ``FlyteDirectory`` or ``Dir`` from its ``export()``.
        strict: Pass ``False`` to restore what can be restored, and get a warning that names the rest.

    Returns:
        The checkpoint's step. It is ``None`` only for an export of version 0.1, which does not record it.

    Raises:
        DistributedError: If ``source`` is no such checkpoint or is damaged, or if ``strict`` is true and something
            cannot be restored. The objects are then unchanged.

    Example::

        step = load_state({"model": model}, list_checkpoints("runs/first")[-1])
    """
    folder, reader = Folder.holding(_uri_of(source)), _Reader()
    with reader.reading(), shared_scratch(reader.folder / LOADED / f"source-{content_hash(folder.uri)}") as scratch:
        from .checkpoints.torch_state.state import load_alone

        reader.refuse_unless_checkpoint(folder)
        # Files that are on this host's disk are linked, not copied.
        nearby = None if is_remote(folder.uri) else Path(local_path(folder.files))
        return load_alone(state, PartialCopy(reader.host, folder, scratch, nearby), folder, strict=strict)


class _Reader:
    """Reads a store with Flyte's settings. A rank shares its downloads with the other ranks of its host."""

    def __init__(self) -> None:
        self._rank = rank = own_checkpoints()
        self.storage = rank.storage if rank else _flytes_storage()
        self.folder, self._copies = (rank.folder, rank.copies) if rank else _own_folder(os.getpid())
        self.host: Host = rank.host if rank else Downloader(self.storage, self.folder)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            with self._rank.busy() if self._rank else nullcontext():
                yield
        except DamagedCheckpoint as damage:
            raise DistributedError(
                f"The checkpoint at {damage.uri} is damaged: {damage.file} is missing or has changed since it was "
                "saved. Restore that file, or use another checkpoint."
            ) from None

    def refuse_unless_checkpoint(self, folder: Folder) -> None:
        with storage_errors(f"read the checkpoint at {folder.uri}", checkpoints=False), suppress(NotADirectoryError):
            if folder.is_export:
                if self.storage.size(f"{folder.files}/.metadata") is not None:
                    return
            elif (state := Catalog(self.storage).entry(folder).state) is State.DAMAGED:
                raise DistributedError(f"The checkpoint at {folder.uri} is damaged, as the log explains. Use another.")
            elif state is State.WHOLE:
                return
        raise DistributedError(
            f"There is no complete checkpoint of save_state() or steps() at {folder.uri}. Pass a Checkpoint, its uri, "
            "or the folder from its export(). If that is a checkpoint_dir, its newest is list_checkpoints(FOLDER)[-1]."
        )

    def download(self, files: Files) -> Path:
        with self.reading():
            return self._copies.path(self.host, files.folder, files.call)

    def export(self, folder: Folder) -> str:
        raise DistributedError(
            "export() is for a job's own checkpoints, from its context. To return this one, use its path, as in "
            "FlyteDirectory(str(checkpoint.path))."
        )


def _uri_of(source: object) -> str:
    if isinstance(source, Checkpoint):
        return source.uri
    # Flyte's directories are read where they are stored, since using one as a path would download all of it.
    given = getattr(source, "remote_source", None) or getattr(source, "path", source)
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"source is a Checkpoint, its uri, or a folder from its export(), got {source!r:.80}.")
    return as_root(checked_location("source", given))


def _flytes_storage() -> Storage:
    """Returns a storage with the endpoint and credentials of the Flyte SDK that this process uses, if any."""
    if (flyte := sys.modules.get("flyte")) and (flyte.ctx() or "flytekit" not in sys.modules):
        from .flyte2.private_api import storage_settings
        from .flyte2.storage import storage_with

        return storage_with(storage_settings())
    if flytekit := sys.modules.get("flytekit"):
        from .flyte1.context import storage_of

        return storage_of(flytekit.FlyteContextManager.current_context())
    return Storage()


@cache
def _own_folder(pid: int) -> tuple[Path, WholeCopies]:
    """Returns a folder for the downloads of a process that is no rank. It is removed when that process exits."""
    folder = Path(tempfile.mkdtemp(prefix="distributed-"))
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == pid else None)
    return folder, WholeCopies(folder, 0)
