"""Reads one rank's part of a ``save_state()`` checkpoint.

All values are requested and checked before any is read, so that a refused load changes none of the user's objects.
"""

import io
import math
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, create_default_local_load_plan
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.utils import find_state_dict_object

from .planning import OF_RANK
from .trees import DTensor, Layout, Path, empty, keys_in, map_leaves, storable
from .writing import layout_key

ANOTHER_MODEL = "It is of another model. To start afresh, set another checkpoint_dir."
ANOTHER_SIZE = (
    "Run on as many ranks as saved it, leave that out of state, or pass strict=False to go on without restoring it."
)


class Files(Protocol):
    """A checkpoint's files, which are downloaded on demand into the local folder ``path``."""

    path: Any

    def whole(self, name: str) -> Any: ...

    def parts(self, spans: Mapping[str, Sequence[tuple[int, int]]], is_intact: Callable[[bytes], bool]) -> None: ...


@dataclass(frozen=True)
class Misfit:
    """Describes a part of the state that cannot be restored from the checkpoint, with advice for the user."""

    what: str
    advice: str


class Reading:
    """Collects the keys that one rank needs from a checkpoint, downloads their bytes, and reads them.

    ``differing`` has the keys whose values differed between the ranks. At the same world size, ``own_keys`` maps each
    of them to the key under which this rank's value is stored.
    """

    def __init__(self, files: Files, differing: Collection[str], own_keys: Mapping[str, str]) -> None:
        files.whole(".metadata")
        self._files, self._reader = files, FileSystemReader(files.path)
        self.metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self.metadata, False)
        self.differing, self.own_keys = set(differing), own_keys
        #: For each requested checkpoint key, the tensor to read into or the value that has been read.
        self.values: dict[str, Any] = {}
        self._wanted: list[ReadItem] = []
        self.misfits: list[Misfit] = []
        #: The ids of the parameters whose shape differs from their shape in the checkpoint.
        self.reshaped: set[int] = set()

    def layouts(self, names: Collection[str]) -> dict[str, dict[str, Layout]]:
        """Returns the saved layouts of the named state entries, as ``{entry name: {checkpoint key: layout}}``.

        An entry has several layouts if its structure differed between the ranks. The lowest rank's comes first.
        """
        names_by_key = {layout_key(name): name for name in names}
        keys = [key for key in self.metadata.state_dict_metadata if key.rpartition(OF_RANK)[0] in names_by_key]
        keys = [*(key for key in names_by_key if key in self.metadata.state_dict_metadata), *keys]
        for key in keys:
            self.want(key, None)
        self.fetch()
        self.read()
        found: defaultdict[str, dict[str, Layout]] = defaultdict(dict)
        for key in keys:
            found[names_by_key.get(key) or names_by_key[key.rpartition(OF_RANK)[0]]][key] = Layout(**self.values[key])
        return found

    def want(self, key: str, target: torch.Tensor | None) -> None:
        if key not in self.values:
            self._wanted += self.items_for(key, target)
            self.values[key] = target

    def items_for(self, key: str, target: torch.Tensor | None) -> list[ReadItem]:
        return create_default_local_load_plan({key: storable(target)}, self.metadata).items

    def fetch(self) -> None:
        """Downloads the bytes of all requested keys to this host, and verifies their checksums."""
        spans = defaultdict(list)
        for place in (self.metadata.storage_data[item.storage_index] for item in self._wanted):
            spans[place.relative_path].append((place.offset, place.offset + place.length))
        self._files.parts(spans, is_intact)

    def read(self) -> None:
        self._reader.read_data(LoadPlan(self._wanted), _Filler(self.values)).wait()
        self._wanted = []


