"""Sorts the objects of a state by how they are saved: once for all ranks, or by each rank for itself."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from ...errors import DistributedError

#: The attributes under which torch.compile and activation checkpointing hold the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


@dataclass(frozen=True)
class Parts:
    """A state's objects by name, in a rank. torch.distributed.checkpoint holds all but ``per_rank``."""

    modules: dict[str, nn.Module] = field(default_factory=dict)
    optimizers: dict[str, torch.optim.Optimizer] = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    per_rank: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, state: Mapping[str, Any], world_size: int) -> "Parts":
        if not (isinstance(state, Mapping) and state and all(isinstance(name, str) for name in state)):
            raise TypeError(f'state maps names to objects, as in {{"model": model}}, got {state!r:.80}.')
        if world_size > 1 and not torch.distributed.is_initialized():
            raise DistributedError("The ranks need a process group for their state. Call init_process_group() first.")
        parts = cls()
        for name, value in state.items():
            parts._place_for(name, value)[name] = value
        return parts

    @property
    def kinds(self) -> dict[str, str]:
        groups: dict[str, Mapping[str, Any]]
        groups = {"module": self.modules, "optimizer": self.optimizers, "tensor": self.tensors, "object": self.per_rank}
        return {name: kind for kind, group in groups.items() for name in group}

    def parameter_names(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        """The optimizer's parameters in its own order, under names that no wrapper and no world size changes."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        own = set(map(id, parameters))
        by_owner = {
            owner: found
            for owner, module in sorted(self.modules.items())
            if (found := {id(each): name for name, each in reversed(list(_named(module))) if id(each) in own})
        }
        # With one module, these are the names that torch's own get_state_dict() gives.
        names = {id(tensor): name for name, tensor in self.tensors.items()}
        for owner, found in by_owner.items():
            names |= {key: f"{owner}.{name}" if len(by_owner) > 1 else name for key, name in found.items()}
        return {names.get(id(each), f"#{index}"): each for index, each in enumerate(parameters)}

    def _place_for(self, name: str, value: object) -> dict[str, Any]:
        if isinstance(value, nn.Module):
            if any(type(each).__name__ == "FullyShardedDataParallel" for each in value.modules()):
                raise TypeError(
                    f"state[{name!r}] uses FullyShardedDataParallel, whose flattened parameters cannot be saved here. "
                    "Use fully_shard(), or call torch.distributed.checkpoint.save() inside save_checkpoint()."
                )
            return self.modules
        if isinstance(value, torch.optim.Optimizer):
            return self.optimizers
        if isinstance(value, torch.Tensor):
            return self.tensors
        if isinstance(value, torch.Generator) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            return self.per_rank
        if isinstance(value, DataLoader):
            raise TypeError(
                f"state[{name!r}] is a DataLoader, which does not know its position, so a resumed run would see its "
                "samples again. Use StatefulDataLoader from torchdata.stateful_dataloader, with the same arguments."
            )
        raise TypeError(
            f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in place. Pass a module, an "
            "optimizer, a tensor, a torch.Generator, or an object with state_dict() and load_state_dict(). Pass the "
            "object itself and not its state_dict(), and a number as a tensor."
        )


def _named(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    yield from ((prefix + name, each) for name, each in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        yield from _named(child, prefix if is_wrapper or name in _WRAPPED else f"{prefix}{name}.")
