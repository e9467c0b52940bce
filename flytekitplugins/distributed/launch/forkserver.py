"""The fork server: a fresh interpreter that imports the heavy modules once and then forks a supervisor on request.

Forking is safe only from a process with one thread, so it runs none of the user's code and checks that it is quiet.
"""

import gc
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress

from . import supervisor
from .wire import BlockingChannel, Closed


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
    requests = BlockingChannel(socket.socket(fileno=descriptor))
    before = dict(os.environ)
    quiet = _preload(modules)
    set_by_imports = {name: value for name, value in os.environ.items() if before.get(name) != value}
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(Closed):
        while True:
            request = requests.receive()
            if os.fork():
                continue
            try:
                requests.socket.close()
                if not quiet:
                    os.execve(request["command"][0], request["command"], request["env"])
                os.environ.clear()
                os.environ.update({**set_by_imports, **request["env"]})
                supervisor.main(*request["arguments"])
            except BaseException:
                traceback.print_exc()
            os._exit(0)
    os._exit(0)


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2:])
