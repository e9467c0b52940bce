"""Saves and restores an optimizer, with its parameters identified by name, as in torch's ``get_state_dict()``.

``get_state_dict()`` itself is not used, because it makes an optimizer that has no state take a step. Adam would then
count one step too many, and a parameter that has never had a gradient would get state that no checkpoint has.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from .entries import Restore, StateEntry, nothing, want_parameter
from .modules import CHECKPOINTED, COMPILED
from .reading import StoredEntry
from .trees import DTensor, Layout, Leaves, address_of, as_torch_does, is_dense, keys_in, map_leaves, walk

#: The keys of a parameter group that list its parameters. All other keys are options, such as the learning rate.
MEMBERS = ("params", "param_names")
#: A parameter that is in no module of the state, such as a master weight, is named by this prefix and its index.
_UNNAMED = "#"
_UNSAVED = (
    "Pass the same modules in state as the run that saved it. If that run had version 0.1, which left such parameters "
    "out, pass strict=False and set them after the load, such as master weights from the model's."
)
_REBUILD = "Build the optimizer as it was when the checkpoint was saved, and pass the same modules in state."


class OptimizerEntry(StateEntry):
    """Saves and restores an optimizer. Its parameters are named after the modules and tensors in ``state``."""

    kind = "optimizer"

    def __init__(self, name: str, value: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
        super().__init__(name, value)
        self._state = state
        # A ZeroRedundancyOptimizer lists all parameters, but an inner optimizer holds the state of this rank's share.
        is_zero = any(each.__name__ == "ZeroRedundancyOptimizer" for each in type(value).__mro__)
        self._local: torch.optim.Optimizer = value.optim if is_zero else value  # type: ignore[attr-defined]

    def collect(self, leaves: Leaves) -> Layout:
        names = self._names(owners := self._owners())
        parameters, plain = _parameters_of(self._local), self._local.state_dict()
        layout = Layout(self.kind, details={"owners": owners, "groups": [], "like_parameter": set()})
        layout.details["options_in_place"] = self._options_in_place()
        add = partial(leaves.add_item, layout, self.name, opens=as_torch_does)

        for index, slots in plain["state"].items():
            if not isinstance(index, int):
                add(("other state", index), slots)
                continue
            add(item := ("state", names[id(parameters[index])]), slots)
            layout.details["like_parameter"].update(
                key for key in keys_in(layout.items[item]) if _is_like(leaves.values[key], parameters[index], key)
            )
        # A scheduler changes a ZeroRedundancyOptimizer's own groups, and the inner optimizer gets the new options only
        # at the next step. So the outer options take precedence.
        for index, (packed, group) in enumerate(zip(plain["param_groups"], self.value.param_groups, strict=True)):
            options = packed if self._local is self.value else {**packed, **group}
            members = {key: group[key] for key in MEMBERS if key in group}
            members["params"] = [names[id(each)] for each in group["params"]]
            add(("param_groups", index), {key: each for key, each in options.items() if key not in MEMBERS})
            # load_state() does not read these lists of each group's parameters. They are stored so that users can also
            # load the checkpoint with torch's own dcp.load().
            for key, each in members.items():
                add(("param_groups", index, key), each)
            layout.details["groups"].append(members)
        for key in plain.keys() - {"state", "param_groups"}:
            add((key,), plain[key])
        for name, parameter in self._unnamed(names):
            add(("parameters", name), parameter)
        return layout

    def prepare(self, stored: StoredEntry) -> Restore:
        names = self._names(stored.layout.details.get("owners") or self._owners())
        by_name = {
            names[id(each)]: each for each in (*self._candidates(), *_parameters_of(self.value)) if id(each) in names
        }
        if (new_groups := self._groups_to_add(stored, names, by_name)) is None:
            return nothing

        copies = []
        for name, parameter in self._unnamed(names):
            if ("parameters", name) in stored.items:
                copies.append(want_parameter(stored, ("parameters", name), parameter))
            else:
                stored.misfit(f"it has no value for {self.name}'s parameter {name}, which is in no module", _UNSAVED)
        # If this rank's optimizer had a parameter at the save, the parameter gets only the state that this rank saved.
        # So if only other ranks had state for it, it gets none.
        own = {name for group in stored.own.details["groups"] for name in group["params"]} if stored.own else set()
        parameters = [*_parameters_of(self._local), *(each for group in new_groups for each in group["params"])]
        taken = set(map(address_of, parameters))
        for parameter in (each for each in parameters if id(each) not in stored.reshaped):
            item = ("state", name := names[id(parameter)])
            if item in (stored.layout.items if name in own else stored.items):
                stored.want(item, self._local.state.get(parameter), partial(_slot_for, parameter, taken))
        for index in range(len(self.value.param_groups) + len(new_groups)):
            stored.want(("param_groups", index))
        for item in stored.layout.items:
            if len(item) == 1 or item[0] == "other state":
                stored.want(item)

        def restore() -> None:
            for copy in copies:
                copy()
            for group in new_groups:
                self.value.add_param_group(group)
            self._load(stored, names)

        return restore

    def tensors(self) -> Iterable[tuple[str, torch.Tensor]]:
        return [(f"{self.name}.parameters.{name}", each) for name, each in self._unnamed(self._names(self._owners()))]

    def _load(self, stored: StoredEntry, names: Mapping[int, str]) -> None:
        plain, parameters = self._local.state_dict(), _parameters_of(self._local)
        options = self._restore_options(stored)
        items = {index: ("state", names[id(each)]) for index, each in enumerate(parameters)}
        items |= {item[1]: item for item in stored.items if item[0] == "other state"}
        plain["state"] = {index: stored.value(item) for index, item in items.items() if stored.has(item)}
        for index, saved in options.items():
            group = plain["param_groups"][index]
            plain["param_groups"][index] = saved | {key: group[key] for key in MEMBERS if key in group}
            self.value.param_groups[index].update(saved)
        plain |= {item[0]: stored.value(item) for item in stored.items if len(item) == 1 and stored.has(item)}
        with _WithoutCasts(plain["state"]):
            self._local.load_state_dict(plain)

        # load_state_dict() has copied the options, and a scheduler or a CUDA graph may hold a tensor among them.
        for index, saved in options.items():
            tensors = {name: each for name, each in saved.items() if any(map(is_dense, walk(each)))}
            self._local.param_groups[index].update(tensors)
        # It has also garbled strings, and a subclass may have cast tensors in a way of its own.
        for index, parameter in enumerate(parameters):
            if index in plain["state"] and parameter in self._local.state:
                self._local.state[parameter] = map_leaves(
                    _as_saved, self._local.state[parameter], plain["state"][index]
                )

    def _options_in_place(self) -> set[tuple[int, str]]:
        """Returns the group and name of each option that is a tensor which the program keeps, and does not replace.

        A program may call ``rate.fill_()``, and then the load has to fill that very tensor. Or it may set the option to
        ``rate * factor``, and then the load must leave ``rate`` alone.
        """
        given = set(map(id, walk(self.value.defaults)))
        return {
            (index, name)
            for index, group in enumerate(self.value.param_groups)
            for name in group.keys() - {*MEMBERS}
            if any(is_dense(each) and (id(each) in given or _was_changed(each)) for each in walk(group[name]))
        }

    def _restore_options(self, stored: StoredEntry) -> dict[int, dict[str, Any]]:
        """Returns each group's saved options, with the optimizer's own tensors where those could take the values."""
        in_place, filled = stored.layout.details.get("options_in_place", ()), set[int]()

        def restored(may_fill: bool, saved: Any, present: Any) -> Any:
            if not (is_dense(saved) and is_dense(present)):
                return saved
            saved = saved.to(present.device, copy=True)
            if not _can_take(present, saved.shape, saved.dtype):
                return saved
            # Groups may share one tensor. It stays in those whose saved values are equal.
            if may_fill and id(present) not in filled:
                present.detach().copy_(saved)
            elif not present.equal(saved):
                return saved
            filled.add(id(present))
            return present

        return {
            index: {
                name: map_leaves(partial(restored, (index, name) in in_place), saved, group.get(name))
                for name, saved in stored.value(item).items()
            }
            for index, group in enumerate(self.value.param_groups)
            if stored.has(item := ("param_groups", index))
        }

    def _groups_to_add(
        self, stored: StoredEntry, names: Mapping[int, str], by_name: Mapping[str, torch.Tensor]
    ) -> list[dict[str, Any]] | None:
        """Returns the parameter groups that the saved run had added with ``add_param_group()``.

        If the saved optimizer does not match this optimizer, it records the mismatch and returns ``None``.
        """
        groups, layouts = self.value.param_groups, [stored.own] if stored.own else stored.layouts
        present = {names[id(each)]: index for index, group in enumerate(groups) for each in group["params"]}
        saved = [each for layout in layouts for each in enumerate(layout.details["groups"])]
        places = {(name, index) for index, group in saved for name in group["params"]}
        known = {name for name, _ in places} | {item[1] for item in stored.items if item[0] == "state"}
        added: dict[int, Any] = {}
        for index, group in saved:
            # Saved parameter groups beyond this optimizer's own are added to it. At another world size, the saved
            # groups include those of other pipeline stages, so only groups with this rank's parameters are added.
            if index >= len(groups) and (stored.own or by_name.keys() & group["params"]):
                added.setdefault(index, group)

        count, most = len(groups), max((index + 1 for index, _ in saved), default=0)
        moved = [name for name, index in present.items() if name in dict(places) and (name, index) not in places]
        lacking = [name for group in added.values() for name in group["params"] if name not in by_name]
        if known and known.isdisjoint(present):
            stored.misfit(f"its {self.name!r} is for other parameters, such as {min(known)}", _REBUILD)
        elif count > most or lacking or any(not group["params"] and not stored.own for group in added.values()):
            stored.misfit(f"its {self.name!r} has {most} parameter group(s), and the optimizer has {count}", _REBUILD)
        elif moved:
            stored.misfit(f"its {self.name!r} has {moved[0]} in another parameter group", _REBUILD)
        else:
            # The saved run may have trained more parameters than this optimizer has, for example after unfreezing.
            kept = (name for name, index in places if index < count and (stored.own or name in by_name))
            if dropped := sorted(set(kept) - present.keys()):
                stored.misfit(f"its {self.name!r} trains more parameters, such as {dropped[0]}", _REBUILD)
            return [
                {**group, "params": [by_name[name] for name in group["params"]]} for _, group in sorted(added.items())
            ]
        return None

    def _owners(self) -> list[str]:
        """Returns the names of the state's modules that hold any of the optimizer's parameters."""
        own, modules = set(map(id, _parameters_of(self.value))), self._modules()
        return [name for name in sorted(modules) if not own.isdisjoint(map(id, modules[name].parameters()))]

    def _names(self, owners: Collection[str]) -> dict[int, str]:
        """Returns a name for each parameter, by its ``id()``. The names depend on neither wrappers nor the world size.

        If one module holds all parameters, the names are those that torch's ``get_state_dict()`` gives.
        """
        modules = [(owner, module) for owner, module in sorted(self._modules().items()) if owner in owners]
        several = len(owners) > 1
        candidates = [
            *(each for owner, module in modules[::-1] for each in _named(module, f"{owner}." if several else "")),
            *((name, each) for name, each in reversed([*self._state.items()]) if isinstance(each, torch.Tensor)),
            *((f"{_UNNAMED}{index}", each) for index, each in enumerate(_parameters_of(self.value))),
        ]
        names: dict[int, str] = {}
        taken = set()
        for name, parameter in candidates:
            while name in taken:  # Names can clash: a tensor in the state may be called "bias", like a parameter.
                name += "'"
            taken.add(names.setdefault(id(parameter), name))
        return names

    def _unnamed(self, names: Mapping[int, str]) -> list[tuple[str, torch.Tensor]]:
        named = [(names[id(each)], each) for each in _parameters_of(self.value)]
        return [(name, each) for name, each in named if name.startswith(_UNNAMED) and not is_lazy(each)]

    def _modules(self) -> dict[str, nn.Module]:
        return {name: each for name, each in self._state.items() if isinstance(each, nn.Module)}

    def _candidates(self) -> Iterator[torch.Tensor]:
        for each in self._state.values():
            yield from each.parameters() if isinstance(each, nn.Module) else [each]


class _WithoutCasts(TorchFunctionMode):
    """Keeps ``load_state_dict()`` from casting the state to the parameters' dtype, which copies it all at once."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self._kept = set(map(id, walk(state)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.to and id(args[0]) in self._kept and kwargs:
            kwargs = {name: each for name, each in kwargs.items() if name != "dtype"}
        return func(*args, **(kwargs or {}))


