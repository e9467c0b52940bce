"""File operations on a folder or an object store. Failures are retried, and names are never taken for globs."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from ..concurrency import in_parallel
from ..errors import DistributedError
from ..limits import LIMITS
from .backend import Backend, is_remote, local_path
from .backends import Backends
from .parts import REQUESTS_PER_HOST, Part, Span, part_bytes, read_ahead, split
from .retries import Clock, retrying

__all__ = ["Storage", "as_root", "is_remote"]

T = TypeVar("T")


class _SourceFailed(BaseException):
    """Carries the failure of a read, which has had its retries, past the retries of the write that needed it."""


@dataclass(frozen=True)
class Storage:
    """Reads and writes files in any store, and retries each failing call for up to ``timeout`` seconds."""

    backends: Callable[[str], Backend] = field(default_factory=Backends)
    clock: Clock = field(default_factory=Clock)
    timeout: float = field(default_factory=lambda: LIMITS.store_timeout)
    #: The parts of files that may be on their way at once. Copies of this object share it. Listings and the small
    #: documents of :meth:`read` and :meth:`write` take no part in it, so they never wait behind a large file.
    budget: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(REQUESTS_PER_HOST))
    _cancelled: threading.Event = field(default_factory=threading.Event)

    def with_timeout(self, timeout: float) -> "Storage":
        """Returns a copy that stops retrying after at most ``timeout`` seconds, for work not worth a long wait."""
        return replace(self, timeout=min(timeout, self.timeout))

    def until(self, cancelled: threading.Event) -> "Storage":
        """Returns a copy whose transfers and retries raise ``DistributedError`` once ``cancelled`` is set."""
        return replace(self, clock=replace(self.clock, sleep=cancelled.wait), _cancelled=cancelled)

    def names(self, folder: str) -> set[str]:
        """Returns the names in a folder. It lists the folder twice, since a listing can silently omit entries."""

        def listed(backend: Backend) -> set[str]:
            with suppress(FileNotFoundError):
                return backend.names(folder)
            return set()

        return self._call(folder, listed) | self._call(folder, listed)

    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size of each file in a folder and its subfolders, by relative path."""

        def listed(backend: Backend) -> dict[str, int]:
            with suppress(FileNotFoundError):
                return backend.sizes(folder)
            return {}

        return self._call(folder, listed)

    def absent(self, folder: str, sizes: Mapping[str, int]) -> list[str]:
        """Returns the names in ``sizes`` whose files are missing from the folder or have a different size."""
        found = self.sizes(folder) if sizes else {}
        # fsspec's find() skips a subfolder that it cannot read, so each file that seems missing is checked singly.
        doubtful = [name for name, size in sizes.items() if found.get(name) != size]
        confirmed = in_parallel(lambda name: self.size(f"{folder}/{name}"), doubtful)
        return [name for name, size in zip(doubtful, confirmed, strict=True) if size != sizes[name]]

    def size(self, uri: str) -> int | None:
        with suppress(FileNotFoundError):
            return self._call(uri, lambda backend: backend.size(uri))
        return None

    def read(self, uri: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(self._call(uri, lambda backend: backend.read(uri)))
        return None

    def modified(self, uri: str) -> datetime:
        """Returns a file's modification time. It is only for display, since hosts' clocks may differ."""
        return self._call(uri, lambda backend: backend.modified(uri))

    def age(self, uri: str, newer: str) -> float:
        """Returns how many seconds older one file is than the file ``newer``, by the object store's clock.

        It returns 0 if the age is unknown. It also returns 0 on a file system, because some shared file systems take a
        file's time from the clock of the host that writes it.
        """
        if is_remote(uri):
            with suppress(Exception):
                once = self.with_timeout(0)
                return max(0.0, (once.modified(newer) - once.modified(uri)).total_seconds())
        return 0

    def write(self, uri: str, data: bytes) -> None:
        """Writes a small file atomically."""
        self._call(uri, lambda backend: backend.write(uri, data))

    def copy(self, source: str | Path, target: str | Path) -> dict[str, Any]:
        """Copies a file between any two places, and returns the ``size`` and ``sha256`` of the bytes that it has sent.

        A ``Path`` is a scratch file of this host. Any other target on a file system is synced to its disk, so that a
        power cut cannot lose a new checkpoint after the older ones were deleted.
        """

        def attempt(backend: Backend) -> dict[str, Any]:
            size, digest = self._of_source(str(source), lambda origin: origin.size(str(source))), hashlib.sha256()

            def hashed(part: Part) -> Part:
                digest.update(part.data)
                return part

            with self._parts(str(source), split((0, size), part_bytes(size))) as parts:
                backend.write_parts(str(target), map(hashed, parts), size)
            if isinstance(target, str) and not is_remote(target):
                with open(local_path(target), "rb") as file:
                    os.fsync(file.fileno())
            return {"size": size, "sha256": digest.hexdigest()}

        with _raising_source_failures():
            return self._call(str(target), attempt)

    def copy_spans(self, source: str, spans: Sequence[Span], file: Path) -> None:
        """Copies some byte ranges of a stored file to the same places in a local file, which must exist."""
        pieces = [piece for span in spans for piece in split(span)]
        with _raising_source_failures(), file.open("r+b") as output, self._parts(source, pieces) as parts:
            for part in parts:
                output.seek(part.span[0])
                output.write(part.data)
                part.release()

    def make_folder(self, uri: str) -> None:
        if not is_remote(uri):  # An object store has no folders to make.
            self._call(uri, lambda _: os.makedirs(local_path(uri), exist_ok=True))

    def remove(self, uri: str) -> None:
        with suppress(FileNotFoundError):
            self._call(uri, lambda backend: backend.remove(uri))

    def remove_tree(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            self._call(folder, lambda backend: backend.remove_tree(folder))

    @contextmanager
    def _parts(self, uri: str, spans: Sequence[Span]) -> Iterator[Iterator[Part]]:
        def read(span: Span) -> Any:
            data = self._of_source(uri, lambda backend: backend.read(uri, span))
            if len(data) != span[1] - span[0]:
                raise OSError(f"{uri} became shorter while it was being read")
            return data

        with read_ahead(read, spans, self.budget) as parts:
            yield parts

    def _of_source(self, uri: str, operation: Callable[[Backend], T]) -> T:
        try:
            return self._call(uri, operation)
        except Exception as error:
            raise _SourceFailed(error) from None

    def _call(self, uri: str, operation: Callable[[Backend], T]) -> T:
        def attempt() -> T:
            if self._cancelled.is_set():
                raise DistributedError("The transfer was given up.")
            return operation(self.backends(uri))

        return retrying(attempt, uri, self.clock, self.timeout)


@contextmanager
def _raising_source_failures() -> Iterator[None]:
    try:
        yield
    except _SourceFailed as failed:
        raise failed.args[0] from None


def as_root(given: str) -> str:
    """Returns a path made absolute, or a URI without its trailing slash, so that any process can use it."""
    return given.rstrip("/") if "://" in given else os.path.abspath(os.path.expanduser(given))
