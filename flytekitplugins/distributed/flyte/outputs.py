"""From what the ranks returned to the value that is the task's. Every rank comes here once all have returned."""

import base64
import copy
import os
import sys
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from flyteidl.core import literals_pb2
from flytekit import FlyteContext, StructuredDataset
from flytekit.core.type_engine import TypeEngine
from flytekit.models.core.types import BlobType
from flytekit.models.literals import Literal
from flytekit.models.types import LiteralType, SimpleType
from flytekit.types.directory import FlyteDirectory

from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..launch.job import Seat
from ..log import logger
from . import folders
from .reference import Task


def is_file_backed(kind: LiteralType) -> bool:
    return any(each.blob or each.schema or each.structured_dataset_type for each in _types_in(kind))


def unwrapped(value: Any) -> Any:
    """Without the wrappers that only work inside the process group."""
    torch = sys.modules.get("torch")
    if torch is None:
        return value
    if isinstance(value, tuple) or type(value) is list:
        return (tuple if isinstance(value, tuple) else list)(map(unwrapped, value))
    if type(value) is dict:
        return {key: unwrapped(each) for key, each in value.items()}
    if type(value).__name__ == "PyTorchCheckpoint":
        value = copy.copy(value)
        value.module = unwrapped(value.module)
    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        return value.module
    tensors = value.parameters() if isinstance(value, torch.nn.Module) else [value]
    if any(type(tensor).__name__ in ("DTensor", "FlatParameter") for tensor in tensors):
        raise DistributedError(
            f"The task returned a {type(value).__name__} that is sharded across the ranks, so this rank holds only a "
            "part of it. Save it with torch.distributed.checkpoint and return the FlyteDirectory, with "
            'output_rank="all".'
        )
    return value


