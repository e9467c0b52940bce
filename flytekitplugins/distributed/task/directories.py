"""Merges the files of all hosts into each directory that a task returns.

Each host has its own disk, so a folder into which every rank has written its shard is complete on no host. An output
directory therefore also gets the files of the folders that other ranks return at the same position in their value, and
of the folder with the same name on each other host. All ranks take part, after all have returned.
"""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..concurrency import in_parallel
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..runtime.rank.worker import Worker
from ..storage.listings import Listing, describe, names_in, parents_of, shards_named_in, unite
from ..storage.parts import REQUESTS_PER_HOST
from ..storage.retries import storage_errors
from .outputs import named_parts, with_parts
from .sdk import Values, is_directory, variants_of

#: A placeholder for the host's working folder in a path, since that folder has a different path on each host.
_HOST_FOLDER = "{host}/"


class _Source(NamedTuple):
    """A folder whose files may be merged into one of the task's output directories."""

    #: The rank that reads the folder, and the index of that rank's host.
    rank: int
    node: int
    #: The directory's position in the rank's return value, such as ``o0/'model'``.
    place: str
    #: The local folder's path in a form that is valid on every host, or "" if there is no local folder.
    name: str
    #: The folder's URI, if the rank has already uploaded it.
    uri: str = ""
    #: The ``remote_directory`` that the user chose for the directory, if any.
    destination: str = ""
    #: If the output rank's folder holds a torch.distributed.checkpoint, the names of the shard files that it needs.
    shards: Sequence[str] = ()


def unite_directories(values: dict[str, Any], root: int | None, sdk: Values, worker: Worker) -> dict[str, Any]:
    """Returns this rank's outputs, with each directory replaced by the merged directory of all hosts.

    Every rank must call this. ``root`` is the output rank, or ``None`` for ``output_rank="all"``.
    """
    names = [name for name, kind in sdk.kinds.items() if kind.may_hold_directories]
    if not names or worker.place.world_size == 1:
        return values
    client, rank = worker.client, worker.place.rank

    def convert_each(convert: Callable[[str, Any], Any]) -> dict[str, Any]:
        # With output_rank="all" the ranks' lists are concatenated. Directories at the same index in two ranks' lists
        # must then stay separate, so a list's position includes the rank.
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
            shards = shards_named_in(folder, ".metadata") if folder and rank == root else []
            own.append(source._replace(destination=destination, shards=shards))
        return value

    convert_each(note)
    gathered = client.gather("named its directories", [worker.place.node_rank, own])
    groups = [
        [_Source(*each) for each in group]
        for group in client.broadcast("matched the directories", _match(gathered, root))
    ]
    uris = _Union(groups, root, sdk, worker).store() if groups else {}
    # Merged directories are replaced with their new URIs. Any other directory, such as one that an earlier task made,
    # is returned unchanged.
    united = {each.place: sdk.directory_at(uris[each.place]) for each in own if each.place in uris}
    return convert_each(united.get)


def _convert(value: Any, declared: Any, place: str, convert: Callable[[str, Any], Any], sdk: Values) -> Any:
    """Returns the value with each directory in it replaced by ``convert(place, directory)``.

    A plain path counts as a directory only if its declared type is a directory.
    """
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
    """Returns whether the folder contains the working, temporary or home directory, as "." and "/tmp" do.

    A rank whose value is discarded may return such a folder as a dummy, and its files must not be merged.
    """
    at_hand = (Path.cwd(), worker.folder / "work", Path(tempfile.gettempdir()), Path.home())
    return bool(folder and any(each.resolve().is_relative_to(folder.resolve()) for each in at_hand))


