"""Lists the checkpoints in a store, and finds out which of them are complete. This module never writes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from ..concurrency import in_parallel
from ..config import Keep
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..log import logger
from ..storage.files import Storage
from ..storage.listings import Listing
from .format import (
    Folder,
    Labels,
    Manifest,
    Origin,
    Writer,
    decode_manifest,
    decode_origin,
    folders_among,
    writers_among,
)

#: How often to search for the newest checkpoint, if another job keeps adding and deleting checkpoints meanwhile.
_MOST_SEARCHES = 3


class State(Enum):
    """Whether a checkpoint's folder is complete, empty, damaged or unfinished."""

    WHOLE = auto()
    #: The checkpoint was committed with no files. The user may mean it as the marker of a step.
    EMPTY = auto()
    #: The checkpoint's manifest is unreadable, does not match the files, or marks a file as corrupt.
    DAMAGED = auto()
    #: The folder has no manifest: the checkpoint is still being uploaded, or its save or deletion was interrupted.
    UNFINISHED = auto()


@dataclass(frozen=True)
class Entry:
    """A checkpoint's folder, with its state and the details from its manifest."""

    folder: Folder
    state: State
    labels: Labels = field(default_factory=Labels)
    #: The total size of the checkpoint's files, in bytes.
    size: int = 0
    #: The retention rule under which the checkpoint was saved, if known.
    keep: Keep | None = None

    @property
    def counts(self) -> bool:
        """Whether the checkpoint can be resumed from: it is committed and not damaged."""
        return self.state in (State.WHOLE, State.EMPTY)


@dataclass(frozen=True)
class Contents:
    """The checkpoint folders and the leases that one listing of the store has found."""

    #: The checkpoint folders, finished or not, newest first.
    folders: list[Folder]
    #: The jobs that have a lease file beside the checkpoints.
    writers: list[Writer]


class Catalog:
    """Reads the checkpoints in a store. A failed read raises, and is never mistaken for a damaged checkpoint."""

    def __init__(self, storage: Storage, damaged: Mapping[Folder, str] | None = None) -> None:
        """``damaged`` maps checkpoints to the corrupt files that this job found, in case it cannot mark the store."""
        self._storage, self._damaged = storage, {} if damaged is None else damaged

    def contents(self, roots: Sequence[str]) -> Contents:
        """Lists the checkpoint folders and leases in ``roots``. The roots are given, and listed, newest first."""
        listed = list(zip(roots, in_parallel(self._storage.names, roots), strict=True))
        return Contents(
            [folder for root, names in listed for folder in folders_among(root, names)],
            [writer for root, names in listed for writer in writers_among(root, names)],
        )

    def newest(
        self, roots: Sequence[str], is_wanted: Callable[[Folder], bool] = lambda folder: True
    ) -> tuple[Entry | None, list[Folder]]:
        """Returns the newest complete checkpoint that is wanted, or ``None``, and all the folders that were listed."""
        folders = self.contents(roots).folders
        for _ in range(_MOST_SEARCHES):
            found, read, searched = None, [], folders
            for folder in filter(is_wanted, searched):
                read.append(entry := self.entry(folder))
                if entry.counts:
                    found = entry
                    break
            if (found and len(read) == 1) or not searched or (folders := self.contents(roots).folders) == searched:
                break
        refuse_if_only_damaged(read)
        return found, searched

    def entry(self, folder: Folder) -> Entry:
        try:
            if (manifest := self.manifest(folder)) is None:
                return Entry(folder, State.UNFINISHED)
        except _DamagedManifest as damage:
            return _damaged(folder, str(damage))
        if file := manifest.damaged or self._damaged.get(folder):
            return _damaged(folder, f"{file} has changed since it was saved, or was never stored", manifest.labels)
        if absent := self.absent(folder, manifest.files):
            return _damaged(folder, f"it lacks all or part of {name_some(absent)}", manifest.labels)
        size = sum(file["size"] for file in manifest.files.values())
        return Entry(folder, State.WHOLE if manifest.files else State.EMPTY, manifest.labels, size, manifest.keep)

    def manifest(self, folder: Folder) -> Manifest | None:
        data = self._storage.read(folder.manifest)
        try:
            return None if data is None else decode_manifest(folder.manifest, data)
        except ValueError as error:
            raise _DamagedManifest(error) from error

    def absent(self, folder: Folder, files: Listing) -> list[str]:
        return self._storage.absent(folder.files, {name: file["size"] for name, file in files.items()})

    def origin(self, uri: str) -> Origin | None:
        """Returns the ``Origin`` in a checkpoint's origin.json or a job's lease, or ``None`` if it has no valid one."""
        if data := self._storage.read(uri):
            with suppress(ValueError):
                return decode_origin(uri, data)
        return None


class _DamagedManifest(Exception):
    """A checkpoint's manifest could be read, but its content is not valid."""


def _damaged(folder: Folder, why: str, labels: Labels | None = None) -> Entry:
    logger.warning("Setting aside the damaged checkpoint at %s: %s. It stays until you remove it.", folder.uri, why)
    return Entry(folder, State.DAMAGED, labels or Labels())


def refuse_if_only_damaged(entries: Sequence[Entry]) -> None:
    damaged = [entry.folder.uri for entry in entries if entry.state is State.DAMAGED]
    if damaged and not any(entry.counts for entry in entries):
        raise DistributedError(
            f"Every checkpoint is damaged, and training would start afresh: {name_some(damaged, 4)}. Restore "
            "those folders with their manifests, or, to start afresh, remove them or set another checkpoint_dir."
        )
