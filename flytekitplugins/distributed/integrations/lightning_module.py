"""Saves and restores the part of a ``LightningModule``'s state that Lightning's checkpoint lacks.

That checkpoint has rank 0's state dicts. It has no aggregates over the epoch so far, no flags that hooks have changed,
and nothing in which another rank differs from rank 0.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

import torch

from ..frameworks.content import content_hash
from ..frameworks.torch.totals import is_metric, set_totals, totals_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class ModuleState:
    """One rank's state of the trainer's module and callbacks. Make it before the first training hook has run."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._first_flags = {key: getattr(owner, key[1]) for key, owner in self._flags()}
        # Lightning's way to aggregate over an epoch is a list, such as training_step_outputs, that starts out empty.
        self._lists = [name for name, each in vars(self._module).items() if type(each) is list and not each]

    def snapshot(self) -> dict[str, Any]:
        """Returns a copy of the state that a validation changes. It is small, and needs no other rank."""
        flags = {key: getattr(owner, key[1]) for key, owner in self._flags()}
        lists = {name: getattr(self._module, name, None) for name in self._lists}
        return {
            "flags": {key: flag for key, flag in flags.items() if flag != self._first_flags.get(key, flag)},
            "lists": {name: list(each) for name, each in lists.items() if type(each) is list},
            "totals": {
                name: {key: _copied(total) for key, total in totals_of(each).items()} for name, each in self._metrics()
            },
        }

    def complete(self, snapshot: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the state to save, given a snapshot. All ranks must call it."""
        trainer, module, datamodule = self._trainer, self._module, self._datamodule
        # Under manual optimization, gradients may be accumulated over batches without Lightning's knowledge.
        parameters = () if module.automatic_optimization else module.named_parameters()
        gradients = {name: each.grad for name, each in parameters if each.grad is not None}
        callbacks = {each.state_key: each.state_dict() for each in trainer.callbacks}  # type: ignore[attr-defined]
        return {
            **snapshot,
            "lists": {name: each for name, each in snapshot["lists"].items() if _is_data(each)},
            "callbacks": self._differing({key: state for key, state in callbacks.items() if state}),
            "datamodule": self._differing({"state": datamodule.state_dict()} if datamodule else {}),
            "buffers": self._differing(self._buffers()),
            "gradients": self._differing(gradients) | (gradients if trainer.is_global_zero else {}),
        }

    def restore(
        self, own: Mapping[str, Any], shares: Sequence[Mapping[str, Any]], of_rank_0: Callable[[], Any]
    ) -> None:
        """Restores a saved state, other than the callbacks'.

        Args:
            own: The saved state of the rank whose place this one takes.
            shares: The saved states whose aggregates this rank carries on. At the same world size, that is ``own``.
            of_rank_0: Returns rank 0's saved state.
        """
        if "flags" not in own:  # Format 1 has none of this state.
            return
        for key, owner in self._flags():
            if key in own["flags"]:
                setattr(owner, key[1], own["flags"][key])
        for name in own["lists"]:
            setattr(self._module, name, [each for share in shares for each in share["lists"].get(name, ())])
        for name, metric in self._metrics():
            set_totals(metric, [share["totals"][name] for share in shares if name in share["totals"]])
        if self._datamodule and "state" in own["datamodule"]:
            self._datamodule.load_state_dict(own["datamodule"]["state"])
        for name, buffer in self._buffers().items():
            if name in own["buffers"] and buffer.shape == own["buffers"][name].shape:
                buffer.copy_(own["buffers"][name])
        if not self._module.automatic_optimization:
            gradients = of_rank_0()["gradients"] | own["gradients"]
            for name, each in self._module.named_parameters():
                each.grad = gradients.get(name)

    @property
    def _datamodule(self) -> Any:
        return getattr(self._trainer, "datamodule", None)

    def _differing(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values that differ from rank 0's. A sharded tensor is compared by this rank's shard."""
        hashes = {name: content_hash(local_part(each)) for name, each in values.items()}
        of_rank_0 = self._trainer.strategy.broadcast(hashes)
        return {name: each for name, each in values.items() if hashes[name] != of_rank_0.get(name)}

    def _flags(self) -> Iterator[tuple[tuple[str, str], object]]:
        """Yields ((owner's name, attribute), owner) for each flag that freezing or unfreezing a layer changes."""
        for name, parameter in self._module.named_parameters():
            yield (name, "requires_grad"), parameter
        for name, each in self._module.named_modules():
            yield from (((name, flag), each) for flag in ("training", "track_running_stats") if flag in vars(each))

    def _buffers(self) -> dict[str, torch.Tensor]:
        """Returns the unsharded buffers of the module, and of the callbacks' modules, such as an averaged copy."""
        owners = {"": self._module} | {
            f"{callback.state_key}.{name}": each
            for callback in self._trainer.callbacks  # type: ignore[attr-defined]
            for name, each in vars(callback).items()
            if isinstance(each, torch.nn.Module)
        }
        buffers = (each for prefix, owner in owners.items() for each in owner.named_buffers(prefix))
        return {name: buffer for name, buffer in buffers if type(buffer) is torch.Tensor}

    def _metrics(self) -> list[tuple[str, Any]]:
        return [(name, each) for name, each in self._module.named_modules() if is_metric(each)]


def local_part(value: Any) -> Any:
    """Returns this rank's shard of a sharded tensor, and any other value as it is."""
    return value.to_local() if hasattr(value, "to_local") else value


def _copied(total: Any) -> Any:
    return total.detach().clone() if isinstance(total, torch.Tensor) else copy.copy(total)


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, torch.Tensor | Number | str) or type(value).__module__ == "numpy"
