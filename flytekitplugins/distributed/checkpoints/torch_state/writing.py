"""Writes all ranks' leaves as one torch.distributed.checkpoint, in which nothing is stored twice or mixed up.

torch takes two ranks' tensors for copies of each other if they have the same key, and stores either. That is wrong for
experts, pipeline stages and counters. So each rank hashes what it has, and a key whose values differ is stored once for
each different value, as ``KEY@rank-N``, where N is the lowest rank that has that value.
"""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.utils import find_state_dict_object

from ...frameworks.content import content_hash, tensor_hash
from .trees import DTensor, Layout, Leaves, is_dense, keys_in

OF_RANK = "@rank-"


class _Piece(NamedTuple):
    """A value or a shard that one rank has. torch's own description of it takes several times as long to send."""

    key: str
    digest: str
    #: The tensor's type and shape, and the offsets and sizes of the shard. A pickled value has none.
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    @property
    def cost(self) -> int:
        """In bytes. Writing even an empty piece takes about as long as a quarter of a MiB."""
        return 2**18 + (math.prod(self.sizes) * self.dtype.itemsize if self.dtype else 0)


@dataclass(frozen=True)
class Written:
    """What the ranks have found to differ between them."""

    #: For each such key of this rank's, the key under which this rank's value is stored.
    own_keys: dict[str, str]
    #: All such keys. Only rank 0 knows them.
    differing: list[str]


def layout_key(name: str) -> str:
    return f"{name}/layout"


