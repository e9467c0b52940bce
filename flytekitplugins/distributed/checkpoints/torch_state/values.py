"""Saves and restores the plain values of a state: numbers, strings, ``None``, dicts, lists and dataclasses."""

import pickle
import random
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from numbers import Number
from types import ModuleType
from typing import Any

import cloudpickle
import numpy
import torch
from torch.utils.data import DataLoader

from ...frameworks.torch.generators import generator_state, set_generator_state
from .entries import Restore, StateEntry, nothing
from .reading import StoredEntry
from .trees import Layout, Leaves, address_of, around_shards, is_dense

#: Keys that reveal the ``state_dict()`` of an optimizer, a scheduler and a gradient scaler.
_COPIED_STATES = ({"state", "param_groups"}, {"last_epoch", "_last_lr"}, {"scale", "_growth_tracker"})
_REPLACED = (Number, str, bytes, tuple, numpy.generic, type(None))
_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)
_REFILLED = (dict, list, set, deque, numpy.ndarray, *_GENERATORS)
#: By the address of each object that may not be filled again: the saved object that it was filled from, and the result.
_Taken = dict[int, tuple[Any, Any]]


def is_plain(value: Any) -> bool:
    return isinstance(value, (*_REPLACED, *_REFILLED)) or is_record(value)


class ValueEntry(StateEntry):
    """Saves and restores a plain value. Containers are restored in place, and anything else is replaced in the state.

    A value may change its type during a run, as when ``math.inf`` gives way to the first loss, which is a tensor.
    """

    kind = "value"

    def __init__(self, name: str, state: Mapping[str, Any]) -> None:
        super().__init__(name, state[name])
        if not isinstance(state, MutableMapping):
            raise TypeError(f"state[{name!r}] is a plain value, so state has to be a dict in which it can be replaced.")
        self._state = state
        for each in _everything_in(self.value, set()):
            if hasattr(each, "load_state_dict") or isinstance(each, torch.Generator | torch.nn.Parameter | DataLoader):
                raise TypeError(
                    f"state[{name!r}] holds a {type(each).__name__}, which would be replaced by a copy and not "
                    "restored. Give that object a name of its own in state."
                )
        if isinstance(self.value, dict) and any(keys <= self.value.keys() for keys in _COPIED_STATES):
            raise TypeError(
                f"state[{name!r}] is a copy of an object's state. Pass the object itself and not its state_dict()."
            )

    def collect(self, leaves: Leaves) -> Layout:
        # A load does not need the outermost class, so it may be a local one, or have a lambda as its default factory.
        value, layout = self.value, Layout(self.kind)
        if is_record(value):
            layout.details["fields"] = list(value := fields_of(value))
            with suppress(Exception):  # The class is for a load that has no such object yet, as in {"best": None}.
                layout.details["class"] = cloudpickle.dumps(type(self.value))
        leaves.add_item(layout, self.name, (), dict(value) if isinstance(value, defaultdict) else value, around_shards)
        return layout

    def prepare(self, stored: StoredEntry) -> Restore:
        details, present = stored.layout.details, fields_of(self.value)
        if "fields" in details and not (is_record(self.value) or "class" in details):
            stored.misfit(f"{self.name} is a dataclass there", "Put a dataclass with the same fields in state.")
            return nothing
        for name in sorted(present.keys() - details.get("fields", present)):
            stored.misfit(f"it has no {self.name}.{name}", "Pass strict=False to restore the other fields.")
        if not stored.want((), present or self.value):
            return nothing

        def restore() -> None:
            if "fields" not in details:
                self._state[self.name] = _refilled(self.value, stored.value(()), self._taken())
                return
            if not is_record(self.value):
                self._state[self.name] = object.__new__(pickle.loads(details["class"]))
            _refill_fields(self._state[self.name], stored.value(()), self._taken())

        return restore

    def _taken(self) -> _Taken:
        """Returns the addresses of what the other entries hold, which restoring this one must not overwrite."""
        owned: list[Any] = []
        for other in (each for name, each in self._state.items() if name != self.name):
            if isinstance(other, torch.nn.Module):
                owned += [*other.parameters(), *other.buffers()]
            elif is_plain(other) or is_dense(other):
                owned += _everything_in(other, set())
        return {address_of(each): (None, None) for each in owned}


def _refilled(present: Any, saved: Any, taken: _Taken) -> Any:
    """Returns ``present`` with the content of ``saved`` if it can take that, and otherwise ``saved``.

    One object may stand in several places, as in ``[[]] * 3``. It stays in those that still shared one at the save.
    """
    if (address := address_of(present)) not in taken:
        taken[address] = None, None
        taken[address] = saved, _refill(present, saved, taken)
    source, filled = taken[address]
    return filled if source is saved else saved


def _refill(present: Any, saved: Any, taken: _Taken) -> Any:
    if isinstance(present, dict) and isinstance(saved, dict):
        items = {key: _refilled(present.get(key), each, taken) for key, each in saved.items()}
        present.clear()
        present.update(items)
    elif isinstance(present, list) and isinstance(saved, list):
        filled = [_refilled(*pair, taken) for pair in zip(present, saved, strict=False)]
        present[:] = [*filled, *saved[len(filled) :]]
    elif isinstance(present, tuple) and type(saved) is tuple and len(present) == len(saved):
        return tuple(_refilled(*pair, taken) for pair in zip(present, saved, strict=True))
    elif is_dense(present) and is_dense(saved) and (present.shape, present.dtype) == (saved.shape, saved.dtype):
        present.detach().copy_(saved.detach())
    elif not (type(saved) is type(present) and _refill_alike(present, saved, taken)):
        return saved
    return present


def _refill_alike(present: Any, saved: Any, taken: _Taken) -> bool:
    """Gives an object the content of another of its type, and returns whether that was possible."""
    if isinstance(present, set) or (isinstance(present, deque) and present.maxlen == saved.maxlen):
        present.clear()
        (present.update if isinstance(present, set) else present.extend)(saved)
    elif isinstance(present, numpy.ndarray) and (present.shape, present.dtype) == (saved.shape, saved.dtype):
        if not present.flags.writeable:
            return False
        present[...] = saved
    elif isinstance(present, _GENERATORS):
        set_generator_state(present, generator_state(saved))
    elif is_record(present) and not present.__dataclass_params__.frozen:
        _refill_fields(present, fields_of(saved), taken)
    else:
        return False
    return True


def _refill_fields(record: Any, saved: Mapping[str, Any], taken: _Taken) -> None:
    for name in {each.name for each in fields(record)}.intersection(saved):
        object.__setattr__(record, name, _refilled(getattr(record, name, None), saved[name], taken))


def is_record(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def fields_of(value: Any) -> dict[str, Any]:
    names = (each.name for each in fields(value)) if is_record(value) else ()
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _everything_in(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, int | float | str) or id(value) in seen:
        return
    seen.add(id(value))
    yield value
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | deque) else ()
    attributes = {} if callable(value) or isinstance(value, ModuleType) else getattr(value, "__dict__", {})
    for each in parts or {**attributes, **fields_of(value)}.values():
        yield from _everything_in(each, seen)
