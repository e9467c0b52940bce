"""Keeps the local copies of checkpoints that a host's ranks share: whole ones, and ones with only some byte ranges."""

import fcntl
import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PosixPath
from typing import Any, BinaryIO, Protocol, TypeVar

from ..concurrency import in_parallel
from ..diagnosis.faults import name_some
from ..errors import DamagedCheckpoint
from ..storage.listings import Listing, list_files, locked, names_in, shards_named_in
from ..storage.parts import Span
from ..storage.retries import storage_errors
from . import requests as r
from .disk import LOADED, bytes_on_disk
from .downloader import changed
from .format import Folder

T = TypeVar("T")

#: How many of the whole copies that a rank has last asked for stay on the disk, although it no longer has their paths.
_RECENT_COPIES = 2
#: Other copies stay too while they are this small and few, since a program may have kept a path as a string.
_SPARE_BYTES, _SPARE_COPIES = 4 * 2**30, 64
#: A file's byte ranges are downloaded and checked in stretches of this length, so that the checks overlap the download.
_STRETCH = 2**28


class Host(Protocol):
    """Passes a request to the host's ``Downloader``."""

    def request(self, request: r.Request[T]) -> T: ...


class _Claim:
    """Keeps a copy on the disk while this object lives. It is a shared lock, which ends with the process too."""

    def __init__(self, file: Path, kind: int = fcntl.LOCK_SH | fcntl.LOCK_NB) -> None:
        descriptor = os.open(file, os.O_RDWR | os.O_CREAT)
        weakref.finalize(self, os.close, descriptor).atexit = False
        fcntl.flock(descriptor, kind)


class CheckpointPath(PosixPath):
    """A path in a downloaded checkpoint. The download stays while this path exists, or one that was joined to it."""

    claim: _Claim | None = None

    def __truediv__(self, name: Any) -> "CheckpointPath":
        return self.joinpath(name)

    def joinpath(self, *names: Any) -> "CheckpointPath":
        joined = super().joinpath(*names)
        joined.claim = self.claim
        return joined

    def __reduce__(self) -> Any:
        return PosixPath, (str(self),)


