"""Remembers what the manifests of many checkpoints say, so that a decision does not have to read them all again.

A manifest does not change, unless it is marked as damaged or removed. So the index is only a cache: the checkpoints on
which a decision turns are read afresh, and a missing, stale or unreadable index costs only time.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import msgspec

from ..concurrency import in_parallel
from ..config import Keep
from ..errors import DistributedError
from ..storage.files import Storage
from ..storage.parts import REQUESTS_PER_HOST
from .catalog import Catalog, Entry, State, refuse_if_only_damaged
from .format import FORMAT, Folder, Labels, Origin, Writer
from .requests import Query

_FILE = "flyte-distributed-index.json"
#: Up to this many checkpoints are simply read, so a job that keeps only a few has no index.
_FEW = 16


class Index:
    """The known entries of checkpoints, and the known origins of the jobs that saved them."""

    def __init__(self) -> None:
        # Both are keyed by names without the root, so that they stay valid if the root is moved.
        self._entries: dict[str, Entry] = {}
        self.origins: dict[str, Origin] = {}
        self._stored: set[str] = set()

    def recall(self, storage: Storage, roots: Sequence[str], folders: Collection[Folder]) -> None:
        """Reads the roots' indexes, if more than a few of their ``folders`` are unknown."""
        if len(unknown := [each for each in folders if each.name not in self._entries]) <= _FEW:
            return
        for root in roots:
            with suppress(PermissionError, ValueError, TypeError, KeyError, DistributedError, msgspec.ValidationError):
                document = FORMAT.decode(_FILE, storage.read(f"{root}/{_FILE}") or b"", checkpoints=dict, origins=dict)
                found = document["checkpoints"]
                entries = {each.name: _decode(each, found[each.name]) for each in unknown if each.name in found}
                self.origins = msgspec.convert(document["origins"], dict[str, Origin]) | self.origins
                self._entries |= entries
                self._stored |= entries.keys()

    def store(self, storage: Storage, root: str) -> None:
        """Writes the index to ``root``, if more than a few checkpoints have been added since the last time."""
        entries = {name: each for name, each in self._entries.items() if each.counts}
        if len(entries.keys() - self._stored) > _FEW:
            writers = {key_of(each.folder.writer) for each in entries.values()}
            document = FORMAT.stamp(
                checkpoints={name: _encode(each) for name, each in entries.items()},
                origins={key: origin for key, origin in self.origins.items() if key in writers},
            )
            storage.write(f"{root}/{_FILE}", msgspec.json.encode(document))
            self._stored = set(entries)

    def forget(self, folder: Folder) -> None:
        self._entries.pop(folder.name, None)

    def survey(
        self, catalog: Catalog, folders: Sequence[Folder], decisive: Callable[[list[Entry]], Iterable[Folder]]
    ) -> list[Entry]:
        """Returns the entries of ``folders``. Those that ``decisive`` picks from the result have just been read."""
        fresh: dict[Folder, Entry] = {}
        wanted = [each for each in folders if each.name not in self._entries]
        while True:
            for entry in in_parallel(catalog.entry, wanted, REQUESTS_PER_HOST):
                fresh[entry.folder] = self._entries[entry.folder.name] = entry
                if entry.state is State.UNFINISHED:
                    self.forget(entry.folder)
            entries = [fresh.get(each) or self._entries[each.name] for each in folders]
            if not (wanted := sorted(set(decisive(entries)) - fresh.keys(), reverse=True)):
                return entries

    def candidates(self, catalog: Catalog, folders: Sequence[Folder], query: Query, keep: Keep) -> list[Entry]:
        """Returns the committed checkpoints among which a query chooses, in the order of ``folders``."""
        of_step = [each for each in folders if query.kind == "step" and each.step == query.value]
        entries = self.survey(catalog, of_step or folders, lambda known: query.decisive(known, keep))
        if not of_step:
            refuse_if_only_damaged(entries)
        return [each for each in entries if each.state is not State.UNFINISHED]


def look_up(storage: Storage, roots: Sequence[str], query: Query, keep: Keep) -> list[Entry]:
    """Returns the checkpoints that match a query, for a process that only reads and takes no part in a job."""
    catalog = Catalog(storage)
    if query.kind == "latest":
        return [newest] if (newest := catalog.newest(roots, query.covers)[0]) else []
    (index := Index()).recall(storage, roots, folders := catalog.contents(roots).folders)
    return query.choose(index.candidates(catalog, folders, query, keep), keep)


def key_of(writer: Writer) -> str:
    return f"{writer.generation}-{writer.token}"


def _encode(entry: Entry) -> dict[str, Any]:
    keep = entry.keep and asdict(entry.keep)
    return {**entry.labels.to_json(), "size": entry.size, "is_empty": entry.state is State.EMPTY, "keep": keep}


def _decode(folder: Folder, found: Any) -> Entry:
    size, keep = msgspec.convert([found["size"], found["keep"]], tuple[int, Keep | None])
    return Entry(folder, State.EMPTY if found["is_empty"] else State.WHOLE, Labels.from_json(found), size, keep)
