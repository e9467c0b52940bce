"""The callback for Hugging Face's ``Trainer``."""

import json
import shutil
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from ..context import get_context
from .data import refuse_batch_sampler
from .huggingface_loop import EvaluationAbandoned, TrainingLoop, barrier, check_library
from .private_names import Overrides
from .trainer_job import Resumption, TrainerJob, copy, files_of, place

T = TypeVar("T")

#: Where a checkpoint has another run's best model. PEFT would take a folder at the top for one more adapter.
_EARLIER_BEST = "earlier/best"


class HuggingFaceCallback(TrainerCallback):
    """A Hugging Face ``Trainer`` callback that reports metrics, stores checkpoints, and resumes exactly.

    Create it inside the task on every rank, one for each ``train()``. Whenever the trainer saves, and in between when a
    save is due, the callback uploads a checkpoint in the background. The checkpoint with the best model is always kept,
    so ``load_best_model_at_end`` works after a retry.

    On a stop signal the callback saves and raises ``SystemExit`` from ``train()``, so that the code after training
    never sees a half-trained model. Before its first step, ``train()`` raises if the task has a checkpoint and the
    trainer was not given :attr:`resume_path`, or if the trainer's set-up cannot be resumed.

    Args:
        name: Gives the callback checkpoints of its own, in a task that trains several models.

    Raises:
        DistributedError: If the task has already made a callback with this name, or transformers' version is untested.

    Example::

        callback = HuggingFaceCallback()
        trainer = Trainer(model=model, args=args, train_dataset=data, callbacks=[callback])
        trainer.train(resume_from_checkpoint=callback.resume_path)
    """

    _args: TrainingArguments
    _state: TrainerState

    def __init__(self, name: str | None = None) -> None:
        check_library()
        self._job, self._overrides = TrainerJob("HuggingFaceCallback", name), Overrides()
        self._loop: TrainingLoop | None = None
        #: The name of the trainer's best checkpoint folder, which is also that checkpoint's tag in the store.
        self._best: str | None = None
        #: If the best model is that of the other run from which this one began: its folder on host 0, and the tag of
        #: this run's first checkpoint, which has a copy.
        self._earlier_best: Path | None = None
        self._earlier_best_tag: str | None = None
        #: Whether the trainer has saved since the last boundary, and whether the newest checkpoint is of that boundary.
        self._has_saved = self._is_stored = False
        self._has_stored = False
        #: The trainer's folders from which this host has stored files.
        self._folders: set[Path] = set()

    @property
    def resume_path(self) -> str | None:
        """The local path to pass as ``trainer.train(resume_from_checkpoint=...)``, or ``None`` on a first run.

        The first use downloads the newest checkpoint.

        Raises:
            DistributedError: If the newest checkpoint was not saved by a ``HuggingFaceCallback``.
        """
        resumption = self._job.resumption
        return str(resumption.folder) if resumption else None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        _refuse_what_cannot_resume(args, state)
        refuse_batch_sampler([kw["train_dataloader"]])
        if self._loop and self._has_stored:
            raise ValueError(
                "Training has begun again after it had stored a checkpoint, as auto_find_batch_size makes it do when "
                "memory runs out. Lower per_device_train_batch_size, and raise gradient_accumulation_steps to match."
            )
        self._overrides.undo()
        self._args, self._state = args, state
        loop = self._loop = TrainingLoop(self._overrides, self._at_boundary, self._at_end, kw["train_dataloader"])
        resumption = self._job.begin(loop.resumes_from, "resume_from_checkpoint")
        if self._job.is_elastic:
            loop.batching.check_is_elastic()
        if self._job.should_stop():  # A stop before the first step needs no checkpoint.
            self._job.stop()
        if resumption:
            loop.after_other_callbacks(lambda: self._resume(loop, resumption))
        elif loop.resumes_from:
            loop.after_other_callbacks(loop.follow_other_run)
            best = state.best_model_checkpoint
            if path := _of_rank_0(Path(best) if best and Path(best).is_dir() else None):
                self._best, self._earlier_best = path.name, path

    def on_substep_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._job.report(state.global_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._job.report(state.global_step)

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._job.report(state.global_step)
        # The ranks gather their losses after every evaluation batch, so all call should_stop() equally often here.
        if self._loop and self._loop.may_abandon_evaluation and self._job.should_stop():
            raise EvaluationAbandoned

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        if self._loop:  # The other callbacks now act on this result, so a further dataset's evaluation is finished.
            self._loop.may_abandon_evaluation = False
        self._job.record_validation(state.global_step, kw["metrics"])

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: Any) -> None:
        self._job.report(state.global_step, kw["logs"])

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._has_saved = True
        if self._loop and state.best_global_step == state.global_step:
            self._best, self._earlier_best, self._earlier_best_tag = self._loop.folder.name, None, None

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._overrides.undo()
        self._job.finish()
        self._loop = None

    def _resume(self, loop: TrainingLoop, resumption: Resumption) -> None:
        self._best, self._is_stored = resumption.note["best"], True
        if tag := resumption.note.get("earlier_best"):
            self._earlier_best, self._earlier_best_tag = Path(str(self._args.output_dir), str(self._best)), tag
        self._restore_best(fetch=self._args.should_save)
        loop.resume(resumption)

    def _at_boundary(self, before_evaluation: bool) -> None:
        stopping = before_evaluation or self._job.should_stop()
        self._is_stored = False
        if stopping or self._has_saved or self._is_save_due():
            self._store(waits=stopping, before_evaluation=before_evaluation)
        if stopping:
            self._job.stop()

    def _is_save_due(self) -> bool:
        # auto_find_batch_size may start training over, which is possible only until a checkpoint has been stored.
        may_start_over = self._args.auto_find_batch_size and not self._has_stored
        return self._args.save_strategy != "no" and not may_start_over and self._job.is_save_due()

    def _at_end(self) -> None:
        # A task with named callbacks goes on to other models, and a retry should not train this one's end again.
        # Another run's best model reaches the other hosts only through the store.
        if (self._job.name and not self._is_stored) or (self._earlier_best and not self._earlier_best_tag):
            self._store(waits=False, before_evaluation=False)
        # With load_best_model_at_end, each rank reads the best checkpoint from its own disk next.
        context = get_context()
        is_here = context.nnodes == 1 and not self._earlier_best and self._best_folder.is_dir()
        self._restore_best(fetch=context.local_rank == 0 and not is_here)

    def _store(self, *, waits: bool, before_evaluation: bool) -> None:
        assert self._loop
        context, (shared, own) = get_context(), self._loop.state(before_evaluation=before_evaluation)
        source = self._loop.folder if self._has_saved else self._loop.save_aside()
        if self._earlier_best:
            self._earlier_best_tag = self._earlier_best_tag or source.name
        note = {"best": self._best, "earlier_best": self._earlier_best_tag, **shared}
        best = [self._earlier_best_tag or self._best] if self._best else []
        with self._job.save(self._state.global_step, note, own, tag=source.name, best=best, waits=waits) as folder:
            # Rank 0 adds all files of the trainer's checkpoint. Other hosts add only the files that rank 0 lacks,
            # because with save_on_each_node their copies of rank 0's files have different bytes and would conflict.
            files = files_of(source) if context.local_rank == 0 else []
            self._folders.add(source)
            on_host_0, kept = _of_rank_0((files, {each.name for each in self._folders if each.exists()}))
            if context.is_main and self._earlier_best and self._earlier_best_tag == source.name:
                copy(self._earlier_best, folder / _EARLIER_BEST)
            for file in files if context.is_main else set(files) - set(on_host_0):
                if file == Path(TRAINER_STATE_NAME):
                    # The best model's path is cleared, since on another disk the trainer would warn that it is missing.
                    fields = {**json.loads((source / file).read_text()), "best_model_checkpoint": None}
                    (folder / file).write_text(json.dumps(fields, indent=2))
                else:
                    place(source / file, folder / file, link=True)
        # The trainer applies save_total_limit only on host 0, and the other hosts' shards would fill their disks.
        for each in [each for each in self._folders if each.name not in kept]:
            shutil.rmtree(each, ignore_errors=True)
            self._folders.remove(each)
        if not self._has_saved and context.local_rank == 0:
            shutil.rmtree(source.parent, ignore_errors=True)
        self._has_saved, self._is_stored, self._has_stored = False, True, True

    def _restore_best(self, *, fetch: bool) -> None:
        """Points the trainer at its best checkpoint. All ranks call it, and ranks with ``fetch`` download it first."""
        self._state.best_model_checkpoint = None
        if self._best is None:
            return
        if fetch and self._earlier_best_tag:
            copy(self._job.download_best(self._earlier_best_tag) / _EARLIER_BEST, self._best_folder)
        elif fetch:
            copy(self._job.download_best(self._best), self._best_folder)
        barrier()
        self._state.best_model_checkpoint = str(self._best_folder)

    @property
    def _best_folder(self) -> Path:
        return Path(str(self._args.output_dir), str(self._best))


def _of_rank_0(value: T) -> T:
    values = [value]
    if get_context().world_size > 1:
        torch.distributed.broadcast_object_list(values)
    return values[0]


def _refuse_what_cannot_resume(args: TrainingArguments, state: TrainerState) -> None:
    if state.is_hyper_param_search:
        raise ValueError(
            "HuggingFaceCallback cannot resume hyperparameter_search(). Give each trial a Trainer and a named callback "
            "of its own, or run the trials as the elements of a map task."
        )
    if args.save_only_model:
        raise ValueError(
            "With save_only_model=True a checkpoint has no optimizer, so HuggingFaceCallback cannot resume from it. "
            "Remove that argument, and call trainer.save_model() for the result."
        )
    if args.ignore_data_skip:
        raise ValueError(
            "With ignore_data_skip=True a resumed run would train on its epoch's first samples again, and never on its "
            "last. Remove that argument."
        )
    if args.world_size != (ranks := get_context().world_size):
        raise ValueError(
            f"The job has {ranks} ranks, but the Trainer sees {args.world_size}, so each would train a model of its "
            "own. On hosts with no GPU, pass use_cpu=True in TrainingArguments."
        )