class WholeCopies:
    """Gives a rank whole checkpoints, which are downloaded once for all ranks of its host.

    All ranks get the same copy for the same call of ``load_checkpoint()``. A later call reuses that copy only if its
    files are unchanged. Each new download first removes the copies that no rank claims, except for a few small ones.

    A copy has the same name on every host, so that a library can send rank 0's path to all ranks.
    """

    def __init__(self, host_folder: Path, restart: int) -> None:
        self._cache = host_folder / LOADED
        self._copies, self._claims = self._cache / "copies", self._cache / "claims"
        self._links = self._cache / f"restart-{restart}"
        self._recent: dict[Path, _Claim] = {}

    def path(self, host: Host, folder: Folder, call: str) -> Path:
        link = self._links / call
        with storage_errors(f"download the checkpoint at {folder.uri}"), locked(self._copies):
            if not link.exists():
                for each in (self._links, self._copies, self._claims):
                    each.mkdir(exist_ok=True)
                link.unlink(missing_ok=True)  # The link dangles if the copy has been removed.
                link.symlink_to(self._checked_copy(host, folder))
            return self._claim(link.readlink())

    def _claim(self, copy: Path) -> CheckpointPath:
        path = CheckpointPath(copy)
        claim = self._recent.pop(copy) if copy in self._recent else _Claim(self._claims / copy.name)
        path.claim = self._recent[copy] = claim
        self._recent = dict([*self._recent.items()][-_RECENT_COPIES:])
        return path

    def _checked_copy(self, host: Host, folder: Folder) -> Path:
        files, prefix = host.request(r.ReadManifest(folder)), f"{folder.name}."
        candidates = (each for each in sorted(self._copies.iterdir()) if each.name.startswith(prefix))
        if (copy := next((each for each in candidates if _has_only(each, files)), None)) is None:
            self._make_room(sum(each["size"] for each in files.values()))
            copy = next(each for number in count(1) if not (each := self._copies / f"{prefix}{number}").exists())
            with tempfile.TemporaryDirectory(dir=self._copies, ignore_cleanup_errors=True) as incoming:
                os.mkdir(unfinished := f"{incoming}/files")
                host.request(r.FetchFiles(folder, files, unfinished))
                os.rename(unfinished, copy)
        if absent := sorted(set(shards_named_in(copy, *files)) - files.keys()):
            raise DamagedCheckpoint(
                f"The checkpoint at {folder.uri} was stored without {name_some(absent)}, which its .metadata names, so "
                "it is set aside as damaged. The next load gets the one before it.",
                folder.uri,
                absent[0],
            )
        return copy

    def _make_room(self, needed: int) -> None:
        self._recent = dict([*self._recent.items()][1 - _RECENT_COPIES :])
        for old in {*self._cache.glob("restart-*")} - {self._links}:
            shutil.rmtree(old, ignore_errors=True)
        handed_out = {link.readlink() for link in self._links.iterdir()}
        spare = min(_SPARE_BYTES, shutil.disk_usage(self._copies).free - needed)
        for age, copy in enumerate(sorted(self._copies.iterdir(), key=os.path.getctime, reverse=True)):
            with suppress(BlockingIOError):
                _Claim(self._claims / copy.name, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if copy in handed_out and age < _SPARE_COPIES and (spare := spare - bytes_on_disk(copy)) > 0:
                    continue
                shutil.rmtree(copy, ignore_errors=True)
                (self._claims / copy.name).unlink()


def _has_only(copy: Path, files: Listing) -> bool:
    return names_in(copy) == sorted(files) and list_files(copy) == files


@contextmanager
def shared_scratch(path: Path) -> Iterator[Path]:
    """Yields a folder that processes may use at the same time without waiting for each other. The last removes it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    claims = [_Claim(lock := path.with_suffix(".claim"), fcntl.LOCK_SH)]
    try:
        yield path
    finally:
        claims.clear()
        with suppress(BlockingIOError):
            claims.append(_Claim(lock, fcntl.LOCK_EX | fcntl.LOCK_NB))
            shutil.rmtree(path, ignore_errors=True)
        claims.clear()


class PartialCopy:
    """Downloads only the files and byte ranges of a checkpoint that a rank needs, into ``path``.

    Bytes that the host has in the folder ``saved``, or that another of its ranks has fetched, are not downloaded again.
    """

    def __init__(self, host: Host, folder: Folder, path: Path, saved: Path | None) -> None:
        self._host, self._folder, self._saved, self.path = host, folder, saved, path
        self._doing = f"download the checkpoint at {folder.uri}"
        self.files = host.request(r.ReadManifest(folder))

    def whole(self, name: str) -> Path:
        if name not in self.files:
            raise changed(self._folder, name)
        with storage_errors(self._doing), locked(self.path / name):
            if not (self.path / name).exists():
                (incoming := self.path / "incoming").mkdir(exist_ok=True)
                self._host.request(r.FetchFiles(self._folder, {name: self.files[name]}, str(incoming)))
                (incoming / name).rename(self.path / name)
        return self.path / name

    def parts(self, spans: Mapping[str, Sequence[Span]], is_intact: Callable[[bytes], bool]) -> None:
        """Downloads byte ranges of the checkpoint's files.

        The manifest's checksums cover only whole files, so ``is_intact`` has to verify each range by its own content.
        """
        if unknown := spans.keys() - self.files.keys():
            raise changed(self._folder, min(unknown))
        stretches: defaultdict[tuple[str, int], list[Span]] = defaultdict(list)
        for name in spans:
            for span in sorted(set(spans[name])):
                stretches[name, span[0] // _STRETCH].append(span)
        needed = sum(end - start for each in stretches.values() for start, end in each)
        with storage_errors(self._doing):
            in_parallel(lambda each: self._fill(*each, stretches[each], is_intact, needed), stretches)

    def _fill(
        self, name: str, stretch: int, spans: list[Span], is_intact: Callable[[bytes], bool], needed: int
    ) -> None:
        file = self.path / name

        def lacking(among: Iterable[Span]) -> list[Span]:
            with file.open("rb") as content:
                return [span for span in among if not is_intact(_read(content, span))]

        with locked(file):
            with suppress(OSError):
                if self._saved:
                    os.link(self._saved / name, file)
            if not file.exists():
                file.touch()
        spans = lacking(spans)
        with locked(file.with_name(f"{file.name}.{stretch}")):
            for _ in range(2):  # A corrupt range may come from the transfer, so the download is tried twice.
                if not (spans := lacking(spans)):
                    return
                self._host.request(r.FetchSpans(self._folder, name, _joined(spans), str(self.path), needed))
            if lacking(spans):
                raise changed(self._folder, name)


def _read(content: BinaryIO, span: Span) -> bytes:
    content.seek(span[0])
    return content.read(span[1] - span[0])


def _joined(spans: Sequence[Span]) -> list[Span]:
    """Joins the sorted spans that touch, so that they need fewer requests."""
    joined: list[Span] = []
    for start, end in spans:
        if joined and joined[-1][1] >= start:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        else:
            joined.append((start, end))
    return joined