def write(
    leaves: Leaves, layouts: Mapping[str, Layout], folder: Path, rank: int, check: Callable[[Collection[str]], None]
) -> Written | None:
    """All ranks call it together. A rank that fails raises its own error, and the others then return ``None``.

    ``check`` gets the keys that this rank is about to write, so that a value which all ranks have is checked once.
    """
    values = {**leaves.values, **{layout_key(name): vars(layout) for name, layout in layouts.items()}}
    buffers = [key for layout in layouts.values() for item in layout.buffers for key in keys_in(layout.items[item])]
    planner = _Planner(values, leaves.paths, {*buffers, *map(layout_key, layouts)}, check)
    try:
        with _checksums_on(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            # The files are only on their way to the store, so they need not be flushed to the disk.
            save({}, storage_writer=FileSystemWriter(folder, sync_files=False), planner=planner)
    except CheckpointException as error:  # It holds every rank's failure, and `except Exception` does not catch it.
        if rank in error.failures:
            raise error.failures[rank][0] from error
        return None
    return Written(planner.own_keys, planner.differing)


class _Planner(SavePlanner):
    """Hashes each rank's values, and then decides on rank 0 which rank writes which, and under what key.

    The lowest rank's value for a key of ``with_default`` keeps that key, so that any reader finds one there. For any
    other key that differs, a reader that does not know its rank finds nothing rather than the wrong value.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        paths: Mapping[str, Any],
        with_default: Collection[str],
        check: Callable[[Collection[str]], None],
    ) -> None:
        self._values, self._paths, self._with_default, self._check = values, paths, with_default, check
        self._items: list[WriteItem] = []
        self.own_keys: dict[str, str] = {}
        self.differing: list[str] = []
        self._original_keys: dict[str, str] = {}

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        """The values do not come through ``save()``, which would replace one that has a ``state_dict()`` method."""

    def create_local_plan(self) -> SavePlan:
        tensors = {key: value for key, value in self._values.items() if is_dense(value)}
        pickled = [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in self._values if key not in tensors]
        self._items = [*create_default_local_save_plan(tensors, True).items, *pickled]
        return SavePlan([], planner_data=(list(map(self._describe, self._items)), self._paths, self._with_default))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        by_key: defaultdict[str, dict[int, list[_Piece]]] = defaultdict(dict)
        paths: dict[str, Any] = {}
        with_default: set[str] = set()
        for rank, plan in enumerate(all_plans):
            pieces, ranks_paths, ranks_defaults = plan.planner_data
            paths.update(ranks_paths)
            with_default.update(ranks_defaults)
            for piece in pieces:
                by_key[piece.key].setdefault(rank, []).append(piece)

        own_keys: list[dict[str, str]] = [{} for _ in all_plans]
        for key, by_rank in by_key.items():
            if not _are_one_value({piece for pieces in by_rank.values() for piece in pieces}):
                self.differing.append(key)
                lowest_ranks: dict[tuple[_Piece, ...], int] = {}
                for rank, pieces in by_rank.items():
                    lowest = lowest_ranks.setdefault(tuple(pieces), rank)
                    is_default = key in with_default and lowest == min(by_rank)
                    own_keys[rank][key] = key if is_default else f"{key}{OF_RANK}{lowest}"

        holders: defaultdict[_Piece, dict[int, int]] = defaultdict(dict)
        for rank, plan in enumerate(all_plans):
            for position, piece in enumerate(plan.planner_data[0]):
                stored = piece._replace(key=own_keys[rank][piece.key]) if piece.key in own_keys[rank] else piece
                holders[stored][rank] = position
        shares = _share_out(holders, len(all_plans))
        plans = [replace(plan, planner_data=(shares[rank], own_keys[rank])) for rank, plan in enumerate(all_plans)]
        return plans, _metadata_of(holders, paths)

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        positions, self.own_keys = new_plan.planner_data
        self._original_keys = {stored: key for key, stored in self.own_keys.items()}
        items = [self._items[position] for position in positions]
        self._check({item.index.fqn for item in items})
        for number, item in enumerate(items):
            if stored := self.own_keys.get(item.index.fqn):
                items[number] = replace(item, index=replace(item.index, fqn=stored))
        return replace(new_plan, items=items)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        index = write_item.index
        value = self._values[self._original_keys.get(index.fqn, index.fqn)]
        if write_item.type is WriteItemType.BYTE_IO:
            torch.save(value, pickled := io.BytesIO())
            return pickled
        part: torch.Tensor = find_state_dict_object({index.fqn: value}, index)
        return part

    def _describe(self, item: WriteItem) -> _Piece:
        value = self._values[key := item.index.fqn]
        if (data := item.tensor_data) is None:
            return _Piece(key, content_hash(value))
        place = map(tuple, (data.size, data.chunk.offsets, data.chunk.sizes))
        return _Piece(key, self._hash(item), data.properties.dtype, *place)

    def _hash(self, item: WriteItem) -> str:
        if _is_split_among_all_ranks(self._values[item.index.fqn]):
            return ""
        part = self.resolve_data(item)
        return tensor_hash(part) if type(part) is torch.Tensor else content_hash(part)


def _is_split_among_all_ranks(value: Any) -> bool:
    """Whether no other rank can have a copy of this rank's part, as under FSDP2, so that it need not be hashed."""
    return (
        isinstance(value, DTensor)
        and value.device_mesh.size() == torch.distributed.get_world_size()
        and all(placement.is_shard() for placement in value.placements)
    )


def _are_one_value(distinct: Collection[_Piece]) -> bool:
    """Whether the ranks have copies of one value, or shards that agree and make up exactly one tensor."""
    wholes = {(piece.dtype, piece.shape) for piece in distinct}
    if len(wholes) > 1 or len({(piece.offsets, piece.sizes) for piece in distinct}) < len(distinct):
        return False
    return sum(math.prod(piece.sizes) for piece in distinct) == math.prod(wholes.pop()[1])


def _share_out(holders: Mapping[_Piece, Mapping[int, int]], world_size: int) -> list[list[int]]:
    """Gives each piece to one of the ranks that hold it, so that all write about as much.

    ``holders`` and the result know a rank's pieces by their positions in its plan. Every rank reads all the scalars,
    such as Adam's steps. The lowest rank writes those side by side, so that one request can fetch them.
    """
    small: list[list[int]] = [[] for _ in range(world_size)]
    large: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0] * world_size
    # The pieces that leave no choice come first, and then the large ones, so that small ones can even out the rest.
    for piece in sorted(holders, key=lambda each: (bool(each.shape) and len(holders[each]) > 1, -each.cost)):
        rank = min(holders[piece], key=loads.__getitem__) if piece.shape else min(holders[piece])
        (large if piece.shape else small)[rank].append(holders[piece][rank])
        loads[rank] += piece.cost
    return [first + rest for first, rest in zip(small, large, strict=True)]


def _metadata_of(pieces: Iterable[_Piece], paths: Mapping[str, Any]) -> Metadata:
    stored: dict[str, Any] = {}
    for piece in pieces:
        if piece.dtype is None:
            stored[piece.key] = BytesStorageMetadata()
            continue
        if piece.key not in stored:
            stored[piece.key] = TensorStorageMetadata(TensorProperties(piece.dtype), torch.Size(piece.shape), [])
        stored[piece.key].chunks.append(ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes)))
    # torch's tools for converting a checkpoint nest its values by these paths.
    return Metadata(stored, planner_data={key: paths.get(key, (key,)) for key in stored})


@contextmanager
def _checksums_on() -> Iterator[None]:
    """From torch 2.6 a program can switch them off, and its checkpoints would then seem damaged."""
    is_off = hasattr(torch.serialization, "get_crc32_options") and not torch.serialization.get_crc32_options()
    try:
        if is_off:
            torch.serialization.set_crc32_options(True)
        yield
    finally:
        if is_off:
            torch.serialization.set_crc32_options(False)
