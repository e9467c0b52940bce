"""Keeps the files of Lightning's ``ModelCheckpoint`` callbacks in the store, and brings them back on a new disk."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..context import get_context
from ..frameworks.content import content_hash
from .lightning_loops import savers
from .lightning_module import local_part
from .lightning_sharing import SharedFile
from .private_names import Overrides
from .trainer_job import TrainerJob, copy

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

#: The checkpoint that the trainer resumes from. It is a folder if the strategy saves shards.
TRAINER_FILE = "trainer.ckpt"
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


class SaverFiles:
    """Tracks the models that each ``ModelCheckpoint`` points to: its best ones and its last."""

    def __init__(self, trainer: "Trainer", job: TrainerJob, overrides: Overrides) -> None:
        self._trainer, self._job = trainer, job
        #: The files that the trainer has saved since the last stored checkpoint: by real path, the model that each has.
        self.unstored: dict[str, str] = {}
        #: For each ``ModelCheckpoint`` and each of its files: the tag of the checkpoint that has it, and its name.
        self.stored: dict[str, dict[str, tuple[str, str]]] = {}
        self._saved_here: set[str] = set()
        self._removed: set[str] = set()
        self.shared = SharedFile(trainer, overrides)
        overrides.wrap(trainer, "save_checkpoint", self._save)
        overrides.wrap(trainer.strategy, "remove_checkpoint", self._remove)

    @property
    def tags(self) -> list[str]:
        return [tag for files in self.stored.values() for tag, _ in files.values()]

    def assign(self, tag: str) -> dict[str, str]:
        """Assigns the unstored files to the checkpoint ``tag``, and returns those to copy into it, by their new names.

        All ranks must call it. Rank 0 decides, since a file's name may have a metric that differs between the ranks.
        """
        copies: dict[str, str] = {}
        present = self._model() if self.unstored else None
        for saver in savers(self._trainer):
            earlier, files = self.stored.get(saver.state_key, {}), {}
            for path in paths_of(saver):
                key, model = os.path.relpath(path, saver.dirpath), self.unstored.get(os.path.realpath(path))
                if model is not None and model == present:
                    files[key] = (tag, TRAINER_FILE)
                elif model is not None:  # The file is from an earlier step, or has weights that a hook had swapped in.
                    files[key] = (tag, name := f"best-{len(copies)}.ckpt")
                    copies[name] = path
                elif key in earlier:
                    files[key] = earlier[key]
            self.stored[saver.state_key] = files
        self.stored, copies = self._trainer.strategy.broadcast((self.stored, copies))
        return copies

    def save_into(self, folder: Path, copies: Mapping[str, str]) -> None:
        """Writes the trainer's state into a checkpoint's folder, with the files that :meth:`assign` has returned."""
        trainer = self._trainer
        self.shared.save(folder / TRAINER_FILE)
        # A sharded model is a folder, of which every host has a part. Lightning removes only the part on host 0.
        for name, source in copies.items():
            if trainer.is_global_zero or (trainer.local_rank == 0 and os.path.isdir(source)):
                copy(Path(source), folder / name)
        for path in self._removed if trainer.local_rank == 0 else ():
            shutil.rmtree(path, ignore_errors=True)
        self._saved_here.update(self.unstored)
        self.unstored.clear()
        self._removed.clear()

    def resume(self, stored: Mapping[str, Any]) -> None:
        """Brings the files back on host 0, where ``ModelCheckpoint`` looks at them to name its next ones."""
        for saver in savers(self._trainer):
            files = stored.get(saver.state_key, {})
            if isinstance(files, list):  # Format 1 has only the best model.
                files = {os.path.relpath(saver.best_model_path, saver.dirpath): files}
            self.stored[saver.state_key] = {key: tuple(place) for key, place in files.items()}
            for key, (tag, name) in files.items() if self._trainer.is_global_zero else ():
                source, target = self._job.download_best(tag) / name, Path(str(saver.dirpath), key)
                if source.is_dir():
                    # Another host's shards would stay here when the trainer saves under this name again.
                    target.mkdir(parents=True, exist_ok=True)
                else:
                    copy(source, target)
        self._trainer.strategy.barrier()

    def spread(self) -> None:
        """Makes the files whole on host 0, and the best model on every host, as ``test(ckpt_path="best")`` needs it."""
        trainer, context = self._trainer, get_context()
        for saver in savers(trainer):
            saver.best_model_path = trainer.strategy.broadcast(saver.best_model_path)
            for key, (tag, name) in self.stored.get(saver.state_key, {}).items() if context.local_rank == 0 else ():
                target = Path(str(saver.dirpath), key)
                if context.node_rank > 0:
                    is_lacking = target == Path(saver.best_model_path)
                else:  # A folder of shards is whole only if one host has written them all.
                    has_all_shards = context.nnodes == 1 and os.path.realpath(target) in self._saved_here
                    is_lacking = not (target.is_file() or has_all_shards)
                if is_lacking:
                    copy(self._job.download_best(tag) / name, target)
        trainer.strategy.barrier()

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        save(filepath, *args, **kwargs)
        if filepath != self.shared.own:
            self.unstored[os.path.realpath(filepath)] = self._model()
            self._removed.discard(str(filepath))

    def _model(self) -> str:
        """Identifies the trainer's step and this rank's weights."""
        module = self._trainer.lightning_module
        tensors = [each.detach() for each in (*module.parameters(), *module.buffers())]
        return content_hash([self._trainer.global_step, *map(local_part, tensors)])

    def _remove(self, remove: Callable[[Any], None], filepath: Any) -> None:
        remove(filepath)
        self._removed.add(str(filepath))


def move_paths(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    """Points each ``ModelCheckpoint``'s saved state at its present folder, or it would forget its best scores."""
    for saver in savers(trainer):
        state, folder = checkpoint["callbacks"].get(saver.state_key), str(saver.dirpath)
        if state and "://" not in f"{state['dirpath']} {folder}":
            moved = {path: os.path.join(folder, os.path.relpath(path, state["dirpath"])) for path in _named_in(state)}
            state.update({name: moved.get(state[name], "") for name in _PATHS}, dirpath=folder)
            state["best_k_models"] = {moved[path]: score for path, score in state["best_k_models"].items()}


def _named_in(state: Mapping[str, Any]) -> list[str]:
    return [path for path in (*(state[name] for name in _PATHS), *state["best_k_models"]) if path]


def paths_of(saver: "ModelCheckpoint") -> list[str]:
    """Returns the local files to keep. Those in a remote store survive the host, and ``save_top_k=-1`` has no limit."""
    paths = [saver.best_model_path, saver.last_model_path, *(saver.best_k_models if saver.save_top_k > 0 else ())]
    return [path for path in dict.fromkeys(paths) if path and "://" not in path]
