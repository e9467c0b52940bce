"""File operations on a folder or an object store. Failures are retried, and names are never taken for globs."""

import glob
import os
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from ..concurrency import in_parallel
from ..errors import DistributedError
from ..limits import LIMITS
from .retries import Clock, retrying

T = TypeVar("T")

_PART_BYTES, _PARTS_AT_ONCE = 8 * 2**20, 4
#: The most parts in a multipart upload. It leaves a margin below S3's limit of 10,000.
_MOST_PARTS = 9_000


def _plain_filesystem(uri: str) -> Any:
    import fsspec  # fsspec is slow to import, and a script that saves nothing never needs it.

    protocol = fsspec.utils.get_protocol(uri)
    return fsspec.filesystem(protocol, **({"auto_mkdir": True} if protocol == "file" else {}))


@dataclass(frozen=True)
class Storage:
    """Reads and writes files through fsspec, and retries each failing call for up to ``timeout`` seconds."""

    #: Returns the fsspec file system for a URI. The default uses fsspec's own settings and credentials.
    filesystem: Callable[[str], Any] = _plain_filesystem
    clock: Clock = field(default_factory=Clock)
    timeout: float = field(default_factory=lambda: LIMITS.store_timeout)

    def with_timeout(self, timeout: float) -> "Storage":
        """Returns a copy that stops retrying after at most ``timeout`` seconds, for work not worth a long wait."""
        return replace(self, timeout=min(timeout, self.timeout))

    def names(self, folder: str) -> set[str]:
        """Returns the names in a folder. It lists the folder twice, since a listing can silently omit entries."""

        def listed(fs: Any) -> set[str]:
            with suppress(FileNotFoundError):
                return {path.rstrip("/").rpartition("/")[2] for path in fs.ls(folder, detail=False)}
            return set()

        return self._call(folder, listed) | self._call(folder, listed)

    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size of each file in a folder and its subfolders, by relative path."""

        def listed(fs: Any) -> dict[str, int]:
            start = f"{fs._strip_protocol(folder)}/"
            with suppress(FileNotFoundError):
                return {path.removeprefix(start): file["size"] for path, file in fs.find(folder, detail=True).items()}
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
            return int(self._call(uri, lambda fs: fs.info(uri))["size"])
        return None

    def read(self, uri: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return bytes(self._call(uri, lambda fs: fs.cat_file(uri)))
        return None

    def modified(self, uri: str) -> datetime:
        """Returns a file's modification time. It is only for display, since hosts' clocks may differ."""
        stamp: datetime = self._call(uri, lambda fs: fs.modified(uri))
        return stamp

    def age(self, uri: str, newer: str) -> float:
        """Returns how many seconds older one file is than the file ``newer``, by the object store's clock.

        It returns 0 if the age is unknown. It also returns 0 on a file system, because some shared file systems take a
        file's time from the clock of the host that writes it.
        """
        if is_remote(uri):
            with suppress(Exception):
                difference = self.with_timeout(0)._call(uri, lambda fs: fs.modified(newer) - fs.modified(uri))
                return max(0.0, float(difference.total_seconds()))
        return 0

    def write(self, uri: str, data: bytes) -> None:
        """Writes a small file atomically."""
        if is_remote(uri):
            self._call(uri, lambda fs: fs.pipe_file(uri, data))
            return
        partial = f"{uri}.{secrets.token_hex(4)}.partial"

        def write_and_rename(fs: Any) -> None:
            fs.pipe_file(partial, data)
            _flush(fs, partial)
            fs.mv(partial, uri)

        self._call(uri, write_and_rename)

    def upload(self, file: Path, uri: str, on_progress: Callable[[], object] = lambda: None) -> None:
        """Uploads a local file, calling ``on_progress`` after each part. If ``on_progress`` raises, the upload ends."""
        from fsspec.callbacks import Callback

        options = {"callback": Callback(hooks={"progress": lambda *_, **__: on_progress()})}

        def put(fs: Any) -> None:
            fs.put_file(str(file), uri, **options, **(_parts_for_s3(file) if "s3" in fs.protocol else {}))
            if not is_remote(uri):
                _flush(fs, uri)

        self._call(uri, put)

    def copy(self, source: str, uri: str) -> None:
        """Copies a file within one store, so that its bytes do not pass through this host."""
        self._call(uri, lambda fs: fs.cp_file(source, uri))

    def make_folder(self, uri: str) -> None:
        if not is_remote(uri):  # An object store has no folders to make.
            self._call(uri, lambda fs: fs.makedirs(uri, exist_ok=True))

    def is_one_store(self, first: str, second: str) -> bool:
        return bool(self._call(first, type) is self._call(second, type))

    def read_part(self, uri: str, start: int, end: int) -> bytes:
        return bytes(self._call(uri, lambda fs: fs.cat_file(uri, start=start, end=end)))

    def download(self, uri: str, file: Path) -> None:
        self._call(uri, lambda fs: fs.get_file(uri, str(file)))

    def remove(self, uri: str) -> None:
        with suppress(FileNotFoundError):
            self._call(uri, lambda fs: fs.rm_file(uri))

    def remove_tree(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            if not is_remote(folder) or not glob.has_magic(folder):
                self._call(folder, lambda fs: fs.rm(folder, recursive=True))
            else:  # An object store's rm() would take a name with *, ? or [ for a glob pattern.
                paths = self._call(folder, lambda fs: fs.find(folder))
                in_parallel(lambda path: self._call(folder, lambda fs: fs.rm_file(path)), paths)

    def _call(self, uri: str, operation: Callable[[Any], T]) -> T:
        def attempt() -> T:
            try:
                # fsspec would take a "::" in a file's name for a chain of protocols.
                fs = self.filesystem(uri.partition("::")[0])
            except (ImportError, ValueError) as error:
                raise DistributedError(f"{uri} cannot be opened: {error}. Check the URI's scheme.") from error
            fs.invalidate_cache()  # A cached listing would miss what other hosts have written.
            return operation(fs)

        return retrying(attempt, uri, self.clock, self.timeout)


def _parts_for_s3(file: Path) -> dict[str, int]:
    """Returns multipart upload options that limit memory. By default s3fs holds up to 500 MiB of each file."""
    return {"chunksize": max(_PART_BYTES, file.stat().st_size // _MOST_PARTS), "max_concurrency": _PARTS_AT_ONCE}


def _flush(fs: Any, uri: str) -> None:
    """Syncs a file to disk, so that a power cut cannot lose a new checkpoint after the older ones were deleted."""
    with open(fs._strip_protocol(uri), "rb") as file:
        os.fsync(file.fileno())


def as_root(given: str) -> str:
    """Returns a path made absolute, or a URI without its trailing slash, so that any process can use it."""
    return given.rstrip("/") if "://" in given else os.path.abspath(os.path.expanduser(given))


def is_remote(uri: str) -> bool:
    return "://" in uri and not uri.startswith("file://")
