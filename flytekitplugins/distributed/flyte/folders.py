"""The union of several hosts' folders, for checkpoints and for merged outputs."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
#: By a file's path within its folder: its ``size`` and ``sha256``.
Listing = dict[str, dict[str, Any]]

_AT_ONCE = 8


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


def unite(listings: Mapping[int, Listing]) -> tuple[dict[str, int], list[tuple[str, int]]]:
    """The lowest rank that has each name, and each (name, rank) whose bytes differ from that rank's."""
    owners: dict[str, int] = {}
    conflicts = []
    for rank, listing in sorted(listings.items()):
        for name, file in listing.items():
            if file != listings[owners.setdefault(name, rank)][name]:
                conflicts.append((name, rank))
    return owners, conflicts


def in_parallel(function: Callable[[str], T], names: Iterable[str]) -> list[T]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(function, names))
