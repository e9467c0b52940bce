"""What every way of starting ranks offers to the agent, and the simplest of them, which starts nothing."""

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
    """The agent's state that its starter needs, in the task process."""

    job: JobSpec
    member: Member
    directory: RunDirectory
    setup: RankSetup
    #: Shows a line of a launcher's own output.
    show: Callable[[str], None]
    #: Reports that the ranks cannot be started, or that their launcher has ended.
    fail: Callable[[Fault], None]
    #: Whether the current round is still without a supervisor.
    is_waiting: Callable[[], bool]
    tasks: WatchedTasks

    @property
    def env(self) -> Mapping[str, str]:
        return self.setup.env

    def supervisor_arguments(self, order: Start) -> list[str]:
        """The arguments for one supervisor that runs all of this host's ranks."""
        numbers = order.restart, order.first_rank, self.member.ranks, order.world_size
        return [str(self.directory.path), "agent", *map(str, numbers)]


class Starter(ABC):
    """Starts the supervisors of one member, from the task process. The methods are listed in the order of their use."""

    def __init__(self, host: HostContext) -> None:
        self.host = host

    def briefing(self) -> list[bytes]:
        """What the agent sends to each rank that connects. It holds the environment, so it never goes to disk."""
        return [pickle.dumps(self.host.setup), pickle.dumps(self.host.job.work)]

    def invite(self) -> Invitation:
        """Called on host 0 before any host joins. Returns what the other hosts need for :meth:`prepare`."""
        return Invitation()

    async def prepare(self, invitation: Invitation, host_0: str, own: str) -> MpiAccess | None:
        """Called before this host joins, with host 0's address and its own."""
        return None

    @abstractmethod
    async def start(self, order: Start) -> None:
        """Starts one round's supervisors, which then connect to the agent."""

    async def end_round(self, succeeded: bool, ranks_gone: Awaitable[None]) -> None:
        """Called while the agent ends the round's supervisors. ``ranks_gone`` lasts until it has."""
        return

    async def close(self) -> None:
        """Called when the job is over."""
        return


class InPlaceStarter(Starter):
    """Wakes the thread that started the job, in the task process."""

    def __init__(self, host: HostContext, own_rank: "Future[HostContext]") -> None:
        super().__init__(host)
        self._own_rank = own_rank

    def briefing(self) -> list[bytes]:
        """The rank already has its work, which need not be picklable."""
        return []

    async def start(self, order: Start) -> None:
        self._own_rank.set_result(self.host)
