"""Writes all ranks' values as one torch.distributed.checkpoint, storing equal values once and keeping others apart.

torch assumes that two ranks' tensors with the same key are replicas, and stores only one. That is wrong for experts,
pipeline stages and counters. So each rank hashes its values, and a key whose values differ is stored once for each
distinct value, as ``KEY@rank-N``, where N is the lowest rank that has that value.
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
    """Describes one value or shard that a rank holds. It is several times faster to send than torch's ``WriteItem``."""

    key: str
    digest: str
    #: The tensor's dtype and full shape, and the shard's offsets and sizes. They are empty for a pickled value.
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    @property
    def cost(self) -> int:
        """The estimated cost of writing this value or shard: its bytes, plus a fixed overhead worth 256 KiB."""
        return 2**18 + (math.prod(self.sizes) * self.dtype.itemsize if self.dtype else 0)


@dataclass(frozen=True)
class Written:
    """The keys whose values a save has found to differ between the ranks."""

    #: Maps each of this rank's keys that differed between ranks to the key under which its value is stored.
    own_keys: dict[str, str]
    #: All keys whose values differed between ranks. The list is filled only on rank 0.
    differing: list[str]


def layout_key(name: str) -> str:
    return f"{name}/layout"


def write(
    leaves: Leaves, layouts: Mapping[str, Layout], folder: Path, rank: int, check: Callable[[Collection[str]], None]
) -> Written | None:
    """Writes this rank's share of the checkpoint into ``folder``. All ranks must call it together.

    A rank that fails raises its own error, and the other ranks return ``None``. ``check`` is called with the keys that
    this rank is about to write, so that a value which all ranks hold is checked only once.
    """
    values = {**leaves.values, **{layout_key(name): vars(layout) for name, layout in layouts.items()}}
    buffers = [key for layout in layouts.values() for item in layout.buffers for key in keys_in(layout.items[item])]
    planner = _Planner(values, leaves.paths, {*buffers, *map(layout_key, layouts)}, check)
    try:
        with _checksums_on(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            # These local files are about to be uploaded, so they need no fsync.
            save({}, storage_writer=FileSystemWriter(folder, sync_files=False), planner=planner)
    # CheckpointException holds every rank's failure, and `except Exception` does not catch it.
    except CheckpointException as error:
        if rank in error.failures:
            raise error.failures[rank][0] from error
        return None
    return Written(planner.own_keys, planner.differing)


class _Planner(SavePlanner):
    """A save planner that hashes each rank's values, and decides on rank 0 which rank writes each, under which key.

    If a key in ``with_default`` differs between ranks, the lowest rank's value keeps the plain key, so that any reader
    finds a value. Any other differing key gets only per-rank keys, so that no reader gets another rank's value.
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
        """Does nothing, since this planner got the values to save in its constructor.

        They are not passed through ``dcp.save()``, which would call ``state_dict()`` on any value that has it.
        """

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
    """Returns whether a DTensor is sharded over all ranks, as under FSDP2, so that it has no replicas to hash."""
    return (
        isinstance(value, DTensor)
        and value.device_mesh.size() == torch.distributed.get_world_size()
        and all(placement.is_shard() for placement in value.placements)
    )


def _are_one_value(distinct: Collection[_Piece]) -> bool:
    """Returns whether the ranks' pieces are replicas of one value, or consistent shards of exactly one tensor."""
    wholes = {(piece.dtype, piece.shape) for piece in distinct}
    if len(wholes) > 1 or len({(piece.offsets, piece.sizes) for piece in distinct}) < len(distinct):
        return False
    return sum(math.prod(piece.sizes) for piece in distinct) == math.prod(wholes.pop()[1])


def _share_out(holders: Mapping[_Piece, Mapping[int, int]], world_size: int) -> list[list[int]]:
    """Assigns each piece to one of the ranks that hold it, so that all ranks write about the same amount.

    ``holders`` and the result identify a rank's pieces by their positions in its save plan. Every rank reads all the
    scalars, such as Adam's steps, so the lowest rank writes them side by side and one request can fetch them.
    """
    small: list[list[int]] = [[] for _ in range(world_size)]
    large: list[list[int]] = [[] for _ in range(world_size)]
    loads = [0] * world_size
    # Pieces with only one possible writer are assigned first, then the largest, so that small ones even out the load.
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
    # torch's tools for converting a checkpoint use these paths to rebuild the nested state.
    return Metadata(stored, planner_data={key: paths.get(key, (key,)) for key in stored})


@contextmanager
def _checksums_on() -> Iterator[None]:
    """Turns on ``torch.save``'s CRC checksums in the block. Without them a checkpoint would load as damaged.

    From torch 2.6 on, the user's program can switch them off.
    """
    is_off = hasattr(torch.serialization, "get_crc32_options") and not torch.serialization.get_crc32_options()
    try:
        if is_off:
            torch.serialization.set_crc32_options(True)
        yield
    finally:
        if is_off:
            torch.serialization.set_crc32_options(False)
