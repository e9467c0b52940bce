"""Reading a checkpoint location: what is in it, and which of its checkpoints count. It never writes."""

from collections.abc import Mapping, Sequence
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

#: A search is repeated when another job has saved and removed checkpoints during it.
_MOST_SEARCHES = 3


class State(Enum):
    """What a read of a checkpoint's folder has shown about it."""

    WHOLE = auto()
    #: Finished, with no files. It may be meant as the marker of a step.
    EMPTY = auto()
    #: It has a manifest, but that is unreadable, does not match the files, or says that a file's bytes are wrong.
    DAMAGED = auto()
    #: It has no manifest: it is being stored, or its save or its removal was cut short.
    UNFINISHED = auto()


@dataclass(frozen=True)
class Entry:
    """A checkpoint's folder and what a read has shown about it, in whichever process has read it."""

    folder: Folder
    state: State
    labels: Labels = field(default_factory=Labels)
    #: Of all its files, in bytes.
    size: int = 0
    #: The rule under which it was saved, if that is known.
    keep: Keep | None = None

    @property
    def counts(self) -> bool:
        return self.state in (State.WHOLE, State.EMPTY)


@dataclass(frozen=True)
class Contents:
    """One listing of a checkpoint location, in whichever process has read it."""

    #: Newest first.
    folders: list[Folder]
    #: The jobs that have a lease there.
    writers: list[Writer]


class Catalog:
    """Reads what a location holds, in any process. A failure of the store is raised, and never taken for damage."""

    def __init__(self, storage: Storage, damaged: Mapping[Folder, str] | None = None) -> None:
        """``damaged`` has the files that this job has found to be wrong, where it may have no right to mark them."""
        self._storage, self._damaged = storage, {} if damaged is None else damaged

    def contents(self, roots: Sequence[str]) -> Contents:
        """``roots`` are newest first, and every checkpoint of a newer root outranks those of an older one."""
        listed = list(zip(roots, in_parallel(self._storage.names, roots), strict=True))
        return Contents(
            [folder for root, names in listed for folder in folders_among(root, names)],
            [writer for root, names in listed for writer in writers_among(root, names)],
        )

    def newest(self, roots: Sequence[str]) -> tuple[Entry | None, list[Folder]]:
        """Returns the newest checkpoint that counts, and all the folders that were seen."""
        folders = self.contents(roots).folders
        for _ in range(_MOST_SEARCHES):
            found, read, searched = None, [], folders
            for folder in searched:
                read.append(entry := self.entry(folder))
                if entry.counts:
                    found = entry
                    break
            if (found and len(read) == 1) or not searched or (folders := self.contents(roots).folders) == searched:
                break
        _refuse_if_only_damaged(read)
        return found, searched

    def finished(self, folders: Sequence[Folder]) -> list[Entry]:
        """Returns those of the folders that count or are damaged, in their order."""
        _refuse_if_only_damaged(entries := in_parallel(self.entry, folders))
        return [entry for entry in entries if entry.state is not State.UNFINISHED]

    def entry(self, folder: Folder) -> Entry:
        try:
            if (manifest := self.manifest(folder)) is None:
                return Entry(folder, State.UNFINISHED)
        except DamagedManifest as damage:
            return _damaged(folder, str(damage))
        if file := manifest.damaged or self._damaged.get(folder):
            return _damaged(folder, f"{file} has changed since it was saved", manifest.labels)
        if absent := self.absent(folder, manifest.files):
            return _damaged(folder, f"it lacks all or part of {name_some(absent)}", manifest.labels)
        size = sum(file["size"] for file in manifest.files.values())
        return Entry(folder, State.WHOLE if manifest.files else State.EMPTY, manifest.labels, size, manifest.keep)

    def manifest(self, folder: Folder) -> Manifest | None:
        data = self._storage.read(folder.manifest)
        try:
            return None if data is None else decode_manifest(folder.manifest, data)
        except ValueError as error:
            raise DamagedManifest(error) from error

    def absent(self, folder: Folder, files: Listing) -> list[str]:
        return self._storage.absent(folder.files, {name: file["size"] for name, file in files.items()})

    def origin(self, uri: str) -> Origin | None:
        """Reads a folder's origin or a writer's lease. Checkpoints count without one."""
        if data := self._storage.read(uri):
            with suppress(ValueError):
                return decode_origin(uri, data)
        return None


class DamagedManifest(Exception):
    """A manifest could be read, but its content is not valid."""


def _damaged(folder: Folder, why: str, labels: Labels | None = None) -> Entry:
    logger.warning("Setting aside the damaged checkpoint at %s: %s. It stays until you remove it.", folder.uri, why)
    return Entry(folder, State.DAMAGED, labels or Labels())


def _refuse_if_only_damaged(entries: Sequence[Entry]) -> None:
    damaged = [entry.folder.uri for entry in entries if entry.state is State.DAMAGED]
    if damaged and not any(entry.counts for entry in entries):
        raise DistributedError(
            f"Every checkpoint is damaged, and training would start afresh: {name_some(damaged, 4)}. Restore "
            "those folders with their manifests, or, to start afresh, remove them or set another checkpoint_dir."
        )
