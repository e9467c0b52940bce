"""Modules, optimizers and tensors as a torch.distributed.checkpoint, which any number of ranks can read."""

import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.checkpoint.state_dict_saver import save

from ...errors import DistributedError, PeerError
from . import optimizers
from .parts import Parts

METADATA = ".metadata"
ANOTHER_MODEL = "It is of another model. To start afresh, set another checkpoint_dir."
#: By file, the start and the end of each stored item that a rank reads.
Ranges = Mapping[str, Sequence[tuple[int, int]]]


def write(parts: Parts, folder: Path, rank: int) -> None:
    """All ranks call it together."""
    stored: dict[str, Any] = {name: get_model_state_dict(module) for name, module in parts.modules.items()}
    for name, optimizer in parts.optimizers.items():
        stored[name] = optimizers.by_name(optimizer, list(parts.parameter_names(optimizer)))
    stored |= {name: tensor.detach() for name, tensor in parts.tensors.items()}
    may_differ = [*parts.tensors.values(), *(each for module in parts.modules.values() for each in module.buffers())]
    # The files are only on their way to the store, so they need not be flushed to the disk.
    writer = FileSystemWriter(folder, sync_files=False)
    try:
        with _checksums_on(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            save(stored, storage_writer=writer, planner=_Planner(may_differ))
    except CheckpointException as error:  # It holds every rank's failure, and `except Exception` does not catch it.
        if rank in error.failures:
            raise error.failures[rank][0] from error
        first = min(error.failures)
        raise PeerError(f"Rank {first} could not write its state: {error.failures[first][0]!r}") from None


def read(parts: Parts, folder: Path, fetch: Callable[[Ranges], None]) -> list[str]:
    """Restores the objects, and returns the modules' stored keys for which this rank has no use.

    ``folder`` needs only the metadata at first, and ``fetch`` puts there the parts of files that this rank reads.
    """
    reader = FileSystemReader(folder)
    metadata = reader.read_metadata()
    wanted: dict[str, Any] = {name: get_model_state_dict(module) for name, module in parts.modules.items()}
    parameters = {name: parts.parameter_names(optimizer) for name, optimizer in parts.optimizers.items()}
    wanted |= {name: optimizers.to_fill(name, each, metadata) for name, each in parameters.items()}
    wanted |= {name: tensor.detach() for name, tensor in parts.tensors.items()}
    planner = DefaultLoadPlanner()
    planner.set_up_planner(wanted, metadata, False)
    _check_fit(planner.state_dict, metadata)
    reader.set_up_storage_reader(metadata, False)
    plan, ranges = planner.create_local_plan(), defaultdict(list)
    for place in (metadata.storage_data[item.storage_index] for item in plan.items):
        ranges[place.relative_path].append((place.offset, place.offset + place.length))
    fetch(ranges)
    reader.read_data(plan, planner).wait()
    for name, module in parts.modules.items():
        set_model_state_dict(module, wanted[name])
    for name, optimizer in parts.optimizers.items():
        optimizer.load_state_dict(optimizers.by_number(optimizer, wanted[name], list(parameters[name])))
    return [
        key for key, path in metadata.planner_data.items() if path[0] in parts.modules and key not in planner.state_dict
    ]


def is_intact(item: bytes) -> bool:
    """Each stored item is a zip archive, with checksums that ``torch.load`` itself does not look at."""
    with suppress(Exception):  # Damage to the archive's directory can cause almost any error.
        return zipfile.ZipFile(BytesIO(item)).testzip() is None
    return False


class _Planner(DefaultSavePlanner):
    """Decides, on rank 0, which rank writes each item. torch spreads those that several ranks have over all of them.

    Buffers can differ between ranks, as batch norm's do, and DDP goes on with rank 0's. So rank 0 writes those. It also
    writes the scalars, such as Adam's steps, side by side, since every rank will read them all.
    """

    def __init__(self, may_differ: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._may_differ = {each.data_ptr() for each in may_differ}

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        first = [item for item in all_plans[0].items if self._is_for_rank_0(item)]
        taken = {item.index for item in first}
        rest = [[item for item in plan.items if item.index not in taken] for plan in all_plans]
        rest[0] = first + rest[0]
        return super().create_global_plan(
            [replace(plan, items=items) for plan, items in zip(all_plans, rest, strict=True)]
        )

    def _is_for_rank_0(self, item: WriteItem) -> bool:
        if item.type is not WriteItemType.TENSOR:
            return item.type is WriteItemType.BYTE_IO
        tensor = self.state_dict[item.index.fqn]
        return tensor.dim() == 0 or tensor.data_ptr() in self._may_differ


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


def _check_fit(wanted: Mapping[str, Any], metadata: Metadata) -> None:
    for key, value in wanted.items():
        stored = metadata.state_dict_metadata.get(key)
        if stored is None:
            raise DistributedError(f"The checkpoint has no {key}. {ANOTHER_MODEL}")
        if isinstance(stored, TensorStorageMetadata) and stored.size != value.shape:
            raise DistributedError(
                f"{key} has the shape {list(value.shape)}, and {list(stored.size)} in the checkpoint. {ANOTHER_MODEL}"
            )
