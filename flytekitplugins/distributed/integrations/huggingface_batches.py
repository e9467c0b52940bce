"""Tracks the position of Hugging Face's ``Trainer`` in its training data, and returns there on resuming.

The trainer's own way is to skip as many batches as its step suggests. That gives other batches if the sampler or the
collator draws random numbers, and none at all after the first pass over a dataset with no length.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch.distributed
from accelerate.data_loader import (
    DataLoaderDispatcher,
    DataLoaderShard,
    SeedableRandomSampler,
    skip_first_batches,
)
from torch.utils.data import IterableDataset, SequentialSampler

from ..context import warn
from ..frameworks.content import content_hash
from .data import data_random_state, set_data_random_state, start_persistent_workers

#: Accelerate's loaders read one batch ahead, so the last batch and the next one were made during the last two reads.
_READS_KEPT = 2


class Batches:
    """Hands the training loader's batches to the trainer, and counts them."""

    def __init__(self, loader: Any, others: Callable[[], Iterable[Any]], show_life: Callable[[], None]) -> None:
        """``others`` returns the other loaders whose random generators last through the run."""
        self._loader, self._others, self._show_life = loader, others, show_life
        self.epoch, self.taken = -1, 0
        self._random_at_epoch_start = self.random_state()
        self._random_before_reads: deque[dict[str, Any]] = deque(maxlen=_READS_KEPT)
        self._last: Any = None
        self._reader: Iterator[Any] | None = None
        #: Whether the trainer's own iterators may be of another epoch or position than an uninterrupted run's.
        self._has_resumed = False
        self._has_started_workers = False
        #: Whether the epoch has yet to be read up to ``taken``, and the hash of the batch that should then come last.
        self.is_behind = False
        self._last_hash: str | None = None

    @property
    def order(self) -> str | None:
        """Names the order of the samples, if that is the same at any world size."""
        if isinstance(self._loader, DataLoaderDispatcher) and isinstance(self._loader.dataset, IterableDataset):
            return "dispatched"
        kind = type([None, *_samplers(self._loader)][-1])
        is_prepared = isinstance(self._loader, DataLoaderShard | DataLoaderDispatcher)
        return kind.__name__ if is_prepared and kind in (SeedableRandomSampler, SequentialSampler) else None

    def random_state(self) -> dict[str, Any]:
        return data_random_state([self._loader, *self._others()])

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        set_data_random_state([self._loader, *self._others()], state)

    def state(self) -> dict[str, Any]:
        return {
            "at_epoch_start": self._random_at_epoch_start,
            "before_reads": list(self._random_before_reads),
            "last_hash": self._last_hash if self._last is None else content_hash(self._last),
        }

    def resume(self, epoch: int, taken: int, state: Mapping[str, Any]) -> None:
        """Makes the next batch the one after ``taken`` batches of ``epoch``. ``state`` may lack what is not known."""
        self.taken, self.is_behind, self._has_resumed = taken, taken > 0, True
        self.epoch = epoch if self.is_behind else epoch - 1  # begin_epoch() counts an epoch that has yet to begin.
        self._random_at_epoch_start = state.get("at_epoch_start", self.random_state())
        self._random_before_reads.extend(state.get("before_reads", ()))
        self._last_hash = state.get("last_hash")

    def begin_epoch(self) -> None:
        self._reader = None
        if not self.is_behind:
            self.epoch, self.taken, self._random_at_epoch_start = self.epoch + 1, 0, self.random_state()

    def reader(self, of_trainer: Iterator[Any], random_after_resuming: Mapping[str, Any]) -> Iterator[Any]:
        """Returns the epoch's iterator, to be used in place of the trainer's own."""
        if self._reader is None:
            if self.is_behind:
                self._reader = self._counted(self._catch_up())
                self.set_random_state(random_after_resuming)
            else:
                self._reader = self._counted(self._start(0) if self._has_resumed else of_trainer)
        return self._reader

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        before = self.random_state()
        for batch in batches:
            self._random_before_reads.append(before)
            self.taken, self._last = self.taken + 1, copy.copy(batch)
            yield batch
            before = self.random_state()

    def _catch_up(self) -> Iterator[Any]:
        """Returns an iterator that is past the batches which have been trained on.

        Skipping by index is quick, but leaves workers with other random states. So if the last batch does not come out
        as it did before, the whole epoch so far is read again.
        """
        has_indexes = not isinstance(getattr(self._loader, "dataset", None), IterableDataset | None)
        by_index = self.taken - _READS_KEPT - 1
        for skipped in (by_index, 0) if has_indexes and by_index > 0 else (0,):
            batches, last = self._start(skipped), None
            for left in range(self.taken - skipped, 0, -1):
                if left <= min(len(self._random_before_reads), self.taken - 1):
                    self.set_random_state(self._random_before_reads[-left])
                last = next(batches, None)
                self._show_life()
            if _on_all_ranks(self._last_hash in (None, content_hash(last))):
                break
        else:
            warn(
                "The batch before the checkpoint has come out differently than when it was trained on. Training goes "
                "on at the same position, but the data has changed, or has random parts that no checkpoint holds."
            )
        self.is_behind = False
        return batches

    def _start(self, skipped: int) -> Iterator[Any]:
        loader = skip_first_batches(self._loader, skipped) if skipped else self._loader
        if not skipped:
            if self.epoch > 0 and not self._has_started_workers:
                start_persistent_workers(loader)
            self._has_started_workers = True
        self.set_random_state(self._random_at_epoch_start)
        for each in (self._loader, loader, *_samplers(self._loader)):
            if hasattr(each, "set_epoch"):
                each.set_epoch(self.epoch)
        return cast(Iterator[Any], iter(loader))


def _samplers(loader: Any) -> Iterator[Any]:
    """Yields the loader's samplers, from the outermost wrapper to the one that orders the samples."""
    for name in ("batch_sampler", "sampler"):
        if (inner := getattr(loader, name, None)) is not None:
            yield inner
            yield from _samplers(inner)
            return


def _on_all_ranks(is_true: bool) -> bool:
    if not torch.distributed.is_initialized():
        return is_true
    answers = [False] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(answers, is_true)
    return all(answers)
