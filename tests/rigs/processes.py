"""A command that runs inside the rig's namespaces, watched from outside them."""

import contextlib
import os
import re
import signal
import subprocess
import time

import psutil

#: Generous, because it is spent only when a test fails.
DEADLINE = 180


def wait_until(condition, what, timeout=DEADLINE):
    """Poll ``condition`` and return its first true value."""
    end = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"Waited {timeout} s for {what}.")
        time.sleep(0.05)
    return value


def signal_a_thread(pid, number=signal.SIGTERM):
    """Signals a process so that a thread other than its main one takes it, as happens by chance on a busy host."""
    os.kill(min(each.id for each in psutil.Process(pid).threads() if each.id != pid), number)


class Process:
    """Its stdout and stderr go to one file. Death by a signal is 128 plus its number, as for a container."""

    def __init__(self, enter, command, *, env, log, pid1=False):
        self.log = log
        self._depth = 2 if pid1 else 1
        if pid1:
            command = ["unshare", "--pid", "--fork", "--mount-proc", *command]
        # Only children enter a PID namespace. nsenter's own fork would freeze along with a stopped child, a shell
        # does not. The shell's remarks on how its child died are not part of the output.
        waiter = ["sh", "-c", 'exec 3>&2 2>/dev/null; (exec "$@" 2>&3 3>&-); exit $?', "waiter"]
        with open(log, "wb") as output:
            self._waiter = subprocess.Popen(
                [*enter, *waiter, *map(str, command)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def returncode(self):
        return self._waiter.poll()

    @property
    def pid(self):
        """The command's process id as pytest sees it, or None once it has gone."""
        wait_until(lambda: self._descend() or self.returncode is not None, "the command to start")
        return self._descend()

    @property
    def scaffolding(self):
        """The ids of the rig's own processes above the command."""
        return {self._descend(depth) for depth in range(self._depth)}

    def _descend(self, depth=None):
        if self.returncode is not None:
            return None
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            process = psutil.Process(self._waiter.pid)
            for _ in range(self._depth if depth is None else depth):
                process = process.children()[0]
            return process.pid
        return None

    def signal(self, number=signal.SIGTERM):
        """Signal the command's own process only."""
        pid = self.pid
        assert pid, f"The command has already exited with {self.returncode}:\n{self.output}"
        psutil.Process(pid).send_signal(number)

    def wait(self, timeout=DEADLINE):
        try:
            return self._waiter.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{self.log.stem} is still running after {timeout} s:\n{self.output}") from None

    def wait_for(self, pattern, timeout=DEADLINE):
        """The first match of a regular expression in the output, once there is one."""

        def found():
            code = self.returncode
            match = re.search(pattern, self.output, re.MULTILINE)
            assert match or code is None, f"Exited with {code} and never printed {pattern!r}:\n{self.output}"
            return match

        return wait_until(found, f"{self.log.stem} to print {pattern!r}", timeout)
