"""The callback with which Lightning's ``Trainer`` reports progress, stores its checkpoints and resumes from them."""

import inspect
import math
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from . import lightning_loops as loops
from .lightning_files import TRAINER_FILE, SaverFiles, move_paths, paths_of
from .lightning_loops import Boundary, FitLoops
from .lightning_sharing import load_whole
from .private_names import Overrides
from .trainer_job import TrainerJob

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch import LightningModule, Trainer
else:
    # Lightning is published under two names, and only one of them need be installed.
    _has_new_name = "lightning" in sys.modules or ("pytorch_lightning" not in sys.modules and find_spec("lightning"))
    pl = import_module("lightning.pytorch" if _has_new_name else "pytorch_lightning")


class LightningCallback(pl.Callback):
    """A Lightning callback that reports metrics, stores checkpoints, and resumes exactly, even in mid-epoch.

    Create it inside the task on every rank, one for each ``fit()``. Whenever the trainer saves, and in between when a
    save is due, the callback uploads a checkpoint in the background. The checkpoint with the best model is always kept,
    so ``best_model_path`` works after a retry.

    On a stop signal the callback saves and raises ``SystemExit`` from ``fit()``, so that the code after training never
    sees a half-trained model. Before its first step, ``fit()`` raises if the task has a checkpoint and the trainer was
    not given :attr:`resume_path`, or if the trainer's set-up cannot be resumed.

    Args:
        name: Gives the callback checkpoints of its own, in a task that trains several models.

    Raises:
        DistributedError: If the task has already made a callback with this name, or Lightning's version is untested.

    Example::

        ctx, callback = get_context(), LightningCallback()
        trainer = Trainer(num_nodes=ctx.nnodes, devices=ctx.local_world_size, callbacks=[callback])
        trainer.fit(model, loader, ckpt_path=callback.resume_path)
    """

    _loops: FitLoops
    _files: SaverFiles

    def __new__(cls, *args: Any, **kwargs: Any) -> "LightningCallback":
        # Each package accepts only its own Callback class, and the user's may have been imported after this module.
        imported = filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning")))
        lacking = [each.Callback for each in imported if not issubclass(cls, each.Callback)]
        return super().__new__(type(cls.__name__, (cls, *lacking), {"__module__": cls.__module__}) if lacking else cls)

    def __init__(self, name: str | None = None) -> None:
        loops.check_library(pl)
        self._job, self._overrides = TrainerJob("LightningCallback", name), Overrides()
        self._saves = 0
        self._is_fitting = False
        #: Whether the newest checkpoint is of the point that the loop has reached.
        self._is_stored = False
        self._reported: dict[str, Any] = {}
        self._may_abandon_validation = False

    @property
    def resume_path(self) -> str | None:
        """The local path to pass as ``trainer.fit(ckpt_path=...)``, or ``None`` on a first run.

        The first use downloads the newest checkpoint.

        Raises:
            DistributedError: If the newest checkpoint was not saved by a ``LightningCallback``.
        """
        resumption = self._job.resumption
        return str(resumption.folder / TRAINER_FILE) if resumption else None

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        loops.check_library(loops.library_of(trainer))
        loops.disarm_sigterm(trainer, self._overrides)
        own = [path for saver in loops.savers(trainer) for path in (saver.best_model_path, *paths_of(saver))]
        resume_path = self.resume_path if stage == "fit" else None
        if stage == "fit":
            self._loops = FitLoops(trainer, self._overrides, self._job.resumption)
        self._overrides.wrap(trainer.strategy, "load_checkpoint", partial(_load, own, resume_path))

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._overrides.undo()
        self._is_fitting = False

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")
        self._job.give_up()

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and str(trainer.ckpt_path) == self.resume_path:
            self._loops.adapt(checkpoint)
            move_paths(trainer, checkpoint)

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        _refuse_what_cannot_resume(trainer)
        self._is_fitting, self._files = True, SaverFiles(trainer, self._job, self._overrides)
        self._loops.follow(
            partial(self._at_boundary, trainer),
            partial(self._at_end, trainer),
            lambda: self._job.report(trainer.global_step),
        )
        # Some strategies load the checkpoint after this hook, so resuming waits until the fit loop is about to run.
        self._overrides.wrap(trainer.fit_loop, "run", partial(self._run, trainer))

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._job.should_stop():  # A stop before the first step needs no checkpoint.
            self._job.stop()

    def on_train_batch_end(self, trainer: "Trainer", *args: Any, **kwargs: Any) -> None:
        # Reading a metric synchronizes with the GPU, so metrics are read only as often as Lightning logs them.
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_due = every and trainer.global_step % every == 0 and not self._loops.is_accumulating
        self._job.report(trainer.global_step, self._new_metrics(trainer) if is_due else None)

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._may_abandon_validation = False
        if self._is_fitting and not trainer.sanity_checking:
            self._job.report(trainer.global_step, self._new_metrics(trainer))
            can_save = not self._loops.is_accumulating and not _validation_changes_state(trainer)
            self._may_abandon_validation = can_save and _ranks_have_equal_validations(trainer)

    def on_validation_batch_end(self, trainer: "Trainer", *args: Any, **kwargs: Any) -> None:
        self._job.report(trainer.global_step)
        if self._may_abandon_validation and self._job.should_stop():
            raise loops.ValidationAbandoned

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if not trainer.sanity_checking:
            self._report_and_record(trainer)

    def on_test_batch_end(self, trainer: "Trainer", *args: Any, **kwargs: Any) -> None:
        self._job.report(trainer.global_step)

    def on_test_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._job.report(trainer.global_step, self._new_metrics(trainer))

    def on_predict_batch_end(self, trainer: "Trainer", *args: Any, **kwargs: Any) -> None:
        self._job.report(trainer.global_step)

    def _run(self, trainer: "Trainer", run: Callable[[], None]) -> None:
        if resumption := self._job.begin(trainer.ckpt_path, "ckpt_path"):
            self._saves, self._is_stored = resumption.note["saves"], True
            self._files.resume(resumption.note["best"])
        self._loops.run(run, partial(self._check_batches, trainer), on_resumed=self._reported.update)
        self._files.spread()
        self._job.finish()

    def _check_batches(self, trainer: "Trainer") -> None:
        if self._job.is_elastic:
            self._loops.batching().check_is_elastic()
        batches, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
        if trainer.strategy.handles_gradient_accumulation and math.isfinite(batches) and batches % accumulation:
            raise ValueError(
                f"An epoch has {batches} batches, which is no multiple of accumulate_grad_batches={accumulation}. "
                f"{type(trainer.strategy).__name__} carries the rest's gradients into the next epoch, and no "
                f"checkpoint holds them. Set limit_train_batches={batches - batches % accumulation}."
            )

    def _at_boundary(self, trainer: "Trainer", boundary: Boundary) -> None:
        if boundary is Boundary.AFTER_EPOCH:
            self._report_and_record(trainer)
        stopping = boundary is Boundary.BEFORE_VALIDATION or self._job.should_stop()
        self._is_stored = False
        if stopping or self._files.unstored or (_saves_at_all(trainer) and self._job.is_save_due()):
            self._save(trainer, boundary, waits=stopping)
        if stopping:
            self._job.stop()

    def _at_end(self, trainer: "Trainer") -> None:
        self._files.shared.end_sharing()
        # A task with named callbacks goes on to other models, and a retry should not train this one's end again.
        if self._job.name and not self._is_stored:
            self._save(trainer, Boundary.AFTER_EPOCH, waits=False)

    def _save(self, trainer: "Trainer", boundary: Boundary, *, waits: bool) -> None:
        self._saves += 1
        step, files = trainer.global_step, self._files
        copies = files.assign(tag := f"save-{self._saves}-step-{step}")
        shared, own = self._loops.shared_state(boundary), self._loops.rank_state(boundary)
        note = {"saves": self._saves, "world_size": trainer.world_size, "best": files.stored, "loops": shared}
        with self._job.save(step, note, own, tag=tag, best=files.tags, waits=waits) as folder:
            files.save_into(folder, copies)
        self._is_stored = True

    def _report_and_record(self, trainer: "Trainer") -> None:
        metrics = self._new_metrics(trainer)
        self._job.report(trainer.global_step, metrics)
        self._job.record_validation(trainer.global_step, metrics)

    def _new_metrics(self, trainer: "Trainer") -> dict[str, Any]:
        """Returns the metrics that have been logged since the last call.

        Lightning keeps every metric's last value, however old. A metric that has been logged again is a new object.
        """
        new = {name: value for name, value in trainer.callback_metrics.items() if value is not self._reported.get(name)}
        self._reported.update(new)
        return new


