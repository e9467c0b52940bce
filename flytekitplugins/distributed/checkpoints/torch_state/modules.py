"""Saves and restores an ``nn.Module``. Its keys are stored without wrappers' prefixes, so it loads wrapped or not."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ...frameworks.torch.totals import is_metric, set_totals, totals_of
from . import ddp_buckets
from .entries import Restore, StateEntry, want_parameter
from .reading import StoredEntry
from .trees import Layout, Leaves, around_shards, as_torch_does, is_dense

#: The attributes in which torch.compile and activation checkpointing hold the module that they wrap. Activation
#: checkpointing leaves its attribute out of a state dict's keys.
COMPILED, CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"
#: The key prefix for the running totals of torchmetrics' metrics, which a module's state dict leaves out.
_METRIC = "@metric"
_PARALLEL = "module."


class ModuleEntry(StateEntry):
    """Saves and restores a module: plain, compiled, or under DDP, FSDP2 or tensor parallelism."""

    kind = "module"

    def __init__(self, name: str, value: nn.Module) -> None:
        super().__init__(name, value)
        if any(type(each).__name__ == "FullyShardedDataParallel" for each in value.modules()):
            raise TypeError(
                f"state[{name!r}] uses FullyShardedDataParallel, whose flattened parameters cannot be saved here. "
                "Use fully_shard(), or call torch.distributed.checkpoint.save() inside save_checkpoint()."
            )
        # state_dict() is called first, because it makes FSDP2 put back the sharded parameters that optimizers hold.
        self._state_dict = value.state_dict()
        self._index_keys(list(_submodules(value)))
        #: The keys in the checkpoint that this rank's module lacks. :meth:`prepare` sets it.
        self.unused: list[str] = []
        self._ddp_orders: list[list[int]] = []

    def _index_keys(self, submodules: Sequence[tuple[str, str, nn.Module]]) -> None:
        #: Maps each submodule's key prefix in the checkpoint to its prefix in the state dict, and to the submodule.
        self._owners = {stored: (own, module) for own, stored, module in submodules}
        prefixes = {own: stored for own, stored, _ in submodules}
        #: Maps each key in the checkpoint to the key in the module's state dict, which may have wrappers' prefixes.
        self._keys: dict[str, str] = {}
        for key in self._state_dict:
            prefix = _longest_prefix(key, prefixes)
            self._keys[prefixes[prefix] + key.removeprefix(prefix)] = key

    def collect(self, leaves: Leaves) -> Layout:
        layout = Layout(self.kind, details={"ddp_orders": ddp_buckets.orders_in(self.value), "unset": []})
        for key, own in self._keys.items():
            if not is_lazy(value := self._state_dict[own]):
                leaves.add_item(layout, self.name, (key,), value, as_torch_does)
                if self._is_buffer(key):
                    layout.buffers.append((key,))
        for prefix, (_, module) in self._owners.items():
            # A state dict omits buffers that are None. Their names are saved separately, so that a load can set them to
            # None in a newly built module that has values for them.
            unset = (prefix + name for name, each in module._buffers.items() if each is None)
            layout.details["unset"] += filter(self._can_add_buffer, unset)
        for prefix, metric in self._metrics():
            leaves.add_item(layout, self.name, (_METRIC, prefix), totals_of(metric), around_shards)
        return layout

    def prepare(self, stored: StoredEntry) -> Restore:
        self._follow_data_parallel([item[0] for item in stored.items if len(item) == 1])
        new_buffers = [key for (key,) in stored.layout.buffers if key not in self._keys and self._can_add_buffer(key)]
        for key in new_buffers:
            stored.want((key,))
        unset = [key for key in stored.layout.details.get("unset", ()) if key in self._keys and self._is_buffer(key)]
        # If the module has been cast to another precision, its buffers keep that dtype, as in load_state_dict().
        is_cast = any(self._has_another_type(stored, key) for key in self._keys if not self._is_buffer(key))
        in_place = [key for key in self._keys if key not in unset and self._want(stored, key, is_cast)]
        for prefix, _ in self._metrics():
            if (_METRIC, prefix) in stored.items:
                stored.want((_METRIC, prefix))
        self._ddp_orders = stored.own.details.get("ddp_orders", []) if stored.own else []
        known = {*self._keys, *new_buffers}
        self.unused = [stored.key_of(item) for item in stored.items if len(item) == 1 and item[0] not in known]
        return lambda: self._restore(stored, known.difference(in_place), unset)

    def regroup_gradients(self) -> None:
        """Restores DDP's gradient bucket order. All ranks must call it, after the module has been restored."""
        ddp_buckets.show_orders(self.value, self._ddp_orders)

    def tensors(self) -> Iterable[tuple[str, torch.Tensor]]:
        for prefix, (_, module) in self._owners.items():
            for name, each in module.named_parameters(recurse=False):
                if not is_lazy(each):
                    yield f"{self.name}.{prefix}{name}", each

    def _follow_data_parallel(self, saved: Sequence[str]) -> None:
        """Adds or drops the prefix that ``nn.DataParallel`` leaves in a checkpoint, if only one side has it."""
        had, has = (bool(keys) and all(key.startswith(_PARALLEL) for key in keys) for keys in (saved, self._keys))
        if had and not has:
            self._index_keys(list(_submodules(self.value, stored=_PARALLEL)))
        elif has and not had:
            self._index_keys([(own, at.removeprefix(_PARALLEL), each) for own, at, each in _submodules(self.value)])

    def _has_another_type(self, stored: StoredEntry, key: str) -> bool:
        present, saved = self._state_dict[self._keys[key]], (key,) in stored.items and stored.tensor((key,))
        return bool(saved and is_dense(present) and saved.properties.dtype != present.dtype)

    def _want(self, stored: StoredEntry, key: str, is_cast: bool) -> bool:
        """Requests one key of the module from the checkpoint, and returns whether it will be read in place."""
        present, item = self._state_dict[self._keys[key]], (key,)
        if item not in stored.items:
            if not is_lazy(present):
                stored.misfit(f"it has no {stored.key_of(item)}")
            return False
        owner, attribute = self._owner_of(key)
        if is_dense(present) and not is_lazy(present) and (saved := stored.tensor(item)):
            dtype = saved.properties.dtype
            fits = saved.size == present.shape and (dtype == present.dtype or (is_cast and dtype.is_floating_point))
            is_another_layer = not stored.reshaped.isdisjoint(map(id, owner._parameters.values()))
            if attribute in owner._parameters or ((fits or is_another_layer) and self._is_buffer(key)):
                want_parameter(stored, item, present)
                # The state dict's tensor is a different object from the parameter. Optimizers look up the parameter, so
                # it too is recorded as having another shape than in the checkpoint.
                if id(present) in stored.reshaped:
                    stored.reshaped.add(id(getattr(owner, attribute)))
                return True
        stored.want(item, present)
        return False

    def _restore(self, stored: StoredEntry, keys: Iterable[str], unset: Iterable[str]) -> None:
        for key in unset:
            setattr(*self._owner_of(key), None)
            del self._state_dict[self._keys[key]]
        for key in (each for each in keys if stored.has((each,))):
            value, prefix = stored.value((key,)), _longest_prefix(key, self._owners)
            (own_prefix, owner), attribute = self._owners[prefix], key.removeprefix(prefix)
            if key not in self._keys or self._is_buffer(key):
                # The checkpoint's buffer is missing from the module or has another shape or dtype, so it is registered
                # anew. Quantization observers, for example, resize their buffers during training.
                present = getattr(owner, attribute, None)
                owner.register_buffer(attribute, value if present is None else value.to(present.device))
            self._state_dict[own_prefix + attribute] = value
        self.value.load_state_dict(self._state_dict)
        for prefix, metric in self._metrics():
            if stored.has((_METRIC, prefix)):
                set_totals(metric, [stored.value((_METRIC, prefix))])

    def _owner_of(self, key: str) -> tuple[nn.Module, str]:
        prefix = _longest_prefix(key, self._owners)
        return self._owners[prefix][1], key.removeprefix(prefix)

    def _is_buffer(self, key: str) -> bool:
        owner, attribute = self._owner_of(key)
        return attribute in owner._buffers

    def _can_add_buffer(self, key: str) -> bool:
        owner, attribute = self._owner_of(key)
        if attribute in owner._buffers:
            return attribute not in owner._non_persistent_buffers_set
        return "." not in attribute and not hasattr(owner, attribute)

    def _metrics(self) -> Iterator[tuple[str, Any]]:
        for prefix, (_, module) in self._owners.items():
            if is_metric(module):
                yield prefix, module


def _submodules(module: nn.Module, own: str = "", stored: str = "") -> Iterator[tuple[str, str, nn.Module]]:
    """Yields (prefix in the state dict, prefix in the checkpoint, submodule) for all submodules, outermost first."""
    yield own, stored, module
    # named_children() would skip a module that is registered under a second name.
    for name, child in module._modules.items():
        is_wrapped = name in (COMPILED, CHECKPOINTED) or isinstance(module, nn.parallel.DistributedDataParallel)
        if child is not None:
            yield from _submodules(
                child, own if name == CHECKPOINTED else f"{own}{name}.", stored if is_wrapped else f"{stored}{name}."
            )


def _longest_prefix(key: str, prefixes: Any) -> str:
    """Returns the longest of ``prefixes`` that ``key`` starts with. State dict hooks may add dots to a key."""
    prefix = key
    while (prefix := prefix[: prefix.rfind(".", 0, -1) + 1]) not in prefixes:
        pass
    return prefix