def _match(gathered: Sequence[Any], root: int | None) -> list[list[_Source]]:
    """Groups the ranks' folders by the output directory that they belong to.

    Only directories that may be incomplete are returned. In each group, the first folder's files take precedence.
    """
    returned = [_Source(*each) for _, sources in gathered for each in sources]
    first_ranks = {node: rank for rank, (node, _) in reversed(list(enumerate(gathered)))}
    leaders = {each.place: each for each in reversed(returned) if root in (None, each.rank)}
    groups = {place: [leader] for place, leader in leaders.items()}
    by_name = {each.name: place for place, each in leaders.items() if each.name}
    for each in returned:
        # Folders are also matched by name, since another rank's list may have the same folders in another order.
        is_in_place = root is None or (each.place in leaders and leaders[each.place].name == each.name)
        groups.get(each.place if is_in_place else by_name.get(each.name, each.place), []).append(each)

    has_returned = {(each.node, each.name) for each in returned}
    found = []
    for leader, *others in groups.values():
        others += [
            _Source(rank, node, leader.place, leader.name)
            for node, rank in sorted(first_ranks.items())
            if leader.name and (root is not None or (node, leader.name) not in has_returned)
        ]
        # The ranks of a host mostly return the same folder, so only the first of those ranks reads it.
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
    """Uploads this rank's share of the output directories that span several folders. Rank 0 plans the uploads."""

    def __init__(self, groups: Sequence[Sequence[_Source]], root: int | None, sdk: Values, worker: Worker) -> None:
        self._groups, self._root, self._sdk, self._worker = groups, root, sdk, worker
        #: The local path or URI of each folder that this rank contributes to a merge. A key is the index of the output
        #: directory, followed by the folder's index among that directory's sources.
        self._own = {
            f"{number} {index}": source.uri or self._local_path(source.name)
            for number, group in enumerate(groups)
            for index, source in enumerate(group)
            if source.rank == worker.place.rank
        }

    def store(self) -> dict[str, str]:
        """Merges and uploads the directories, and returns the URI of each by its position in the task's outputs."""
        client = self._worker.client
        with storage_errors("store a directory of the task's outputs", checkpoints=False):
            sizes = _merged(
                client.gather("listed its directories", {key: self._sizes(each) for key, each in self._own.items()})
            )
            listings = [self._candidates(number, sizes) for number in range(len(self._groups))] if sizes else []
            # Only files whose names clash are hashed, to tell identical copies from different files.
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
            # The remote folder is listed twice, since a listing can omit files without reporting an error.
            return self._sdk.storage.sizes(folder) | self._sdk.storage.sizes(folder)
        files = {name: Path(folder, name) for name in (names_in(Path(folder)) if os.path.isdir(folder) else ())}
        return {name: file.stat().st_size for name, file in files.items() if file.is_file()}

    def _candidates(self, number: int, sizes: Mapping[str, Mapping[str, int]]) -> dict[int, Listing]:
        """Lists the files to merge from each source folder. If a name clashes, the output rank's file wins."""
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
                return self._sdk.storage.copy(f"{folder}/{name}", Path(scratch, "file"))

        names = [name for name in self._sizes(folder) if name in clashes] if clashes else []
        return dict(zip(names, in_parallel(describe_file, names), strict=True))

    def _plan(self, number: int, listings: dict[int, Listing], described: Mapping[str, Listing]) -> Any:
        """Plans the merge of one directory, or returns ``None`` if the output rank's folder is already complete.

        The plan is the directory's URI and a list of (index of the source folder, name there, name in the output).
        """
        group = self._groups[number]
        if absent := set(group[0].shards).difference(*listings.values()):
            raise DistributedError(
                f"Output {group[0].place} would lack a part of its model: its .metadata names "
                f"{name_some(sorted(absent))}, which no host has in {self._local_path(group[0].name)}. Have all ranks "
                "save to a folder of one name, such as one in working_directory, or have each return the folder that "
                "it has written."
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

        storage.make_folder(target)
        elsewhere = [uri for uri, source in own.items() if uri != source]
        in_parallel(lambda uri: storage.copy(own[uri], uri), elsewhere, REQUESTS_PER_HOST)


def _merged(by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for each in by_rank for key, value in each.items()}


def _clashing_names(listings: Mapping[int, Listing]) -> dict[str, int]:
    counts = Counter(name for files in listings.values() for name in files)
    return {name: count for name, count in counts.items() if count > 1}
