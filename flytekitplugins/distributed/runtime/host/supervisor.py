"""The supervisor: a process that forks ranks, reports their exits to the agent, and kills their descendants.

It is a separate process so that it can still clean up when the task process has been killed. The fork server forks one
per host; mpirun and torchrun start one per rank.
"""

import os
import signal
import sys
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import NoReturn

from ...signals import USER_SIGNALS
from ..protocol import messages as m
from ..protocol.framing import BlockingChannel, Closed
from ..rank import entry
from ..run_directory import RunDirectory
from . import descendants


class Supervisor:
    """Forks ranks and watches them. ``restart`` is the number of restarts so far, or ``None`` under torchrun."""

    def __init__(self, directory: RunDirectory, restart: int | None, ranks: Sequence[int]) -> None:
        self._directory, self._ranks, self._is_elastic = directory, ranks, restart is None
        try:
            self._agent = BlockingChannel.connect(directory.agent)
            self._agent.send(m.Supervising(restart, list(ranks)))
            self.restart: int = self._agent.receive(m.Accepted).restart
        except Closed:  # The round ended while this supervisor was starting.
            self._exit(is_clean=False)
        descendants.adopt_orphans()
        watched = signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *USER_SIGNALS
        self._signals, self._wakeup = descendants.watch_signals(*watched)
        #: Maps the process id of each running rank to its rank.
        self._running: dict[int, int] = {}
        self._has_failed_rank = False

    def fork_ranks(self) -> int | None:
        """Forks the ranks. Returns the rank's number in each child, and ``None`` in the supervisor."""
        for rank in self._ranks:
            if (pid := os.fork()) == 0:
                self._become_rank()
                return rank
            self._running[pid] = rank
        return None

    def supervise(self) -> NoReturn:
        try:
            self._watch()
        except Closed:  # The task process has died, so nothing else will remove the run directory.
            self._directory.remove()
        finally:
            for pid in self._running:
                descendants.kill_group(pid)
            descendants.kill_descendants()
        self._exit(is_clean=not self._running and not self._has_failed_rank)

    def _watch(self) -> None:
        self._agent.send(m.Forked({rank: pid for pid, rank in self._running.items()}))
        # Stay alive after a rank fails, or mpirun and torchrun would kill the other ranks before they have cleaned up.
        while self._running or self._has_failed_rank:
            if self._agent.connection in wait([self._agent.connection, self._signals]):
                self._agent.receive(m.Kill)
                return
            if signal.SIGTERM in os.read(self._signals, 4096) and self._is_elastic:
                self._agent.send(m.Retired())
                return
            for pid, code in descendants.reap():
                if pid in self._running:
                    descendants.kill_group(pid)
                    self._has_failed_rank |= code != 0
                    self._agent.send(m.Exited(self._running.pop(pid), code))

    def _become_rank(self) -> None:
        # Linux may share the cores out by session, and ranks in one session then slow each other's short steps.
        os.setsid()
        descendants.die_with_parent()
        signal.set_wakeup_fd(-1)
        for each in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, *USER_SIGNALS):
            signal.signal(each, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self._agent.close()
        os.close(self._signals)
        os.close(self._wakeup)

    def _exit(self, *, is_clean: bool) -> NoReturn:
        # A non-zero exit code makes torchrun start a new rendezvous. Other launchers get 0, so that they do not react.
        os._exit(int(self._is_elastic and not is_clean))


def main(folder: str, launcher: str, *numbers: str) -> None:
    """Runs the supervisor. It returns only in a forked rank, which then exits as any Python program does."""
    directory, env = RunDirectory(folder), os.environ
    if launcher == "torchrun":
        restart, first, count, world_size = None, int(env["RANK"]), 1, int(env["WORLD_SIZE"])
    elif launcher == "mpirun":
        first, world_size = int(env["OMPI_COMM_WORLD_RANK"]), int(env["OMPI_COMM_WORLD_SIZE"])
        restart, count = int(numbers[0]), 1
    else:
        restart, first, count, world_size = map(int, numbers)
    supervisor = Supervisor(directory, restart, range(first, first + count))
    if (rank := supervisor.fork_ranks()) is None:
        supervisor.supervise()
    entry.run_forked(directory, rank, world_size, supervisor.restart)


if __name__ == "__main__":
    main(*sys.argv[1:])
