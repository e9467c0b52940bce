"""The fork server: a fresh interpreter that imports the heavy modules once and then forks a supervisor on request.

Forking is safe only from a process with one thread, so it runs none of the user's code and checks that it is quiet.
"""

import gc
import importlib
import os
import select
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from ..protocol.framing import BlockingChannel, Closed
from ..protocol.messages import Fork
from . import descendants, supervisor


def _preload(modules: Sequence[str]) -> bool:
    """Returns whether this process is still safe to fork."""
    gc.disable()  # Imports make little garbage, and collecting it would cost a fifth of their time.
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception:
        return False  # A rank will meet the same error, and can tell of it.
    finally:
        gc.freeze()  # Or the ranks' collections would copy every page.
        gc.enable()
    # OpenBLAS ends its threads at the first fork, and starts them again when it is used.
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    torch = sys.modules.get("torch")
    return len(os.listdir("/proc/self/task")) == 1 and not (torch and torch.cuda.is_initialized())


def serve(descriptor: int, modules: Sequence[str]) -> None:
    # A scheduler may signal every process of a job. What to do about it is for the task process to decide.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    requests = BlockingChannel(descriptor)
    before = dict(os.environ)
    quiet = _preload(modules)
    set_by_imports = {name: value for name, value in os.environ.items() if before.get(name) != value}
    descendants.adopt_orphans()
    signals, wakeup = descendants.watch_signals(signal.SIGCHLD)
    supervisors: set[int] = set()
    with suppress(Closed):
        while True:
            if signals in select.select([descriptor, signals], [], [])[0]:
                os.read(signals, 4096)
                ended = dict(descendants.reap())
                supervisors -= ended.keys()
                if any(ended.values()):  # A supervisor that was killed has not cleaned up.
                    descendants.kill_descendants(spare=supervisors)
                continue
            request = requests.receive(Fork)
            if pid := os.fork():
                supervisors.add(pid)
                continue
            signal.set_wakeup_fd(-1)
            requests.close()
            for inherited in (signals, wakeup):
                os.close(inherited)
            _become_supervisor(request, set_by_imports if quiet else None)
    os._exit(0)


def _become_supervisor(request: Fork, set_by_imports: Mapping[str, str] | None) -> NoReturn:
    """Without ``set_by_imports`` this process is not safe to go on in, and a fresh interpreter takes its place."""
    try:
        if set_by_imports is None:
            os.execve(request.command[0], request.command, request.env)
        os.environ.clear()
        os.environ.update({**set_by_imports, **request.env})
        supervisor.main(*request.arguments)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2:])
