"""Saves and restores a data loader that knows its position, such as torchdata's ``StatefulDataLoader``.

A loader that was saved on an epoch's last batch is restored with that epoch still open and no batch left in it. A loop
that saves its own epoch number relies on this: it enters the same epoch again, finds it empty, and moves on. A loop
that computes the epoch from the step is already in the next epoch, and must not find it empty. So the first pass over a
restored loader has to tell the two kinds of loop apart.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, DistributedSampler

from ...sampler import BatchSampler
from .entries import FOR_A_LOADER, ObjectEntry, Restore, StateEntry, nothing
from .reading import StoredEntry
from .trees import Layout, Leaves
from .values import fields_of, is_record

#: Matches the name of an epoch counter, but not names such as ``warmup_epochs``, ``steps_per_epoch`` or ``best_epoch``.
_EPOCH = re.compile(r"(?<!per_)(?<!best_)epoch(?!s)|epochs_(done|completed|trained)", re.IGNORECASE)
_SAME_ORDER = (
    "Samples would be repeated or skipped. Pass the same arguments, which must not depend on the number of ranks. To "
    "train on other batches, begin a new run from these weights with load_state(state, source)."
)


class LoaderEntry(ObjectEntry):
    """Saves and restores a ``DataLoader``'s ``state_dict()``, and also its sampler's epoch, which that leaves out."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name, value)
        if batch_sampler_of(value):
            raise TypeError(
                f"state[{name!r}] has ctx.batch_sampler(), whose position follows from the step and not from a saved "
                "count. Leave it out of state. Give it to steps(), or call the sampler's start_at(step + 1)."
            )
        self._sampler, self._is_restored = distributed_sampler_of(value), False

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
                # state_dict() creates the loader's iterator, which draws a random seed. If the training loop drew that
                # seed, all later random numbers would differ from those of an uninterrupted run.
                self.value.state_dict()

        return restore

    def expect_first_pass(self, step: int, state: Any) -> None:
        """Makes the restored loader start the next epoch if its saved epoch is used up and the loop has moved on.

        Without this, the training loop's first epoch after resuming would have no batches. Call it once all of
        ``state`` has been restored to ``step``.
        """
        if not self._is_restored:
            return
        last_epoch = None
        with suppress(TypeError, ZeroDivisionError):  # len() fails or is 0 for some data loaders.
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


def batch_sampler_of(loader: Any) -> BatchSampler | None:
    """Returns the sampler from ``ctx.batch_sampler()`` that a loader has, or is."""
    if isinstance(loader, DataLoader):
        loader = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return loader if isinstance(loader, BatchSampler) else None


def distributed_sampler_of(loader: Any) -> "DistributedSampler[Any] | None":
    samplers = (
        (loader.sampler, getattr(loader.batch_sampler, "sampler", None)) if isinstance(loader, DataLoader) else ()
    )
    return next((each for each in samplers if isinstance(each, DistributedSampler)), None)


class OrderEntry(StateEntry):
    """Saves the arguments of ``ctx.batch_sampler()``, and refuses to go on with others. It restores nothing."""

    kind = "order"

    def collect(self, leaves: Leaves) -> Layout:
        return Layout(self.kind, details=asdict(self.value))

    def prepare(self, stored: StoredEntry) -> Restore:
        for name, present in asdict(self.value).items():
            if (saved := stored.layout.details[name]) != present:
                stored.misfit(f"its batch_sampler() had {name}={saved}, and this one has {present}", _SAME_ORDER)
        return nothing


class _SavedEpoch(int):
    """Marks the epoch number that was restored into a sampler.

    ``set_epoch()`` replaces this object, so a call of it can be detected even if it sets the same number.
    """


def _numbers_in(value: Any, name: str) -> Iterator[tuple[str, float]]:
    """Yields each number in a state that could be the training loop's epoch counter, with its dotted name."""
    if isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and value.numel() == 1:
            yield name, value.item()
    elif type(value) in (int, float):
        yield name, value
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _numbers_in(each, f"{name}.{key}")
    elif is_record(value) and not hasattr(value, "state_dict"):
        yield from _numbers_in(fields_of(value), name)
    # A number whose name contains "epoch" may be taken for the loop's epoch counter. An LR scheduler's last_epoch often
    # counts steps, so it is reported as "count".
    elif isinstance(value, LRScheduler):
        yield f"{name}.count", value.last_epoch
    elif isinstance(value, torch.nn.Module) or (
        hasattr(value, "state_dict") and not any(each.__module__.startswith("torch") for each in type(value).__mro__)
    ):
        yield from _numbers_in(value.state_dict(), name)


def _wrap_first_pass(loader: Any, is_in_next_epoch: Callable[[bool], bool]) -> None:
    """Patches the loader's next iteration, so that it goes on to the next epoch if the restored one has no batch left.

    It does so only if ``is_in_next_epoch`` says that the training loop has already moved on to that epoch.
    """
    original: Any = getattr(type(loader), "_unwrapped", type(loader))
    has_asked_for_length = False

    def length(self: Any) -> Any:
        nonlocal has_asked_for_length
        has_asked_for_length = True
        return original.__len__(self)

    def first_pass(self: Any) -> Iterator[Any]:
        self.__class__ = original
        return _with_next_epoch(self, iter(self)) if is_in_next_epoch(has_asked_for_length) else iter(self)

    # Python looks up __len__ and __iter__ on the class, so they cannot be patched on the instance. The loader's class
    # is swapped for a subclass instead, until the loader is first iterated.
    methods = {"__len__": length, "__iter__": first_pass, "_unwrapped": original}
    loader.__class__ = type(original)(original.__name__, (original,), methods)


def _with_next_epoch(loader: Any, rest: Iterator[Any]) -> Iterator[Any]:
    is_empty = True
    for batch in rest:
        is_empty = False
        yield batch
    if is_empty:
        yield from loader
