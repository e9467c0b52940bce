"""The callback with which Lightning's ``Trainer`` reports progress, stores its checkpoints and resumes from them."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from ..context import get_context
from .lightning_loops import Boundary, FitLoops, ValidationAbandoned, disarm_sigterm, drop_loader_states, savers
from .trainer_job import Overrides, TrainerJob, copy

_TRAINER_FILE = "trainer.ckpt"


class LightningCallback(Callback):
    """A Lightning callback that reports metrics, stores checkpoints, and resumes exactly, even in mid-epoch.

    Create it inside the task on every rank, and leave all of the task's saves to it. Whenever the trainer saves, the
    callback uploads a checkpoint in the background. The checkpoint with the best model is always kept, so
    ``best_model_path`` works after a retry. Resuming is exact only at the same world size.

    On a stop signal the callback saves and raises ``SystemExit`` from ``fit()``, so that the code after training never
    sees a half-trained model.

    ``fit()`` raises ``ValueError`` with ``AsyncCheckpointIO``. It raises ``DistributedError`` if the task has a
    checkpoint and the trainer was not given :attr:`resume_path`.

    Example::

        ctx, callback = get_context(), LightningCallback()
        trainer = Trainer(num_nodes=ctx.nnodes, devices=ctx.local_world_size, callbacks=[callback])
        trainer.fit(model, loader, ckpt_path=callback.resume_path)
    """

    def __init__(self) -> None:
        self._job, self._overrides = TrainerJob("LightningCallback"), Overrides()
        self._loops: FitLoops | None = None
        self._saves = 0
        #: The step of each file that the trainer has saved since the last stored checkpoint, by its path.
        self._unstored: dict[str, int] = {}
        #: For each ``ModelCheckpoint``: the tag of the stored checkpoint that has its best model, and the file's name.
        self._best: dict[str, tuple[str, str]] = {}
        #: The original ``best_model_path`` of each ``ModelCheckpoint`` whose path was redirected to a download.
        self._redirected: dict[str, str] = {}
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
        return str(resumption.folder / _TRAINER_FILE) if resumption else None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO):
            raise ValueError(
                "LightningCallback needs each file to be complete when the trainer has saved it, which is not so with "
                "AsyncCheckpointIO. Remove that plugin: the callback uploads in the background."
            )
        disarm_sigterm(trainer, self._overrides)
        if stage == "fit":
            # During a fit, all ranks must have the same best_model_path, or they would call different collectives.
            for saver in savers(trainer):
                saver.best_model_path = self._redirected.pop(saver.state_key, saver.best_model_path)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._overrides.undo()
        self._loops = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or str(trainer.ckpt_path) != self.resume_path:
            return
        drop_loader_states(checkpoint)
        for saver in savers(trainer):
            if state := checkpoint["callbacks"].get(saver.state_key):
                _move_paths(state, str(saver.dirpath))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loops = FitLoops(trainer, self._overrides, lambda boundary: self._at_boundary(trainer, boundary))
        save = trainer.save_checkpoint

        def save_and_note(filepath: Any, *args: Any, **kwargs: Any) -> None:
            save(filepath, *args, **kwargs)
            self._unstored[str(filepath)] = trainer.global_step

        self._overrides.replace(trainer, "save_checkpoint", save_and_note)
        # Some strategies load the checkpoint after this hook, so resuming waits until the fit loop is about to run.
        run = trainer.fit_loop.run

        def resume_and_run() -> None:
            self._resume(trainer)
            run()

        self._overrides.replace(trainer.fit_loop, "run", resume_and_run)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._job.should_stop():  # A stop before the first step needs no checkpoint.
            self._job.stop()

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        # Reading a metric synchronizes with the GPU, so metrics are read only as often as Lightning logs them.
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_due = every and trainer.global_step % every == 0 and self._loops and not self._loops.is_accumulating
        self._job.report(trainer.global_step, self._new_metrics(trainer) if is_due else None)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._may_abandon_validation = False
        if self._loops and not trainer.sanity_checking:
            self._job.report(trainer.global_step, self._new_metrics(trainer))
            can_save = not self._loops.is_accumulating and not _validates_other_weights(trainer)
            self._may_abandon_validation = can_save and _ranks_have_equal_validations(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._job.report(trainer.global_step)
        if self._may_abandon_validation and self._job.should_stop():
            raise ValidationAbandoned

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._report_and_record(trainer)

    def on_test_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._job.report(trainer.global_step)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._job.report(trainer.global_step, self._new_metrics(trainer))

    def on_predict_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._job.report(trainer.global_step)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Downloads the best model on the hosts that lack it, so that ``trainer.test(ckpt_path="best")`` works."""
        for saver in savers(trainer):
            if saver.state_key not in self._best:
                continue
            if get_context().node_rank == 0 and os.path.isfile(saver.best_model_path):
                continue
            tag, name = self._best[saver.state_key]
            self._redirected[saver.state_key] = saver.best_model_path
            saver.best_model_path = str(self._job.download_best(tag) / name)

    def _resume(self, trainer: Trainer) -> None:
        assert self._loops
        self._unstored.clear()
        if not (resumption := self._job.begin(trainer.ckpt_path, "ckpt_path")):
            return
        note, own = resumption.note, None
        self._saves = note["saves"]
        if note["world_size"] == trainer.world_size:
            # weights_only is off, because a loader's state can hold any object.
            own = torch.load(resumption.folder / _rank_file(trainer), map_location="cpu", weights_only=False)
            own["metrics"] = {name: _on_device(value, trainer) for name, value in own["metrics"].items()}
            self._reported = dict(own["metrics"])
        else:
            self._job.warn(
                f"The checkpoint was saved by {note['world_size']} ranks and this job has {trainer.world_size}, so "
                "the random generators and the loaders' states are not restored."
            )
        self._loops.resume(note["loops"], own, lambda: self._job.report(trainer.global_step))
        for saver in savers(trainer):
            if best := note["best"].get(saver.state_key):
                tag, name = self._best[saver.state_key] = tuple(best)
                if trainer.is_global_zero:
                    copy(self._job.download_best(tag) / name, Path(saver.best_model_path))
        trainer.strategy.barrier()

    def _at_boundary(self, trainer: Trainer, boundary: Boundary) -> None:
        if boundary is Boundary.AFTER_EPOCH:
            self._report_and_record(trainer)
        stopping = boundary is Boundary.BEFORE_VALIDATION or self._job.should_stop()
        if stopping or self._unstored:
            self._save(trainer, boundary, stopping)
        if stopping:
            self._job.stop()

    def _save(self, trainer: Trainer, boundary: Boundary, stopping: bool) -> None:
        assert self._loops
        self._saves += 1
        step, copies = trainer.global_step, {}
        tag = f"save-{self._saves}-step-{step}"
        for number, saver in enumerate(savers(trainer)):
            path = saver.best_model_path
            # A best model that Lightning saved to a remote store survives the host, and needs no copy.
            if path not in self._unstored or "://" in path:
                continue
            # If the best model is from this step, the checkpoint's main file already holds it. A best model from an
            # earlier step, such as one saved during gradient accumulation, is copied in as an extra file.
            name = _TRAINER_FILE if self._unstored[path] == step else f"best-{number}.ckpt"
            self._best[saver.state_key], copies[name] = (tag, name), Path(path)
        copies.pop(_TRAINER_FILE, None)
        loops = self._loops.shared_state(boundary)
        note = {"saves": self._saves, "world_size": trainer.world_size, "best": self._best, "loops": loops}
        best = [tag for tag, _ in self._best.values()]
        with self._job.save(step, note, tag=tag, best=best, stopping=stopping) as folder:
            torch.save(self._loops.rank_state(boundary), folder / _rank_file(trainer))
            trainer.save_checkpoint(folder / _TRAINER_FILE, weights_only=False)
            for name, source in copies.items():
                # A sharded checkpoint is a folder, of which every host may have a part.
                if trainer.is_global_zero or (trainer.local_rank == 0 and source.is_dir()):
                    copy(source, folder / name)
        self._unstored.clear()

    def _report_and_record(self, trainer: Trainer) -> None:
        metrics = self._new_metrics(trainer)
        self._job.report(trainer.global_step, metrics)
        self._job.record_validation(trainer.global_step, metrics)

    def _new_metrics(self, trainer: Trainer) -> dict[str, Any]:
        """Returns the metrics that have been logged since the last call.

        Lightning keeps every metric's last value, however old. A metric that has been logged again is a new object.
        """
        earlier, self._reported = self._reported, dict(trainer.callback_metrics)
        return {name: value for name, value in self._reported.items() if value is not earlier.get(name)}


