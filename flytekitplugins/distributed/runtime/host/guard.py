"""Runs a command until it ends or standard input closes, and then kills all that it has started."""

import os
import signal
import subprocess
import sys
import threading

from . import descendants


def guard(command: list[str]) -> int:
    descendants.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: None)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def end_with_input() -> None:
        os.read(0, 1)
        descendants.kill_group(child.pid)

    threading.Thread(target=end_with_input, daemon=True).start()
    code = child.wait()
    descendants.kill_descendants()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(guard(sys.argv[1:]))