def _load(
    own: list[str], resume_path: str | None, load: Callable[..., Any], checkpoint_path: Any, *args: Any, **kwargs: Any
) -> Any:
    """Loads a checkpoint. One of the run's own may hold any object, such as a config among the hyperparameters."""
    # Not every version and strategy passes weights_only on to torch.load(), but torch reads its default from here.
    trust = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"} if str(checkpoint_path) in (*own, resume_path) else {}
    with patch.dict(os.environ, trust), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Environment variable TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
        if str(checkpoint_path) == resume_path:
            return load_whole(lambda path: load(path, *args, **kwargs), checkpoint_path)
        return load(checkpoint_path, *args, **kwargs)


def _saves_at_all(trainer: "Trainer") -> bool:
    return any(
        getattr(each, "save_top_k", 1) or getattr(each, "save_last", None) for each in trainer.checkpoint_callbacks
    )


def _refuse_what_cannot_resume(trainer: "Trainer") -> None:
    library = loops.library_of(trainer)
    reasons = {
        library.plugins.AsyncCheckpointIO: "a file would be unfinished when the trainer has saved it. Remove that "
        "plugin: the callback uploads in the background",
        library.callbacks.LearningRateFinder: "its search would replace the resumed state. Call "
        "Tuner(trainer).lr_find() before fit() instead",
        library.callbacks.BatchSizeFinder: "its search would replace the resumed state. Call "
        "Tuner(trainer).scale_batch_size() before fit() instead",
        library.callbacks.ModelPruning: "Lightning's checkpoint lacks its masks. Prune between two fits instead",
    }
    for each in (trainer.strategy.checkpoint_io, *loops.hook_owners(trainer)):
        for kind, reason in reasons.items():
            if isinstance(each, kind):
                raise ValueError(f"LightningCallback cannot resume a trainer with {kind.__name__}, since {reason}.")
    if getattr(trainer.strategy, "load_full_weights", False):
        raise ValueError(
            "LightningCallback cannot resume a DeepSpeedStrategy with load_full_weights=True, which restores no "
            "optimizer. Remove that argument, and load the first weights in configure_model()."
        )
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        raise ValueError(
            "LightningCallback cannot resume a training_step() that takes dataloader_iter, since Lightning does not "
            "count the batches that it reads. Let it take a batch, and use accumulate_grad_batches for several."
        )


def _validation_changes_state(trainer: "Trainer") -> bool:
    """Returns whether a checkpoint from the middle of a validation could differ from one from before it.

    A hook at the start of a validation may swap in other weights, as for an average, and a callback may count batches.
    """
    owners = loops.hook_owners(trainer)
    stateful = [each for each in owners[1:] if each.state_dict()]
    return loops.may_change_state(owners, "on_validation_start", "on_validation_epoch_start") or loops.may_change_state(
        stateful, "on_validation_batch_start", "on_validation_batch_end"
    )


def _ranks_have_equal_validations(trainer: "Trainer") -> bool:
    """Returns whether all ranks have equally many validation batches, and so can call ``should_stop()`` on each.

    It runs a collective, so all ranks must call it.
    """
    batches = sum(trainer.num_val_batches)
    count = torch.tensor(batches if math.isfinite(batches) else -1, device=trainer.strategy.root_device)
    counts = trainer.strategy.all_gather(count)
    return bool(counts.min() == counts.max() and counts.min() >= 0)
