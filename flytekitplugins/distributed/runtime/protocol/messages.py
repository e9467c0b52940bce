"""Defines every message that the processes of a job exchange. docs/internals/messages.md shows their order.

A rank never talks to the coordinator directly. Its host's agent wraps the rank's messages in ``FromRank``, and unwraps
``ToRanks`` for it. A ``restart`` field holds the number of restarts so far, by which stale messages are dropped.
"""

import traceback
from collections.abc import Awaitable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ...checkpoints.locations import Locations
from ...checkpoints.requests import ToDownloader, ToService, ToUploader
from ...config import Keep
from ...diagnosis.faults import Fault
from ...diagnosis.stacks import BarrierName
from ...diagnosis.verdict import Verdict
from ...errors import DamagedCheckpoint, DistributedError
from ...frameworks.collectives import Arrivals, CollectiveRecord
from ...monitor.timeline import Progress

Count = Annotated[int, Meta(ge=0)]
Port = Annotated[int, Meta(ge=0, le=65535)]

#: The number of the poll that ``Stop`` opens. Those of ``SaveDue`` count from 1.
STOP_POLL = 0


class Message(Struct, tag=True):
    """The base of all messages. On the wire, the field ``type`` holds the name of the class."""


# These records are fields of messages, and are not sent by themselves.


class Invitation(Struct, frozen=True):
    """What the other hosts need from host 0 to prepare for torchrun or mpirun. They get it in the handshake."""

    #: The port of torchrun's rendezvous, for elastic membership.
    rendezvous_port: Port = 0
    #: The public ssh key with which host 0's mpirun logs in to the other hosts.
    ssh_public_key: str = ""


class MpiAccess(Struct, frozen=True):
    """What host 0's mpirun needs to start a supervisor on a host. Host 0 itself needs only the command."""

    command: list[str]
    user: str = ""
    ssh_port: Port = 0
    host_key: str = ""


class Peer(Struct, frozen=True, eq=False, kw_only=True):
    """The coordinator's record of a member: a host, or one rank that an outer launcher has started.

    Peers compare by identity, because a pod that replaces a lost one has the same index and the same name.
    """

    index: Count
    host: str
    #: The node rank, if a launcher has assigned one. Two torchrun agents may share a machine, and so a host name.
    node: int | None
    ranks: Count
    #: The local folder that this host's ranks share.
    folder: str
    #: This host's address on its connection to host 0. It is known to work, whereas a pod may not resolve its name.
    own_address: str
    #: The address at which this host has reached host 0.
    dialled_address: str
    mpi: MpiAccess | None = None
    #: The ids of the GPUs that this host's ranks can use.
    gpus: tuple[str, ...] = ()


class Run(Struct, frozen=True):
    """The run id and checkpoint settings that all ranks take from host 0, since other hosts may have chosen others."""

    id: str = ""
    #: Where checkpoints are saved and loaded, or ``None`` if the job has no checkpoint storage.
    locations: Locations | None = None
    keep: Keep = Keep()
    #: The number of Flyte's attempt, from 0.
    attempt: Count = 0
    #: The number of hosts to which an elastic job can grow.
    most_hosts: Count = 0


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
    """An agent's request, on a new connection, to begin or resume its session with the coordinator."""

    index: Count
    #: A random value that the agent reuses when it reconnects. It distinguishes the agent from a replacement host.
    token: str
    counts: Counts
    is_resuming: bool


class Enrol(Struct, frozen=True, tag=True):
    """Asks the coordinator for a free host index. The host then connects again to join with that index."""


# The handshake, in which the coordinator and an agent each prove that they know the job's key.


class Challenge(Message):
    """Opens the handshake: the coordinator sends a nonce to whoever has connected."""

    protocol: int
    nonce: str


class Answer(Message):
    """The agent's proof that it knows the key, and a nonce for the coordinator to sign.

    Without ``attach``, the agent only wants to know whether the job is still running.
    """

    proof: str
    nonce: str
    attach: Attach | Enrol | None


class Welcome(Message):
    """Ends the handshake with the coordinator's proof that it knows the key, and admits or refuses the agent."""

    proof: str
    invitation: Invitation
    counts: Counts
    refusal: str | None
    #: The host index that the coordinator offers in reply to ``Enrol``.
    index: Count | None = None


# Messages from a rank to the coordinator. The agent sends Printed and Retired on the rank's behalf, and also Failed or
# Stack if the rank cannot.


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
    """The rank has begun or finished saving or loading a checkpoint, during which the hang timeout is longer."""

    is_busy: bool
    #: Whether the rank writes a checkpoint's files meanwhile, as opposed to waiting for the store.
    is_writing: bool = False


class Spent(Message):
    """How long rank 0 was blocked by saving or loading a checkpoint. ``step`` is the checkpoint's, if there was one."""

    activity: Literal["saving", "loading"]
    seconds: float
    step: int | None


