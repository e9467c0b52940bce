"""``output_rank="all"``: one list, frame or directory from the parts that all ranks have returned."""

import base64
import os
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flyteidl.core import literals_pb2
from flytekit import FlyteContext, StructuredDataset
from flytekit.core.type_engine import TypeEngine
from flytekit.models.literals import Literal
from flytekit.models.types import LiteralType
from flytekit.types.directory import FlyteDirectory

from ..checkpoints import folders
from ..checkpoints.failures import explained
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..frameworks import portable
from ..runtime import Worker
from . import frames
from .state import storage_of


class _Directory(NamedTuple):
    """What one rank has returned for a ``FlyteDirectory`` output."""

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
    python_type: Any
    literal_type: LiteralType
    root: int
    worker: Worker
    ctx: FlyteContext

    def join_lists(self) -> list[Any] | None:
        if not (parts := self._gather_literals(self.value)):
            return None
        return [item for part in parts for item in TypeEngine.to_python_value(self.ctx, part, self.python_type)]

    def take_from(self, rank: int) -> Any:
        parts = self._gather_literals(self.value if self.worker.place.rank == rank else None)
        return TypeEngine.to_python_value(self.ctx, parts[0], self.python_type) if parts else None

    def join_frames(self) -> Any:
        own, client = self.value, self.worker.client
        is_wrapped = isinstance(own, StructuredDataset)
        frame, pandas = own.dataframe if is_wrapped else own, sys.modules.get("pandas")
        form = {
            "is_pandas": bool(pandas and isinstance(frame, pandas.DataFrame)),
            "is_wrapped": is_wrapped,
            "destination": own.uri if is_wrapped and frame is not None else None,
        }
        forms = client.gather(f"described {self.name}", form, root=self.root)
        # A URI that several ranks name is the place of the whole. Written there, each part would replace the last.
        named = Counter(each["destination"] for each in forms if each["destination"])
        shared = client.broadcast(f"placed {self.name}", [uri for uri in named if named[uri] > 1], root=self.root)
        if form["destination"] in shared:
            own = StructuredDataset(dataframe=frame)
        literals = [part.scalar.union.value if part.scalar.union else part for part in self._gather_literals(own)]
        if not literals:
            return None
        parts = [TypeEngine.to_python_value(self.ctx, part, StructuredDataset) for part in literals]
        from_pandas, wrapped = (any(each[key] for each in forms) for key in ("is_pandas", "is_wrapped"))
        joined = frames.join_pandas(parts) if from_pandas else frames.join_arrow(parts, may_be_pandas=wrapped)
        if not wrapped and (from_pandas or type(joined) is type(own)):
            return joined
        return StructuredDataset(dataframe=joined, uri=next(iter(shared), None))

    def unite_directories(self) -> "FlyteDirectory[Any] | None":
        """Returns ``None`` on every rank if no rank has a local directory."""
        name, place, client = self.name, self.worker.place, self.worker.client
        folder, destination = local_folder(self.value), getattr(self.value, "remote_directory", None)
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
        access = self.ctx.file_access
        target = next(filter(None, (each.destination for each in named)), access.get_random_remote_directory())
        target = target.rstrip("/") if access.is_remote(target) else os.path.abspath(access.strip_file_header(target))
        target, uploads = client.broadcast(f"planned {name}", [target, uploads])
        mine = {f"{target}/{stored}": Path(folder or "", file) for rank, file, stored in uploads if rank == place.rank}
        with explained(f"store output {name} at {target}", checkpoints=False):
            if not access.is_remote(target):
                os.makedirs(target, exist_ok=True)
            storage = storage_of(self.ctx)
            folders.in_parallel(lambda uri: storage.upload(mine[uri], uri), mine)
        client.gather(f"uploaded {name}")
        return FlyteDirectory(target, remote_directory=False)

    def _gather_literals(self, value: Any) -> list[Literal]:
        own = None
        if value is not None:
            literal = TypeEngine.to_literal(self.ctx, portable(value), self.python_type, self.literal_type)
            own = base64.b64encode(literal.to_flyte_idl().SerializeToString()).decode()
        parts = filter(None, self.worker.client.gather(f"converted {self.name}", own, root=self.root))
        return [Literal.from_flyte_idl(literals_pb2.Literal.FromString(base64.b64decode(part))) for part in parts]


def local_folder(value: Any) -> Path | None:
    """The local directory that a value declared as ``FlyteDirectory`` stands for."""
    if isinstance(value, FlyteDirectory):
        value = None if value.remote_source else value.path
    return Path(value).absolute() if isinstance(value, str | Path) and os.path.isdir(value) else None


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
