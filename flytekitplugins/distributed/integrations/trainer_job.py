"""The code that the Lightning and Hugging Face callbacks share: reporting metrics, saving, resuming and stopping."""

import json
import os
import shutil
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..checkpoints.format import escape
from ..checkpoints.requests import Query
from ..context import checkpoints_of, get_context
from ..errors import DistributedError
from ..storage.versioned_json import JsonFormat

_NOTE, _FORMAT = "callback.json", JsonFormat(2)
#: A callback's name is part of a folder's name, which most file systems limit to 255 bytes.
_LONGEST_NAME = 160


@dataclass(frozen=True)
class Resumption:
    """The checkpoint to resume from: a local folder with its files, and the data that the callback saved with them."""

    folder: Path
    note: dict[str, Any]

    def rank_state(self, rank: int, device: torch.device) -> dict[str, Any]:
        """Returns what a rank saved beside the trainer's files. Tensors from an accelerator go to ``device``."""

        def place(storage: Any, location: str) -> Any:
            return torch.serialization.default_restore_location(storage, "cpu" if location == "cpu" else str(device))

        # weights_only is off, because a loader's state can hold any object.
        return dict(torch.load(self.folder / f"rank-{rank}.pt", map_location=place, weights_only=False))


class TrainerJob:
    """Reports, saves and loads for the one training run of a callback. ``kind`` is the name of the callback's class."""

    def __init__(self, kind: str, name: str | None) -> None:
        if name is not None and not (isinstance(name, str) and 0 < len(escape(name)) <= _LONGEST_NAME):
            raise ValueError(f'A callback\'s name is a short text, such as "fold-1", got {name!r:.80}.')
        self._kind, self.name, self._checkpoints = kind, name, checkpoints_of(get_context())
        if name in self._checkpoints.taken_series:
            which = "with no name" if name is None else f"named {name!r}"
            raise self._shared(f"This task has already made a callback {which}")
        self._checkpoints.taken_series.add(name)
        #: The metrics of the last validation, and the step at which it ran.
        self._measured: dict[str, float] = {}
        self._measured_step = -1
        self._has_finished = False

    @property
    def is_elastic(self) -> bool:
        return self._checkpoints.is_elastic

    @cached_property
    def resumption(self) -> Resumption | None:
        if self._has_finished or (checkpoint := self._checkpoints.find(Query(series=self.name))) is None:
            return None
        folder = checkpoint.path
        note = json.loads((folder / _NOTE).read_text()) if (folder / _NOTE).exists() else {}
        if note.get("callback") != self._kind:
            raise DistributedError(
                f"The newest checkpoint, of step {checkpoint.step} at {checkpoint.uri}, was not saved by "
                f"{self._kind}, which cannot resume from it. If this task also saves checkpoints of its own, give the "
                "callback a name. Otherwise give the task a checkpoint_dir that no other uses."
            )
        _FORMAT.check(f"The checkpoint at {checkpoint.uri}", note)
        return Resumption(folder, note)

    def begin(self, path: object, argument: str) -> Resumption | None:
        """Returns the checkpoint to resume from, if there is one.

        ``path`` is the value of the trainer's resume argument, whose name is ``argument``. If there is a checkpoint and
        ``path`` does not point into it, this raises, since the trainer would start over.
        """
        if self._has_finished:
            raise self._shared("This callback has already trained a model")
        self._checkpoints.taken_series.add(self.name)
        if (resumption := self.resumption) and not (
            isinstance(path, str | Path) and Path(path).is_relative_to(resumption.folder)
        ):
            raise DistributedError(
                f"This task has a checkpoint, but the trainer got {argument}={path!r}, so it would start again and its "
                f"saves would replace that checkpoint. Pass {argument}=callback.resume_path, or to start from other "
                f"weights, {argument}=callback.resume_path or PATH."
            )
        return resumption

    def finish(self) -> None:
        self._has_finished = True

    def give_up(self) -> None:
        """Lets another callback take this one's name, to go on with a training run that was cut short."""
        if not self._has_finished:
            self._checkpoints.taken_series.discard(self.name)

    def report(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        numbers = _numbers(metrics or {})
        get_context().report(step, **{self._qualified(name): value for name, value in numbers.items()})

    def record_validation(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Remembers a validation's metrics, which become a checkpoint's metrics if it is saved at the same step."""
        earlier = self._measured if step == self._measured_step else {}
        self._measured, self._measured_step = {**earlier, **_numbers(metrics)}, step

    @contextmanager
    def save(
        self, step: int, note: Mapping[str, Any], own: Mapping[str, Any], *, tag: str, best: Iterable[str], waits: bool
    ) -> Iterator[Path]:
        """Yields a folder for the trainer's files, and stores it as a checkpoint.

        Args:
            note: JSON values that are equal on all ranks.
            own: This rank's state, which :meth:`Resumption.rank_state` returns.
            tag: The name by which later checkpoints refer to this one.
            best: The tags of the checkpoints with the trainer's best models, which the store then keeps.
            waits: Whether to wait for the upload.
        """
        context = get_context()
        metrics = self._measured if step == self._measured_step else None
        refers_to = [self._qualified(each) for each in sorted(set(best) - {tag})]
        vars(self).pop("resumption", None)
        with self._checkpoints.save(
            step, metrics, not waits, series=self.name, tag=self._qualified(tag), refers_to=refers_to
        ) as folder:
            torch.save(dict(own), folder / f"rank-{context.rank}.pt")
            yield folder
            if context.is_main:
                (folder / _NOTE).write_text(json.dumps(_FORMAT.stamp(callback=self._kind, **note)))

    def download_best(self, tag: str) -> Path:
        if checkpoint := self._checkpoints.find(Query("tag", self._qualified(tag), self.name)):
            return checkpoint.path
        raise DistributedError(
            f"The checkpoint with the trainer's best model, {tag}, is damaged or has been removed from the store, so "
            "the trainer would end with another model. Restore it, or set another checkpoint_dir to start afresh."
        )

    def should_stop(self) -> bool:
        return get_context().should_stop()

    def is_save_due(self) -> bool:
        """Returns whether the trainer has gone too long without a save. All ranks must call it equally often."""
        return self._checkpoints.timer.is_due(None)

    def stop(self) -> NoReturn:
        """Raises ``SystemExit``, so that the code after the trainer does not take its model for a finished one."""
        self.give_up()
        raise SystemExit(128 + signal.SIGTERM)

    def _qualified(self, name: str) -> str:
        return name if self.name is None else f"{self.name}/{name}"

    def _shared(self, what: str) -> DistributedError:
        return DistributedError(
            f"{what}, so two training runs would share their checkpoints, and one would resume from the other's model. "
            f'Give each run a callback with a name of its own, as in {self._kind}(name="fold-2").'
        )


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
