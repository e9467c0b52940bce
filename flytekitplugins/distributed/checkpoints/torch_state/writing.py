"""Writes all ranks' values as one torch.distributed.checkpoint, by the plan that planning.py makes."""

import io
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.utils import find_state_dict_object

from ...frameworks.content import content_hash, tensor_hash
from .planning import Plans
from .trees import DTensor, Layout, Leaves, keys_in


def layout_key(name: str) -> str:
    return f"{name}/layout"


class Writer(SavePlanner):
    """Writes this rank's share of one checkpoint. Apart from :meth:`write`, its methods are those of a torch planner.

    ``check`` is called with the keys that this rank is about to write, so that a value which all ranks hold is checked
    only once.
    """

    def __init__(
        self, leaves: Leaves, layouts: Mapping[str, Layout], plans: Plans, check: Callable[[Collection[str]], None]
    ) -> None:
        self._values = {**leaves.values, **{layout_key(name): vars(layout) for name, layout in layouts.items()}}
        buffers = [key for layout in layouts.values() for item in layout.buffers for key in keys_in(layout.items[item])]
        self._paths, self._with_default = leaves.paths, {*buffers, *map(layout_key, layouts)}
        self._plans, self._check = plans, check
        self._original_keys: dict[str, str] = {}
        #: Maps each of this rank's keys that differed between ranks to the key under which its value is stored.
        self.own_keys: dict[str, str] = {}
        #: All keys whose values differed between ranks. The list is filled only on rank 0.
        self.differing: list[str] = []
        #: The bytes of the tensors that this rank writes.
        self.size = 0

    def write(self, folder: Path, rank: int) -> bool:
        """Writes the files. All ranks must call it. A rank that fails raises, and the others return ``False``."""
        try:
            with _checksums_on(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
                save({}, storage_writer=_FolderWriter(folder, lambda: self._metadata), planner=self)
        # CheckpointException holds every rank's failure, and `except Exception` does not catch it.
        except CheckpointException as error:
            if rank in error.failures:
                raise error.failures[rank][0] from error
            return False
        return True

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        """Does nothing, since this planner got the values to save in its constructor.

        They are not passed through ``dcp.save()``, which would call ``state_dict()`` on any value that has it.
        """

    def create_local_plan(self) -> SavePlan:
        self._local = self._plans.local_plan(self._values, self._paths, self._with_default)
        return SavePlan([], planner_data=(self._local.description, list(map(self._hash, self._local.items))))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        plan = self._plans.global_plan(*zip(*(each.planner_data for each in all_plans), strict=True))
        self.differing, self._metadata = plan.differing, plan.metadata
        orders = zip(all_plans, plan.shares, plan.own_keys, strict=True)
        return [replace(each, planner_data=order) for each, *order in orders], Metadata({})

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        positions, self.own_keys = new_plan.planner_data
        self._original_keys = {stored: key for key, stored in self.own_keys.items()}
        self.size = sum(self._local.pieces[position].size for position in positions)
        items = [self._local.items[position] for position in positions]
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

    def _hash(self, item: WriteItem) -> str:
        value = self._values[item.index.fqn]
        if item.tensor_data is None:
            return content_hash(value)
        if _is_split_among_all_ranks(value):
            return ""
        part = self.resolve_data(item)
        return tensor_hash(part) if type(part) is torch.Tensor else content_hash(part)


class _FolderWriter(FileSystemWriter):
    """Takes the checkpoint's metadata from a function. torch would send the planner's to all ranks, which is slow."""

    def __init__(self, folder: Path, get_metadata: Callable[[], Metadata]) -> None:
        super().__init__(folder, sync_files=False)  # These local files are about to be uploaded, so they need no fsync.
        self._get_metadata = get_metadata
        # From 2.7 on, torch defines a class for each item, only to keep its file open. That takes a sixth of a save.
        if hasattr(self, "transforms"):
            vars(self.transforms)["transform_save_stream"] = lambda item, file: (_left_open(file), [])

    def finish(self, metadata: Metadata, results: Any) -> None:
        super().finish(self._get_metadata(), results)


def _left_open(file: BinaryIO) -> SimpleNamespace:
    return SimpleNamespace(write=file.write, flush=lambda: None, close=lambda: None)


def _is_split_among_all_ranks(value: Any) -> bool:
    """Returns whether a DTensor is sharded over all ranks, as under FSDP2, so that it has no replicas to hash."""
    return (
        isinstance(value, DTensor)
        and value.device_mesh.size() == torch.distributed.get_world_size()
        and all(placement.is_shard() for placement in value.placements)
    )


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