class Warned(Message):
    """A rank's warning, to be shown in host 0's log and in the Flyte deck."""

    text: str


class DeckTabs(Message):
    """The HTML tabs that the rank has made for the Flyte deck, by title."""

    html: dict[str, str]


class AtBarrier(Message):
    """The rank waits at a barrier. ``root`` gathers every rank's value, or in a broadcast all get ``root``'s value."""

    #: How many barriers the rank has reached, including this one.
    number: Count
    name: BarrierName
    value: Any
    root: Count
    is_broadcast: bool


class LeftBarrier(Message):
    """The rank has raised an exception, and so will never reach the barrier with this number."""

    number: Count
    reason: str


class ServiceRequest(Message):
    """A rank's request to the checkpoint service on host 0. The ``Reply`` has the same id."""

    id: Count
    body: ToService


class DownloaderRequest(Message):
    """A rank's request to its own host's downloader. The agent answers it with a ``Reply``, and does not pass it on."""

    id: Count
    body: ToDownloader


class Signalled(Message):
    """The rank's process has received SIGTERM."""


class Calls(Message):
    """A rank's answer to ``Stop`` or ``SaveDue``: how many times it has asked whether to stop or to save."""

    count: Count
    poll: Count = STOP_POLL


class NotStarted(Message):
    """Some seconds after ``Stop``, the rank has still not entered the user's function, so there is nothing to save."""


class Stack(Message):
    """A rank's Python stack and recent collectives, in answer to ``SendStack``."""

    text: str
    #: The exception whose `except` or `finally` block the rank is in.
    handling: Fault | None = None
    record: CollectiveRecord | None = None


class Pulse(Message):
    """The rank has begun or finished a collective since its last report, so it is not stuck."""

    #: The rank's wall-clock time when it sent this message, from which its host's clock offset is estimated.
    clock: float


class Standstill(Message):
    """The rank has had the same unfinished collectives, or has waited at one barrier, for some seconds."""

    record: CollectiveRecord
    #: Whether the thread that runs the user's function waits at a barrier. Other threads do not count.
    is_at_barrier: bool


class Arrived(Message):
    """The times at which the rank entered its recent collectives, in answer to ``SendArrivals``."""

    arrivals: Arrivals


class Done(Message):
    """The rank has finished its work successfully, and waits for ``Exit``."""

    result: Any


class Failed(Message):
    """The rank has raised an exception, or its process has ended."""

    fault: Fault
    #: The rank's recent collectives. They are sent only if a collective raised the error.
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
    | Calls
    | NotStarted
    | Stack
    | Pulse
    | Standstill
    | Arrived
    | Done
    | Failed
    | Retired
)


# Messages from the coordinator to a rank. Exit, Abort and PassSignal come from the agent instead.


class Assignment(Message):
    """Tells the ranks, once all of them are ready, each rank's host, port and GPUs."""

    run: Run
    #: The name, the address and the shared folder of each host.
    hosts: list[tuple[str, str, str]]
    #: For each rank, its host's position in ``hosts`` and its reserved port.
    ranks: list[tuple[Count, Port]]
    #: For each rank, an id that is equal for ranks that see the same GPUs, and the number of those GPUs. The list is
    #: empty if no rank has a GPU.
    gpus: list[tuple[Count, Count]] = []


class PassedBarrier(Message):
    """Releases a rank from a barrier: all ranks have reached it or, if ``error`` is set, one of them never will."""

    value: Any = None
    error: str | None = None


class Reply(Message):
    """The answer to a ``ServiceRequest``, a ``DownloaderRequest`` or an ``UploaderRequest``."""

    id: Count
    value: Any = None
    error: str | None = None
    retryable: bool = False
    #: The checkpoint's URI and the file's name, if the error is that a stored file is corrupt.
    damage: tuple[str, str] | None = None

    @classmethod
    async def of(cls, request_id: int, answer: Awaitable[object]) -> "Reply":
        try:
            return cls(request_id, await answer)
        except DamagedCheckpoint as error:
            return cls(request_id, error=str(error), damage=(error.uri, error.file))
        except DistributedError as error:
            return cls(request_id, error=str(error), retryable=error.retryable)
        except Exception:
            return cls(request_id, error=f"A task process failed to answer a request:\n{traceback.format_exc()}")

    def result(self) -> Any:
        """Returns the reply's value, or raises its error as a ``DistributedError``."""
        if self.damage:
            raise DamagedCheckpoint(str(self.error), *self.damage)
        if self.error is not None:
            raise DistributedError(self.error, retryable=self.retryable)
        return self.value


class Stop(Message):
    """Tells the ranks that a host has received a stop signal, and that the grace period has begun."""


class StopAt(Message):
    """Tells all ranks from which call on ``should_stop()`` returns true, so that they stop at the same step."""

    call: Count


class SaveDue(Message):
    """Tells the ranks that a save is due, unless they have saved since rank 0 asked in this ``turn``."""

    poll: Count
    turn: Count


