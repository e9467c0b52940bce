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
    """Reports the Trainer's logs, stores a checkpoint whenever it saves and on a stop signal, and resumes exactly.

    Give it to the ``Trainer`` on every rank, and call ``trainer.train(resume_from_checkpoint=callback.resume_path)``.
    After a stop signal ``train`` raises ``SystemExit``.
    """

    def __init__(self) -> None:
        self._job, self._overrides = TrainerJob("HuggingFaceCallback"), Overrides()
        self._loop: TrainingLoop | None = None
        self._reset()

    def _reset(self) -> None:
        self._overrides.undo()
        #: The name of the trainer's best checkpoint folder, which is also its tag in the store.
        self._best: str | None = None
        self._stored_step: int | None = None
        self._is_finished = False
        self._has_ended_epoch = False
        #: Whether the trainer is about to save only because of a stop signal.
        self._is_extra_save = False
        #: It is set while an evaluation can be abandoned.
        self._random_before_evaluation: dict[str, Any] | None = None

    @property
    def resume_path(self) -> str | None:
        """The ``resume_from_checkpoint`` for ``trainer.train``, or ``None`` on a first run."""
        resumption = self._job.resumption
        return str(resumption.folder) if resumption else None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        _check(args)
        if self._stored_step is not None:
            _await_uploads()
        self._reset()
        loop = self._loop = TrainingLoop(self._overrides)
        resumption = self._job.begin(loop.resumes_from, "resume_from_checkpoint")
        if self._job.should_stop():  # Nothing has been trained yet, so there is nothing to save.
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
        # The ranks gather their losses after every batch, so they all come here equally often.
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
        # The summary is the last event before the trainer loads its best model, which every rank reads from disk.
        if self._loop and "train_runtime" in kw["logs"]:
            is_here = get_context().nnodes == 1 and self._best and Path(str(args.output_dir), self._best).is_dir()
            self._restore_best(args, state, fetch=get_context().local_rank == 0 and not is_here)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # An undisturbed run would not have the folder of an extra save, and so could not end with it as its best.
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
            # Other hosts add only what rank 0 lacks. On a shared disk that is nothing, and with save_on_each_node it
            # leaves out their versions of rank 0's files, whose bytes differ.
            own = files_of(source) if context.local_rank == 0 else []
            of_rank_0 = [own]
            if context.world_size > 1:
                torch.distributed.broadcast_object_list(of_rank_0)
            for file in own if context.is_main else set(own) - set(of_rank_0[0]):
                if file == Path(TRAINER_STATE_NAME):
                    # The path means nothing on another disk, where the trainer would warn that the model is lost.
                    fields = {**json.loads((source / file).read_text()), "best_model_checkpoint": None}
                    (folder / file).write_text(json.dumps(fields, indent=2))
                else:
                    place(source / file, folder / file, link=True)
        self._stored_step = state.global_step

    def _resume(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, note: dict[str, Any]
    ) -> None:
        """Does what was left to do at the checkpoint's step. The trainer itself would go straight to the next one."""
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
        """All ranks call it, and those with ``fetch`` put the best checkpoint into their ``output_dir``."""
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
    """For when the trainer may write a folder again. An upload in flight holds hard links to that folder's files."""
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
