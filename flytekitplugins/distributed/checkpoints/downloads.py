"""Downloads and verifies a checkpoint's files: all of them, only some byte ranges, or as a copy for an export."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO

from ..concurrency import in_parallel
from ..diagnosis.faults import name_some
from ..errors import DamagedCheckpoint, DistributedError
from ..limits import LIMITS
from ..storage.files import Storage
from ..storage.listings import Listing, describe, list_files, locked, names_in, shards_named_in
from ..storage.retries import storage_errors
from .catalog import Catalog
from .format import Folder

#: The names of two local folders on each host: for the checkpoints that its ranks write, and for those that they
#: download. After its upload, the newest checkpoint stays in the first as a cache, under the name it has in the store.
SAVING, LOADED = "saving", "checkpoints"

#: A byte range in a file, as (start, end).
Span = tuple[int, int]

_LONGEST_REQUEST = 4 * 2**20


def confirm_visible(
    storage: Storage, folder: Folder, uri: str, host: str, host_0_sees: Callable[[str], bool] = lambda uri: True
) -> None:
    """Waits until this host can see ``uri``, a checkpoint file that host 0 has seen, and raises if it never can."""
    deadline = storage.clock.now() + LIMITS.visibility
    with storage_errors(f"read the checkpoint at {folder.uri}"):
        while storage.size(uri) is None:
            if not host_0_sees(uri):
                raise removed(folder)
            if storage.clock.now() >= deadline:
                raise DistributedError(
                    f"The hosts have no common store for checkpoints: host 0 sees {folder.uri}, but {host} does not. "
                    "Set checkpoint_dir to a URI or a shared folder that all hosts reach."
                )
            storage.clock.sleep(0.5)


class Downloads:
    """Downloads whole checkpoints into a cache that all ranks of a host share.

    All ranks get the same copy for the same call of ``load_checkpoint()``. A later call reuses that copy only if its
    files are unchanged. A copy lasts until the ranks restart and download a checkpoint again.

    A copy has the same name on every host, so that a library can send rank 0's path to all ranks.
    """

    def __init__(self, storage: Storage, host_folder: Path, restart: int) -> None:
        self._storage, self._cache, self._saved = storage, host_folder / LOADED, host_folder / SAVING
        self._copies, self._links = self._cache / "copies", self._cache / f"restart-{restart}"

    def path(self, folder: Folder, call: str) -> Path:
        link = self._links / call
        with storage_errors(f"download the checkpoint at {folder.uri}"), locked(self._copies):
            if not link.exists():
                self._links.mkdir(exist_ok=True)
                self._copies.mkdir(exist_ok=True)
                link.unlink(missing_ok=True)  # The link dangles if the user has deleted the downloaded copy.
                link.symlink_to(self._checked_copy(folder))
            return link.readlink()

    def _checked_copy(self, folder: Folder) -> Path:
        files, prefix = files_of(self._storage, folder), f"{folder.name}."
        copies = sorted(self._copies.iterdir())
        intact = (each for each in copies if each.name.startswith(prefix) and _has_only(each, files))
        copy = next(intact, None)
        in_use = {copy, *(link.readlink() for link in self._links.iterdir())}
        old_links = [each for each in self._cache.glob("restart-*") if each != self._links]
        for old in (*old_links, *(each for each in copies if each not in in_use)):
            shutil.rmtree(old, ignore_errors=True)
        if copy is None:
            copy = next(each for number in count(1) if not (each := self._copies / f"{prefix}{number}").exists())
            copy.mkdir()
            in_parallel(lambda name: fetch(self._storage, folder, name, files, copy, self._saved), files)
        if absent := sorted(set(shards_named_in(copy, *files)) - files.keys()):
            raise DamagedCheckpoint(
                f"The checkpoint at {folder.uri} was stored without {name_some(absent)}, which its .metadata names, so "
                "it is set aside as damaged. The next load gets the one before it.",
                folder.uri,
                absent[0],
            )
        return copy


def files_of(storage: Storage, folder: Folder) -> Listing:
    if (manifest := Catalog(storage).manifest(folder)) is None:
        raise removed(folder)
    return manifest.files


def fetch(storage: Storage, folder: Folder, name: str, files: Listing, into: Path, saved: Path | None) -> None:
    """Downloads one checkpoint file and verifies its checksum. An intact local copy in ``saved`` is used instead."""
    (into / name).parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        if saved and describe(shutil.copyfile(saved / folder.name / name, into / name)) == files[name]:
            return
    for _ in range(2):  # A checksum mismatch may come from the transfer, so the download is tried twice.
        try:
            storage.download(f"{folder.files}/{name}", into / name)
        except FileNotFoundError:
            raise removed(folder) from None
        if describe(into / name) == files[name]:
            return
    raise changed(folder, name)


def changed(folder: Folder, name: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"{name} in the checkpoint at {folder.uri} has changed since it was saved, so the checkpoint is set aside as "
        "damaged. The next load gets the one before it.",
        folder.uri,
        name,
    )


def _has_only(copy: Path, files: Listing) -> bool:
    return names_in(copy) == sorted(files) and list_files(copy) == files


def removed(folder: Folder) -> DistributedError:
    return DistributedError(
        f"The checkpoint at {folder.uri} was removed while this job was using it, most likely by another run that "
        "saves there. Try again, and give each run its own checkpoint_dir.",
        retryable=True,
    )


class PartialCopy:
    """Downloads only the files and byte ranges of a checkpoint that a rank needs, into ``path``.

    Bytes that the host still has in ``saved``, or that another of its ranks has fetched, are not downloaded again.
    """

    def __init__(self, storage: Storage, folder: Folder, path: Path, saved: Path) -> None:
        self._storage, self._folder, self._saved, self.path = storage, folder, saved, path
        self._doing = f"download the checkpoint at {folder.uri}"
        with storage_errors(self._doing):
            self.files = files_of(storage, folder)

    def whole(self, name: str) -> Path:
        with storage_errors(self._doing), locked(self.path / name):
            if not (self.path / name).exists():
                fetch(self._storage, self._folder, name, self.files, self.path / "incoming", self._saved)
                (self.path / "incoming" / name).rename(self.path / name)
        return self.path / name

    def parts(self, spans: Mapping[str, Sequence[Span]], is_intact: Callable[[bytes], bool]) -> None:
        """Downloads byte ranges of the checkpoint's files.

        The manifest's checksums cover only whole files, so ``is_intact`` has to verify each range by its own content.
        """
        if unknown := spans.keys() - self.files.keys():
            raise changed(self._folder, min(unknown))
        with storage_errors(self._doing):
            in_parallel(lambda name: self._fill(name, sorted(set(spans[name])), is_intact), spans)

    def _fill(self, name: str, spans: list[Span], is_intact: Callable[[bytes], bool]) -> None:
        file = self.path / name

        def lacking(among: Iterable[Span]) -> list[Span]:
            with file.open("rb") as content:
                return [span for span in among if not is_intact(_read(content, span))]

        with locked(file):
            with suppress(OSError):
                os.link(self._saved / self._folder.name / name, file)
            file.touch()
        spans = lacking(spans)
        with locked(file):
            for _ in range(2):  # A corrupt range may come from the transfer, so the download is tried twice.
                if not (spans := lacking(spans)):
                    return
                in_parallel(partial(self._download, name), list(_requests(spans)))
            if lacking(spans):
                raise changed(self._folder, name)

    def _download(self, name: str, span: Span) -> None:
        try:
            data = self._storage.read_part(f"{self._folder.files}/{name}", *span)
        except FileNotFoundError:
            raise removed(self._folder) from None
        with (self.path / name).open("r+b") as output:
            output.seek(span[0])
            output.write(data)


def _read(content: BinaryIO, span: Span) -> bytes:
    content.seek(span[0])
    return content.read(span[1] - span[0])


def _requests(spans: Sequence[Span]) -> Iterator[Span]:
    """Yields the byte ranges to request: joins adjacent spans, and splits long ones for parallel download."""
    joined: list[list[int]] = []
    for start, end in spans:
        if joined and joined[-1][1] >= start:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    for start, end in joined:
        yield from ((each, min(each + _LONGEST_REQUEST, end)) for each in range(start, end, _LONGEST_REQUEST))


def export(storage: Storage, folder: Folder, destination: str, is_wanted: Callable[[], bool]) -> str:
    """Copies a checkpoint's files to ``destination``, and returns ``destination``.

    If ``is_wanted`` turns false meanwhile, the copy stops and the URI of the checkpoint's own files is returned.
    """
    with storage_errors(f"export the checkpoint at {folder.uri} to {destination}", checkpoints=False):
        files, is_one_store = files_of(storage, folder), storage.is_one_store(folder.uri, destination)

        def copy(name: str) -> bool:
            if not is_wanted():
                return False
            # A copy to a local folder passes through this host anyway, so its checksums are verified.
            if "://" not in destination:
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
