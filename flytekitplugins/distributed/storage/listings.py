"""Lists local folders with checksums, and merges several hosts' listings, for checkpoints and merged outputs."""

import fcntl
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from ..concurrency import in_parallel

#: Maps a file's path within its folder to its ``size`` and ``sha256``.
Listing = dict[str, dict[str, Any]]


def names_in(folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise error

    walk = os.walk(folder, onerror=refuse, followlinks=True)
    return sorted((Path(parent) / name).relative_to(folder).as_posix() for parent, _, names in walk for name in names)


def describe(file: Path) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    with file.open("rb") as content:
        while block := content.read(2**20):
            digest.update(block)
            size += len(block)
    return {"size": size, "sha256": digest.hexdigest()}


def list_files(folder: Path) -> Listing:
    names = names_in(folder)
    return dict(zip(names, in_parallel(lambda name: describe(folder / name), names), strict=True))


def shards_named_in(folder: Path, *names: str) -> list[str]:
    """Returns the shards that the ``.metadata`` files of torch.distributed.checkpoint among ``names`` refer to.

    The names and the result are paths within ``folder``. The files are searched, since unpickling would need torch.
    """
    indexes = [PurePosixPath(name) for name in names if name.endswith(".metadata") and (folder / name).is_file()]
    found = ((index, set(re.findall(rb"__\d+_\d+\.distcp", (folder / index).read_bytes()))) for index in indexes)
    return sorted({str(index.with_name(shard.decode())) for index, shards in found for shard in shards})


def unite(listings: Mapping[int, Listing]) -> tuple[dict[str, int], list[tuple[str, int]]]:
    """Merges the ranks' file listings. Returns the lowest rank that has each file, and the conflicts as (name, rank).

    A file conflicts if a lower rank has different bytes under its name, or if another rank has a folder of that name.
    """
    subfolders = parents_of({name for listing in listings.values() for name in listing})
    owners: dict[str, int] = {}
    conflicts = []
    for rank, listing in sorted(listings.items()):
        for name, file in listing.items():
            if name in subfolders or file != listings[owners.setdefault(name, rank)][name]:
                conflicts.append((name, rank))
    return owners, conflicts


def parents_of(names: Collection[str]) -> set[str]:
    return {str(parent) for name in names for parent in PurePosixPath(name).parents}


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a lock on ``path`` against the host's other processes. The kernel releases it if the holder is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
