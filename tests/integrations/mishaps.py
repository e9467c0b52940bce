"""What befalls a trainer's run, and the check that it ends as if nothing had."""

import os
import signal
import time

import pytest

from flytekitplugins.distributed import DistributedError, get_context


def befall(mishaps, moment):
    """``mishaps`` maps a moment, such as "step 5", to "crash" or "stop"."""
    ctx, mishap = get_context(), mishaps.get(moment)
    if mishap == "crash" and ctx.rank == 1 and ctx.restart_count == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    if mishap == "stop":
        if ctx.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)  # All ranks have heard of it before they go on.


def run_through(train, attempts):
    """Each attempt ends with a stop signal, and leaves nothing on the disks of the next. Returns the last's result."""
    for mishaps in attempts:
        with pytest.raises(DistributedError, match="SIGTERM") as caught:
            train(mishaps=mishaps)
        assert caught.value.retryable
    return train(mishaps={})
