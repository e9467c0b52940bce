"""The interface for starting a host's ranks, and the starter for a process that is itself a rank."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from ....concurrency import WatchedTasks
from ....diagnosis.faults import Fault
from ...plan import Member
from ...protocol.messages import Invitation, MpiAccess, Start
from ...run_directory import RunDirectory
from ...spec import JobSpec, RankSetup


@dataclass(frozen=True)
class HostContext:
    """The state and the callbacks that an agent gives to the starter of its ranks."""

    job: JobSpec
    member: Member
    directory: RunDirectory
    setup: RankSetup
    #: Prints a line of output from a launcher such as mpirun.
    show: Callable[[str], None]
    #: Reports that the ranks cannot be started, or that their launcher has ended.
    fail: Callable[[Fault], None]
    #: Returns whether no supervisor has connected to the agent yet in the current round.
    is_waiting: Callable[[], bool]
    tasks: WatchedTasks

    @property
    def env(self) -> Mapping[str, str]:
        return self.setup.env

    def supervisor_arguments(self, order: Start) -> list[str]:
        """Returns the command-line arguments for one supervisor that runs all of this host's ranks."""
        numbers = order.restart, order.first_rank, self.member.ranks, order.world_size
        return [str(self.directory.path), "agent", *map(str, numbers)]


class Starter(ABC):
    """Starts the supervisors that fork one host's ranks. The methods are listed in the order of their use."""

    def __init__(self, host: HostContext) -> None:
        self.host = host

    def briefing(self) -> list[bytes]:
        """Returns the pickled set-up and work for each rank. They hold the environment, so they never go to disk."""
        return [pickle.dumps(self.host.setup), pickle.dumps(self.host.job.work)]

    def invite(self) -> Invitation:
        """Returns what the other hosts need for :meth:`prepare`. It is called on host 0 before any host joins."""
        return Invitation()

    async def prepare(self, invitation: Invitation, host_0: str, own: str) -> MpiAccess | None:
        """Prepares this host before it joins, given host 0's address and its own.

        Returns what mpirun needs, if used.
        """
        return None

    @abstractmethod
    async def start(self, order: Start) -> None:
        """Starts one round's supervisors, which then connect to the agent."""

    async def end_round(self, succeeded: bool, ranks_gone: Awaitable[None]) -> None:
        """Ends any launcher that was started for the round.

        ``ranks_gone`` completes once the supervisors have exited.
        """
        return

    async def close(self) -> None:
        """Releases the starter's processes and sockets when the job is over."""
        return


class InPlaceStarter(Starter):
    """Starts no process. The task process is itself the rank, so this wakes the calling thread to do the work."""

    def __init__(self, host: HostContext, own_rank: "Future[HostContext]") -> None:
        super().__init__(host)
        self._own_rank = own_rank

    def briefing(self) -> list[bytes]:
        """Returns nothing to send, since the rank is this process. Its work therefore need not be picklable."""
        return []

    async def start(self, order: Start) -> None:
        self._own_rank.set_result(self.host)
