"""Defines ``Keep``, the retention rule for a task's checkpoints."""

from dataclasses import dataclass
from typing import Literal

from .values import check_int


@dataclass(frozen=True, kw_only=True)
class Keep:
    """The retention rule for checkpoints. A checkpoint is kept if any of ``last``, ``best`` and ``every`` selects it.

    Args:
        last: How many of the newest checkpoints are kept.
        best: The name of a metric that saves pass in ``metrics=``. The checkpoint with the best value is kept, and
            ``load_checkpoint("best")`` returns it. The earlier checkpoint wins a tie, and a NaN never wins.
        mode: ``"min"`` if the lowest value of the metric is the best, or ``"max"``. It is required with ``best``.
        every: Keep each checkpoint whose step is a multiple of this number.

    Raises:
        ValueError: If a value is invalid, or only one of ``best`` and ``mode`` is given.

    Example::

        Distributed(keep_checkpoints=Keep(last=3, best="val_loss", mode="min"))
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
