"""``Keep``, which says what a task's checkpoints are retained for."""

from dataclasses import dataclass
from typing import Literal

from .values import check_int


@dataclass(frozen=True, kw_only=True)
class Keep:
    """Which checkpoints are kept, for ``Distributed(keep_checkpoints=...)``. One reason to keep a checkpoint is enough.

    Args:
        last: The number of newest ones.
        best: The name of a metric. The best checkpoint by it is kept, and is what ``load_checkpoint("best")`` gives.
            The earlier one wins a tie, and a NaN never wins.
        mode: Whether the best has the lowest or the highest value. ``best`` needs it.
        every: Those whose step is a multiple of this.
    """

    last: int = 2
    best: str | None = None
    mode: Literal["min", "max"] | None = None
    every: int | None = None

    def __post_init__(self) -> None:
        check_int("last", self.last, 1)
        if self.every is not None:
            check_int("every", self.every, 1)
        if self.best is None:
            if self.mode is not None:
                raise ValueError(f"mode={self.mode!r} says how to compare a metric. Name the metric with best=...")
        elif not (isinstance(self.best, str) and self.best):
            raise ValueError(f'best must be the name of a metric, such as "val_loss", got {self.best!r}.')
        elif self.mode not in ("min", "max"):
            raise ValueError(f'best={self.best!r} needs mode="min" or mode="max", got {self.mode!r}.')
