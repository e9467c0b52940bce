"""Lets a stored checkpoint share the file that the trainer has just saved, so that the weights are written once.

``ModelCheckpoint`` saves in the middle of the loop's hooks, and the callback a moment later, where the loop can resume.
In between, counters and learning rates change, but seldom the weights or the optimizers' state. If those are equal, the
checkpoint gets a hard link to the trainer's file, and beside it a small file with all the rest.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..frameworks.content import content_hash
from .lightning_loops import library_of
from .private_names import Overrides
from .trainer_job import place

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_REST = "rest.ckpt"


class SharedFile:
    """Watches the files that a trainer saves. It does nothing for a strategy that reads or writes them its own way."""

    def __init__(self, trainer: "Trainer", overrides: Overrides) -> None:
        self._trainer = trainer
        #: The trainer's last file that has an optimizer's state: its path, its version, and a hash of its large values.
        self._last: tuple[Path, object, str] | None = None
        #: The file that :meth:`save` was last asked for.
        self.own: Path | None = None
        self._linked: set[Path] = set()
        library, strategy = library_of(trainer), trainer.strategy
        is_plain = type(strategy).load_checkpoint is library.strategies.Strategy.load_checkpoint
        if is_plain and type(strategy.checkpoint_io) is library.plugins.TorchCheckpointIO:
            overrides.wrap(strategy.checkpoint_io, "save_checkpoint", self._write)

    def save(self, file: Path) -> None:
        """Saves the trainer's whole state, as ``file`` and perhaps one more file beside it. All ranks must call it."""
        self.own = file
        self._trainer.save_checkpoint(file, weights_only=False)

    def end_sharing(self) -> None:
        """Gives the trainer's files their own bytes, since a program may rewrite them once training is over."""
        self._last = None
        for file in self._linked:
            if _is_linked(file):
                place(file, file, link=False)

    def _write(self, write: Callable[..., None], checkpoint: dict[str, Any], path: Any, **options: Any) -> None:
        if path == self.own:
            last, self._last = self._last, None
            if last and last[1:] == (_version(last[0]), content_hash(_large_values(checkpoint))):
                place(last[0], path, link=True)
                self._linked.add(last[0])
                checkpoint, path = _with_large_values(checkpoint, None), path.with_name(_REST)
            write(checkpoint, path, **options)
            return
        if _is_linked(path):
            os.unlink(path)  # Lightning may write in place, which would change a checkpoint that is being uploaded.
        write(checkpoint, path, **options)
        if os.path.isfile(path) and {"state_dict", "optimizer_states"} <= checkpoint.keys():
            self._last = Path(path), _version(Path(path)), content_hash(_large_values(checkpoint))


def load_whole(load: Callable[[str], dict[str, Any]], file: str) -> dict[str, Any]:
    """Returns what :meth:`SharedFile.save` has saved."""
    checkpoint, rest = load(file), Path(file).with_name(_REST)
    return _with_large_values(load(str(rest)), checkpoint) if rest.exists() else checkpoint


def _large_values(checkpoint: dict[str, Any]) -> list[Any]:
    return [checkpoint.get("state_dict"), *(each.get("state") for each in checkpoint.get("optimizer_states", ()))]


def _with_large_values(checkpoint: dict[str, Any], source: dict[str, Any] | None) -> dict[str, Any]:
    """Returns a copy of ``checkpoint`` with the weights and the optimizers' state of ``source``, or with none."""
    optimizers = checkpoint["optimizer_states"]
    weights, *states = _large_values(source) if source else [None] * (1 + len(optimizers))
    pairs = zip(optimizers, states, strict=True)
    optimizers = [{**each, "state": state} if "state" in each else each for each, state in pairs]
    return {**checkpoint, "state_dict": weights, "optimizer_states": optimizers}


def _is_linked(file: Any) -> bool:
    return os.path.isfile(file) and os.stat(file).st_nlink > 1


def _version(file: Path) -> object:
    return file.exists() and ((status := file.stat()).st_size, status.st_mtime_ns)
