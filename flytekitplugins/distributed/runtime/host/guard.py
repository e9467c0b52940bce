"""The guard: a process between the task process and a program such as mpirun, which leaves no descendant behind.

It runs the program until that ends or the guard's standard input does. The task process writes a byte there to end the
program. An input that ends with no byte means that the task process has died.
"""

import os
import signal
import subprocess
import sys
import threading

from ...signals import USER_SIGNALS
from ..run_directory import RunDirectory
from . import descendants


def guard(directory: RunDirectory, command: list[str]) -> int:
    descendants.adopt_orphans()
    for each in (signal.SIGTERM, *USER_SIGNALS):
        signal.signal(each, lambda *_: None)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def end_with_input() -> None:
        if not os.read(0, 1):
            directory.remove()
        descendants.kill_group(child.pid)

    threading.Thread(target=end_with_input, daemon=True).start()
    code = child.wait()
    descendants.kill_descendants()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(guard(RunDirectory(sys.argv[1]), sys.argv[2:]))
