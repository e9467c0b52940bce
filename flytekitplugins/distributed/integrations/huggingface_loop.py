"""Saves and resumes the loop of Hugging Face's ``Trainer`` between steps. It has all uses of its private names.

A callback's events come before the trainer has evaluated and saved, or only if it has. So this file wraps the method
that does both after each step and each epoch, to reach the points at which nothing is pending.
"""

import copy
import inspect
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from ..checkpoints.torch_state import ddp_buckets
from ..context import get_context
from ..errors import DistributedError
from .data import Batching, start_persistent_workers
from .huggingface_batches import Batches
from .private_names import Overrides, require_names, require_version
from .trainer_job import Resumption

_PRIVATE_NAMES = (
    "_maybe_log_save_evaluate _save_checkpoint _load_rng_state _train_batch_size _total_loss_scalar "
    "_globalstep_last_logged _inner_training_loop _get_output_dir _push_from_checkpoint get_batch_samples"
)
#: The local variables of ``_inner_training_loop()`` that are read, since no event or attribute has their values.
_LOCALS = {"resume_from_checkpoint", "ignore_keys_for_eval", "total_train_batch_size", "num_update_steps_per_epoch"}
#: Earlier versions miscount their steps on resuming, if an epoch ends with a shorter accumulation.
_COUNTS_SHORT_STEPS = "4.57"

# With several CPU ranks, version 4 loads the optimizer onto "cpu:0", a location that torch.load() does not know.
torch.serialization.register_package(99, lambda storage: None, lambda storage, at: storage if at == "cpu:0" else None)


class EvaluationAbandoned(BaseException):
    """Raised by a callback's event to abort an evaluation, so that the loop can be saved as it was before."""


def check_library() -> None:
    require_version(transformers, "transformers")
    require_names(transformers, "transformers", {Trainer: _PRIVATE_NAMES})
    try:
        getattr(transformers.trainer, "check_torch_load_is_safe", lambda: None)()
    except ValueError as error:
        raise DistributedError(
            f"transformers {transformers.__version__} refuses to load its own checkpoints with torch "
            f"{torch.__version__}, so no run could be resumed. Install torch 2.6 or later."
        ) from error


def barrier() -> None:
    if get_context().world_size > 1:
        torch.distributed.barrier()


