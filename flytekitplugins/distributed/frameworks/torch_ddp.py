"""Keeps a rank from hanging as it frees a DDP model whose process group has been destroyed.

The model's reducer then has the last reference to the group, and drops it with Python's lock held. gloo waits for its
threads as it is freed, and one that has just finished a collective may be waiting for that lock. If the last reference
is Python's own, torch releases the lock first.
"""

import functools
import time
import weakref
from collections.abc import Callable
from typing import Any


def keep_groups_beyond_models(ddp: Any) -> Callable[[], None]:
    """From now on, each new model's group is freed just after its reducer. Returns a function that undoes this.

    Keeping a group any longer would keep its store, in which the next ``init_process_group()`` finds old addresses.
    """
    original = ddp.__init__

    @functools.wraps(original)
    def initialise(model: Any, *arguments: Any, **options: Any) -> None:
        original(model, *arguments, **options)
        for owner in filter(None, (getattr(model, name, None) for name in ("reducer", "logger"))):
            weakref.finalize(owner, _let_go, model.process_group).atexit = False

    ddp.__init__ = initialise
    return functools.partial(setattr, ddp, "__init__", original)


def _let_go(group: object) -> None:
    time.sleep(0.01)  # torch 2.4 keeps the lock even then, so gloo's threads get a turn with it first.
