"""Every message that the processes of a job exchange. docs/architecture.md shows them in order.

A rank never talks to the coordinator directly. Its host's agent wraps what it says in ``FromRank``, and unwraps
``ToRanks`` for it. A ``restart`` field is the number of restarts so far. It shows which messages are stale.
"""

import traceback
from collections.abc import Awaitable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ...checkpoints.locations import Locations
from ...checkpoints.requests import ToService, ToUploader
from ...config import Keep
from ...diagnosis.faults import Fault
from ...diagnosis.stacks import BarrierName
from ...diagnosis.verdict import Verdict
from ...errors import DistributedError
from ...frameworks.collectives import Arrivals, CollectiveRecord
from ...monitor.timeline import Progress

Count = Annotated[int, Meta(ge=0)]
Port = Annotated[int, Meta(ge=0, le=65535)]


class Message(Struct, tag=True):
    """The base of all messages. On the wire, the field ``type`` holds the name of the class."""


# Records inside messages.


class Invitation(Struct, frozen=True):
    """What host 0's starter tells the other hosts' starters before they join."""

    #: The port of torchrun's rendezvous, for elastic membership.
    rendezvous_port: Port = 0
    #: The key with which mpirun logs in to the other hosts.
    ssh_public_key: str = ""


class MpiAccess(Struct, frozen=True):
    """What host 0's mpirun needs to start a supervisor on a host. Host 0 itself needs only the command."""

    command: list[str]
    user: str = ""
    ssh_port: Port = 0
    host_key: str = ""


class Peer(Struct, frozen=True, eq=False, kw_only=True):
    """A member as the coordinator knows it: a host, or a process that an outer launcher has started as a rank.

    Peers compare by identity, because a pod that replaces a lost one has the same index and the same name.
    """

    index: Count
    host: str
    #: Its host's number, if a launcher gave one. Two of torchrun's agents may share a machine and its name.
    node: int | None
    ranks: Count
    #: The folder that its ranks share.
    folder: str
    #: The two ends of its control connection. They are known to work, whereas a pod may not resolve its own name.
    own_address: str
    dialled_address: str
    mpi: MpiAccess | None = None
    #: The ids of the GPUs that its ranks see and can use.
    gpus: tuple[str, ...] = ()


class Run(Struct, frozen=True):
    """What all ranks take from host 0. The other hosts may have drawn another id, or another temporary folder."""

    id: str = ""
    #: ``None`` if the job has no place for checkpoints.
    locations: Locations | None = None
    keep: Keep = Keep()


class MpiHost(Struct, frozen=True):
    """One host on mpirun's command line."""

    address: str
    ranks: Count
    access: MpiAccess


class Counts(Struct, frozen=True):
    """How many messages one end of a session has sent and received so far. Heartbeats are not counted."""

    sent: Count = 0
    received: Count = 0


class Attach(Struct, frozen=True, tag=True):
    """An agent's request to begin its session on a new connection, or to go on with it."""

    index: Count
    #: Random, and the same on all of the agent's connections. It tells the agent from a later one with its index.
    token: str
    counts: Counts
    is_resuming: bool


class Enrol(Struct, frozen=True, tag=True):
    """The request of a host that has been given no index, for one that is free. It then comes back to attach."""


# The handshake, in which the coordinator and an agent each prove that they know the job's key.


class Challenge(Message):
    """From the coordinator, to whoever has connected."""

    protocol: int
    nonce: str


class Answer(Message):
    """The agent's proof and its own challenge. Without ``attach`` it only asks whether the job is running."""

    proof: str
    nonce: str
    attach: Attach | Enrol | None


class Welcome(Message):
    """The coordinator's proof, and its side of the session or the reason why there is none."""

    proof: str
    invitation: Invitation
    counts: Counts
    refusal: str | None
    #: The answer to ``Enrol``.
    index: Count | None = None


# From a rank to the coordinator. The agent says Printed and Retired for the rank, and Failed or Stack if it cannot.


class Ready(Message):
    """The rank has started and has reserved a port. It waits for ``Assignment``."""

    port: Port
    world_size: Count


class Reported(Message):
    """A batch of the rank's calls of ``report()``."""

    progress: Progress


class Printed(Message):
    """The latest few lines of the rank's output."""

    lines: list[str]


class Busy(Message):
    """The rank has begun or ended the saving or loading of a checkpoint, for which the hang clock allows longer."""

    is_busy: bool


