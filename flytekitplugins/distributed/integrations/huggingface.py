"""The callback for Hugging Face's ``Trainer``."""

import json
from pathlib import Path
from typing import Any

import torch.distributed
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ..context import get_context
from ..frameworks.torch.generators import random_state, set_random_state
from .huggingface_loop import TrainingLoop
from .trainer_job import Overrides, TrainerJob, copy, files_of, place


class HuggingFaceCallback(TrainerCallback):
    """A Hugging Face ``Trainer`` callback that reports metrics, stores checkpoints, and resumes exactly.

    Create it inside the task on every rank, and leave all of the task's saves to it. Whenever the trainer saves, the
    callback uploads that checkpoint in the background. The checkpoint with the best model is always kept, so
    ``load_best_model_at_end`` works after a retry.

    On a stop signal the callback saves and raises ``SystemExit`` from ``train()``, so that the code after training
    never sees a half-trained model.

    ``train()`` raises ``ValueError`` with ``save_only_model=True``, or on CPU ranks without ``use_cpu=True``. It raises
    ``DistributedError`` if the task has a checkpoint and the trainer was not given :attr:`resume_path`.

    Example::

        callback = HuggingFaceCallback()
        trainer = Trainer(model=model, args=args, train_dataset=data, callbacks=[callback])
        trainer.train(resume_from_checkpoint=callback.resume_path)
    """

    def __init__(self) -> None:
        self._job, self._overrides = TrainerJob("HuggingFaceCallback"), Overrides()
        self._loop: TrainingLoop | None = None
        self._reset()

    def _reset(self) -> None:
        self._overrides.undo()
        #: The name of the trainer's best checkpoint folder, which is also that checkpoint's tag in the store.
        self._best: str | None = None
        self._stored_step: int | None = None
        self._is_finished = False
        self._has_ended_epoch = False
        #: Whether the trainer is about to save only because of a stop signal.
        self._is_extra_save = False
        #: The random state from before the running evaluation. It is set while a stop signal may abort that evaluation.
        self._random_before_evaluation: dict[str, Any] | None = None

    @property
    def resume_path(self) -> str | None:
        """The local path to pass as ``trainer.train(resume_from_checkpoint=...)``, or ``None`` on a first run.

        The first use downloads the newest checkpoint.

        Raises:
            DistributedError: If the newest checkpoint was not saved by a ``HuggingFaceCallback``.
        """
        resumption = self._job.resumption
        return str(resumption.folder) if resumption else None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        _check(args)
        if self._stored_step is not None:
            _await_uploads()
        self._reset()
        loop = self._loop = TrainingLoop(self._overrides)
        resumption = self._job.begin(loop.resumes_from, "resume_from_checkpoint")
        if self._job.should_stop():  # A stop before the first step needs no checkpoint.
            self._job.stop()
        if resumption:
            loop.after_other_callbacks(lambda: self._resume(args, state, control, resumption.note))

    def on_substep_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._job.report(state.global_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._job.report(state.global_step)
        self._has_ended_epoch = self._is_extra_save = False
        self._random_before_evaluation = random_state() if control.should_evaluate else None
        if self._job.should_stop():
            self._is_extra_save, control.should_save = not control.should_save, True

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._is_finished:
            control.should_log = control.should_evaluate = control.should_save = False
        self._has_ended_epoch, self._is_extra_save = True, False
        self._random_before_evaluation = random_state() if control.should_evaluate else None
        if self._stored_step == state.global_step and (control.should_save or control.should_evaluate):
            _await_uploads()

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._job.report(state.global_step)
        # The ranks gather their losses after every evaluation batch, so all call should_stop() equally often here.
        if self._loop and self._random_before_evaluation and control.should_evaluate and self._job.should_stop():
            set_random_state(self._random_before_evaluation)
            self._loop.save()
            self._store(args, state, control, stopping=True, before_evaluation=True)
            self._job.stop()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        self._random_before_evaluation = None
        self._job.record_validation(state.global_step, kw["metrics"])

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        self._job.report(state.global_step, kw["logs"])
        # With load_best_model_at_end, each rank reads the best checkpoint from its disk right after the trainer logs
        # its final summary. So that log event is the last chance to download the checkpoint.
        if self._loop and "train_runtime" in kw["logs"]:
            is_here = get_context().nnodes == 1 and self._best and Path(str(args.output_dir), self._best).is_dir()
            self._restore_best(args, state, fetch=get_context().local_rank == 0 and not is_here)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A save made only for a stop signal must not become the best model, since an uninterrupted run lacks it.
        if state.best_global_step == state.global_step and (not self._is_extra_save or args.save_strategy == "best"):
            self._best = _folder_name(state)
        stopping = self._job.should_stop()
        self._store(args, state, control, stopping=stopping, before_evaluation=False)
        if stopping:
            self._job.stop()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._overrides.undo()
        self._loop = None

    def _store(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        stopping: bool,
        before_evaluation: bool,
    ) -> None:
        name, context = _folder_name(state), get_context()
        source = Path(str(args.output_dir), name)
        note = {
            "best": self._best,
            "evaluate": before_evaluation,
            "save": before_evaluation and control.should_save and not self._is_extra_save,
            "has_ended_epoch": self._has_ended_epoch,
            "stopped_early": control.should_training_stop and state.global_step < state.max_steps,
        }
        best = [self._best] if self._best else []
        with self._job.save(state.global_step, note, tag=name, best=best, stopping=stopping) as folder:
            # Rank 0 adds all files of the trainer's checkpoint. Other hosts add only the files that rank 0 lacks,
            # because with save_on_each_node their copies of rank 0's files have different bytes and would conflict.
            own = files_of(source) if context.local_rank == 0 else []
            of_rank_0 = [own]
            if context.world_size > 1:
                torch.distributed.broadcast_object_list(of_rank_0)
            for file in own if context.is_main else set(own) - set(of_rank_0[0]):
                if file == Path(TRAINER_STATE_NAME):
                    # The best model's path is cleared, since on another disk the trainer would warn that it is missing.
                    fields = {**json.loads((source / file).read_text()), "best_model_checkpoint": None}
                    (folder / file).write_text(json.dumps(fields, indent=2))
                else:
                    place(source / file, folder / file, link=True)
        self._stored_step = state.global_step

    def _resume(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, note: dict[str, Any]
    ) -> None:
        """Finishes the evaluation, save or end of epoch that was pending at the checkpoint's step.

        The trainer itself would skip them and go straight to the next step.
        """
        assert self._loop
        self._best, self._has_ended_epoch = note["best"], note["has_ended_epoch"]
        self._restore_best(args, state, fetch=args.should_save)
        control.should_training_stop = note["stopped_early"] or state.global_step >= state.max_steps
        self._loop.load_random_state()
        if note["evaluate"]:
            self._random_before_evaluation = random_state()
            self._loop.evaluate(save=note["save"])
        if not self._has_ended_epoch and (control.should_training_stop or float(state.epoch).is_integer()):
            self._loop.end_epoch()
        self._loop.keep_random_state()
        if control.should_training_stop:
            self._is_finished = True
            self._loop.skip_training()

    def _restore_best(self, args: TrainingArguments, state: TrainerState, *, fetch: bool) -> None:
        """Points the trainer at its best checkpoint. All ranks call it, and ranks with ``fetch`` download it first."""
        state.best_model_checkpoint = None
        if self._best is None:
            return
        target = Path(str(args.output_dir), self._best)
        if fetch:
            copy(self._job.download_best(self._best), target)
        if get_context().world_size > 1:
            torch.distributed.barrier()
        state.best_model_checkpoint = str(target)


def _folder_name(state: TrainerState) -> str:
    return f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"


def _await_uploads() -> None:
    """Waits for the background uploads, before the trainer overwrites a checkpoint folder.

    An upload in flight reads hard links to that folder's files.
    """
    get_context().load_checkpoint()


def _check(args: TrainingArguments) -> None:
    if args.save_only_model:
        raise ValueError(
            "With save_only_model=True a checkpoint has no optimizer, so HuggingFaceCallback cannot resume from it. "
            "Remove that argument, and call trainer.save_model() for the result."
        )
    if args.world_size != (ranks := get_context().world_size):
        raise ValueError(
            f"The job has {ranks} ranks, but the Trainer sees {args.world_size}, so each would train a model of its "
            "own. On hosts with no GPU, pass use_cpu=True in TrainingArguments."
        )
