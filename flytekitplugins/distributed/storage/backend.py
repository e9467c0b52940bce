"""Defines the calls that ``Storage`` makes of a store, and implements them with fsspec."""

import glob
import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, BinaryIO, Protocol

from ..concurrency import in_parallel
from .parts import Part, Span, part_bytes


class Backend(Protocol):
    """One attempt at each operation on a store. A missing file raises ``FileNotFoundError``; so may a missing folder.

    ``Storage`` documents the operations.
    """

    def names(self, folder: str) -> set[str]: ...

    def sizes(self, folder: str) -> dict[str, int]: ...

    def size(self, uri: str) -> int: ...

    def modified(self, uri: str) -> datetime: ...

    def read(self, uri: str, span: Span | None = None) -> Any: ...

    def write(self, uri: str, data: bytes) -> None: ...

    def write_parts(self, uri: str, parts: Iterator[Part], size: int) -> None: ...

    def remove(self, uri: str) -> None: ...

    def remove_tree(self, folder: str) -> None: ...


class FsspecBackend:
    """Reaches a local folder, or any store for which fsspec has a file system."""

    def __init__(self, filesystem: Any) -> None:
        self._fs = filesystem
        filesystem.invalidate_cache()  # A cached listing would miss what other hosts have written.

    def names(self, folder: str) -> set[str]:
        return {path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(folder, detail=False)}

    def sizes(self, folder: str) -> dict[str, int]:
        start = f"{self._fs._strip_protocol(folder)}/"
        return {path.removeprefix(start): file["size"] for path, file in self._fs.find(folder, detail=True).items()}

    def size(self, uri: str) -> int:
        return int(self._fs.info(uri)["size"])

    def modified(self, uri: str) -> datetime:
        stamp: datetime = self._fs.modified(uri)
        return stamp

    def read(self, uri: str, span: Span | None = None) -> Any:
        if span is None:
            return self._fs.cat_file(uri)
        if is_remote(uri):
            return self._fs.cat_file(uri, start=span[0], end=span[1])
        # Memory from malloc would stay with each of the threads that has read a part, which doubles a transfer's use.
        buffer = memoryview(mmap.mmap(-1, span[1] - span[0], mmap.MAP_PRIVATE))
        with open(local_path(uri), "rb") as file:
            file.seek(span[0])
            return buffer[: file.readinto(buffer)]

    def write(self, uri: str, data: bytes) -> None:
        if is_remote(uri):
            self._fs.pipe_file(uri, data)
            return
        with self._writing_locally(uri) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def write_parts(self, uri: str, parts: Iterator[Part], size: int) -> None:
        with self._writing_remotely(uri, size) if is_remote(uri) else self._writing_locally(uri) as file:
            for part in parts:
                file.write(part.data)
                part.release()

    def remove(self, uri: str) -> None:
        self._fs.rm_file(uri)

    def remove_tree(self, folder: str) -> None:
        if is_remote(folder) and glob.has_magic(folder):  # rm() would take a name with *, ? or [ for a pattern.
            in_parallel(self._fs.rm_file, self._fs.find(folder))
        else:
            self._fs.rm(folder, recursive=True)

    @contextmanager
    def _writing_remotely(self, uri: str, size: int) -> Iterator[BinaryIO]:
        """Opens a file for writing. After a failure it is discarded, since closing would store what it has so far."""
        with self._fs.open(uri, "wb", block_size=part_bytes(size)) as file:
            try:
                yield file
            except BaseException:
                with suppress(Exception):  # Not every file system can.
                    file.closed = True
                    file.discard()
                raise

    @contextmanager
    def _writing_locally(self, uri: str) -> Iterator[BinaryIO]:
        """Opens a file for writing. It gets its name only once it is whole."""
        path = local_path(uri)
        unfinished = os.path.join(os.path.dirname(path), f".{secrets.token_hex(4)}.partial")
        try:
            with self._fs.open(unfinished, "wb") as file:
                yield file
            os.replace(unfinished, path)
        finally:
            with suppress(OSError):
                os.unlink(unfinished)


def is_remote(uri: str) -> bool:
    return "://" in uri and not uri.startswith("file://")


def local_path(uri: str) -> str:
    return os.path.abspath(os.path.expanduser(uri.removeprefix("file://")))
