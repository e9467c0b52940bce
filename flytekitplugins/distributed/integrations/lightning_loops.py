"""Saves and resumes Lightning's fit loop between batches and between epochs, by way of Lightning's private names.

Every callback hook runs in the middle of a batch or an epoch, when only some of the loop's counters, schedulers and
other callbacks have advanced. Resuming from such a point, Lightning skips or repeats some of that work. So this file
wraps the loop's own methods, to reach the points between two batches and between two epochs.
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

#: The fields that decide when a ``ModelCheckpoint`` saves next, and that its ``state_dict()`` leaves out.
_SAVER_FIELDS = ("_last_global_step_saved", "_defer_save_until_validation")


class Boundary(str, Enum):
    """The point in Lightning's fit loop at which a checkpoint was saved."""

    AFTER_BATCH = "after batch"
    BEFORE_VALIDATION = "before validation"
    AFTER_EPOCH = "after epoch"


class ValidationAbandoned(BaseException):
    """Raised by a callback hook to abort a validation, so that the loop can be saved as it was before validating."""


def disarm_sigterm(trainer: Trainer, overrides: Overrides) -> None:
    """Disables Lightning's SIGTERM handler, which starts a collective at any moment and raises before saving."""
    overrides.replace(trainer._signal_connector, "_sigterm_notifier_fn", lambda number, frame: None)


def drop_loader_states(checkpoint: dict[str, Any]) -> None:
    """Removes the loaders' states from a Lightning checkpoint, since Lightning would give every rank rank 0's."""
    checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)


class FitLoops:
    """Wraps Lightning's fit loop to call ``at_boundary`` at each point that can be resumed exactly, and resumes it."""

    def __init__(self, trainer: Trainer, overrides: Overrides, at_boundary: Callable[[Boundary], None]) -> None:
        self._trainer, self._at_boundary = trainer, at_boundary
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._random_at_epoch_start = self._random_before_validation = random_state()
        #: The saved ``shared_state()`` and ``rank_state()`` that the loop is about to resume from.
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
        """Whether there are accumulated gradients that the optimizer has not applied. A checkpoint would lose them."""
        return self._epoch._should_accumulate()

    def shared_state(self, boundary: Boundary) -> dict[str, Any]:
        """Returns, as JSON values, the loop state that is equal on all ranks and that Lightning's checkpoint lacks."""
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
            # Lightning prefetches a batch from a loader with no length, and the loader's state counts it as used.
            "read_ahead": getattr(self._fit._data_fetcher, "batches", []) if loaders else [],
            # Reading the public callback_metrics during a validation would compute that validation's metrics.
            "metrics": dict(self._trainer._logger_connector._callback_metrics),
        }

    def resume(self, shared: dict[str, Any], own: dict[str, Any] | None, show_life: Callable[[], None]) -> None:
        """Prepares the fit loop to continue from a saved state. Call it before the loop runs.

        ``own`` is this rank's saved state, or ``None`` if the world size has changed.
        """
        self._resumed, self._show_life = (shared, own), show_life
        for saver in savers(self._trainer):
            vars(saver).update(shared["savers"].get(saver.state_key, {}))
        if shared["boundary"] != Boundary.BEFORE_VALIDATION:
            self._trainer.should_stop = shared["should_stop"]
        elif self._max_steps != -1:
            # The checkpoint was saved just before a validation. If that was at the last step, Lightning would consider
            # the fit done and skip the validation, so max_steps is increased by one for now.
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
                # Lightning warns that a plain loader cannot resume in mid-epoch, but with this callback it can.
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
        """Clears Lightning's "restarting" flags, so that its loops continue as if they had never been interrupted."""
        self._resumed = None
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def _stateful_loaders(self) -> list[Any]:
        """Returns the training loaders if all of them can save their position, or else an empty list.

        With an empty list, resuming restarts the epoch and skips the batches that were already trained on.
        """
        assert self._fit._combined_loader is not None
        loaders = self._fit._combined_loader.flattened
        return loaders if all(hasattr(loader, "load_state_dict") for loader in loaders) else []

    def _load_used_up_loaders(self, states: list[Any]) -> None:
        """Restores the data loaders from a checkpoint that was saved between two epochs.

        They have no batches left, but their state determines how the next epoch is shuffled.
        """
        for loader, state in zip(self._stateful_loaders(), states, strict=False):
            loader.load_state_dict(state)
            # Lightning ends an epoch after len(loader) batches, before the iterator raises StopIteration. The restored
            # loader is therefore still in the old epoch, and one more next() ends it.
            if _has_length(loader):
                next(iter(loader), None)

    def _load_loaders(self, start: Callable[[Any], None], fetcher: Any, own: dict[str, Any]) -> None:
        self._random_at_epoch_start = own["random_at_epoch_start"]
        for loader, state in zip(self._stateful_loaders(), own["loaders"], strict=False):
            loader.load_state_dict(state)
        depth, fetcher.prefetch_batches = getattr(fetcher, "prefetch_batches", 0), 0
        if self._trainer.current_epoch == 0:
            # Lightning's on_run_start() creates the data iterator in every epoch but the first, so only epoch 0 needs
            # it here.
            iter(fetcher)
        start(fetcher)
        fetcher.prefetch_batches, fetcher.batches = depth, own["read_ahead"]

    def _replay_loader(self, start: Callable[[Any], None], fetcher: Any, own: dict[str, Any] | None) -> None:
        """Restarts the epoch with its saved random state, and skips the batches that were already trained on."""
        if own:
            self._random_at_epoch_start = own["random_at_epoch_start"]
            set_random_state(self._random_at_epoch_start)
        start(fetcher)
        progress = self._epoch.batch_progress
        if not progress.is_last_batch:
            # On resuming, Lightning counts the batches already trained on as fetched, but does not advance the loader.
            # So the count is taken back, and those batches are read and discarded.
            fetcher.fetched -= progress.current.ready
            for _ in range(progress.current.ready):
                next(fetcher, None)
                self._show_life()


def savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def _has_length(loader: Sized) -> bool:
    with suppress(TypeError, NotImplementedError):
        return len(loader) >= 0
    return False
