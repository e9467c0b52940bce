"""The code that the Lightning and Hugging Face callbacks share: reporting metrics, saving, resuming and stopping."""

import json
import os
import shutil
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..context import checkpoints_of, get_context
from ..errors import DistributedError
from ..log import logger
from ..storage.versioned_json import JsonFormat

_NOTE, _FORMAT = "callback.json", JsonFormat()


@dataclass(frozen=True)
class Resumption:
    """The checkpoint to resume from: a local folder with its files, and the data that the callback saved with them."""

    folder: Path
    note: dict[str, Any]


class TrainerJob:
    """Reports, saves and loads on behalf of one trainer callback. ``callback`` is the name of the callback's class."""

    def __init__(self, callback: str) -> None:
        self._callback = callback
        #: The metrics of the last validation, and the step at which it ran.
        self._measured: dict[str, float] = {}
        self._measured_step = -1
        self._has_trained = False

    @cached_property
    def resumption(self) -> Resumption | None:
        if (checkpoint := get_context().load_checkpoint()) is None:
            return None
        folder = checkpoint.path
        note = json.loads((folder / _NOTE).read_text()) if (folder / _NOTE).exists() else {}
        if note.get("callback") != self._callback:
            raise DistributedError(
                f"The newest checkpoint, of step {checkpoint.step} at {checkpoint.uri}, was not saved by "
                f"{self._callback}, which cannot resume from it. Leave all saves of this task to the callback, and "
                "give the task a checkpoint_dir that no other uses."
            )
        _FORMAT.check(f"The checkpoint at {checkpoint.uri}", note)
        return Resumption(folder, note)

    def begin(self, path: object, argument: str) -> Resumption | None:
        """Returns the checkpoint to resume from, or ``None`` if there is none or this is not the callback's first run.

        ``path`` is the value of the trainer's resume argument, whose name is ``argument``. If there is a checkpoint and
        ``path`` does not point into it, this raises, since the trainer would start over.
        """
        is_first, self._has_trained, self._measured_step = not self._has_trained, True, -1
        if is_first and (resumption := self.resumption):
            if isinstance(path, str | Path) and Path(path).is_relative_to(resumption.folder):
                return resumption
            raise DistributedError(
                f"This task has a checkpoint, but the trainer got {argument}={path!r}, so it would start again and its "
                f"saves would replace that checkpoint. Pass {argument}=callback.resume_path, or to start from other "
                f"weights, {argument}=callback.resume_path or PATH."
            )
        return None

    def report(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        get_context().report(step, **_numbers(metrics or {}))

    def record_validation(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Remembers a validation's metrics, which become a checkpoint's metrics if it is saved at the same step."""
        earlier = self._measured if step == self._measured_step else {}
        self._measured, self._measured_step = {**earlier, **_numbers(metrics)}, step

    @contextmanager
    def save(
        self, step: int, note: Mapping[str, Any], *, tag: str, best: Iterable[str], stopping: bool
    ) -> Iterator[Path]:
        """Yields a folder for the trainer's files, and stores it as a checkpoint with ``note`` in callback.json.

        ``best`` has the tags of the checkpoints with the trainer's best models, which the store then keeps.
        """
        context = get_context()
        metrics = self._measured if step == self._measured_step else None
        refers_to = sorted(set(best) - {tag})
        with checkpoints_of(context).save(step, metrics, not stopping, tag=tag, refers_to=refers_to) as folder:
            yield folder
            if context.is_main:
                (folder / _NOTE).write_text(json.dumps(_FORMAT.stamp(callback=self._callback, **note)))

    def download_best(self, tag: str) -> Path:
        if checkpoint := checkpoints_of(get_context()).load_tagged(tag):
            return checkpoint.path
        raise DistributedError(
            f"The checkpoint with the trainer's best model, {tag}, is damaged or has been removed from the store, so "
            "the trainer would end with another model. Restore it, or set another checkpoint_dir to start afresh."
        )

    def should_stop(self) -> bool:
        return get_context().should_stop()

    def stop(self) -> NoReturn:
        """Raises ``SystemExit``, so that the code after the trainer does not take its model for a finished one."""
        raise SystemExit(128 + signal.SIGTERM)

    def warn(self, text: str) -> None:
        if get_context().is_main:
            logger.warning("%s", text)


class Overrides:
    """Replaces methods on individual objects while a trainer runs, and restores them afterwards."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, Any]] = []

    def replace(self, owner: object, name: str, method: Any) -> None:
        if not hasattr(owner, name):
            raise DistributedError(
                f"The callback needs {type(owner).__name__}.{name}, which this version of "
                f"{type(owner).__module__.partition('.')[0]} lacks. Install the version named in docs/trainers.md."
            )
        self._replaced.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, method)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Replaces a method with ``wrapper``, which gets the original method as its first argument."""
        self.replace(owner, name, partial(wrapper, getattr(owner, name, None)))

    def undo(self) -> None:
        while self._replaced:
            owner, name, earlier = self._replaced.pop()
            if earlier is None:
                delattr(owner, name)
            else:
                setattr(owner, name, earlier)


def files_of(path: Path) -> list[Path]:
    """Returns the files in a folder and its subfolders, or the file itself, as paths relative to ``path``."""
    return [file.relative_to(path) for file in [path, *sorted(path.rglob("*"))] if file.is_file()]


def copy(source: Path, target: Path) -> None:
    """Copies a file or a folder. It makes no hard links, because a trainer can overwrite a file in place."""
    for name in files_of(source):
        place(source / name, target / name, link=False)


def place(source: Path, target: Path, *, link: bool) -> None:
    """Copies or hard-links a file atomically, since hosts that share a disk may write ``target`` at the same time."""
    target.parent.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_name(f".{target.name}.{get_context().rank}.partial")
    unfinished.unlink(missing_ok=True)
    try:
        (os.link if link else shutil.copyfile)(source, unfinished)
    except OSError:
        # A hard link fails across file systems, or where links are unsupported, so the file is copied instead. If the
        # error had another cause, the copy raises it again.
        shutil.copyfile(source, unfinished)
    unfinished.replace(target)
    # If the target already was a hard link to the same file, the rename does nothing and leaves the temporary name.
    unfinished.unlink(missing_ok=True)


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Returns the metrics that are numbers, except for "step" and "self", which clash with ``report()``'s arguments."""
    return {
        name: float(value)
        for name, value in metrics.items()
        if name not in ("step", "self")
        and (isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1))
    }
