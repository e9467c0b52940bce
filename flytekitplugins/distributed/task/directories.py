"""Gives each directory in a task's value the files of all hosts. Every rank comes here once all have returned.

Each host has its own disk, so a folder into which every rank has written its shard is complete on none of them. A
directory of the output gets its files from the folders that the ranks have returned in its place, and from the folder
of the same name on each other host.
"""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..concurrency import in_parallel
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..runtime.rank.worker import Worker
from ..storage.listings import Listing, describe, names_in, parents_of, unite
from ..storage.retries import storage_errors
from .outputs import named_parts, with_parts
from .sdk import Values, is_directory, variants_of

#: Stands for the host's own folder, which has another path on each host.
_HOST_FOLDER = "{host}/"


class _Source(NamedTuple):
    """A folder from which a directory of the output may get files."""

    #: The rank that reads it, and that rank's host.
    rank: int
    node: int
    #: Where the rank's value has it, such as ``o0/'model'``.
    place: str
    #: The local folder, written so that each host can find its own. It is empty if there is none.
    name: str
    #: Where the rank has uploaded it already, if it has.
    uri: str = ""
    #: Where the user wants it to go, if anywhere.
    destination: str = ""
    #: The local folder as the rank wrote it, which it may have sent to the other hosts, as Lightning does.
    path: str = ""
    #: If it is the output rank's and holds a torch.distributed.checkpoint, the files that it must have.
    shards: Sequence[str] = ()


def unite_directories(values: dict[str, Any], root: int | None, sdk: Values, worker: Worker) -> dict[str, Any]:
    """Returns this rank's outputs with whole directories. ``root`` is the output rank, or ``None`` for all of them."""
    names = [name for name, kind in sdk.kinds.items() if kind.may_hold_directories]
    if not names or worker.place.world_size == 1:
        return values
    client, rank = worker.client, worker.place.rank

    def convert_each(convert: Callable[[str, Any], Any]) -> dict[str, Any]:
        # The ranks' lists will be joined, so that the first element of one is not the first of another.
        places = {name: f"{name}/{rank}" if root is None and sdk.kinds[name].is_list else name for name in names}
        found = {
            name: _convert(values.get(name), sdk.kinds[name].declared, places[name], convert, sdk) for name in names
        }
        return {name: found.get(name, value) for name, value in values.items()}

    own: list[_Source] = []

    def note(place: str, value: Any) -> Any:
        folder, uri = sdk.source_of(value)
        if (folder or uri) and (root in (None, rank) or not _is_a_placeholder(folder, worker)):
            source = _Source(rank, worker.place.node_rank, place, _name_of(folder, worker), uri or "")
            destination = str(getattr(value, "remote_directory", None) or "")
            shards = _shards_named_in(folder) if folder and rank == root else []
            own.append(source._replace(destination=destination, path=str(folder or ""), shards=shards))
        return value

    convert_each(note)
    gathered = client.gather("named its directories", [worker.place.node_rank, own])
    groups = [
        [_Source(*each) for each in group]
        for group in client.broadcast("matched the directories", _match(gathered, root))
    ]
    uris = _Union(groups, root, sdk, worker).store() if groups else {}
    # A directory that was no source, such as another task's, stays as it is, so that it is not taken for the union.
    united = {each.place: sdk.directory_at(uris[each.place]) for each in own if each.place in uris}
    return convert_each(united.get)


def _convert(value: Any, declared: Any, place: str, convert: Callable[[str, Any], Any], sdk: Values) -> Any:
    """Returns the value with ``convert(place, directory)`` for each directory in it. A path is one if declared so."""
    kinds = [] if declared is None else variants_of(declared)
    if sdk.is_directory(value) or (isinstance(value, str | Path) and kinds and all(map(is_directory, kinds))):
        return convert(place, value)
    parts = dict(enumerate(value)) if isinstance(value, list | tuple) else named_parts(value) or {}
    changes = {}
    for key, part in parts.items():
        if not isinstance(part, int | float):
            inner = next(_inner_types(kinds, key), None)
            if (converted := _convert(part, inner, f"{place}/{key!r}", convert, sdk)) is not part:
                changes[key] = converted
    return with_parts(value, changes)


