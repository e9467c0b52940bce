"""For unit tests of code that uses the distributed context."""

import os
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from .clusters.sagemaker_job import TESTING
from .config import Keep

if TYPE_CHECKING:
    from .context import RankContext

__all__ = ["fake_context", "setup_envars_for_testing"]


def fake_context(
    stop_at: int | None = None, *, keep_checkpoints: Keep | None = None
) -> "AbstractContextManager[RankContext]":
    """In the block, this process is the one rank of a job, and ``get_context()`` gives the context that is yielded.

    Reports are logged. Checkpoints are kept as ``keep_checkpoints`` says, until the block ends.
    ``should_stop()`` is true from its call number ``stop_at`` on, counted from 1. Calls with ``sync=False`` are not
    counted, and are true once the next counted call would be.
    """
    if stop_at is not None and (not isinstance(stop_at, int) or stop_at < 1):
        raise ValueError(f"stop_at counts the calls of should_stop() from 1, got {stop_at!r}.")
    from .fake_job import as_the_only_rank

    return as_the_only_rank(stop_at, Keep() if keep_checkpoints is None else keep_checkpoints)


def setup_envars_for_testing() -> None:
    """Make this process look like the first of two SageMaker hosts, ``host1`` and ``host2``.

    A ``Distributed`` task called afterwards runs once, in this process, with that context. The variables stay set:
    call this inside ``unittest.mock.patch.dict(os.environ)`` to have them removed.
    """
    os.environ.update(SM_CURRENT_HOST="host1", SM_HOSTS='["host1", "host2"]', SM_NETWORK_INTERFACE_NAME="nw")
    os.environ[TESTING] = "1"
