"""Implements ``ctx.steps()``: a training loop that resumes, saves when that is due, and ends on a stop signal."""

import math
import signal
from collections import ChainMap
from collections.abc import Generator, Iterator, Mapping, MutableMapping
from contextlib import closing
from dataclasses import asdict
from datetime import timedelta
from itertools import count, repeat
from typing import TYPE_CHECKING, Any

import torch

from ..config import Keep
from ..config.values import checked_interval, whole_number
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from .torch_state.loaders import batch_sampler_of, distributed_sampler_of

if TYPE_CHECKING:
    from ..runtime.rank.client import RankClient
    from .client import CheckpointClient

#: The names under which a checkpoint has the position of a loader that is not in the user's state.
_LOADER, _ORDER = "steps/loader", "steps/order"
#: A rank may validate alone for hours. The job itself finds ranks that hang or have died.
_FOR_EVER = timedelta(days=20)


class Loop:
    """One rank's call of ``ctx.steps()``. The constructor checks the arguments, and :meth:`start` loads the state."""

    def __init__(
        self,
        checkpoints: "CheckpointClient",
        client: "RankClient",
        total: int,
        state: MutableMapping[str, Any],
        loader: Any,
        save_every: int | timedelta | None,
    ) -> None:
        self._checkpoints, self._client, self._loader = checkpoints, client, loader
        self._total, self._every = whole_number("total", total, 0), checked_interval("save_every", save_every)
        if not isinstance(state, MutableMapping):
            raise TypeError(f'state is a dict of objects by name, as in {{"model": model}}, got {state!r:.80}.')
        _check(loader)
        self.state, self._names, self._sampler = state, set(state), batch_sampler_of(loader)
        #: What a checkpoint has beside the user's state.
        self._position: dict[str, Any] = {_ORDER: self._sampler.order} if self._sampler else {}
        if not self._sampler and loader is not None and all(each is not loader for each in state.values()):
            self._position[_LOADER] = loader
        #: The step that the loop's body is in, and what the body has reported for it, if it has called ``report()``.
        self._step: int | None = None
        self._metrics: dict[str, float] | None = None
        self.has_finished = False

    def start(self) -> Iterator[Any]:
        own = self._sampler and asdict(self._sampler.order)
        if (first := self._client.broadcast("called steps()", own)) != own:
            raise ValueError(
                f"The ranks have different batch samplers, so their samples would overlap: this one's has {own}, and "
                f"rank 0's {first}. Pass the same arguments on all ranks, also the same seed."
            )
        done = self._checkpoints.load_state(ChainMap(self.state, self._position), "latest", strict=True) or 0
        if done > self._total:
            raise DistributedError(
                f"The newest checkpoint is of step {done}, so the model has had more than the {self._total} steps that "
                "were asked for. Raise the total, or set another checkpoint_dir to start afresh."
            )
        return self._run(range(done + 1, self._total + 1))

    def note_report(self, step: float | None, metrics: Mapping[str, float]) -> float | None:
        """Remembers the metrics that are reported for the running step, and returns the step that they belong to."""
        if self._step is None:
            return step
        self._metrics = self._metrics or {}
        if step is None or step == self._step:
            self._metrics.update(metrics)
            return self._step
        if (best := self._checkpoints.keep.best) in metrics:
            raise ValueError(
                f"{best} was reported for step {step:g} during step {self._step}, so no checkpoint would have it and "
                "Keep could not find the best. Report it with the step that steps() has yielded, or with none."
            )
        return step

    def complete(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Completes what the loop's body is about to save, since the loop may have to resume from that checkpoint."""
        if self._step is None:
            return state
        if not (isinstance(state, Mapping) and state and self._names <= state.keys()):
            raise DistributedError(
                "The body of steps() is saving a checkpoint without the loop's whole state, so a restart could not "
                "resume from it. Pass that state to save_state(), or put what you want to keep in it."
            )
        return {**state, **self._position}

    def _run(self, steps: range) -> Iterator[Any]:
        keep = self._checkpoints.keep
        best = _BestSoFar(keep)
        with closing(self._batches(steps)) as batches:
            for step, batch in zip(steps, batches, strict=False):
                self._step, self._metrics = step, None
                try:
                    yield step if self._loader is None else (step, batch)
                finally:
                    self._step = None
                if self._metrics is None:
                    self._client.report(step, {})
                self._refuse_other_names()
                metrics: Mapping[str, float] = self._metrics or {}
                is_kept = best.is_beaten(metrics) or (keep.every and step % keep.every == 0)
                is_due, stopping = self._is_due(step), self._client.should_stop(True, for_a_save=True)
                if is_due or is_kept or stopping or step == self._total:
                    self._save(step, metrics, background=not stopping and step < self._total)
                if stopping:
                    raise SystemExit(128 + signal.SIGTERM)
        self.has_finished = True

    def _is_due(self, step: int) -> bool:
        every = self._every
        return step % every == 0 if isinstance(every, int) else self._checkpoints.timer.is_due(every)

    def _save(self, step: int, metrics: Mapping[str, float], *, background: bool) -> None:
        # The values travel as text, since JSON has no NaN. Where ranks have reported one name, the lowest rank counts.
        by_rank = self._client.gather(f"finished step {step}", {name: repr(each) for name, each in metrics.items()})
        merged = {name: float(text) for name, text in ChainMap(*by_rank).items()}
        self._checkpoints.save_state(step, {**self.state, **self._position}, merged, background)

    def _refuse_other_names(self) -> None:
        if changed := self.state.keys() ^ self._names:
            raise DistributedError(
                f"The loop has added or removed {name_some(sorted(map(repr, changed)))} in state, so a resumed run "
                "would not get the state back whole. Give each name a first value, such as None, before steps()."
            )

    def _batches(self, steps: range) -> Generator[Any, None, None]:
        if self._loader is None:
            yield from repeat(None)
        elif self._sampler:
            # One pass covers all epochs, so the loader's workers start once and read ahead across an epoch's end.
            self._sampler.start_at(steps.start, steps.stop - 1)
            # iter() draws a seed, which an undisturbed run would not have drawn at this step.
            with torch.random.fork_rng(devices=[]):
                batches = iter(self._loader)
            yield from batches
            raise DistributedError(
                "The loader has run out of batches, because another loop has used it. Give that loop its own loader."
            )
        else:
            yield from _epochs_of(self._loader)


class _BestSoFar:
    """Finds the steps that may be the best by ``Keep(best=...)``, since only a saved step can be kept.

    It starts afresh with the ranks, which costs one needless save at most. Retention picks the best of all.
    """

    def __init__(self, keep: Keep) -> None:
        self._keep, self._score = keep, math.inf
        # One rank alone may report the metric, so the ranks have to compare at every step. A group of its own keeps
        # that off the GPUs.
        has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        self._group = (
            torch.distributed.new_group(backend="gloo", timeout=_FOR_EVER) if keep.best and has_peers else None
        )

    def is_beaten(self, metrics: Mapping[str, float]) -> bool:
        score = metrics.get(self._keep.best or "", math.nan) * (-1 if self._keep.mode == "max" else 1)
        if is_beaten := score < self._score:
            self._score = score
        if self._group is None:
            return is_beaten
        torch.distributed.all_reduce(votes := torch.tensor(int(is_beaten), device="cpu"), group=self._group)
        return bool(votes)


def _check(loader: Any) -> None:
    """Raises if the loader could not be resumed."""
    if batch_sampler_of(loader):
        if not getattr(loader, "in_order", True):
            raise ValueError(
                "With in_order=False, a step's batch depends on the loader's timing. Remove that argument."
            )
    elif loader is not None and not all(
        hasattr(loader, each) for each in ("state_dict", "load_state_dict", "__iter__")
    ):
        raise TypeError(
            f"The loader is a {type(loader).__name__} that does not know its position, so a resumed run would see its "
            "samples again. Pass DataLoader(dataset, batch_sampler=ctx.batch_sampler(len(dataset), GLOBAL_BATCH)), or "
            "a loader with state_dict() and load_state_dict(), such as torchdata's StatefulDataLoader."
        )


def _epochs_of(loader: Any) -> Iterator[Any]:
    """Yields a stateful loader's batches for ever. Its first pass is empty if it was saved at the end of an epoch."""
    sampler = distributed_sampler_of(loader)
    first = 0 if sampler is None else int(sampler.epoch)
    for epoch in count(first):
        if sampler is not None:
            sampler.set_epoch(epoch)
        is_empty = True
        for batch in loader:
            is_empty = False
            yield batch
        if is_empty and epoch > first:
            raise DistributedError(
                "A whole pass over the loader has given this rank no batch. Check that the rank's share of the data "
                "fills a batch, and that the loader can be iterated more than once."
            )
