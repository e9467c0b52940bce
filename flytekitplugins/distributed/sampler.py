"""Deals out a dataset's indices in global batches that follow from the step alone, for ``ctx.batch_sampler()``.

An epoch's order is never stored. A keyed permutation maps each place in the epoch to its sample, so any step's batch
can be computed at once, in memory that does not grow with the dataset. A run that resumes relies on this order, so no
release may change it.
"""

import math
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.typing import NDArray

from .config.values import whole_number

_Numbers = NDArray[numpy.uint64]

_ROUNDS = 12
#: About this many indices are computed at once, so that NumPy's cost per call does not show in short steps.
_BLOCK = 4096
_LARGEST = 2**62


@dataclass(frozen=True)
class SampleOrder:
    """The arguments of ``ctx.batch_sampler()``. They alone decide which samples each step has."""

    size: int
    global_batch: int
    shuffle: bool
    seed: int
    drop_last: bool

    def __post_init__(self) -> None:
        for name, least in (("size", 1), ("global_batch", 1), ("seed", 0)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least, _LARGEST))
        for name in ("shuffle", "drop_last"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        if not self.steps_per_epoch:
            raise ValueError(
                f"A dataset of {self.size} samples does not fill one global batch of {self.global_batch}. Choose a "
                "smaller global_batch, or pass drop_last=False."
            )

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.global_batch if self.drop_last else -(-self.size // self.global_batch)

    def check_fills(self, ranks: int) -> None:
        """Raises unless every batch has a sample for each of ``ranks``. A rank with none would miss a collective."""
        if self.global_batch < ranks:
            raise ValueError(
                f"global_batch={self.global_batch} is the number of samples in a step of all ranks together, and the "
                f"job can have {ranks} ranks, so some would get none. Raise it to at least {ranks}."
            )
        if not self.drop_last and 0 < (rest := self.size % self.global_batch) < ranks:
            raise ValueError(
                f"With size={self.size} and global_batch={self.global_batch}, an epoch's last batch has {rest} "
                f"sample(s), and the job can have {ranks} ranks, so some would get none. Choose another global_batch, "
                "or pass drop_last=True."
            )

    def parts(self, steps: range, rank: int, world_size: int) -> list[list[int]]:
        """Returns one rank's samples for each of some consecutive steps. Steps count from 1."""
        done = numpy.arange(steps.start - 1, steps.stop - 1, dtype=numpy.uint64)[:, None]
        epochs, batches = numpy.divmod(done, self.steps_per_epoch)
        own = numpy.arange(rank, min(self.global_batch, self.size), world_size, dtype=numpy.uint64)
        places = batches * numpy.uint64(self.global_batch) + own
        counts, samples = (places < self.size).sum(axis=1), numpy.minimum(places, numpy.uint64(self.size - 1))
        if self.shuffle:
            keys = _mixed(_mixed(numpy.full_like(samples, self.seed)) + epochs)
            samples = _permuted(samples, keys, self.size)
        return [row[:count] for row, count in zip(samples.tolist(), counts, strict=True)]


class BatchSampler:
    """Yields one rank's part of each global batch, as lists of indices. Each pass is the next epoch."""

    def __init__(self, order: SampleOrder, rank: int, world_size: int) -> None:
        self.order, self._rank, self._world_size = order, rank, world_size
        self.start_at(1)

    def __len__(self) -> int:
        return self.order.steps_per_epoch

    def start_at(self, step: int, last: int | None = None) -> None:
        """Makes the next pass begin with the batch of ``step``, counted from 1.

        The pass ends with that step's epoch or, if ``last`` is given, with that step.
        """
        step = whole_number("step", step, 1)
        self._next_pass = range(step, (step + -step % len(self) if last is None else last) + 1)

    def __iter__(self) -> Iterator[list[int]]:
        # A DataLoader makes iterators that it never uses. Since this is a generator, those do not count as a pass.
        steps, stride = self._next_pass, max(1, _BLOCK * self._world_size // self.order.global_batch)
        self.start_at(steps.stop)
        for first in steps[::stride]:
            block = range(first, min(first + stride, steps.stop))
            for step, samples in zip(block, self.order.parts(block, self._rank, self._world_size), strict=True):
                yield _Part(samples, f"{self.order.seed} {step} {self._rank}")


class _Part(list[int]):
    """A rank's indices for one step, which also seed the loader's worker that fetches them.

    A worker's random numbers would otherwise depend on how many batches it has fetched, so a resumed run would augment
    its samples differently. The indices reach a worker pickled, just before it fetches them.
    """

    def __init__(self, samples: list[int], seed: str) -> None:
        super().__init__(samples)
        self._seed = seed

    def __reduce__(self) -> Any:
        return _seed_worker, (list(self), self._seed)


def _seed_worker(samples: list[int], seed: str) -> list[int]:
    if (torch := sys.modules.get("torch")) and torch.utils.data.get_worker_info():
        random.seed(seed)
        numpy.random.seed(random.getrandbits(32))
        torch.default_generator.manual_seed(random.getrandbits(63))
    return samples


def _permuted(places: _Numbers, keys: _Numbers, size: int) -> _Numbers:
    """Maps each place to its sample, under the permutation of ``range(size)`` that its key selects.

    A Feistel network permutes a rectangle that is a little larger than ``size``. A place that lands outside the range
    is permuted again until it is inside, which keeps the mapping one to one.
    """
    rows = math.isqrt(size - 1) // 2 * 2 + 2  # An odd number of rows would favour even permutations.
    height, width = numpy.uint64(rows), numpy.uint64(-(-size // rows))
    for number in range(_ROUNDS):
        row, column = numpy.divmod(places, width)
        places = column * height + (row + _mixed(_mixed(keys + numpy.uint64(number)) + column) % height) % height
    if (outside := places >= size).any():
        places[outside] = _permuted(places[outside], keys[outside], size)
    return places


def _mixed(values: _Numbers) -> _Numbers:
    """Hashes each number, with the constants of SplitMix64."""
    values = values + numpy.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> numpy.uint64(shift))) * numpy.uint64(factor)
    return values