def _slot_for(
    parameter: torch.Tensor, taken: set[int], key: str, saved: TensorStorageMetadata, layout: Layout, present: Any
) -> torch.Tensor | None:
    """Returns the tensor into which one optimizer state of a parameter, such as ``exp_avg``, is read.

    That is the ``present`` one if it fits, unless its memory is ``taken`` by a parameter or by another state. A second
    copy might not fit on the GPU, and a CUDA graph would not see it. If the state matched its parameter's sharding and
    dtype when it was saved, the tensor matches the current parameter's. With ``None``, the reader allocates one.
    """
    like, dtype = layout.details.get("like_parameter"), saved.properties.dtype
    if is_lazy(parameter) or not is_dense(parameter):
        return None
    is_like = saved.size == parameter.shape and (not key.endswith(".step") if like is None else key in like)
    if is_like:
        fits = _is_like(present, parameter, key)
    else:
        fits = key not in layout.shardings and _can_take(present, saved.size, dtype)
    if fits and type(present) in (torch.Tensor, DTensor) and all(present.stride()) and address_of(present) not in taken:
        taken.add(address_of(present))
        return torch.detach(present)
    if is_like:
        return torch.empty_like(parameter)
    # A parameter that was saved unsharded may be a DTensor here, and then its optimizer state must be one too.
    return parameter.new_empty(saved.size, dtype=dtype) if saved.size and not layout.shardings else None


def _was_changed(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and tensor._version > 0


def _can_take(tensor: Any, shape: torch.Size, dtype: torch.dtype) -> bool:
    return is_dense(tensor) and not isinstance(tensor, DTensor) and (tensor.shape, tensor.dtype) == (shape, dtype)


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _named(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Parameter]]:
    is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    yield from ((prefix + name, each) for name, each in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        yield from _named(child, prefix if is_wrapper or name in (COMPILED, CHECKPOINTED) else f"{prefix}{name}.")


def _is_like(slot: Any, parameter: torch.Tensor, key: str) -> bool:
    def describe(tensor: torch.Tensor) -> tuple[object, ...]:
        return tensor.shape, tensor.dtype, tensor.placements if isinstance(tensor, DTensor) else None

    return is_dense(slot) and not key.endswith(".step") and describe(slot) == describe(parameter)


def _as_saved(loaded: Any, saved: Any) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    return saved if type(saved) is type(loaded) else loaded
