"""The handles through which a rank's context reaches its job and its checkpoints. The packages above fill them in."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, SupportsFloat

#: Chooses a checkpoint. A number is a step.
Which = Literal["latest", "best"] | int


class CheckpointFiles(Protocol):
    """The way to a checkpoint's files, in a rank."""

    def download(self) -> Path: ...
    def export(self) -> str: ...


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint: the ``step`` and ``metrics`` it was saved with, and the ``uri`` of its folder of files."""

    step: int
    uri: str
    metrics: dict[str, float] = field(compare=False)
    _files: CheckpointFiles = field(repr=False, compare=False)

    @property
    def path(self) -> Path:
        """A local folder with every rank's files. It is downloaded on first use, once per host."""
        return self._files.download()

    def export(self) -> str:
        """The URI of a lasting copy among the task's outputs, for ``FlyteDirectory(checkpoint.export())``.

        Any ranks may call it, and one copy is made. A stopped attempt, whose result is discarded, makes none.
        """
        return self._files.export()


class CheckpointCalls(Protocol):
    """The job's checkpoints, as a rank's context and the trainers' callbacks need them."""

    def save(
        self,
        step: int,
        metrics: Mapping[str, SupportsFloat] | None = None,
        background: bool = False,
        *,
        tag: str | None = None,
        refers_to: Sequence[str] = (),
    ) -> AbstractContextManager[Path]:
        """``refers_to`` has the tags of checkpoints that have to stay for as long as this one is among the last."""

    def save_state(
        self, step: int, state: Mapping[str, Any], metrics: Mapping[str, SupportsFloat] | None, background: bool
    ) -> None: ...
    def load(self, which: Which = "latest") -> Checkpoint | None: ...
    def load_tagged(self, tag: str) -> Checkpoint | None: ...
    def load_all(self) -> list[Checkpoint]: ...
    def load_state(self, state: Mapping[str, Any], which: Which, *, strict: bool) -> int | None: ...


@dataclass(frozen=True)
class Runtime:
    """The running job, as a rank's context needs it."""

    report: Callable[[float | None, Mapping[str, float]], None]
    should_stop: Callable[[bool], bool]
    warn: Callable[[str], None]
    checkpoints: CheckpointCalls