class Outputs:
    def __init__(self, task: Task, value: Any, seat: Seat, ctx: FlyteContext) -> None:
        self._task, self._seat, self._ctx = task, seat, ctx
        self._types: dict[str, LiteralType] = {name: each.type for name, each in task.interface.outputs.items()}
        self._is_tuple = len(self._types) > 1 or bool(
            task.python_interface.output_tuple_name and isinstance(value, tuple)
        )
        parts = value if self._is_tuple else [value]
        self._values = dict(zip(self._types, parts, strict=False)) if isinstance(parts, tuple | list) else {}
        self._value = value

    def of(self, output_rank: int, *, merge: bool) -> Any:
        """On ``output_rank``, the task's value: with ``merge``, it has all ranks' lists, frames and directories."""
        merged = {}
        for name, declared in self._types.items():
            kind = _without_none(declared)
            if merge and _is_directory(kind):
                merged[name] = self._unite_directories(name)
            elif merge and kind.collection_type:
                merged[name] = self._join_lists(name)
            elif merge and kind.structured_dataset_type:
                merged[name] = self._join_frames(name)
            elif len(self._seat.place.hosts) > 1 and any(map(_is_directory, _types_in(kind))):
                self._warn_of_files_left_behind(name, output_rank)
        if not merged or len(self._values) != len(self._types):
            return self._value
        values = tuple({**self._values, **merged}.values())
        return values if self._is_tuple else values[0]

    def _warn_of_files_left_behind(self, name: str, output_rank: int) -> None:
        host = self._seat.place.current_host
        own = [file for folder in _folders_in(self._values.get(name)) for file in folders.names_in(folder)]
        gathered = self._seat.link.gather(f"listed {name}", [host, own], root=output_rank)
        if lacking := sorted({file for other, files in gathered if other != host for file in files} - set(own)):
            logger.warning(
                'Output %s is the one on %s, and lacks files that other hosts returned: %s. Set output_rank="all" to '
                "keep them, with the FlyteDirectory as an output of its own.",
                *(name, host, name_some(lacking)),
            )

    def _gather_literals(self, name: str) -> list[Literal]:
        own = None
        if (value := self._values.get(name)) is not None:
            literal = TypeEngine.to_literal(self._ctx, unwrapped(value), self._python_type(name), self._types[name])
            own = base64.b64encode(literal.to_flyte_idl().SerializeToString()).decode()
        parts = filter(None, self._seat.link.gather(f"converted {name}", own))
        return [Literal.from_flyte_idl(literals_pb2.Literal.FromString(base64.b64decode(part))) for part in parts]

    def _join_lists(self, name: str) -> list[Any] | None:
        if not (parts := self._gather_literals(name)):
            return None
        return [item for part in parts for item in TypeEngine.to_python_value(self._ctx, part, self._python_type(name))]

    def _join_frames(self, name: str) -> Any:
        literals = [part.scalar.union.value if part.scalar.union else part for part in self._gather_literals(name)]
        parts = [TypeEngine.to_python_value(self._ctx, part, StructuredDataset) for part in literals]
        if not parts:
            return None
        own = self._values.get(name)
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(own.dataframe if isinstance(own, StructuredDataset) else own, pandas.DataFrame):
            frames = [part.open(pandas.DataFrame).all() for part in parts]
            joined = pandas.concat(frames, ignore_index=all(isinstance(f.index, pandas.RangeIndex) for f in frames))
        else:
            import pyarrow

            joined = pyarrow.concat_tables([p.open(pyarrow.Table).all() for p in parts], promote_options="default")
        return joined if type(joined) is type(own) else StructuredDataset(dataframe=joined)

    def _unite_directories(self, name: str) -> Any:
        place, link, access = self._seat.place, self._seat.link, self._ctx.file_access
        own = self._values.get(name)
        folder = next(_folders_in(own), None)
        # A host's ranks mostly return one folder, which only the first of them need read.
        paths = link.gather(f"named {name}", [place.node_rank, folder and str(folder), own is not None and not folder])
        readers = {(node, path): rank for rank, (node, path, _) in reversed(list(enumerate(paths))) if path}
        if readers and (others := [rank for rank, (_, _, elsewhere) in enumerate(paths) if elsewhere]):
            raise DistributedError(
                f'With output_rank="all", output {name} must be a local directory on every rank or on none, but rank '
                f"{others[0]} returned one that is remote or does not exist."
            )
        reading = link.broadcast(f"shared out {name}", list(readers.values()))
        if not reading:
            return own
        listings = link.gather(f"listed {name}", folders.list_files(folder) if folder and place.rank in reading else {})
        owners, conflicts = folders.unite(dict(enumerate(listings)))
        uploads = [(rank, file, file) for file, rank in owners.items()]
        uploads += [(rank, file, f"{file}.rank-{rank}") for file, rank in conflicts]
        if conflicts:
            logger.warning(
                "In output %s, files of one name differ between hosts. The lowest host's keeps the name, and the "
                "others are stored as %s.",
                *(name, name_some([stored for _, _, stored in uploads[len(owners) :]])),
            )
        target = str(getattr(own, "remote_directory", None) or access.get_random_remote_directory()).rstrip("/")
        target, uploads = link.broadcast(f"planned {name}", [target, uploads])
        store = access.get_filesystem_for_path(target)
        if not access.is_remote(target):
            store.makedirs(target, exist_ok=True)
        mine = {stored: file for rank, file, stored in uploads if rank == place.rank}
        folders.in_parallel(lambda stored: store.put_file(f"{folder}/{mine[stored]}", f"{target}/{stored}"), mine)
        link.gather(f"uploaded {name}")
        return FlyteDirectory(target, remote_directory=False)

    def _python_type(self, name: str) -> Any:
        return self._task.python_interface.outputs[name]


def _is_directory(kind: LiteralType) -> bool:
    return bool(kind.blob and kind.blob.dimensionality == BlobType.BlobDimensionality.MULTIPART)


def _without_none(kind: LiteralType) -> LiteralType:
    variants = [each for each in kind.union_type.variants if each.simple != SimpleType.NONE] if kind.union_type else []
    return variants[0] if len(variants) == 1 else kind


def _types_in(kind: LiteralType) -> Iterator[LiteralType]:
    yield kind
    inner = [kind.collection_type, kind.map_value_type, *(kind.union_type.variants if kind.union_type else ())]
    if kind.structure and kind.structure.dataclass_type:
        inner += kind.structure.dataclass_type.values()
    for each in filter(None, inner):
        yield from _types_in(each)


def _folders_in(value: Any, *, nested: bool = False) -> Iterator[Path]:
    """The local directories that a value is or holds. Inside another value, a plain string is no directory."""
    if isinstance(value, FlyteDirectory):
        yield from () if value.remote_source else _folders_in(value.path)
    elif isinstance(value, str | Path):
        yield from [Path(value).absolute()] if not nested and os.path.isdir(value) else ()
    elif isinstance(value, list | dict) or is_dataclass(value):
        parts = value if isinstance(value, list) else value.values() if isinstance(value, dict) else _fields(value)
        for part in parts:
            yield from _folders_in(part, nested=True)


def _fields(value: Any) -> list[Any]:
    return [getattr(value, each.name, None) for each in fields(value)]
