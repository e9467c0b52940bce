"""``output_rank="all"``: one list, frame or directory from the parts that all ranks have returned."""

import base64
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints import folders
from ..checkpoints.failures import explained
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..frameworks import portable
from ..runtime import Worker
from .output_types import Values


class _Directory(NamedTuple):
    """What one rank has returned for a directory output."""

    node: int | None
    is_given: bool
    #: An empty string if it is remote or does not exist.
    local_path: str
    #: Its ``remote_directory``, or an empty string.
    destination: str


@dataclass(frozen=True)
class Part:
    """This rank's value for one output. Every rank calls the same method, and ``root`` gets the whole."""

    name: str
    #: ``None`` if this rank has no part.
    value: Any
    root: int
    worker: Worker
    sdk: Values

    def join_lists(self) -> list[Any] | None:
        if not (parts := self.gather_literals(self.value)):
            return None
        return [item for part in parts for item in self.sdk.decode(self.name, part)]

    def take_from(self, rank: int) -> Any:
        parts = self.gather_literals(self.value if self.worker.place.rank == rank else None)
        return self.sdk.decode(self.name, parts[0]) if parts else None

    def unite_directories(self) -> Any:
        """Returns ``None`` on every rank if no rank has a local directory."""
        name, place, client = self.name, self.worker.place, self.worker.client
        folder, destination = self.sdk.folder_to_unite(self.value), getattr(self.value, "remote_directory", None)
        own = _Directory(place.node_rank, self.value is not None, str(folder or ""), str(destination or ""))
        named = [_Directory(*each) for each in client.gather(f"named {name}", own)]
        # A host's ranks mostly return one folder, which only the first of them need read.
        readers = {
            (each.node, each.local_path): rank for rank, each in reversed([*enumerate(named)]) if each.local_path
        }
        if readers and (others := [rank for rank, each in enumerate(named) if each.is_given and not each.local_path]):
            raise DistributedError(
                f'With output_rank="all", output {name} must be a local directory on every rank or on none, but rank '
                f"{others[0]} returned one that is remote or does not exist."
            )
        reading = client.broadcast(f"shared out {name}", list(readers.values()))
        if not reading:
            return None
        listings = client.gather(
            f"listed {name}", folders.list_files(folder) if folder and place.rank in reading else {}
        )
        uploads = _plan_uploads(dict(enumerate(listings)))
        if renamed := [stored for _, file, stored in uploads if stored != file]:
            client.warn(
                f"In output {name}, files of one name differ between hosts. The lowest host's keeps the name, and "
                f"the others are stored as {name_some(renamed)}."
            )
        target = self.sdk.place_for_directory(next(filter(None, (each.destination for each in named)), None))
        target, uploads = client.broadcast(f"planned {name}", [target, uploads])
        mine = {f"{target}/{stored}": Path(folder or "", file) for rank, file, stored in uploads if rank == place.rank}
        with explained(f"store output {name} at {target}", checkpoints=False):
            if "://" not in target:
                os.makedirs(target, exist_ok=True)
            folders.in_parallel(lambda uri: self.sdk.storage.upload(mine[uri], uri), mine)
        client.gather(f"uploaded {name}")
        return self.sdk.directory_at(target)

    def gather_literals(self, value: Any) -> list[bytes]:
        """``root`` gets those of the ranks whose value is not ``None``, in their order."""
        own = None if value is None else base64.b64encode(self.sdk.encode(self.name, portable(value))).decode()
        parts = self.worker.client.gather(f"converted {self.name}", own, root=self.root)
        return [base64.b64decode(part) for part in parts if part is not None]


def _plan_uploads(listings: dict[int, folders.Listing]) -> list[tuple[int, str, str]]:
    """Returns (rank, its file, the name under which that is stored), with no name used twice."""
    owners, conflicts = folders.unite(listings)
    uploads = [(rank, file, file) for file, rank in owners.items()]
    taken = {*owners, *folders.parents_of(owners)}
    for file, rank in conflicts:
        stored = file
        while stored in taken or stored == file:
            stored += f".rank-{rank}"
        taken.add(stored)
        uploads.append((rank, file, stored))
    return uploads
