"""Plans which rank writes each value of a state, storing equal values once and keeping others apart.

torch assumes that two ranks' tensors with the same key are replicas, and stores only one. That is wrong for experts,
pipeline stages and counters. So each rank hashes its values, and a key whose values differ is stored once for each
distinct value, as ``KEY@rank-N``, where N is the lowest rank that has that value.

The hashes are compared at every save. The rest of a plan follows from the state's structure and from which hashes are
equal, so it is made again only when one of those has changed.
"""

import math
import pickle
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

from .trees import DTensor, is_dense

OF_RANK = "@rank-"


class _Piece(NamedTuple):
    """Describes one value or shard that a rank holds. It is several times faster to send than torch's ``WriteItem``."""

    key: str
    #: The tensor's dtype and full shape, and the shard's offsets and sizes. They are empty for a pickled value.
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    #: Pieces of one key have equal numbers here if their hashes are equal. Only rank 0 knows it.
    content: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize if self.dtype else 0

    @property
    def cost(self) -> int:
        """The estimated cost of writing this value or shard: its bytes, plus a fixed overhead worth 256 KiB."""
        return 2**18 + self.size


@dataclass(frozen=True)
class LocalPlan:
    """The values and shards that one rank holds."""

    items: list[WriteItem]
    pieces: list[_Piece]
    #: What rank 0 needs to know of them, pickled, so that it can see at once whether anything has changed.
    description: bytes


@dataclass(frozen=True)
class GlobalPlan:
    """What each rank writes. The lists have an element for each rank."""

    #: The positions, in the rank's ``LocalPlan``, of the items that it writes.
    shares: list[list[int]]
    #: For each of the rank's keys that differed between ranks, the key under which its value is stored.
    own_keys: list[dict[str, str]]
    differing: list[str]
    metadata: Metadata


class Plans:
    """Makes one rank's plans, and remembers the last of each kind."""

    def __init__(self) -> None:
        self._local: tuple[object, LocalPlan] | None = None
        self._global: tuple[object, GlobalPlan] | None = None
        self._pieces: dict[bytes, list[_Piece]] = {}

    def local_plan(self, values: Mapping[str, Any], paths: Mapping[str, Any], with_default: set[str]) -> LocalPlan:
        """Lists a rank's values and shards.

        If a key in ``with_default`` differs between ranks, the lowest rank's value keeps the plain key, so that any
        reader finds a value. Any other differing key gets only per-rank keys, so that no reader gets another rank's.
        """
        structure = [(key, _structure_of(value)) for key, value in values.items()], paths, with_default
        if not (self._local and self._local[0] == structure):
            tensors = {key: value for key, value in values.items() if is_dense(value)}
            pickled = [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in values if key not in tensors]
            items = [*create_default_local_save_plan(tensors, True).items, *pickled]
            pieces = list(map(_piece_of, items))
            self._local = structure, LocalPlan(items, pieces, pickle.dumps((pieces, paths, with_default)))
        return self._local[1]

    def global_plan(self, descriptions: Sequence[bytes], hashes: Sequence[Sequence[str]]) -> GlobalPlan:
        """Shares out the writing on rank 0, from each rank's ``LocalPlan.description`` and the hashes of its items."""
        self._pieces = {each: self._pieces.get(each) or pickle.loads(each)[0] for each in descriptions}
        numbers: dict[tuple[str, str], int] = {}
        contents = [
            [
                numbers.setdefault((piece.key, digest), len(numbers))
                for piece, digest in zip(self._pieces[each], own, strict=True)
            ]
            for each, own in zip(descriptions, hashes, strict=True)
        ]
        if not (self._global and self._global[0] == (descriptions, contents)):
            self._global = (descriptions, contents), _plan(descriptions, contents)
        return self._global[1]


def _structure_of(value: Any) -> object:
    """Returns all that decides a value's write items. A tensor whose class may decide them is unlike any other."""
    if not is_dense(value):
        return None
    if type(value) is DTensor and type(local := value.to_local()) is torch.Tensor:
        return value.dtype, value.shape, local.shape, value.placements, hash(value.device_mesh)
    return (value.dtype, value.shape) if type(value) in (torch.Tensor, torch.nn.Parameter) else object()


def _piece_of(item: WriteItem) -> _Piece:
    if (data := item.tensor_data) is None:
        return _Piece(item.index.fqn)
    return _Piece(
        item.index.fqn, data.properties.dtype, tuple(data.size), tuple(data.chunk.offsets), tuple(data.chunk.sizes)
    )


def _plan(descriptions: Sequence[bytes], contents: Sequence[Sequence[int]]) -> GlobalPlan:
    by_key: defaultdict[str, dict[int, list[_Piece]]] = defaultdict(dict)
    paths: dict[str, Any] = {}
    with_default: set[str] = set()
    held: list[list[_Piece]] = []
    for rank, (pieces, ranks_paths, ranks_defaults) in enumerate(map(pickle.loads, descriptions)):
        paths.update(ranks_paths)
        with_default.update(ranks_defaults)
        held.append([piece._replace(content=number) for piece, number in zip(pieces, contents[rank], strict=True)])
        for piece in held[rank]:
            by_key[piece.key].setdefault(rank, []).append(piece)

    own_keys: list[dict[str, str]] = [{} for _ in held]
    differing = [key for key, each in by_key.items() if not _are_one_value(set().union(*each.values()))]
    for key in differing:
        lowest_ranks: dict[tuple[_Piece, ...], int] = {}
        for rank, pieces in by_key[key].items():
            lowest = lowest_ranks.setdefault(tuple(pieces), rank)
            is_default = key in with_default and lowest == min(by_key[key])
            own_keys[rank][key] = key if is_default else f"{key}{OF_RANK}{lowest}"

    holders: defaultdict[_Piece, dict[int, int]] = defaultdict(dict)
    for rank, pieces in enumerate(held):
        for position, piece in enumerate(pieces):
            stored = piece._replace(key=own_keys[rank][piece.key]) if piece.key in own_keys[rank] else piece
            holders[stored][rank] = position
    return GlobalPlan(_share_out(holders, len(held)), own_keys, differing, _metadata_of(holders, paths))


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