class Spent(Message):
    """Rank 0 has been held up by a checkpoint, that of ``step`` if it has saved or found one."""

    activity: Literal["saving", "loading"]
    seconds: float
    step: int | None


class Warned(Message):
    """A warning for host 0's log and the deck."""

    text: str


class DeckTabs(Message):
    """HTML that the rank has made for the task's report, by title."""

    html: dict[str, str]


class AtBarrier(Message):
    """The rank waits for all others. ``root`` gets every rank's value, or in a broadcast all ranks get ``root``'s."""

    #: How many barriers the rank has come to, this one included.
    number: Count
    name: BarrierName
    value: Any
    root: Count
    is_broadcast: bool


class LeftBarrier(Message):
    """The rank has raised an exception instead of coming to the barrier with this number."""

    number: Count
    reason: str


class ServiceRequest(Message):
    """A rank's request to the checkpoint service on host 0. The ``Reply`` has the same id."""

    id: Count
    body: ToService


class Signalled(Message):
    """The rank's process has received SIGTERM."""


class StopCalls(Message):
    """The answer to ``Stop``: how often the rank has called ``should_stop()``."""

    count: Count


class Stack(Message):
    """The answer to ``SendStack``."""

    text: str
    #: The exception whose `except` or `finally` block the rank is in.
    handling: Fault | None = None
    record: CollectiveRecord | None = None


class Pulse(Message):
    """The rank's collectives have moved on since its last ``Pulse`` or ``Standstill``."""

    #: The time of sending, by the clock that stamps the collectives.
    clock: float


class Standstill(Message):
    """The rank has had the same open collectives, or has been at one barrier, for some seconds."""

    record: CollectiveRecord
    #: Whether it is the user's function that waits at the barrier, and not one of its other threads.
    is_at_barrier: bool


class Arrived(Message):
    """The answer to ``SendArrivals``."""

    arrivals: Arrivals


class Done(Message):
    """The rank's work has ended well. It waits for ``Exit``."""

    result: Any


class Failed(Message):
    """The rank has raised an exception, or its process has ended."""

    fault: Fault
    #: Only after a collective's error.
    record: CollectiveRecord | None = None


class Retired(Message):
    """torchrun has ended the rank in order to admit another host."""


RankEvent = (
    Ready
    | Reported
    | Printed
    | Busy
    | Spent
    | Warned
    | DeckTabs
    | AtBarrier
    | LeftBarrier
    | ServiceRequest
    | Signalled
    | StopCalls
    | Stack
    | Pulse
    | Standstill
    | Arrived
    | Done
    | Failed
    | Retired
)


# From the coordinator to a rank. Exit, Abort and PassSignal come from the agent.


class Assignment(Message):
    """All ranks are ready, and this is where each one runs."""

    run: Run
    #: The name, the address and the shared folder of each host.
    hosts: list[tuple[str, str, str]]
    #: For each rank, its host's position in ``hosts`` and its reserved port.
    ranks: list[tuple[Count, Port]]
    #: For each rank, a number that it shares with the ranks that see the same GPUs, and how many GPUs those are. It is
    #: empty if no rank has any.
    gpus: list[tuple[Count, Count]] = []


class PassedBarrier(Message):
    """All ranks have come to the barrier, or with ``error`` one of them never will."""

    value: Any = None
    error: str | None = None


class Reply(Message):
    """The answer to a ``ServiceRequest`` or an ``UploaderRequest``."""

    id: Count
    value: Any = None
    error: str | None = None
    retryable: bool = False

    @classmethod
    async def of(cls, request_id: int, answer: Awaitable[object]) -> "Reply":
        try:
            return cls(request_id, await answer)
        except DistributedError as error:
            return cls(request_id, error=str(error), retryable=error.retryable)
        except Exception:
            return cls(request_id, error=f"A task process failed to answer a request:\n{traceback.format_exc()}")

    def result(self) -> Any:
        """Returns the value, or raises the error."""
        if self.error is not None:
            raise DistributedError(self.error, retryable=self.retryable)
        return self.value


class Stop(Message):
    """A stop signal has come to some host, and the grace period is running."""


class StopAt(Message):
    """``should_stop()`` turns true at this call, on every rank."""

    call: Count


class SendStack(Message):
    """Asks for the rank's Python stack and its record of collectives."""


class SendArrivals(Message):
    """Asks when the rank entered its recent collectives."""


