"""The coordinator with no sockets and a clock that the test advances. The test plays the hosts and their ranks."""

from dataclasses import asdict
from pathlib import Path

from flytekitplugins.distributed.config import Distributed
from flytekitplugins.distributed.diagnosis.faults import Fault, Kind
from flytekitplugins.distributed.diagnosis.verdict import Verdict
from flytekitplugins.distributed.launch import wire
from flytekitplugins.distributed.launch.coordinator import Coordinator
from flytekitplugins.distributed.launch.history import History
from flytekitplugins.distributed.launch.job import Job
from flytekitplugins.distributed.launch.link import RETURNED
from flytekitplugins.distributed.launch.plan import Member, Plan
from flytekitplugins.distributed.launch.seating import Peer
from flytekitplugins.distributed.placement import Placement


class _Mailbox:
    def __init__(self):
        self.messages = []

    def send(self, kind, **fields):
        self.send_encoded(wire.encode(kind, **fields))

    def send_encoded(self, frame):
        self.messages.append(wire.decode(frame[4:]))

    def abort(self):
        pass

    close = abort


class Stage:
    """Host ``n`` is called ``hn`` and runs rank ``n``. A rank speaks in the current round unless one is named."""

    def __init__(self, hosts=3, *, fewest=None, **options):
        names = tuple(f"h{index}" for index in range(hosts))
        config = Distributed(nnodes=f"{fewest}:{hosts}" if fewest else hosts, nproc_per_node=1, **options)
        plan = Plan(
            placement=Placement(platform="test", role="host", current_host="h0"),
            members=(Member(0, "h0", 1),),
            expected=names,
            elastic=fewest and (fewest, hosts),
        )
        self.hosts, self.history, self._peers = range(hosts), History(), {}
        self._coordinator = Coordinator(Job(config=config, plan=plan, work=print, key=b"", folder=Path()), self.history)
        self._coordinator._server = _Mailbox()

    def join(self, *hosts):
        for host in hosts:
            self._peers[host] = Peer(_Mailbox(), host, f"h{host}", None, 1, "/", "192.0.2.2", "192.0.2.1", {})
            self._coordinator._join(self._peers[host], 900, None)
        return self

    def start(self):
        return self.join(*self.hosts).ready(*self.hosts)

    def ready(self, *ranks, world=None):
        for rank in ranks:
            self._say(rank, "hello", port=1, world_size=world or len(self.hosts))
        return self

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            self._coordinator._now += 0.1
            if self._coordinator._attempt is None and not self._coordinator._finished:
                self._coordinator._await_members()
            self._coordinator._advance()
        return self

    def lose(self, host):
        self._coordinator._lose(self._peers[host], "its connection closed")

    def signal_host(self, host):
        self._coordinator._handle(self._peers[host], {"type": "host_signalled"})

    def signal_rank(self, rank, restart=None):
        self._say(rank, "signalled", restart)

    def fail(self, rank, kind=Kind.RAISED, restart=None):
        self._say(rank, "fault", restart, fault=asdict(Fault(kind=kind, summary=f"was {kind.name}")))

    def enter_barrier(self, rank, name="met", value=None, *, number=1, root=0, is_broadcast=False, restart=None):
        self._say(rank, "meet", restart, number=number, name=name, value=value, root=root, share=is_broadcast)

    def leave_barrier(self, rank, number=1):
        self._say(rank, "withdraw", number=number, why="raised OSError")

    def returns(self, *ranks):
        for rank in ranks:
            self.enter_barrier(rank, RETURNED)

    def done(self, *ranks, restart=None):
        for rank in ranks:
            self._say(rank, "done", restart, result=None if rank else "the result")

    def retire(self, rank):
        self._say(rank, "retired")

    def report(self, rank):
        self._say(rank, "progress", calls=1, elapsed=None, samples=[[1, {"loss": 0.5}]])

    def print(self, rank, *lines):
        self._say(rank, "printed", lines=lines)

    def set_busy(self, rank, is_busy):
        self._say(rank, "busy", busy=is_busy)

    def count_stop_calls(self, rank, count):
        self._say(rank, "checks", checks=count)

    def send_stack(self, rank, text, handling=None):
        self._say(rank, "stack", stack=text, handling=handling and asdict(handling))

    @property
    def restart_count(self):
        """``None`` until the ranks have been told to start."""
        return max((each["attempt"] for each in self._heard(0, "start")), default=None)

    def was_started(self, host):
        return any(each["attempt"] == self.restart_count for each in self._heard(host, "start"))

    def was_dismissed(self, host):
        return bool(self._heard(host, "dismissed"))

    def assignments(self, rank):
        return len(self._heard(rank, "go"))

    def was_asked_to_stop(self, rank):
        return bool(self._heard(rank, "stop"))

    def stop_calls(self, rank):
        return [each["check"] for each in self._heard(rank, "stop_at")]

    def requests_for_stack(self, rank):
        return len(self._heard(rank, "stacks"))

    def barrier_replies(self, rank):
        replies = [each for each in self._heard(rank, "met") if each.get("but") != rank]
        return [each.get("error") or each.get("values", each.get("value")) for each in replies]

    def reminders(self, host):
        return [each["text"] for each in self._heard(host, "notice")]

    @property
    def has_ended(self):
        return any(self._heard(host, "outcome") for host in self._peers)

    @property
    def verdict(self):
        """``None`` after a success. No host has heard two endings, or another than its peers."""
        heard = [[each["verdict"] for each in self._heard(host, "outcome")] for host in self._peers]
        first, *others = filter(None, heard)
        assert len(first) == 1 and all(each == first for each in others)
        return first[0] and Verdict.from_json(first[0])

    @property
    def results(self):
        [outcome] = self._heard(0, "outcome")
        return dict(outcome["results"])

    def _say(self, rank, kind, restart=None, **fields):
        attempt = self.restart_count if restart is None else restart
        message = wire.decode(wire.encode(kind, rank=rank, attempt=attempt, **fields)[4:])
        self._coordinator._handle(self._peers[rank], message)

    def _heard(self, host, kind):
        messages = self._peers[host].channel.messages if host in self._peers else []
        return [each for each in messages if each["type"] == kind]