def _inner_types(kinds: Sequence[Any], key: Any) -> Iterator[Any]:
    for kind in kinds:
        yield from (getattr(kind, name) for name in ("collection_type", "map_value_type") if kind.HasField(name))
        if isinstance(key, str) and key in kind.structure.dataclass_type:
            yield kind.structure.dataclass_type[key]


def _name_of(folder: Path | None, worker: Worker) -> str:
    if folder and folder.resolve().is_relative_to(host_folder := worker.folder.resolve()):
        return f"{_HOST_FOLDER}{folder.resolve().relative_to(host_folder)}"
    return str(folder or "")


def _is_a_placeholder(folder: Path | None, worker: Worker) -> bool:
    """A rank whose value does not count may return any folder that is at hand, such as "." or "/tmp"."""
    at_hand = (Path.cwd(), worker.folder / "work", Path(tempfile.gettempdir()), Path.home())
    return bool(folder and any(each.resolve().is_relative_to(folder.resolve()) for each in at_hand))


def _shards_named_in(folder: Path) -> list[str]:
    index = folder / ".metadata"
    names = re.findall(rb"__\d+_\d+\.distcp", index.read_bytes()) if index.is_file() else []
    return sorted({each.decode() for each in names})


def _match(gathered: Sequence[Any], root: int | None) -> list[list[_Source]]:
    """Returns the sources of each directory that may not be whole, with the one whose files count first."""
    returned = [_Source(*each) for _, sources in gathered for each in sources]
    first_ranks = {node: rank for rank, (node, _) in reversed(list(enumerate(gathered)))}
    leaders = {each.place: each for each in reversed(returned) if root in (None, each.rank)}
    groups = {place: [leader] for place, leader in leaders.items()}
    by_name = {each.name: place for place, each in leaders.items() if each.name}
    for each in returned:
        # Another rank's list may have the same folders in another order.
        is_in_place = root is None or (each.place in leaders and leaders[each.place].name == each.name)
        groups.get(each.place if is_in_place else by_name.get(each.name, each.place), []).append(each)

    has_returned = {(each.node, each.name) for each in returned}
    found = []
    for leader, *others in groups.values():
        others += [
            _Source(rank, node, leader.place, name)
            for node, rank in sorted(first_ranks.items())
            for name in (leader.name, leader.name if node == leader.node else leader.path)
            if leader.name and (root is not None or (node, leader.name) not in has_returned)
        ]
        # A host's ranks mostly return one folder, which only the first of them need read.
        distinct: dict[object, _Source] = {}
        seen = set()
        for each in (leader, *others):
            if each.uri or (each.node, each.name) not in seen:
                distinct.setdefault(each.uri or (each.node, each.name), each)
                seen.add((each.node, each.name))
        if len(distinct) > 1 or leader.shards:
            found.append(list(distinct.values()))
    return found


