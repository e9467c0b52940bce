"""Takes an entry's nested values apart into a layout and leaves, and puts them together again.

torch.distributed.checkpoint can do that itself, but it turns every key into a string, and it reads only into a
structure that already exists. A new optimizer or module often does not have the structure that was saved.
"""

import copy
import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

try:
    from torch.distributed.tensor import DTensor, Replicate, empty
except ImportError:  # Before torch 2.5.
    from torch.distributed._tensor import DTensor, Replicate, empty  # type: ignore[attr-defined]

__all__ = ["DTensor", "empty"]

#: Where an item is in its entry, or a leaf in the state.
Path = tuple[Any, ...]

_DICTS = (dict, OrderedDict, defaultdict, Counter)


@dataclass
class Layout:
    """One rank's entry without its leaves. It is stored as a dict, so that no checkpoint names a class of ours."""

    kind: str
    #: Each item's tree, with a key in the place of each leaf.
    items: dict[Path, Any] = field(default_factory=dict)
    #: The items that are buffers. At another world size, all ranks get the lowest rank's.
    buffers: list[Path] = field(default_factory=list)
    #: By key, the type of device of each tensor that was not on the CPU.
    devices: dict[str, str] = field(default_factory=dict)
    #: By key, the ranks and the dimensions' names of each DTensor's mesh, and its pickled placements.
    shardings: dict[str, tuple[Any, Any, bytes]] = field(default_factory=dict)
    #: What else this kind of entry needs to be restored.
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class Leaves:
    """All that one rank saves, under the keys that torch's own flattening would give."""

    values: dict[str, Any] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)
    #: Describing a mesh is slow, and most tensors have the same.
    _shardings: dict[tuple[int, Any], tuple[Any, Any, bytes]] = field(default_factory=dict)

    def add_item(self, layout: Layout, name: str, item: Path, value: Any, opens: Callable[[Any], bool]) -> None:
        """Adds the leaves of ``value``, and its tree to ``layout``. ``opens`` says which containers are no leaves."""

        def add(value: Any, path: Path) -> Any:
            if _is_container(value) and opens(value):
                is_dict = isinstance(value, dict)
                return _rebuilt(value, [add(each, (*path, str(at) if is_dict else at)) for at, each in _parts(value)])
            key = ".".join(map(str, path))
            while key in self.values:  # The keys 0 and "0" are written alike, for example.
                key += "'"
            self.values[key], self.paths[key] = value, path
            if is_dense(value):
                self.values[key] = storable(value.detach() if value.requires_grad else value)
                if not value.is_cpu:
                    layout.devices[key] = value.device.type
            if isinstance(value, DTensor):
                layout.shardings[key] = self._sharding_of(value)
            return key

        layout.items[item] = add(value, (name, *item))

    def _sharding_of(self, tensor: DTensor) -> tuple[Any, Any, bytes]:
        mesh = tensor.device_mesh
        if (known := (id(mesh), tensor.placements)) not in self._shardings:
            self._shardings[known] = mesh.mesh.tolist(), mesh.mesh_dim_names, pickle.dumps(tensor.placements)
        return self._shardings[known]


def is_dense(value: Any) -> bool:
    """Whether the value is a tensor that torch can store in shards. Any other leaf is pickled."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def storable(value: Any) -> Any:
    """torch stores no DTensor that is a sum of the ranks' terms. As copies that differ, the terms can be stored."""
    if not (isinstance(value, DTensor) and any(each.is_partial() for each in value.placements)):
        return value
    placements = [Replicate() if each.is_partial() else each for each in value.placements]
    return DTensor.from_local(
        value.to_local(), value.device_mesh, placements, run_check=False, shape=value.shape, stride=value.stride()
    )


def as_torch_does(container: Any) -> bool:
    """Opens the containers that ``dcp.load()`` expects to be opened, so that it can read the files by itself."""
    return any(isinstance(each, dict | torch.Tensor) for each in walk(container))


def around_shards(container: Any) -> bool:
    """Opens as few containers as possible, since each leaf costs time: only those that hold a part of a tensor."""
    return any(isinstance(each, DTensor) for each in walk(container))


def walk(value: Any) -> Iterator[Any]:
    """Yields the value and everything in its dicts, lists and tuples."""
    yield value
    for _, each in _parts(value):
        yield from walk(each)


def keys_in(tree: Any) -> list[str]:
    return [each for each in walk(tree) if isinstance(each, str)]


def map_leaves(function: Callable[[Any, Any], Any], tree: Any, other: Any = None) -> Any:
    """Returns ``tree`` with ``function(leaf, counterpart)`` for each leaf.

    The counterpart is what ``other`` has in the same place, or ``None``.
    """
    if not _is_container(tree):
        return function(tree, other)
    others = dict(_parts(other))
    return _rebuilt(tree, [map_leaves(function, each, others.get(at)) for at, each in _parts(tree)])


def _is_container(value: Any) -> bool:
    return type(value) in (*_DICTS, list, tuple)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if not _is_container(value):
        return ()
    return value.items() if isinstance(value, dict) else enumerate(value)


def _rebuilt(container: Any, values: list[Any]) -> Any:
    if not isinstance(container, dict):
        return type(container)(values)
    rebuilt = copy.copy(container)  # This keeps a defaultdict's factory and a state dict's versions.
    for key, value in zip(container, values, strict=True):
        rebuilt[key] = value
    return rebuilt
