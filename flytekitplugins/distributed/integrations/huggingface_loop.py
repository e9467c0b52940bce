"""Controls Hugging Face's ``Trainer`` in ways that callbacks cannot. All uses of its private names are in this file."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from ..errors import DistributedError
from ..frameworks.torch.generators import random_state, set_random_state
from .trainer_job import Overrides


class TrainingLoop:
    """A handle on the running ``Trainer.train()`` call, through which a callback can save, evaluate or end an epoch."""

    def __init__(self, overrides: Overrides) -> None:
        # A callback's event gets neither the trainer nor the arguments of train(), so they are read from the stack.
        frame = inspect.currentframe()
        while frame and not {"self", "resume_from_checkpoint"} <= frame.f_locals.keys():
            frame = frame.f_back
        if frame is None or not isinstance(frame.f_locals["self"], Trainer):
            raise DistributedError(
                "HuggingFaceCallback was not called by Trainer.train(). Pass it to the Trainer as callbacks=[callback]."
            )
        self._trainer: Any = frame.f_locals["self"]
        self.resumes_from: str | None = frame.f_locals["resume_from_checkpoint"]
        self._ignored_keys = frame.f_locals.get("ignore_keys_for_eval")
        self._overrides = overrides

    def after_other_callbacks(self, action: Callable[[], None]) -> None:
        """Runs ``action`` after all other callbacks have had ``on_train_begin``. Call it during that event."""
        self._trainer.add_callback(_LastToBegin(self._trainer, action))

    def save(self) -> None:
        """Writes the trainer's checkpoint folder at once. The public API lets a callback save only after a step."""
        self._trainer._save_checkpoint(self._trainer.model_wrapped, None)

    def load_random_state(self) -> None:
        self._trainer._load_rng_state(self.resumes_from)

    def keep_random_state(self) -> None:
        """Makes the trainer continue from the current random state, instead of the one in the checkpoint.

        An evaluation that is run on resuming may draw random numbers. The trainer loads the checkpoint's random state
        only afterwards, which would undo those draws.
        """
        state = random_state()
        self._overrides.replace(self._trainer, "_load_rng_state", lambda checkpoint: set_random_state(state))

    def evaluate(self, *, save: bool) -> None:
        """Evaluates as if after a step, so that the result counts for the best model, schedulers and early stopping."""
        self._set_flags(evaluate=True, save=save)
        self._act_on_flags()

    def end_epoch(self) -> None:
        trainer = self._trainer
        self._set_flags(evaluate=False, save=False)
        trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
        self._act_on_flags()

    def skip_training(self) -> None:
        """Makes the trainer fetch no more batches.

        Setting ``should_training_stop`` is not enough, since the trainer would take another step before checking it.
        """
        self._overrides.replace(self._trainer, "get_batch_samples", lambda *args, **kwargs: ([], None))

    def _set_flags(self, *, evaluate: bool, save: bool) -> None:
        control = self._trainer.control
        control.should_log, control.should_evaluate, control.should_save = False, evaluate, save

    def _act_on_flags(self) -> None:
        trainer = self._trainer
        no_loss = torch.tensor(0.0, device=trainer.args.device)
        epoch = int(trainer.state.epoch)
        trainer._maybe_log_save_evaluate(
            no_loss, None, trainer.model_wrapped, None, epoch, self._ignored_keys, time.time()
        )


class _LastToBegin(TrainerCallback):
    """A callback that is appended during ``on_train_begin`` so that it runs last. It runs once and removes itself."""

    def __init__(self, trainer: Any, action: Callable[[], None]) -> None:
        self._trainer, self._action = trainer, action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trainer.remove_callback(self)
        self._action()
