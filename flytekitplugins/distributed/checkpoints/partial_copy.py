"""A host's copy of those parts of a checkpoint that its ranks read, in sparse files that all of them share."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ..concurrency import in_parallel
from .failures import explained
from .folders import locked
from .layout import Folder
from .storage import Storage
from .transfers import changed, fetch, files_of, removed

#: Where something starts and ends in a file.
Span = tuple[int, int]

_LONGEST_REQUEST = 4 * 2**20


class PartialCopy:
    """Fills ``path`` in a rank. What the host has in ``saved``, or another of its ranks has fetched, is not fetched."""

    def __init__(self, storage: Storage, folder: Folder, path: Path, saved: Path) -> None:
        self._storage, self._folder, self._saved, self.path = storage, folder, saved, path
        self._doing = f"download the checkpoint at {folder.uri}"
        with explained(self._doing):
            self.files = files_of(storage, folder)

    def whole(self, name: str) -> Path:
        with explained(self._doing), locked(self.path / name):
            if not (self.path / name).exists():
                fetch(self._storage, self._folder, name, self.files, self.path / "incoming", self._saved)
                (self.path / "incoming" / name).rename(self.path / name)
        return self.path / name

    def parts(self, spans: Mapping[str, Sequence[Span]], is_intact: Callable[[bytes], bool]) -> None:
        """A file's checksum needs all of the file, so ``is_intact`` has to judge each span by its own content."""
        if unknown := spans.keys() - self.files.keys():
            raise changed(self._folder, min(unknown))
        with explained(self._doing):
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
            for _ in range(2):  # The first mismatch may be the transfer's fault.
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
    """Joins the sorted spans that touch, and cuts the long ones so that they can be fetched in parallel."""
    joined: list[list[int]] = []
    for start, end in spans:
        if joined and joined[-1][1] >= start:
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    for start, end in joined:
        yield from ((each, min(each + _LONGEST_REQUEST, end)) for each in range(start, end, _LONGEST_REQUEST))
