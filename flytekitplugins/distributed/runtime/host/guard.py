"""The guard: a process that runs a program such as mpirun, and kills all its descendants when it ends.

The task process ends the program by writing a byte to the guard's standard input. If that input closes without a byte,
the task process has died, and the guard also removes the run directory.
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