class StoredEntry:
    """One named object's saved data in a checkpoint, from which this rank requests the items that it needs.

    ``own`` is the layout that this rank saved, if the world size is unchanged. Items in the other ranks' ``layouts``
    can be requested too, since a pipeline may have been split into different stages.
    """

    def __init__(
        self, name: str, layouts: Sequence[Layout], own: Layout | None, reading: Reading, meshes: Sequence[Any]
    ) -> None:
        self.name, self.layouts, self.own, self._reading, self._meshes = name, layouts, own, reading, meshes
        self.layout = own or layouts[0]
        self._sources = {item: layout for layout in (*reversed(layouts), self.layout) for item in layout.items}
        self._wanted: set[Path] = set()
        self.reshaped = reading.reshaped

    @property
    def items(self) -> Collection[Path]:
        return self._sources

    def key_of(self, item: Path) -> str:
        return ".".join(map(str, (self.name, *item)))

    def misfit(self, what: str, advice: str = ANOTHER_MODEL) -> None:
        self._reading.misfits.append(Misfit(what, advice))

    def is_shared(self, item: Path) -> bool:
        """Returns whether all ranks that saved the item saved the same value."""
        tree = self._sources[item].items[item]
        is_alike = all(layout.items.get(item, tree) == tree for layout in self.layouts)
        return is_alike and self._reading.differing.isdisjoint(keys_in(tree))

    def tensor(self, item: Path) -> TensorStorageMetadata | None:
        """Returns the saved item's shape and dtype if it is a single dense tensor that this rank can read."""
        tree = self._sources[item].items[item]
        return self._tensor(tree) if isinstance(tree, str) else None

    def want(
        self,
        item: Path,
        present: Any = None,
        target_for: Callable[[str, TensorStorageMetadata, Layout, Any], torch.Tensor | None] = lambda *_: None,
    ) -> bool:
        """Requests a saved item, and returns whether it can be restored. If not, the reason is recorded.

        Each saved tensor of the item is read into the tensor that ``target_for`` returns. That function also gets the
        counterpart: the matching part of ``present``, the item's current value. If it returns ``None``, a new tensor is
        made, which is sharded like the counterpart, or else as it was when saved.
        """
        layout = self._sources[item]
        if not (layout is self.own or item in layout.buffers or self.is_shared(item)):
            self.misfit(f"{self.key_of(item)} differed between the ranks", ANOTHER_SIZE)
            return False
        targets: dict[str, torch.Tensor | None] = {}

        def choose(key: str, counterpart: Any) -> None:
            target = None
            if (stored := self._tensor(key)) and (target := target_for(key, stored, layout, counterpart)) is None:
                target = self.new_tensor(key, stored, layout, counterpart)
            targets[self._stored_key(key)] = target

        map_leaves(choose, layout.items[item], present)
        if not all(map(self._is_covered, targets, targets.values())):
            self.misfit(f"{self.key_of(item)} differed between the ranks, and is sharded in another way now")
            return False
        for key, target in targets.items():
            self._reading.want(key, target)
        self._wanted.add(item)
        return True

    def has(self, item: Path) -> bool:
        """Returns whether the item has been requested and can be restored."""
        return item in self._wanted

    def value(self, item: Path) -> Any:
        return map_leaves(lambda key, _: self._reading.values[self._stored_key(key)], self._sources[item].items[item])

    def new_tensor(self, key: str, stored: TensorStorageMetadata, layout: Layout, like: Any) -> torch.Tensor:
        dtype = stored.properties.dtype
        if isinstance(like, DTensor) and like.shape == stored.size and key in layout.shardings:
            return torch.empty_like(like, dtype=dtype)
        if key in layout.shardings:
            ranks, names, placements = layout.shardings[key]
            fitting = [mesh for mesh in self._meshes if mesh.mesh.tolist() == ranks]
            # At another world size, the device mesh can be matched only by the names of its dimensions.
            fitting += [mesh for mesh in self._meshes if mesh.mesh_dim_names == names]
            for mesh in fitting:
                if mesh.ndim == len(placements_ := pickle.loads(placements)):
                    return empty(stored.size, dtype=dtype, device_mesh=mesh, placements=placements_)
        kind = layout.devices.get(key, "cpu")
        is_here = hasattr(torch, kind) and getattr(torch, kind).is_available()
        return torch.empty(stored.size, dtype=dtype, device=kind if is_here else "cpu")

    def _stored_key(self, key: str) -> str:
        return self._reading.own_keys.get(key, key)

    def _tensor(self, key: str) -> TensorStorageMetadata | None:
        stored = self._reading.metadata.state_dict_metadata.get(self._stored_key(key))
        return stored if isinstance(stored, TensorStorageMetadata) else None

    def _is_covered(self, key: str, target: torch.Tensor | None) -> bool:
        """Returns whether the stored data fills all of this rank's part of ``target``.

        A per-rank value may be only one shard, and torch would silently leave the rest of a larger target unchanged.
        """
        if target is None or not (OF_RANK in key or key in self._reading.differing):
            return True
        local = target.to_local() if isinstance(target, DTensor) else target
        return sum(math.prod(each.lengths) for each in self._reading.items_for(key, target)) == local.numel()


def unpickle(file: Any) -> Any:
    """Loads a file with ``torch.load``, putting GPU tensors on this rank's GPU, or on the CPU if it has none."""

    def to_own_device(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage

    return torch.load(file, map_location=to_own_device, weights_only=False)


def is_intact(item: bytes) -> bool:
    """Returns whether a stored item, which is a zip archive, passes its CRC checks. ``torch.load`` skips them."""
    with suppress(Exception):  # A corrupt zip directory can cause almost any error.
        return zipfile.ZipFile(io.BytesIO(item)).testzip() is None
    return False


class _Filler(DefaultLoadPlanner):
    """A load planner that makes torch's checkpoint reader put what it reads into the flat dict ``values``."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(flatten_state_dict=False)
        self.state_dict = values

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        part: torch.Tensor = find_state_dict_object({index.fqn: storable(self.state_dict[index.fqn])}, index)
        return part

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = unpickle(value)
