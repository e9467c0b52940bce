"""What decides a trainer's batches besides its position: the random generators, and how the ranks share each step."""

import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset, Sampler

from ..errors import DistributedError
from ..frameworks.torch.generators import generator_state, random_state, set_generator_state, set_random_state
from ..sampler import BatchSampler

_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)


@dataclass(frozen=True)
class Batching:
    """Describes how the ranks share the samples of one optimizer step."""

    world_size: int
    #: The samples in one batch of all ranks together, or ``None`` if the loader does not say.
    samples: int | None
    #: The batches in one optimizer step.
    accumulation: int
    #: Names the order of an epoch's samples if the ranks take them in turn, so that the samples which have been used
    #: are the first of that order at any world size. Otherwise it is ``None``.
    order: str | None

    @property
    def global_batch(self) -> int | None:
        return self.samples and self.samples * self.accumulation

    def check_continues(self, saved: "Batching", argument: str, *, is_mid_epoch: bool) -> None:
        """Raises unless this run can go on from ``saved`` with each sample once. ``argument`` sets the accumulation."""
        if (self.world_size, self.samples, self.accumulation) == (saved.world_size, saved.samples, saved.accumulation):
            return
        as_before = f"resume with the checkpoint's settings, on {_ranks(saved.world_size)}"
        if saved.global_batch and self.samples and self.global_batch != saved.global_batch:
            accumulation, rest = divmod(saved.global_batch, self.samples)
            fix = "Choose a batch size that keeps it" if rest else f"Set {argument}={accumulation} to keep it"
            raise DistributedError(
                f"The checkpoint was saved with a global batch of {saved.global_batch} samples on "
                f"{_ranks(saved.world_size)}, and this run has {self.global_batch} on {_ranks(self.world_size)}, so "
                f"its steps would not continue the checkpoint's. {fix}, or {as_before}."
            )
        if is_mid_epoch and (self.order is None or self.order != saved.order):
            raise DistributedError(
                f"The checkpoint is from the middle of an epoch, whose samples this run's loader would deal out "
                f"differently to its {_ranks(self.world_size)}, so some would be repeated and others skipped. To "
                f"finish that epoch, {as_before}."
            )

    def check_is_elastic(self) -> None:
        if self.order is None:
            raise DistributedError(
                "This job is elastic, but its training loader cannot go on in mid-epoch on another number of ranks, so "
                "samples would be repeated or skipped. Use a dataset with a length, a batch size and the trainer's own "
                "sampler, or set a fixed nnodes."
            )


def _ranks(count: int) -> str:
    return f"{count} rank{'s' * (count != 1)}"


def data_random_state(loaders: Iterable[object]) -> dict[str, Any]:
    """Returns the state of the global generators, and of those in the loaders' samplers, datasets and collators."""
    # A collator may make its generator at first use, so the lack of one is a state too.
    found = ((path, each) for path, _, each in parts_of(loaders) if type(each) in _GENERATORS or _is_unmade(path, each))
    return {**random_state(), "loaders": {path: each and generator_state(each) for path, each in found}}


def set_data_random_state(loaders: Iterable[object], state: Mapping[str, Any]) -> None:
    set_random_state(state)
    for path, owner, generator in parts_of(loaders):
        if path not in state.get("loaders", {}):
            continue
        if (saved := state["loaders"][path]) is None:
            generator = vars(owner)["generator"] = None
        elif _is_unmade(path, generator) and isinstance(saved, torch.Tensor):
            generator = vars(owner)["generator"] = torch.Generator()
        if generator is not None:
            set_generator_state(generator, saved)


def parts_of(loaders: Iterable[object]) -> Iterator[tuple[str, object, Any]]:
    """Yields (path, owner, value) for each attribute of the loaders and of their samplers, datasets and collators."""

    def inside(owner: object, path: str) -> Iterator[tuple[str, object, Any]]:
        for name, each in list(getattr(owner, "__dict__", {}).items()):
            yield f"{path}/{name}", owner, each
            is_part = isinstance(each, Sampler | Dataset) or name in ("collate_fn", "data_collator")
            # The depth is limited, since a sampler and its dataset may refer to each other.
            if is_part and path.count("/") < 6:
                yield from inside(each, f"{path}/{name}")

    for number, loader in enumerate(loaders):
        yield from inside(getattr(loader, "base_dataloader", loader), f"/{number}")  # Accelerate wraps its loaders.


def refuse_batch_sampler(loaders: Iterable[object]) -> None:
    if any(isinstance(each, BatchSampler) for _, _, each in parts_of(loaders)):
        raise ValueError(
            "ctx.batch_sampler() is for ctx.steps() and loops of your own. A resumed trainer would take it back to its "
            "first epoch. Give the loader a batch_size, and let the trainer deal out the samples."
        )


def start_persistent_workers(loader: Any) -> None:
    """Starts a loader's persistent workers. That draws a random number, which an uninterrupted run drew long ago."""
    if getattr(loader, "persistent_workers", False):
        iter(getattr(loader, "base_dataloader", loader))


def _is_unmade(path: str, value: object) -> bool:
    return value is None and path.endswith("/generator")
