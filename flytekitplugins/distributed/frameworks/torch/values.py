"""torch values that make sense only inside the process group, and so cannot be a task's output."""

import copy
import os
import sys
from contextlib import suppress
from typing import Any

import cloudpickle

from ...errors import DistributedError

#: By class name, since importing these to compare with would take seconds.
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
    """Returns the value without its DDP wrappers. Raises if a part of it is sharded or needs the process group."""
    if "torch.distributed" not in sys.modules:
        return value
    value = _unwrapped(value)
    # Pickling reaches what would be stored, however it is nested. If it fails, flytekit will say so itself.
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
    """flytekit stores the state dicts of a ``PyTorchCheckpoint``, which can be whole although their owners are not."""
    modules = checkpoint.module.modules() if checkpoint.module is not None else ()
    # Asking a sharded module for its state dict may start a collective, which the other ranks would never join.
    if sharded := [module for module in modules if _torch_classes(module) & _SHARDED]:
        return sharded
    owners = [each for each in (checkpoint.module, checkpoint.optimizer) if each is not None]
    return [*(each.state_dict() for each in owners), checkpoint.hyperparameters]


def _torch_classes(value: object) -> set[str]:
    return {each.__name__ for each in type(value).__mro__ if each.__module__.startswith("torch")}


class _Search(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that stops at the first torch object that cannot leave the job, and copies no tensor's data."""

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
