"""An optimizer's state in the layout of torch's ``get_state_dict()``, where parameters have names instead of numbers.

That function is not used, because it makes an optimizer that has no state take a step. Adam would then count one step
too many, and a parameter that has never had a gradient would get state that no checkpoint has.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from ...errors import DistributedError


def by_name(optimizer: torch.optim.Optimizer, names: Sequence[str]) -> dict[str, Any]:
    plain = optimizer.state_dict()
    groups = [{**group, "params": [names[index] for index in group["params"]]} for group in plain["param_groups"]]
    return {**plain, "state": {names[index]: slots for index, slots in plain["state"].items()}, "param_groups": groups}


def by_number(optimizer: torch.optim.Optimizer, stored: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The inverse of :func:`by_name`, for the optimizer's own ``load_state_dict()``."""
    numbers, own_groups = {name: index for index, name in enumerate(names)}, optimizer.state_dict()["param_groups"]
    if len(stored["param_groups"]) != len(own_groups):
        raise DistributedError(
            f"The optimizer has {len(own_groups)} parameter group(s), and {len(stored['param_groups'])} in the "
            "checkpoint. Build it as it was when the checkpoint was saved."
        )
    groups = [{**group, "params": own["params"]} for group, own in zip(stored["param_groups"], own_groups, strict=True)]
    return {
        **stored,
        "state": {numbers[name]: slots for name, slots in stored["state"].items()},
        "param_groups": groups,
    }


def to_fill(name: str, parameters: Mapping[str, torch.Tensor], metadata: Metadata) -> dict[str, Any]:
    """A state like the one stored under ``name``, with tensors of this rank's shapes, for torch to read into."""
    paths = {key: path[1:] for key, path in metadata.planner_data.items() if path[0] == name}
    stored_names = {path[1] for path in paths.values() if path[0] == "state"}
    if stored_names and stored_names.isdisjoint(parameters):
        raise DistributedError(
            f"The checkpoint's {name!r} is for other parameters, such as {min(stored_names)}. Parameters are known by "
            "their modules, so pass the same modules in state as when it was saved."
        )
    result: dict[str, Any] = {"state": {}}
    for key, path in paths.items():
        stored, value = metadata.state_dict_metadata[key], None
        if path[0] == "state" and path[1] not in parameters:
            continue
        if isinstance(stored, TensorStorageMetadata):
            parameter = parameters[path[1]] if path[0] == "state" and path[2] != "step" else None
            value = _tensor_for(stored, parameter)
        _put(result, path, value)
    return result


def _tensor_for(stored: TensorStorageMetadata, parameter: torch.Tensor | None) -> torch.Tensor:
    if parameter is not None and parameter.shape == stored.size:
        return torch.empty_like(parameter, dtype=stored.properties.dtype)  # Sharded, if the parameter is.
    if parameter is not None and stored.size:
        return parameter.new_empty(stored.size, dtype=stored.properties.dtype)
    return torch.empty(stored.size, dtype=stored.properties.dtype)


def _put(container: Any, path: Sequence[str | int], value: object) -> None:
    """A number in the path stands for a place in a list, and a string for a key."""
    key, *rest = path
    if isinstance(key, int):
        container.extend([None] * (key + 1 - len(container)))
    else:
        container.setdefault(key, None)
    if not rest:
        container[key] = value
        return
    if container[key] is None:
        container[key] = [] if isinstance(rest[0], int) else {}
    _put(container[key], rest, value)
