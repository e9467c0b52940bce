"""A loader that knows its position, such as torchdata's ``StatefulDataLoader``, in a state.

A loader that was saved on an epoch's last batch comes back with that epoch still open and no batch left in it. A loop
that keeps its own epoch number needs that: it enters the same epoch again, finds it empty, and moves on. A loop that
computes the epoch from the step is already in the next one, and would find that one empty. So the first pass over a
restored loader has to tell the two apart.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from .entries import FOR_A_LOADER, ObjectEntry, Restore
from .reading import StoredEntry
from .trees import Layout, Leaves


class LoaderEntry(ObjectEntry):
    """A ``DataLoader`` with a ``state_dict()``. Its state leaves out the epoch by which its sampler shuffles."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name, value)
        samplers = (value.sampler, getattr(value.batch_sampler, "sampler", None))
        self._sampler = next((each for each in samplers if isinstance(each, DistributedSampler)), None)
        self._is_restored = False

    def collect(self, leaves: Leaves) -> Layout:
        layout = super().collect(leaves)
        layout.details |= {"counts_batches": True, "epoch": None if self._sampler is None else int(self._sampler.epoch)}
        return layout

    def prepare(self, stored: StoredEntry) -> Restore:
        if stored.own is None:
            stored.misfit(f"{self.name} counts the batches of each rank's share of the data", FOR_A_LOADER)
        else:
            self._is_restored = stored.want(())

        def restore() -> None:
            if self._sampler is not None and (epoch := stored.layout.details.get("epoch")) is not None:
                self._sampler.set_epoch(epoch)
            if self._is_restored:
                self.value.load_state_dict(stored.value(()))
                # This makes the loader's iterator, which draws a seed. If that were left to the training loop, every
                # random number after it would differ from those of a run that was never interrupted.
                self.value.state_dict()

        return restore

    def expect_first_pass(self, step: int, state: Any) -> None:
        """Call it once all of ``state`` has been restored to ``step``."""
        if not self._is_restored:
            return
        finished_epochs = None
        with suppress(TypeError, ZeroDivisionError):  # The loader may have no length.
            finished_epochs = step // len(self.value)
        has_own_number = _holds_epoch_number(state, "", finished_epochs and finished_epochs - 1)
        sampler = self._sampler
        saved = _SavedEpoch(0 if sampler is None else sampler.epoch)
        if sampler is not None:
            sampler.epoch = saved

        def is_in_next_epoch() -> bool:
            if sampler is None:
                return not has_own_number
            has_been_set, sampler.epoch = sampler.epoch is not saved, int(sampler.epoch)
            return sampler.epoch != saved if has_been_set else not has_own_number

        _wrap_first_pass(self.value, is_in_next_epoch)


class _SavedEpoch(int):
    """An epoch whose identity shows whether the loop has called ``set_epoch()``, even with the same number."""


def _holds_epoch_number(value: Any, name: str, last_epoch: int | None) -> bool:
    """Whether the user's own tensors and objects have a number that is called an epoch or equals the last one."""
    if isinstance(value, torch.Tensor):
        is_count = value.numel() == 1 and not value.requires_grad
        return is_count and ("epoch" in name.lower() or (not value.is_floating_point() and value.item() == last_epoch))
    if type(value) in (int, float):
        return "epoch" in name.lower() or (type(value) is int and value == last_epoch)
    if isinstance(value, dict):
        return any(_holds_epoch_number(each, f"{name}.{key}", last_epoch) for key, each in value.items())
    is_library_s = any(each.__module__.startswith("torch") for each in type(value).__mro__)
    return (
        hasattr(value, "state_dict") and not is_library_s and _holds_epoch_number(value.state_dict(), name, last_epoch)
    )


def _wrap_first_pass(loader: Any, is_in_next_epoch: Callable[[], bool]) -> None:
    """Has the loader's next pass go on to a new epoch if it turns out empty and the loop has left the old one."""
    original: Any = getattr(type(loader), "_unwrapped", type(loader))

    def first_pass(self: Any) -> Iterator[Any]:
        self.__class__ = original
        return _with_next_epoch(self, iter(self)) if is_in_next_epoch() else iter(self)

    # Python looks __iter__ up on the class, so the loader gets a subclass until then.
    loader.__class__ = type(original)(original.__name__, (original,), {"__iter__": first_pass, "_unwrapped": original})


def _with_next_epoch(loader: Any, rest: Iterator[Any]) -> Iterator[Any]:
    is_empty = True
    for batch in rest:
        is_empty = False
        yield batch
    if is_empty:
        yield from loader