class SaveAt(Message):
    """Tells all ranks at which call the last ``SaveDue`` takes effect, or with ``None`` that it is withdrawn."""

    call: Count | None


class SendStack(Message):
    """Asks for the rank's Python stack and its record of collectives."""


class SendArrivals(Message):
    """Asks when the rank entered its recent collectives."""


class Abort(Message):
    """Tells a rank that the job has failed or will restart. The rank exits at once, or answers ``CleaningUp``."""


class PassSignal(Message):
    """Forwards a signal from the task process to a rank. If ``stops`` is true, the signal stands in for SIGTERM."""

    number: Count
    stops: bool


class Exit(Message):
    """The job has succeeded, so the rank may exit."""


RankOrder = (
    Assignment
    | PassedBarrier
    | Reply
    | Stop
    | StopAt
    | SaveDue
    | SaveAt
    | SendStack
    | SendArrivals
    | Abort
    | PassSignal
    | Exit
)


# Messages from an agent to the coordinator.


class Heartbeat(Message):
    """Shows that the sender is alive, and acknowledges received messages. Agents and the coordinator both send it."""

    received: Count


class Join(Message):
    """The host is ready to start its ranks or, if ``fault`` is set, is unable to."""

    peer: Peer
    #: The seconds that are left of this host's ``join_timeout``.
    time_left: float
    fault: Fault | None = None
    #: The host's warnings, to be shown in host 0's log and in the Flyte deck.
    warnings: tuple[str, ...] = ()


class FromRank(Message):
    """Wraps a rank's message, which the agent relays to the coordinator."""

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
    """The host's ranks have exited, and their last lines of output have been sent."""


class Goodbye(Message):
    """The host is leaving for good, so the coordinator need not wait for it to reconnect."""


ToCoordinator = Heartbeat | Join | FromRank | HostSignalled | HostFailed | Reply | LinesSent | Goodbye


# Messages from the coordinator to an agent.


class Waiting(Message):
    """A line for the host's log that names the hosts which have not joined."""

    text: str


class Start(Message):
    """Tells an agent to end any running ranks and start new ones. In an elastic job, torchrun assigns the ranks."""

    restart: Count
    first_rank: Count = 0
    world_size: Count = 0
    #: The hosts for mpirun. Only host 0 gets the list, since sending it to every host would take quadratic time.
    mpi_hosts: tuple[MpiHost, ...] = ()


class ToRanks(Message):
    """Wraps a message for all of a host's ranks, for the one rank in ``only``, or for all but the rank in ``but``."""

    order: RankOrder
    only: Count | None = None
    but: Count | None = None


class UploaderRequest(Message):
    """The checkpoint service's request to the host's uploader. The ``Reply`` has the same id."""

    id: Count
    body: ToUploader


class Dismissed(Message):
    """Removes a host that got a stop signal from an elastic job, which continues. It may exit after ``Drained``."""


class Finished(Message):
    """Announces the job's end, with the root cause in ``verdict`` after a failure or else the results by rank."""

    verdict: Verdict | None
    results: dict[int, Any]


class Drained(Message):
    """Tells a dismissed host, or the hosts of a failed job, that no checkpoint upload needs them any more."""

    #: A sentence that says from which checkpoint a retry would resume.
    resume_hint: str


class Released(Message):
    """Tells a host that host 0 has finished with the job, so that it may exit."""

    #: If false, host 0 does not know whether the result was stored, and the host has to look in the store.
    is_result_stored: bool


ToAgent = Heartbeat | Waiting | Start | ToRanks | UploaderRequest | Dismissed | Finished | Drained | Released


# Messages between the processes of one host, over Unix sockets.


class Fork(Message):
    """The agent's request that the fork server start a supervisor."""

    arguments: list[str]
    #: The command that starts the supervisor in a fresh interpreter, in case the fork server is not safe to fork.
    command: list[str]
    env: dict[str, str]


class Supervising(Message):
    """A supervisor's first message to the agent. ``restart`` is ``None`` if torchrun started the supervisor."""

    restart: Count | None
    ranks: list[Count]


class Accepted(Message):
    """The agent's answer to a new supervisor, with the current number of restarts."""

    restart: Count


class Forked(Message):
    """The supervisor has forked its ranks. ``pids`` maps each rank to its process id."""

    pids: dict[int, int]


class Exited(Message):
    """One of the supervisor's ranks has exited. A negative code means that a signal killed it."""

    rank: Count
    code: int


class Kill(Message):
    """Tells a supervisor to kill its ranks and all their descendants."""


class RankConnected(Message):
    """A rank's first message to the agent."""

    restart: Count
    rank: Count


class CleaningUp(Message):
    """A rank's answer to ``Abort``, which asks the agent for time to run exit or signal handlers."""


#: The messages that a supervisor sends to the agent. One ``Retired`` covers all of the supervisor's ranks.
FromSupervisor = Forked | Exited | Retired
