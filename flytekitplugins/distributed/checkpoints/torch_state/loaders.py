"""A loader that knows its position, such as torchdata's ``StatefulDataLoader``, in a state.

A loader that was saved on an epoch's last batch comes back with that epoch still open and no batch left in it. A loop
that keeps its own epoch number needs that: it enters the same epoch again, finds it empty, and moves on. A loop that
computes the epoch from the step is already in the next one, and would find that one empty. So the first pass over a
restored loader has to tell the two apart.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DistributedSampler

from .entries import FOR_A_LOADER, ObjectEntry, Restore
from .reading import StoredEntry
from .trees import Layout, Leaves

#: The path of an epoch number, as opposed to ``warmup_epochs``, ``steps_per_epoch`` or ``best_epoch``.
_EPOCH = re.compile(r"(?<!per_)(?<!best_)epoch(?!s)|epochs_(done|completed|trained)", re.IGNORECASE)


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
        last_epoch = None
        with suppress(TypeError, ZeroDivisionError):  # The loader may have no length.
            last_epoch = step // len(self.value) - 1
        numbers = dict(_numbers_in(state, ""))
        names_the_epoch, may_hold_it = any(map(_EPOCH.search, numbers)), last_epoch in numbers.values()
        sampler = self._sampler
        saved = _SavedEpoch(0 if sampler is None else sampler.epoch)
        if sampler is not None:
            sampler.epoch = saved

        def is_in_next_epoch(has_asked_for_length: bool) -> bool:
            if sampler is not None:
                has_been_set, sampler.epoch = sampler.epoch is not saved, int(sampler.epoch)
                if has_been_set:
                    return sampler.epoch != saved
            return not names_the_epoch and (has_asked_for_length or not may_hold_it)

        _wrap_first_pass(self.value, is_in_next_epoch)


class _SavedEpoch(int):
    """An epoch whose identity shows whether the loop has called ``set_epoch()``, even with the same number."""


def _numbers_in(value: Any, name: str) -> Iterator[tuple[str, float]]:
    """Yields the numbers that could count a loop's epochs, with their paths."""
    if isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and value.numel() == 1:
            yield name, value.item()
    elif type(value) in (int, float):
        yield name, value
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _numbers_in(each, f"{name}.{key}")
    elif isinstance(value, LRScheduler):  # Its last_epoch may count steps, so only the value can tell.
        yield f"{name}.count", value.last_epoch
    elif isinstance(value, torch.nn.Module) or (
        hasattr(value, "state_dict") and not any(each.__module__.startswith("torch") for each in type(value).__mro__)
    ):
        yield from _numbers_in(value.state_dict(), name)


def _wrap_first_pass(loader: Any, is_in_next_epoch: Callable[[bool], bool]) -> None:
    """Has the loader's next pass go on to a new epoch if it turns out empty and the loop has left the old one."""
    original: Any = getattr(type(loader), "_unwrapped", type(loader))
    has_asked_for_length = False

    def length(self: Any) -> Any:
        nonlocal has_asked_for_length
        has_asked_for_length = True
        return original.__len__(self)

    def first_pass(self: Any) -> Iterator[Any]:
        self.__class__ = original
        return _with_next_epoch(self, iter(self)) if is_in_next_epoch(has_asked_for_length) else iter(self)

    # Python looks these methods up on the class, so the loader gets a subclass until then.
    methods = {"__len__": length, "__iter__": first_pass, "_unwrapped": original}
    loader.__class__ = type(original)(original.__name__, (original,), methods)


def _with_next_epoch(loader: Any, rest: Iterator[Any]) -> Iterator[Any]:
    is_empty = True
    for batch in rest:
        is_empty = False
        yield batch
    if is_empty:
        yield from loader
