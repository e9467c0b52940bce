"""Points at which Lightning's fit loop can be saved and continued exactly. All its private names are in this file.

Every hook of a callback runs in the middle of a batch or an epoch, when some of the loop's counters, schedulers and
other callbacks have moved on and some have not. Resuming from there, Lightning skips or repeats some of that work. So
the loop's own methods are wrapped, to reach the moments between two batches and between two epochs.
"""

import warnings
from collections.abc import Callable, Sized
from contextlib import suppress
from enum import Enum
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ..frameworks.torch.generators import random_state, set_random_state
from .trainer_job import Overrides

#: These decide when a ``ModelCheckpoint`` saves next, and its ``state_dict()`` leaves them out.
_SAVER_FIELDS = ("_last_global_step_saved", "_defer_save_until_validation")


class Boundary(str, Enum):
    """Where the loop stands in a checkpoint."""

    AFTER_BATCH = "after batch"
    BEFORE_VALIDATION = "before validation"
    AFTER_EPOCH = "after epoch"


class ValidationAbandoned(BaseException):
    """A hook raises this to leave a validation, which puts the loop at ``Boundary.BEFORE_VALIDATION``."""


def disarm_sigterm(trainer: Trainer, overrides: Overrides) -> None:
    """Lightning's handler starts a collective wherever the signal lands, and then raises before anything is saved."""
    overrides.replace(trainer._signal_connector, "_sigterm_notifier_fn", lambda number, frame: None)


def drop_loader_states(checkpoint: dict[str, Any]) -> None:
    """Lightning would give every rank the state of rank 0's loaders."""
    checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)


