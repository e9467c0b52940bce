"""The simple kinds of entry, a tensor and an object with a ``state_dict()``, and what all kinds have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from .reading import StoredEntry
from .trees import DTensor, Layout, Leaves, Path, around_shards, is_dense, walk

#: Puts the values that have been read into the user's object.
Restore = Callable[[], object]


class StateEntry(ABC):
    """One name in a rank's state, and its object."""

    kind: ClassVar[str]

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    @abstractmethod
    def collect(self, leaves: Leaves) -> Layout:
        """Adds the object's present values to ``leaves``."""

    @abstractmethod
    def prepare(self, stored: StoredEntry) -> Restore:
        """Asks ``stored`` for what is needed, and tells it what does not fit. The object is not changed yet."""

    def tensors(self) -> Iterable[tuple[str, torch.Tensor]]:
        """The tensors that the object is known to have, such as its parameters, by their stored keys."""
        return ()


class TensorEntry(StateEntry):
    """A tensor, plain or sharded."""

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
            """The run has given the tensor another shape or type, as when a history grows."""
            value = stored.value(()).to(tensor.device)
            if type(tensor) is torch.Tensor and not is_dense(tensor):
                torch.utils.swap_tensors(tensor, value)
            else:
                tensor.data = value

        return restore

    def tensors(self) -> Iterable[tuple[str, torch.Tensor]]:
        return [(self.name, self.value)]


class ObjectEntry(StateEntry):
    """An object with ``state_dict()`` and ``load_state_dict()``, such as a scheduler."""

    kind = "object"

    def collect(self, leaves: Leaves) -> Layout:
        state = self.value.state_dict()
        # This key is in the state of a StatefulDataLoader, also of one that is inside an object of the user's.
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
    """A ``torch.Generator``. If the ranks had different ones, it is left as it is at another world size."""

    kind = "object"

    def collect(self, leaves: Leaves) -> Layout:
        leaves.add_item(layout := Layout(self.kind), self.name, (), self.value.get_state(), around_shards)
        return layout

    def prepare(self, stored: StoredEntry) -> Restore:
        if (stored.own or stored.is_shared(())) and stored.want(()):
            return lambda: self.value.set_state(stored.value(()))
        return nothing


FOR_A_LOADER = (
    "On another number of ranks, some samples would be seen twice and others never. Keep the number of ranks fixed, "
    "pass strict=False to start the epoch again when it changes, or leave the loader out of state and choose each "
    "step's samples by the step's number."
)


def nothing() -> None:
    """Restores an entry that cannot be restored, or that has been read in place."""


def want_parameter(stored: StoredEntry, item: Path, parameter: torch.Tensor) -> Restore:
    """Has the item read into ``parameter`` itself, if it has the same shape."""
    if (saved := stored.tensor(item)) and saved.size != parameter.shape:
        stored.reshaped.add(id(parameter))
        stored.misfit(
            f"{stored.key_of(item)} has the shape {list(parameter.shape)}, and {list(saved.size)} in the checkpoint"
        )
    elif stored.want(item, target_for=lambda *_: parameter.detach()) and not saved:
        return lambda: parameter.detach().copy_(stored.value(item))  # It was not dense, and so was pickled.
    return nothing


def has_nan(tensor: torch.Tensor) -> bool:
    """Looks at this rank's part alone."""
    part = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
    if is_dense(part) and part.numel() and part.is_floating_point() and part.element_size() > 1:
        part = part.amax()  # It is NaN if any element is, and needs no second tensor.
    return bool((part if is_dense(part) else part.to_sparse_coo().coalesce().values()).isnan().any())
