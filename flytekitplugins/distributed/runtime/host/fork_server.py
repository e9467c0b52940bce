"""The fork server: a fresh interpreter that imports the heavy modules once, and forks a supervisor on request.

Forking is safe only from a process with one thread, so the server runs none of the user's code. If its imports have
started a thread anyway, each supervisor runs in a fresh interpreter instead.
"""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait

from ... import frameworks
from ...limits import LIMITS
from ...signals import USER_SIGNALS
from ..protocol.framing import BlockingChannel, Closed
from ..protocol.messages import Fork
from . import descendants, supervisor


def _preload(modules: Sequence[str]) -> bool:
    """Imports the modules, and returns whether this process is still safe to fork."""
    gc.disable()  # Imports make little garbage, and collecting it would take a fifth of the import time.
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception:
        return False  # Each rank will get the same import error, and can report it.
    finally:
        # Exempt the imported objects from garbage collection. Otherwise a rank's first collection would write to, and
        # so copy, every memory page that it shares with the fork server.
        gc.freeze()
        gc.enable()
    # Fork once before counting threads: OpenBLAS ends its threads at a fork, and restarts them only when it is used.
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return len(os.listdir("/proc/self/task")) == 1 and frameworks.is_safe_to_fork()


def serve(descriptor: int, modules: Sequence[str]) -> Sequence[str]:
    """Serves fork requests. It returns only in a forked child, with the arguments for that child's supervisor."""
    # A scheduler may signal every process of a job. The fork server ignores those signals, and leaves it to the task
    # process to stop the job.
    for each in (signal.SIGTERM, *USER_SIGNALS):
        signal.signal(each, signal.SIG_IGN)
    requests = BlockingChannel(descriptor)
    before = dict(os.environ)
    is_safe, later = _preload(modules), frameworks.preload_when_idle()
    descendants.adopt_orphans()
    signals, wakeup = descendants.watch_signals(signal.SIGCHLD)
    supervisors: set[int] = set()
    with suppress(Closed):
        while True:
            if not (ready := wait([descriptor, signals], LIMITS.idle_server if later and is_safe else None)):
                is_safe, later = _preload(later), []
                continue
            if signals in ready:
                os.read(signals, 4096)
                ended = dict(descendants.reap())
                supervisors -= ended.keys()
                if any(ended.values()):  # A supervisor that was killed may have left descendants running.
                    descendants.kill_descendants(spare=supervisors)
                continue
            request: Fork = requests.receive(Fork)
            if pid := os.fork():
                supervisors.add(pid)
                continue
            signal.set_wakeup_fd(-1)
            requests.close()
            for inherited in (signals, wakeup):
                os.close(inherited)
            if not is_safe:
                os.execve(request.command[0], request.command, request.env)
            set_by_imports = {name: value for name, value in os.environ.items() if before.get(name) != value}
            os.environ.clear()
            os.environ.update({**set_by_imports, **request.env})
            return request.arguments
    os._exit(0)


if __name__ == "__main__":
    supervisor.main(*serve(int(sys.argv[1]), sys.argv[2:]))