class TrainingLoop:
    """Wraps the running ``Trainer.train()`` to stop at each point that can be resumed exactly, and resumes it from one.

    Make it during ``on_train_begin``.

    Args:
        at_boundary: Is called after each step and each epoch. Its argument says whether an evaluation was abandoned.
        at_end: Is called after the last epoch, before the trainer loads its best model.
    """

    def __init__(
        self, overrides: Overrides, at_boundary: Callable[[bool], None], at_end: Callable[[], None], loader: Any
    ) -> None:
        # A callback's event gets neither the trainer nor the arguments of train(), so they are read from the stack.
        frame = inspect.currentframe()
        while frame and not {"self", *_LOCALS} <= frame.f_locals.keys():
            frame = frame.f_back
        if frame is None or not isinstance(frame.f_locals["self"], Trainer):
            raise DistributedError(
                "HuggingFaceCallback was not called by the loop of Trainer.train(). Pass it to a Trainer that keeps "
                "that loop, as callbacks=[callback]."
            )
        known = frame.f_locals
        self._trainer: Any = known["self"]
        trainer, args = self._trainer, self._trainer.args
        self.resumes_from: str | None = known["resume_from_checkpoint"]
        self._ignored_keys = known["ignore_keys_for_eval"]
        #: The loss since the last log. Before version 5 it is a local variable, which each step replaces.
        self._loss: Any = known.get("tr_loss", getattr(trainer, "_tr_loss", None))
        self._steps_per_epoch: int | None = known["num_update_steps_per_epoch"] if has_length(loader) else None
        self._batches = Batches(
            loader,
            lambda: getattr(trainer, "_eval_dataloaders", {}).values(),
            lambda: get_context().report(trainer.state.global_step),
        )
        samples = known["total_train_batch_size"] // args.gradient_accumulation_steps
        order = self._batches.order and f"{self._batches.order}, {self._steps_per_epoch} steps"
        samples = trainer._train_batch_size if trainer.accelerator.split_batches else samples
        self.batching = Batching(args.world_size, samples, args.gradient_accumulation_steps, order)
        self._refuse_miscounted_steps(loader)

        self._overrides, self._at_boundary, self._at_end = overrides, at_boundary, at_end
        #: Whether the last event was the end of an epoch, and whether any evaluation has run.
        self._has_ended_epoch, self._has_evaluated = False, args.eval_on_start
        self._has_finished = False
        self._rate: float | None = None
        #: Whether the epoch has ended because training has, and not because its data has run out.
        self._is_cut_short = False
        #: The random state and the callbacks' states from before the running evaluation.
        self._before_evaluation: dict[str, Any] = {}
        #: The same, to put back once the trainer has begun the resumed epoch again.
        self._on_resuming: dict[str, Any] = {}
        self.may_abandon_evaluation = False
        for owner, name, wrapper in (
            (trainer.callback_handler, "on_epoch_begin", self._begin_epoch),
            (trainer.callback_handler, "on_epoch_end", self._end_epoch),
            (trainer, "get_batch_samples", self._take_batches),
            (trainer, "_maybe_log_save_evaluate", self._end_step),
            (trainer, "_save_checkpoint", self._save_afresh),
        ):
            overrides.wrap(owner, name, wrapper)

    @property
    def folder(self) -> Path:
        """The folder to which the trainer saves at this step."""
        return Path(self._trainer._get_output_dir(None), f"{PREFIX_CHECKPOINT_DIR}-{self._trainer.state.global_step}")

    def _refuse_miscounted_steps(self, loader: Any) -> None:
        args, accumulation = self._trainer.args, self.batching.accumulation
        if Version(transformers.__version__) >= Version(_COUNTS_SHORT_STEPS) or accumulation == 1:
            return
        if len(loader) % accumulation if has_length(loader) else "epoch" in (args.save_strategy, args.eval_strategy):
            raise ValueError(
                f"An epoch ends with fewer than gradient_accumulation_steps={accumulation} batches, or may, and "
                f"transformers {transformers.__version__} would then resume at the wrong batch. Install version "
                f"{_COUNTS_SHORT_STEPS} or later, or use a dataset whose length is a multiple of "
                f"{self.batching.global_batch}."
            )

    # Saving.

    def save_aside(self) -> Path:
        """Writes a checkpoint's folder that the trainer did not ask for, and returns it. The caller removes its parent.

        The folder is not among the trainer's own, where it would displace one under ``save_total_limit``. No event is
        sent, nothing is pushed to the hub, and the best model stays the same.
        """
        trainer, overrides = self._trainer, Overrides()
        parent = Path(trainer.args.output_dir, f"distributed-step-{trainer.state.global_step}")
        overrides.replace(trainer, "_get_output_dir", lambda trial: str(parent))
        overrides.replace(trainer, "_push_from_checkpoint", lambda folder: None)
        overrides.replace(trainer.state, "best_model_checkpoint", trainer.state.best_model_checkpoint)
        try:
            trainer._save_checkpoint(trainer.model_wrapped, None)
            return self.folder
        finally:
            overrides.undo()

    def state(self, *, before_evaluation: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the state that the trainer's folder lacks: JSON values that all ranks share, and this rank's own."""
        trainer, control = self._trainer, self._trainer.control
        shared = {
            "evaluate": before_evaluation,
            "save": before_evaluation and control.should_save,
            "has_ended_epoch": self._has_ended_epoch,
            "is_cut_short": self._is_cut_short,
            "has_evaluated": self._has_evaluated,
            "stopped_early": control.should_training_stop and trainer.state.global_step < trainer.state.max_steps,
            "position": [self._batches.epoch, self._batches.taken],
            "batching": asdict(self.batching),
            "ddp_orders": ddp_buckets.orders_in(trainer.model_wrapped),
            "rate": self._rate,
            "losses": [trainer._total_loss_scalar, trainer._globalstep_last_logged],
        }
        snapshot = self._before_evaluation if before_evaluation else self._take_snapshot()
        return shared, {**snapshot, "batches": self._batches.state(), "loss": self._loss.item()}

    def _take_snapshot(self) -> dict[str, Any]:
        states = {name: [each.state() for each in same] for name, same in self._stateful_callbacks().items()}
        return {"random": self._batches.random_state(), "callbacks": copy.deepcopy(states)}

    def _stateful_callbacks(self) -> dict[str, list[Any]]:
        by_class = defaultdict(list)
        for each in self._trainer.callback_handler.callbacks:
            if isinstance(each, ExportableState):
                by_class[type(each).__name__].append(each)
        return by_class

    def _begin_epoch(self, begin: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if self._has_finished:
            return control
        control = begin(args, state, control)
        if self._batches.is_behind:  # The callbacks have seen this epoch begin before.
            self._restore_callbacks(self._on_resuming["callbacks"])
        self._has_ended_epoch = False
        self._batches.begin_epoch()
        return control

    def _take_batches(self, take: Callable[..., Any], batches: Iterator[Any], *arguments: Any) -> Any:
        if self._has_finished:
            return [], None
        return take(self._batches.reader(batches, self._on_resuming.get("random", {})), *arguments)

    def _end_epoch(self, end: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        if self._has_finished:
            return control
        if control.should_epoch_stop and self._steps_per_epoch and state.global_step % self._steps_per_epoch:
            raise ValueError(
                f"A callback has ended an epoch early, at step {state.global_step}. The Trainer finds its epoch from "
                "its step, so HuggingFaceCallback could not resume it. Use a shorter dataset instead."
            )
        if self._on_resuming:
            # The checkpoint is of this epoch's last batch. Early versions stop after an epoch with no step.
            control.should_training_stop = False
        self._has_ended_epoch, self._is_cut_short = True, control.should_training_stop
        return end(args, state, control)

    def _end_step(self, end: Callable[..., None], loss: torch.Tensor, *arguments: Any, **options: Any) -> None:
        """Runs the trainer's logging, evaluation and saving after a step or an epoch, and then ``at_boundary``."""
        if self._has_finished:
            return
        trainer, self._loss, self._on_resuming = self._trainer, loss, {}
        if "learning_rate" in options:  # The end of an epoch logs the rate of its last step.
            self._rate = options["learning_rate"] = (
                self._rate if options["learning_rate"] is None else options["learning_rate"]
            )
        self.may_abandon_evaluation = is_evaluating = trainer.control.should_evaluate
        self._before_evaluation = self._take_snapshot() if is_evaluating else {}
        try:
            end(loss, *arguments, **options)
        except EvaluationAbandoned:
            self._at_boundary(True)
            raise
        self._has_evaluated, self.may_abandon_evaluation = self._has_evaluated or is_evaluating, False
        # Early versions carry the gradients of an epoch's last batches into the next epoch, and a save would lose them.
        if trainer.accelerator.sync_gradients:
            self._at_boundary(False)
        is_last_epoch = self._batches.epoch + 1 >= trainer.state.num_train_epochs
        if self._has_ended_epoch and (trainer.control.should_training_stop or is_last_epoch):
            self._has_finished = True
            self._at_end()

    def _save_afresh(self, save: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Saves into an empty folder.

        An earlier folder of this step may have another run's shards, or files that an upload is reading by hard links.
        """
        if get_context().local_rank == 0:
            shutil.rmtree(self.folder, ignore_errors=True)
        barrier()
        save(*arguments, **options)

    # Resuming.

    def after_other_callbacks(self, action: Callable[[], None]) -> None:
        """Runs ``action`` after all other callbacks have had ``on_train_begin``. Call it during that event."""
        self._trainer.add_callback(_LastToBegin(self._trainer, action))

    def resume(self, resumption: Resumption) -> None:
        """Restores the loop, and finishes the evaluation, save or end of epoch that was pending at the checkpoint.

        The trainer itself would skip those and go straight to the next step.
        """
        trainer, note = self._trainer, resumption.note
        state, control = trainer.state, trainer.control
        self._has_ended_epoch, self._has_evaluated = note["has_ended_epoch"], note.get("has_evaluated", False)
        self._is_cut_short = note.get("is_cut_short", False)
        if self._has_evaluated and trainer.args.dataloader_persistent_workers:
            for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
                start_persistent_workers(trainer.get_eval_dataloader(name))
        (self._restore if "batching" in note else self._restore_format_1)(resumption)
        self._overrides.replace(trainer, "_load_rng_state", lambda checkpoint: None)
        self._overrides.replace(trainer.args, "eval_on_start", False)

        control.should_training_stop = note["stopped_early"] or state.global_step >= state.max_steps
        control.should_log, control.should_evaluate, control.should_save = False, note["evaluate"], note["save"]
        if note["evaluate"]:
            self._act_on_flags()
        if not self._has_ended_epoch and (control.should_training_stop or not self._batches.is_behind):
            trainer.callback_handler.on_epoch_end(trainer.args, state, control)
            self._act_on_flags()
        if control.should_training_stop and not self._has_finished:
            self._has_finished = True
            self._at_end()
        self._on_resuming = self._take_snapshot()

    def follow_other_run(self) -> None:
        """Takes the position in the data that the trainer has from a checkpoint which is not this callback's."""
        self._resume_batches(self.batching, [0, self._trainer.state.global_step * self.batching.accumulation], {})
        self._on_resuming = self._take_snapshot()

    def _restore(self, resumption: Resumption) -> None:
        trainer, note = self._trainer, resumption.note
        saved, rank = Batching(**note["batching"]), get_context().rank
        own = resumption.rank_state(rank % saved.world_size, trainer.args.device)
        self._resume_batches(saved, note["position"], own["batches"])
        self._restore_callbacks(own["callbacks"])
        self._batches.set_random_state(own["random"])
        if saved.world_size == self.batching.world_size:
            ddp_buckets.show_orders(trainer.model_wrapped, note["ddp_orders"])
        self._loss, self._rate = self._loss.add_(own["loss"]), note["rate"]
        trainer._total_loss_scalar, trainer._globalstep_last_logged = note["losses"]
        trainer._initial_global_step = 0  # Later versions would divide the whole run's loss by this attempt's steps.

    def _restore_format_1(self, resumption: Resumption) -> None:
        """Restores a checkpoint that has only the trainer's own files, and so no batch size and no position."""
        trainer, accumulation = self._trainer, self.batching.accumulation
        ranks = len(list(resumption.folder.glob("rng_state*.pth")))
        saved = self.batching if ranks == self.batching.world_size else Batching(ranks, None, accumulation, None)
        trainer._load_rng_state(self.resumes_from)
        self._resume_batches(saved, [0, trainer.state.global_step * accumulation], {})
        states = trainer.state.stateful_callbacks.items()
        self._restore_callbacks({name: each if isinstance(each, list) else [each] for name, each in states})

    def _resume_batches(self, saved: Batching, position: list[int], state: Mapping[str, Any]) -> None:
        accumulation = self.batching.accumulation
        if self._steps_per_epoch:
            epoch, steps = divmod(self._trainer.state.global_step, self._steps_per_epoch)
            taken = steps * accumulation
        else:
            epoch, taken = (position[0] + 1, 0) if self._has_ended_epoch and not self._is_cut_short else position
            taken = -(-taken * accumulation // saved.accumulation)
        has_other_epochs = bool(self._steps_per_epoch and saved.order and saved.order != self.batching.order)
        self.batching.check_continues(saved, "gradient_accumulation_steps", is_mid_epoch=taken > 0 or has_other_epochs)
        is_as_saved = saved == self.batching and [epoch, taken] == position
        self._batches.resume(epoch, taken, state if is_as_saved else {**state, "before_reads": (), "last_hash": None})

    def _restore_callbacks(self, states: Mapping[str, list[Any]]) -> None:
        """Restores the callbacks in place. The trainer would make new ones, and only if it is asked to."""
        for name, same in self._stateful_callbacks().items():
            for callback, state in zip(same, states.get(name, [])[-len(same) :], strict=False):
                arguments = {key: value for key, value in state.get("args", {}).items() if key in vars(callback)}
                vars(callback).update(copy.deepcopy({**arguments, **state.get("attributes", {})}))

    def _act_on_flags(self) -> None:
        trainer = self._trainer
        arguments = (
            self._loss,
            None,
            trainer.model_wrapped,
            None,
            self._batches.epoch,
            self._ignored_keys,
            time.time(),
        )
        trainer._maybe_log_save_evaluate(*arguments, **({"learning_rate": None} if self._rate is not None else {}))


class _LastToBegin(TrainerCallback):
    """A callback that is appended during ``on_train_begin`` so that it runs last. It runs once and removes itself."""

    def __init__(self, trainer: Any, action: Callable[[], None]) -> None:
        self._trainer, self._action = trainer, action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._trainer.remove_callback(self)
        self._action()
