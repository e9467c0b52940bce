"""Writes all ranks' leaves as one torch.distributed.checkpoint, in which nothing is stored twice or mixed up.

torch takes two ranks' tensors for copies of each other if they have the same key, and stores either. That is wrong for
experts, pipeline stages and counters. So each rank hashes what it has, and a key whose values differ is stored once for
each different value, as ``KEY@rank-N``, where N is the lowest rank that has that value.
"""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import (
    create_default_global_save_plan,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.utils import find_state_dict_object

from ..content import content_hash, tensor_hash
from .trees import DTensor, Layout, Leaves, is_dense, keys_in

OF_RANK = "@rank-"

#: One rank's items for one key, each with its hash.
_Pieces = list[tuple[WriteItem, str]]


@dataclass(frozen=True)
class Written:
    """What the ranks have found to differ between them."""

    #: For each such key of this rank's, the key under which this rank's value is stored.
    own_keys: dict[str, str]
    #: All such keys. Only rank 0 knows them.
    differing: list[str]


def layout_key(name: str) -> str:
    return f"{name}/layout"


def write(leaves: Leaves, layouts: Mapping[str, Layout], folder: Path, rank: int) -> Written | None:
    """All ranks call it together. A rank that fails raises its own error, and the others then return ``None``."""
    values = {**leaves.values, **{layout_key(name): vars(layout) for name, layout in layouts.items()}}
    buffers = [key for layout in layouts.values() for item in layout.buffers for key in keys_in(layout.items[item])]
    planner = _Planner(values, leaves.paths, {*buffers, *map(layout_key, layouts)})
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

    def __init__(self, values: Mapping[str, Any], paths: Mapping[str, Any], with_default: Collection[str]) -> None:
        self._values, self._paths, self._with_default = values, paths, with_default
        self.own_keys: dict[str, str] = {}
        self.differing: list[str] = []
        self._original_keys: dict[str, str] = {}

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        """The values do not come through ``save()``, which would replace one that has a ``state_dict()`` method."""

    def create_local_plan(self) -> SavePlan:
        tensors = {key: value for key, value in self._values.items() if is_dense(value)}
        items = create_default_local_save_plan(tensors, True).items
        items += [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in self._values if key not in tensors]
        return SavePlan(items, planner_data=(list(map(self._hash, items)), self._paths, self._with_default))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        pieces: defaultdict[str, dict[int, _Pieces]] = defaultdict(dict)
        paths: dict[str, Any] = {}
        with_default: set[str] = set()
        for rank, plan in enumerate(all_plans):
            hashes, ranks_paths, ranks_defaults = plan.planner_data
            paths.update(ranks_paths)
            with_default.update(ranks_defaults)
            for item, digest in zip(plan.items, hashes, strict=True):
                pieces[item.index.fqn].setdefault(rank, []).append((item, digest))

        own_keys: list[dict[str, str]] = [{} for _ in all_plans]
        copies: defaultdict[MetadataIndex, dict[int, WriteItem]] = defaultdict(dict)
        for key, by_rank in pieces.items():
            if not _are_one_value(by_rank):
                self.differing.append(key)
                for rank, lowest in _lowest_equal_ranks(by_rank).items():
                    is_default = key in with_default and lowest == min(by_rank)
                    own_keys[rank][key] = key if is_default else f"{key}{OF_RANK}{lowest}"
            for rank, ranks_pieces in by_rank.items():
                for item, _ in ranks_pieces:
                    if key in own_keys[rank]:
                        item = replace(item, index=replace(item.index, fqn=own_keys[rank][key]))
                    copies[item.index][rank] = item

        shares = _share_out(copies.values(), len(all_plans))
        plans, metadata = create_default_global_save_plan(
            [replace(plan, items=shares[rank], planner_data=own_keys[rank]) for rank, plan in enumerate(all_plans)]
        )
        # torch's tools for converting a checkpoint nest its values by these paths.
        nesting = {key: paths.get(key, (key,)) for key in metadata.state_dict_metadata}
        return plans, replace(metadata, planner_data=nesting)

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        self.own_keys = new_plan.planner_data
        self._original_keys = {stored: key for key, stored in self.own_keys.items()}
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        index = write_item.index
        value = self._values[self._original_keys.get(index.fqn, index.fqn)]
        if write_item.type is WriteItemType.BYTE_IO:
            torch.save(value, pickled := io.BytesIO())
            return pickled
        part: torch.Tensor = find_state_dict_object({index.fqn: value}, index)
        return part

    def _hash(self, item: WriteItem) -> str:
        value = self._values[item.index.fqn]
        if _is_split_among_all_ranks(value):
            return ""
        part = value if item.type is WriteItemType.BYTE_IO else self.resolve_data(item)
        return tensor_hash(part) if type(part) is torch.Tensor and is_dense(part) else content_hash(part)


def _is_split_among_all_ranks(value: Any) -> bool:
    """Whether no other rank can have a copy of this rank's part, as under FSDP2, so that it need not be hashed."""
    return (
        isinstance(value, DTensor)
        and value.device_mesh.size() == torch.distributed.get_world_size()
        and all(placement.is_shard() for placement in value.placements)
    )


def _describe(item: WriteItem) -> tuple[Any, Any]:
    """Returns what the whole value is, and which part of it the item is."""
    if (data := item.tensor_data) is None:
        return None, None
    return (item.type, data.size, data.properties.dtype), (data.chunk.offsets, data.chunk.sizes)


def _are_one_value(by_rank: Mapping[int, _Pieces]) -> bool:
    """Whether the ranks' pieces are copies of one value, or parts that agree and make up exactly one tensor."""
    distinct = {(*_describe(item), digest) for pieces in by_rank.values() for item, digest in pieces}
    wholes, parts = {whole for whole, _, _ in distinct}, {part for _, part, _ in distinct}
    if len(wholes) > 1 or len(parts) < len(distinct):
        return False
    whole = wholes.pop()
    return whole is None or sum(math.prod(sizes) for _, sizes in parts) == math.prod(whole[1])


def _lowest_equal_ranks(by_rank: Mapping[int, _Pieces]) -> dict[int, int]:
    lowest: dict[object, int] = {}
    return {
        rank: lowest.setdefault(tuple((_describe(item), digest) for item, digest in pieces), rank)
        for rank, pieces in by_rank.items()
    }


def _share_out(copies: Collection[Mapping[int, WriteItem]], world_size: int) -> Sequence[list[WriteItem]]:
    """Gives each item to one of the ranks that have it, so that all write about as much.

    Every rank reads all the scalars, such as Adam's steps. The lowest rank writes those side by side, so that one
    request can fetch them.
    """
    small: list[list[WriteItem]] = [[] for _ in range(world_size)]
    large: list[list[WriteItem]] = [[] for _ in range(world_size)]
    loads = [0] * world_size
    for by_rank in sorted(copies, key=len):
        data = by_rank[lowest := min(by_rank)].tensor_data
        if data is None or not data.size:
            small[lowest].append(by_rank[lowest])
            continue
        rank = min(by_rank, key=loads.__getitem__)
        large[rank].append(by_rank[rank])
        loads[rank] += math.prod(data.chunk.sizes) * data.properties.dtype.itemsize
    return [first + rest for first, rest in zip(small, large, strict=True)]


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