class FitLoops:
    """Calls ``at_boundary`` wherever a checkpoint resumes exactly, and continues from such a checkpoint."""

    def __init__(self, trainer: Trainer, overrides: Overrides, at_boundary: Callable[[Boundary], None]) -> None:
        self._trainer, self._at_boundary = trainer, at_boundary
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._random_at_epoch_start = self._random_before_validation = random_state()
        #: The results of ``shared_state()`` and ``rank_state()`` that the loop is about to continue from.
        self._resumed: tuple[dict[str, Any], dict[str, Any] | None] | None = None
        self._max_steps = self._epoch.max_steps
        self._show_life: Callable[[], None] = lambda: None
        for loop, name, wrapper in (
            (self._fit, "on_advance_start", self._start_epoch),
            (self._epoch, "on_run_start", self._start_loader),
            (self._epoch.val_loop, "run", self._validate),
            (self._epoch, "on_advance_end", self._end_batch),
            (self._fit, "on_advance_end", self._end_epoch),
        ):
            overrides.wrap(loop, name, wrapper)

    @property
    def is_accumulating(self) -> bool:
        """Whether there are gradients that the optimizer has not used yet. A checkpoint would lose them."""
        return self._epoch._should_accumulate()

    def shared_state(self, boundary: Boundary) -> dict[str, Any]:
        """What all ranks have in common and Lightning's checkpoint lacks, as JSON values."""
        return {
            "boundary": boundary.value,
            "should_stop": bool(self._trainer.should_stop),
            "loader_epoch": self._fit._last_train_dl_reload_epoch,
            "savers": {
                saver.state_key: {name: getattr(saver, name) for name in _SAVER_FIELDS if hasattr(saver, name)}
                for saver in savers(self._trainer)
            },
        }

    def rank_state(self, boundary: Boundary) -> dict[str, Any]:
        loaders = self._stateful_loaders()
        return {
            "random": self._random_before_validation if boundary is Boundary.BEFORE_VALIDATION else random_state(),
            "random_at_epoch_start": self._random_at_epoch_start,
            "loaders": [loader.state_dict() for loader in loaders],
            # Lightning reads one batch ahead of a loader with no length, whose state then counts that batch as used.
            "read_ahead": getattr(self._fit._data_fetcher, "batches", []) if loaders else [],
            # Reading the public property during a validation would compute that validation's metrics.
            "metrics": dict(self._trainer._logger_connector._callback_metrics),
        }

    def resume(self, shared: dict[str, Any], own: dict[str, Any] | None, show_life: Callable[[], None]) -> None:
        """Call it before the loop runs. ``own`` is ``None`` if the ranks' states do not fit this job."""
        self._resumed, self._show_life = (shared, own), show_life
        for saver in savers(self._trainer):
            vars(saver).update(shared["savers"].get(saver.state_key, {}))
        if shared["boundary"] != Boundary.BEFORE_VALIDATION:
            self._trainer.should_stop = shared["should_stop"]
        elif self._max_steps != -1:
            # After the last step Lightning would take the run for finished, and never get to its last validation.
            self._epoch.max_steps += 1

    def _start_epoch(self, start: Callable[[], None]) -> None:
        if self._resumed:
            shared, own = self._resumed
            self._fit._last_train_dl_reload_epoch = shared["loader_epoch"]
            self._trainer._logger_connector._callback_metrics.update(own["metrics"] if own else {})
            if shared["boundary"] == Boundary.AFTER_EPOCH:
                self._forget_restart()
                if own:
                    self._load_used_up_loaders(own["loaders"])
                    set_random_state(own["random"])
            else:
                # Its warning that a plain loader cannot resume in mid-epoch does not hold with this callback.
                warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        start()

    def _start_loader(self, start: Callable[[Any], None], fetcher: Any) -> None:
        if not self._resumed:
            self._random_at_epoch_start = random_state()
            start(fetcher)
            return
        shared, own = self._resumed
        self._forget_restart()
        if own and own["loaders"]:
            self._load_loaders(start, fetcher, own)
        else:
            self._replay_loader(start, fetcher, own)
        if own:
            set_random_state(own["random"])
        self._epoch.max_steps, self._trainer.should_stop = self._max_steps, shared["should_stop"]
        if shared["boundary"] == Boundary.BEFORE_VALIDATION:
            self._epoch.on_advance_end(fetcher)

    def _validate(self, run: Callable[[], Any]) -> Any:
        self._random_before_validation = random_state()
        return run()

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        try:
            end(fetcher)
        except ValidationAbandoned:
            self._at_boundary(Boundary.BEFORE_VALIDATION)
            raise
        if not self._epoch.done and not self.is_accumulating:
            self._at_boundary(Boundary.AFTER_BATCH)

    def _end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self._at_boundary(Boundary.AFTER_EPOCH)

    def _forget_restart(self) -> None:
        """Makes the loops go on as if they had never been interrupted, with none of their rules for a restart."""
        self._resumed = None
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def _stateful_loaders(self) -> list[Any]:
        """All training loaders if all can save their state, or else none, since they are replayed together."""
        assert self._fit._combined_loader is not None
        loaders = self._fit._combined_loader.flattened
        return loaders if all(hasattr(loader, "load_state_dict") for loader in loaders) else []

    def _load_used_up_loaders(self, states: list[Any]) -> None:
        """A loader's state at the end of an epoch decides the order of the next one."""
        for loader, state in zip(self._stateful_loaders(), states, strict=False):
            loader.load_state_dict(state)
            # Lightning stops at a loader's length without asking for more, so the loader still has to find its end.
            if _has_length(loader):
                next(iter(loader), None)

    def _load_loaders(self, start: Callable[[Any], None], fetcher: Any, own: dict[str, Any]) -> None:
        self._random_at_epoch_start = own["random_at_epoch_start"]
        for loader, state in zip(self._stateful_loaders(), own["loaders"], strict=False):
            loader.load_state_dict(state)
        depth, fetcher.prefetch_batches = getattr(fetcher, "prefetch_batches", 0), 0
        if self._trainer.current_epoch == 0:  # In later epochs, start() makes the iterator.
            iter(fetcher)
        start(fetcher)
        fetcher.prefetch_batches, fetcher.batches = depth, own["read_ahead"]

    def _replay_loader(self, start: Callable[[Any], None], fetcher: Any, own: dict[str, Any] | None) -> None:
        """Starts the epoch as it was started before, and reads past the batches that have been trained on."""
        if own:
            self._random_at_epoch_start = own["random_at_epoch_start"]
            set_random_state(self._random_at_epoch_start)
        start(fetcher)
        progress = self._epoch.batch_progress
        if not progress.is_last_batch:
            fetcher.fetched -= progress.current.ready  # start() has counted them without reading them.
            for _ in range(progress.current.ready):
                next(fetcher, None)
                self._show_life()


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def _has_length(loader: Sized) -> bool:
    with suppress(TypeError, NotImplementedError):
        return len(loader) >= 0
    return False