class Abort(Message):
    """The round has failed. The rank exits at once, or says ``CleaningUp``."""


class PassSignal(Message):
    """The task process has had this signal. If it ``stops`` the job, the rank gets it in place of SIGTERM."""

    number: Count
    stops: bool


class Exit(Message):
    """The job has succeeded, so the rank may exit."""


RankOrder = Assignment | PassedBarrier | Reply | Stop | StopAt | SendStack | SendArrivals | Abort | PassSignal | Exit


# From an agent to the coordinator.


class Heartbeat(Message):
    """Shows that the sender's process is running, and confirms what it has received. Both ends send it."""

    received: Count


class Join(Message):
    """The host is ready to start its ranks, or with ``fault`` it cannot."""

    peer: Peer
    #: The seconds that are left of this host's ``join_timeout``.
    time_left: float
    fault: Fault | None = None
    #: For host 0's log and the deck.
    warnings: tuple[str, ...] = ()


class FromRank(Message):
    """What one of the host's ranks has said."""

    restart: Count
    rank: Count
    event: RankEvent


class HostSignalled(Message):
    """The host's task process has received SIGTERM."""


class HostFailed(Message):
    """Something other than a rank has failed on the host, such as its fork server or its mpirun."""

    restart: Count
    fault: Fault


class LinesSent(Message):
    """The host's ranks have gone, and their last lines have been sent."""


class Goodbye(Message):
    """The host is leaving for good, so the coordinator need not wait for it to connect again."""


ToCoordinator = Heartbeat | Join | FromRank | HostSignalled | HostFailed | Reply | LinesSent | Goodbye


# From the coordinator to an agent.


class Waiting(Message):
    """A line for the host's log that names the hosts which have not joined."""

    text: str


class Start(Message):
    """End the ranks that are running, if any, and start new ones. In an elastic job torchrun numbers them instead."""

    restart: Count
    first_rank: Count = 0
    world_size: Count = 0
    #: Only host 0 is told these, since telling every host of every other would take quadratic time.
    mpi_hosts: tuple[MpiHost, ...] = ()


class ToRanks(Message):
    """An order for all of the host's ranks, for ``only`` one, or for all ``but`` one."""

    order: RankOrder
    only: Count | None = None
    but: Count | None = None


class UploaderRequest(Message):
    """The checkpoint service's request to the host's uploader. The ``Reply`` has the same id."""

    id: Count
    body: ToUploader


class Dismissed(Message):
    """The host has had a stop signal, and the elastic job goes on without it. It may exit after ``Drained``."""


class Finished(Message):
    """The job's one verdict, or with none its results by rank."""

    verdict: Verdict | None
    results: dict[int, Any]


class Drained(Message):
    """Follows ``Dismissed``, or a ``Finished`` with a verdict: the job's service needs nothing more of the host."""

    #: Where another attempt would resume.
    resume_hint: str


class Released(Message):
    """Host 0 has done with the job, so the host may exit."""

    #: If false, host 0 does not know whether the result was stored, and the host has to look in the store.
    is_result_stored: bool


ToAgent = Heartbeat | Waiting | Start | ToRanks | UploaderRequest | Dismissed | Finished | Drained | Released


# Within a host, over Unix sockets.


class Fork(Message):
    """From the agent to the fork server: start a supervisor."""

    arguments: list[str]
    #: Starts the same supervisor in a fresh interpreter, for a server that has found itself unsafe to fork.
    command: list[str]
    env: dict[str, str]


class Supervising(Message):
    """A supervisor's first message to the agent. One that torchrun has started does not know the ``restart``."""

    restart: Count | None
    ranks: list[Count]


class Accepted(Message):
    """The agent's answer to ``Supervising``."""

    restart: Count


class Forked(Message):
    """The supervisor has started its ranks. These are their process ids."""

    pids: dict[int, int]


class Exited(Message):
    """One of the supervisor's ranks has ended. A negative code is a signal."""

    rank: Count
    code: int


class Kill(Message):
    """From the agent to a supervisor: end the ranks and all that they have started."""


class RankConnected(Message):
    """A rank's first message to the agent."""

    restart: Count
    rank: Count


class CleaningUp(Message):
    """A rank's answer to ``Abort``, for the agent alone: it has handlers to run before it exits."""


#: A supervisor says Retired for all its ranks at once.
FromSupervisor = Forked | Exited | Retired
