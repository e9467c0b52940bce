"""Checks a task's output for torch objects that work only inside the process group, such as DDP models and DTensors."""

import copy
import os
import sys
from contextlib import suppress
from typing import Any

import cloudpickle

from ...errors import DistributedError

#: The names of torch's sharded classes. They are matched by name, since importing them would take seconds.
_SHARDED = {
    "DTensor",
    "FlatParameter",
    "FSDPModule",
    "FullyShardedDataParallel",
    "ShardedTensor",
    "ZeroRedundancyOptimizer",
}
_BOUND_TO_THE_GROUP = {"DeviceMesh", "DistributedDataParallel", "ProcessGroup"}


def portable(value: Any) -> Any:
    """Returns the value without its DDP wrappers. Raises if any part of it is sharded or needs the process group."""
    if "torch.distributed" not in sys.modules:
        return value
    value = _unwrapped(value)
    # A trial pickling visits every nested part of the output. Other pickling errors are left for flytekit to report.
    with open(os.devnull, "wb") as nowhere, suppress(Exception):
        (search := _Search(nowhere)).dump(value)
    if search.refusal:
        raise DistributedError(search.refusal)
    return value


def _unwrapped(value: Any) -> Any:
    if isinstance(value, tuple) or type(value) in (list, dict):
        parts = list(value.values() if isinstance(value, dict) else value)
        unwrapped = list(map(_unwrapped, parts))
        if all(new is old for new, old in zip(unwrapped, parts, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(value, unwrapped, strict=True))
        return getattr(value, "_make", tuple if isinstance(value, tuple) else list)(unwrapped)
    if type(value).__name__ == "PyTorchCheckpoint" and (module := _unwrapped(value.module)) is not value.module:
        value = copy.copy(value)
        value.module = module
    return value.module if isinstance(value, sys.modules["torch"].nn.parallel.DistributedDataParallel) else value


def _stored_parts(checkpoint: Any) -> list[Any]:
    """Returns the parts of a ``PyTorchCheckpoint`` that flytekit would store: its state dicts and hyperparameters.

    A state dict can be usable outside the job even if its module or optimizer is not.
    """
    modules = checkpoint.module.modules() if checkpoint.module is not None else ()
    # Calling state_dict() on a sharded module may start a collective, which the other ranks would never join.
    if sharded := [module for module in modules if _torch_classes(module) & _SHARDED]:
        return sharded
    owners = [each for each in (checkpoint.module, checkpoint.optimizer) if each is not None]
    return [*(each.state_dict() for each in owners), checkpoint.hyperparameters]


def _torch_classes(value: object) -> set[str]:
    return {each.__name__ for each in type(value).__mro__ if each.__module__.startswith("torch")}


class _Search(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that raises at the first torch object that is unusable outside the job. It copies no tensor data."""

    refusal: str | None = None

    def reducer_override(self, value: object) -> Any:
        names = _torch_classes(value)
        if names & _SHARDED:
            self.refusal = (
                f"The task returned a {type(value).__name__} that is sharded across the ranks, so this rank holds "
                "only a part of it. Save it with torch.distributed.checkpoint and return the FlyteDirectory, or "
                "gather it on every rank first, as DTensor.full_tensor() does."
            )
        elif names & _BOUND_TO_THE_GROUP:
            self.refusal = (
                f"The task returned a value that holds a {type(value).__name__}, which cannot be loaded outside this "
                "job's process group. Leave it out; for a wrapped model, return its .module or its state_dict()."
            )
        if self.refusal:
            raise DistributedError(self.refusal)
        if type(value).__name__ == "PyTorchCheckpoint":
            return tuple, (_stored_parts(value),)
        is_array = type(value).__name__ == "ndarray" and not value.dtype.hasobject  # type: ignore[attr-defined]
        if "Tensor" in names or is_array or isinstance(value, os.PathLike):
            return int, ()
        return super().reducer_override(value)