def _rank_file(trainer: Trainer) -> str:
    return f"rank-{trainer.global_rank}.pt"


def _on_device(value: Any, trainer: Trainer) -> Any:
    return value.to(trainer.strategy.root_device) if isinstance(value, torch.Tensor) else value


def _move_paths(state: dict[str, Any], folder: str) -> None:
    """Rewrites the paths in a ``ModelCheckpoint``'s saved state to ``folder``, or it would forget its best scores."""
    old = str(state["dirpath"])
    if "://" in old or "://" in folder:
        return

    def moved(path: str) -> str:
        return path and os.path.join(folder, os.path.relpath(path, old))

    state.update({name: moved(state[name]) for name in ("best_model_path", "kth_best_model_path", "last_model_path")})
    state.update(dirpath=folder, best_k_models={moved(path): score for path, score in state["best_k_models"].items()})


def _validates_other_weights(trainer: Trainer) -> bool:
    """Returns whether the trainer has ``WeightAveraging``, which swaps averaged weights in during each validation."""
    averaging = getattr(callbacks, "WeightAveraging", ())
    return any(isinstance(callback, averaging) for callback in trainer.callbacks)  # type: ignore[attr-defined]


def _ranks_have_equal_validations(trainer: Trainer) -> bool:
    """Returns whether all ranks have equally many validation batches, and so can call ``should_stop()`` on each.

    It runs a collective, so all ranks must call it.
    """
    batches = sum(trainer.num_val_batches)
    count = torch.tensor(batches if math.isfinite(batches) else -1, device=trainer.strategy.root_device)
    counts = trainer.strategy.all_gather(count)
    return bool(counts.min() == counts.max() and counts.min() >= 0)
