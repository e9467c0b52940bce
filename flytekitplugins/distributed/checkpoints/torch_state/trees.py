"""Splits nested dicts and lists into a layout (the structure) and leaves (the values), and joins them again.

torch.distributed.checkpoint can flatten a state itself, but it turns every key into a string, and it reads only into a
structure that already exists. A new optimizer or module often lacks the structure that was saved.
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
except ImportError:  # Before torch 2.5, the DTensor module is private.
    from torch.distributed._tensor import DTensor, Replicate, empty  # type: ignore[attr-defined]

__all__ = ["DTensor", "empty"]

#: The keys and indices that lead to a value in nested dicts and lists.
Path = tuple[Any, ...]

_DICTS = (dict, OrderedDict, defaultdict, Counter)


@dataclass
class Layout:
    """The structure of one saved object on one rank, without its tensors and other values.

    It is stored as a plain dict, so that no checkpoint's pickles refer to this plugin's classes.
    """

    kind: str
    #: Each item's nested dicts and lists, with every value replaced by its key in the checkpoint.
    items: dict[Path, Any] = field(default_factory=dict)
    #: The items that are module buffers. At another world size, all ranks get the lowest rank's buffers.
    buffers: list[Path] = field(default_factory=list)
    #: The device type of each saved tensor that was not on the CPU, by key.
    devices: dict[str, str] = field(default_factory=dict)
    #: For each DTensor, by key: its mesh's ranks, its mesh's dimension names, and its pickled placements.
    shardings: dict[str, tuple[Any, Any, bytes]] = field(default_factory=dict)
    #: Extra data that this kind of object needs to be restored, such as an optimizer's parameter groups.
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class Leaves:
    """All tensors and values that one rank saves, under the flat keys that torch.distributed.checkpoint would use."""

    values: dict[str, Any] = field(default_factory=dict)
    paths: dict[str, Path] = field(default_factory=dict)
    #: A cache of sharding descriptions. Describing a device mesh is slow, and most tensors share one.
    _shardings: dict[tuple[int, Any], tuple[Any, Any, bytes]] = field(default_factory=dict)

    def add_item(self, layout: Layout, name: str, item: Path, value: Any, opens: Callable[[Any], bool]) -> None:
        """Flattens ``value`` into these leaves, and records its structure in ``layout``.

        ``opens`` says which containers are flattened further. Any other container is stored as a single leaf.
        """

        def add(value: Any, path: Path) -> Any:
            if _is_container(value) and opens(value):
                is_dict = isinstance(value, dict)
                return _rebuilt(value, [add(each, (*path, str(at) if is_dict else at)) for at, each in _parts(value)])
            key = ".".join(map(str, path))
            while key in self.values:  # Flat keys can clash: the dict keys 0 and "0", for example, give the same text.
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
    """Returns whether the value is a dense tensor, which torch can store in shards. Any other value is pickled."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def address_of(value: Any) -> int:
    """Returns where a tensor's data begins in memory, or the ``id()`` of any other value."""
    if not is_dense(value) or torch.nn.parameter.is_lazy(value):
        return id(value)
    return int((value.to_local() if isinstance(value, DTensor) else value).data_ptr())


def storable(value: Any) -> Any:
    """Relabels a DTensor's ``Partial`` placements as ``Replicate``, and returns any other value unchanged.

    torch cannot store a partial DTensor. Once it is relabelled, each rank's term of the sum is stored as its own value.
    """
    if not (isinstance(value, DTensor) and any(each.is_partial() for each in value.placements)):
        return value
    placements = [Replicate() if each.is_partial() else each for each in value.placements]
    return DTensor.from_local(
        value.to_local(), value.device_mesh, placements, run_check=False, shape=value.shape, stride=value.stride()
    )


def as_torch_does(container: Any) -> bool:
    """Returns whether the container holds dicts or tensors, in which case ``dcp.load()`` expects it flattened."""
    return any(isinstance(each, dict | torch.Tensor) for each in walk(container))


def around_shards(container: Any) -> bool:
    """Returns whether a container holds a DTensor, and so must be flattened for its shards to be stored.

    Other containers are pickled whole, which keeps the checkpoint's keys few and the save fast.
    """
    return any(isinstance(each, DTensor) for each in walk(container))


def walk(value: Any) -> Iterator[Any]:
    """Yields the value and everything in its dicts, lists and tuples."""
    yield value
    for _, each in _parts(value):
        yield from walk(each)


def keys_in(tree: Any) -> list[str]:
    return [each for each in walk(tree) if isinstance(each, str)]


def map_leaves(function: Callable[[Any, Any], Any], tree: Any, other: Any = None) -> Any:
    """Returns a copy of ``tree`` in which each leaf is replaced by ``function(leaf, counterpart)``.

    The counterpart is the value that ``other`` has in the same place, or ``None``.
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
    rebuilt = copy.copy(container)  # copy() keeps a defaultdict's factory and a state dict's version metadata.
    for key, value in zip(container, values, strict=True):
        rebuilt[key] = value
    return rebuilt
