"""The base class for saving one object of a state, and the subclasses for tensors, generators and other objects."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from .reading import StoredEntry
from .trees import DTensor, Layout, Leaves, Path, around_shards, is_dense, walk

#: A function that puts the values read from a checkpoint into the user's object.
Restore = Callable[[], object]


class StateEntry(ABC):
    """Saves and restores one named object of the ``state`` that the user passes to ``save_state()``."""

    kind: ClassVar[str]

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    @abstractmethod
    def collect(self, leaves: Leaves) -> Layout:
        """Adds the object's current values to ``leaves``, to be saved, and returns their layout."""

    @abstractmethod
    def prepare(self, stored: StoredEntry) -> Restore:
        """Requests the object's saved values from ``stored``, and returns the function that will restore them.

        Whatever cannot be restored is reported to ``stored``. The object is not changed yet.
        """

    def tensors(self) -> Iterable[tuple[str, torch.Tensor]]:
        """Returns the object's own tensors, such as a module's parameters, with their keys in the checkpoint."""
        return ()


class TensorEntry(StateEntry):
    """Saves and restores a tensor, plain or sharded."""

    kind = "tensor"

    def collect(self, leaves: Leaves) -> Layout:
        leaves.add_item(layout := Layout(self.kind), self.name, (), self.value, around_shards)
        return layout

    def prepare(self, stored: StoredEntry) -> Restore:
        tensor, saved = self.value, stored.tensor(())
        if tensor.requires_grad and is_dense(tensor):
            return want_parameter(stored, (), tensor)
        fits = is_dense(tensor) and saved and (saved.size, saved.properties.dtype) == (tensor.shape, tensor.dtype)
        if fits or not stored.want((), tensor):
            return want_parameter(stored, (), tensor) if fits else nothing

        def restore() -> None:
            """Replaces the tensor's data, because the saved tensor has another shape or dtype, as when it grew."""
            value = stored.value(()).to(tensor.device)
            if type(tensor) is torch.Tensor and not is_dense(tensor):
                torch.utils.swap_tensors(tensor, value)
            else:
                tensor.data = value

        return restore

    def tensors(self) -> Iterable[tuple[str, torch.Tensor]]:
        return [(self.name, self.value)]


class ObjectEntry(StateEntry):
    """Saves and restores an object with ``state_dict()`` and ``load_state_dict()``, such as a scheduler."""

    kind = "object"

    def collect(self, leaves: Leaves) -> Layout:
        state = self.value.state_dict()
        # The key "_iterator_finished" reveals a StatefulDataLoader, even one nested in the user's own object.
        counts_batches = any(isinstance(each, dict) and "_iterator_finished" in each for each in walk(state))
        layout = Layout(self.kind, details={"counts_batches": counts_batches})
        leaves.add_item(layout, self.name, (), state, around_shards)
        return layout

    def prepare(self, stored: StoredEntry) -> Restore:
        if stored.own is None and stored.layout.details["counts_batches"]:
            stored.misfit(f"{self.name} counts the batches of each rank's share of the data", FOR_A_LOADER)
            return nothing
        present = self.value.state_dict() if stored.layout.shardings else None
        return (lambda: self.value.load_state_dict(stored.value(()))) if stored.want((), present) else nothing


class GeneratorEntry(StateEntry):
    """Saves and restores a ``torch.Generator``.

    If the ranks saved different generator states and the world size has changed, the generator is not restored.
    """

    kind = "object"

    def collect(self, leaves: Leaves) -> Layout:
        leaves.add_item(layout := Layout(self.kind), self.name, (), self.value.get_state(), around_shards)
        return layout

    def prepare(self, stored: StoredEntry) -> Restore:
        if (stored.own or stored.is_shared(())) and stored.want(()):
            return lambda: self.value.set_state(stored.value(()))
        return nothing


FOR_A_LOADER = (
    "On another number of ranks, some samples would be seen twice and others never. Use ctx.steps() with "
    "ctx.batch_sampler(), which has the same samples at any size. Or keep the number of ranks fixed, or pass "
    "strict=False to load_state() to start the epoch again when it changes."
)


def nothing() -> None:
    """Does nothing. It is the restore function of an entry that is read in place, or that cannot be restored."""


def want_parameter(stored: StoredEntry, item: Path, parameter: torch.Tensor) -> Restore:
    """Requests that a saved tensor be read straight into ``parameter``, or records a mismatch of their shapes."""
    if (saved := stored.tensor(item)) and saved.size != parameter.shape:
        stored.reshaped.add(id(parameter))
        stored.misfit(
            f"{stored.key_of(item)} has the shape {list(parameter.shape)}, and {list(saved.size)} in the checkpoint"
        )
    elif stored.want(item, target_for=lambda *_: parameter.detach()) and not saved:
        # Only dense tensors are read in place. Others, such as sparse ones, were pickled and have to be copied in.
        return lambda: parameter.detach().copy_(stored.value(item))
    return nothing


def has_nan(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor has a NaN. Of a sharded tensor, only this rank's shard is checked."""
    part = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
    if is_dense(part) and part.numel() and part.is_floating_point() and part.element_size() > 1:
        # amax() returns NaN if any element is NaN. Unlike isnan(), it allocates no mask as large as the tensor.
        part = part.amax()
    return bool((part if is_dense(part) else part.to_sparse_coo().coalesce().values()).isnan().any())