class _Union:
    """One rank's part in storing the directories that have several sources. Rank 0 decides."""

    def __init__(self, groups: Sequence[Sequence[_Source]], root: int | None, sdk: Values, worker: Worker) -> None:
        self._groups, self._root, self._sdk, self._worker = groups, root, sdk, worker
        #: By the number of the group and the position in it, the local folders and URIs that this rank reads.
        self._own = {
            f"{number} {index}": source.uri or self._local_path(source.name)
            for number, group in enumerate(groups)
            for index, source in enumerate(group)
            if source.rank == worker.place.rank
        }

    def store(self) -> dict[str, str]:
        """Returns the URI of each directory that has been united, by its place."""
        client = self._worker.client
        with storage_errors("store a directory of the task's outputs", checkpoints=False):
            sizes = _merged(
                client.gather("listed its directories", {key: self._sizes(each) for key, each in self._own.items()})
            )
            listings = [self._candidates(number, sizes) for number in range(len(self._groups))] if sizes else []
            # Only the files whose names clash have to be read, to tell copies from different files.
            clashes = client.broadcast("compared the names of its files", list(map(_clashing_names, listings)))
            hashed = {key: self._describe(each, clashes[int(key.split()[0])]) for key, each in self._own.items()}
            described = _merged(client.gather("compared its files", hashed))
            plans = client.broadcast(
                "planned its uploads", [self._plan(*each, described) for each in enumerate(listings)]
            )
            for number, plan in enumerate(plans):
                if plan:
                    self._transfer(number, *plan)
        client.gather("stored its directories")
        return {group[0].place: plan[0] for group, plan in zip(self._groups, plans, strict=True) if plan}

    def _local_path(self, name: str) -> str:
        is_hosts = name.startswith(_HOST_FOLDER)
        return os.path.abspath(self._worker.folder / name.removeprefix(_HOST_FOLDER) if is_hosts else name)

    def _sizes(self, folder: str) -> dict[str, int]:
        if "://" in folder:
            # It is listed twice, since a listing can omit files without reporting an error.
            return self._sdk.storage.sizes(folder) | self._sdk.storage.sizes(folder)
        files = {name: Path(folder, name) for name in (names_in(Path(folder)) if os.path.isdir(folder) else ())}
        return {name: file.stat().st_size for name, file in files.items() if file.is_file()}

    def _candidates(self, number: int, sizes: Mapping[str, Mapping[str, int]]) -> dict[int, Listing]:
        """Returns each source's files. If there is an output rank, its files hide all others of the same name."""
        hidden = set() if self._root is None else set(sizes[f"{number} 0"])
        return {
            index: {
                name: {"size": size}
                for name, size in sizes[f"{number} {index}"].items()
                if index == 0 or not (name in hidden or hidden & parents_of([name]))
            }
            for index in range(len(self._groups[number]))
        }

    def _describe(self, folder: str, clashes: Mapping[str, Any]) -> Listing:
        def describe_file(name: str) -> dict[str, Any]:
            if "://" not in folder:
                return describe(Path(folder, name))
            with tempfile.TemporaryDirectory() as scratch:
                self._sdk.storage.download(f"{folder}/{name}", Path(scratch, "file"))
                return describe(Path(scratch, "file"))

        names = [name for name in self._sizes(folder) if name in clashes] if clashes else []
        return dict(zip(names, in_parallel(describe_file, names), strict=True))

    def _plan(self, number: int, listings: dict[int, Listing], described: Mapping[str, Listing]) -> Any:
        """Returns the directory's URI and each (source, its file, the stored name), or ``None`` if it is whole."""
        group = self._groups[number]
        if absent := set(group[0].shards).difference(*listings.values()):
            raise DistributedError(
                f"Output {group[0].place} would lack a part of its model: its .metadata names "
                f"{name_some(sorted(absent))}, which no host has in {group[0].path}. Have all ranks save to a folder "
                "of one name, such as one in working_directory, or have each return the folder that it has written."
            )
        if self._root is not None and not any(files for index, files in listings.items() if index):
            return None
        owners, conflicts = unite(
            {
                index: {name: described[f"{number} {index}"].get(name, file) for name, file in files.items()}
                for index, files in listings.items()
            }
        )
        transfers, taken = (
            [(index, name, name) for name, index in owners.items()],
            {*owners, *parents_of(owners)},
        )
        for name, index in conflicts:
            stored = name
            while stored in taken or stored == name:
                stored += f".rank-{group[index].rank}"
            taken.add(stored)
            transfers.append((index, name, stored))
        if renamed := [stored for _, name, stored in transfers if stored != name]:
            self._worker.client.warn(
                f"In output {group[0].place}, files of one name differ between hosts. The lowest host's keeps the "
                f"name, and the others are stored as {name_some(renamed)}."
            )
        chosen = next(filter(None, (each.destination for each in group if self._root in (None, each.rank))), None)
        return group[0].uri or self._sdk.place_for_directory(chosen), transfers

    def _transfer(self, number: int, target: str, transfers: Sequence[tuple[int, str, str]]) -> None:
        storage = self._sdk.storage
        own = {
            f"{target}/{stored}": f"{self._own[key]}/{name}"
            for index, name, stored in transfers
            if (key := f"{number} {index}") in self._own
        }

        def transfer(uri: str) -> None:
            if "://" not in own[uri]:
                storage.upload(Path(own[uri]), uri)
            else:
                storage.copy(own[uri], uri)

        storage.make_folder(target)
        in_parallel(transfer, [uri for uri, source in own.items() if uri != source])


def _merged(by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for each in by_rank for key, value in each.items()}


def _clashing_names(listings: Mapping[int, Listing]) -> dict[str, int]:
    counts = Counter(name for files in listings.values() for name in files)
    return {name: count for name, count in counts.items() if count > 1}
