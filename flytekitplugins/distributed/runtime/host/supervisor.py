"""The supervisor: it forks ranks, tells the agent how each one ended, and leaves no process behind.

It is a process of its own so that it can still clean up when the task process has been killed. The fork server forks
one per host; mpirun and torchrun start one per rank.
"""

import os
import select
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..protocol import messages as m
from ..protocol.framing import BlockingChannel, Closed
from ..rank import entry
from ..run_directory import RunDirectory
from . import descendants


def supervise(directory: RunDirectory, attempt: int | None, ranks: Sequence[int], world_size: int) -> bool:
    """Returns whether every rank has exited with 0. With no ``attempt``, torchrun decides when ranks come and go."""
    try:
        agent = BlockingChannel.connect(directory.agent)
        agent.send(m.Supervising(attempt, list(ranks)))
        accepted = agent.receive(m.Accepted).restart
    except Closed:
        return False
    descendants.adopt_orphans()
    signals, wakeup = descendants.watch_signals(signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

    running: dict[int, int] = {}
    codes = []
    try:
        for each in ranks:
            running[_fork_rank(directory, each, world_size, accepted, (agent.connection.fileno(), signals, wakeup))] = (
                each
            )
        agent.send(m.Forked({each: pid for pid, each in running.items()}))
        while running and select.select([agent.connection.fileno(), signals], [], [])[0] == [signals]:
            if signal.SIGTERM in os.read(signals, 4096) and attempt is None:
                agent.send(m.Retired())
                break
            for pid, code in descendants.reap():
                if pid in running:
                    descendants.kill_group(pid)
                    codes.append(code)
                    agent.send(m.Exited(running.pop(pid), code))
    except Closed:
        pass
    finally:
        for pid in running:
            descendants.kill_group(pid)
        descendants.kill_descendants()
    return not running and not any(codes)


def _fork_rank(directory: RunDirectory, number: int, world_size: int, attempt: int, inherited: Sequence[int]) -> int:
    if pid := os.fork():
        with suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        descendants.die_with_parent()
        signal.set_wakeup_fd(-1)
        for each in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
            signal.signal(each, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for descriptor in inherited:
            os.close(descriptor)
        entry.main(directory, number, world_size, attempt)
    except (Closed, ConnectionError, FileNotFoundError):
        os._exit(1)  # The job ended while this rank was starting.
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(folder: str, launcher: str, *numbers: str) -> None:
    directory, env = RunDirectory(Path(folder)), os.environ
    if launcher == "torchrun":
        clean = supervise(directory, None, [int(env["RANK"])], int(env["WORLD_SIZE"]))
        sys.exit(0 if clean else 1)  # A failure makes torchrun look at the membership again.
    elif launcher == "mpirun":
        supervise(directory, int(numbers[0]), [int(env["OMPI_COMM_WORLD_RANK"])], int(env["OMPI_COMM_WORLD_SIZE"]))
    else:
        attempt, first, count, world_size = map(int, numbers)
        supervise(directory, attempt, range(first, first + count), world_size)


if __name__ == "__main__":
    main(*sys.argv[1:])
