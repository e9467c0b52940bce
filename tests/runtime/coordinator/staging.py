"""The coordinator with no sockets and a clock that the test advances. The test plays the hosts and their ranks."""

from flytekitplugins.distributed.config import Distributed
from flytekitplugins.distributed.diagnosis.faults import Fault, Kind
from flytekitplugins.distributed.diagnosis.stacks import RETURNED, BarrierName
from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.monitor.timeline import Progress
from flytekitplugins.distributed.runtime.coordinator.logic import Coordinator, Send
from flytekitplugins.distributed.runtime.plan import Membership
from flytekitplugins.distributed.runtime.protocol import messages as m


def peer(index, ranks=1, gpus=0):
    addresses = {"own_address": "192.0.2.2", "dialled_address": "192.0.2.1"}
    return m.Peer(index=index, host=f"h{index}", node=None, ranks=ranks, folder="/", gpus=("a",) * gpus, **addresses)


class Stage:
    """Host ``n`` is called ``hn`` and runs rank ``n``. A rank speaks in the current round unless one is named."""

    def __init__(self, hosts=3, *, fewest=None, asks_to_start=False, has_equal_hosts=False, **options):
        config = Distributed(nnodes=f"{fewest}:{hosts}" if fewest else hosts, **{"nproc_per_node": 1, **options})
        self.hosts, self.history = range(hosts), History()
        membership = Membership(tuple(f"h{index}" for index in self.hosts), fewest)
        self.coordinator = Coordinator(
            config, membership, self.history, m.Run(), asks_to_start=asks_to_start, has_equal_hosts=has_equal_hosts
        )
        self._inboxes = {host: [] for host in self.hosts}
        #: The effects other than messages.
        self.effects = []

    def apply(self, effects):
        for effect in effects:
            if isinstance(effect, Send):
                for host in effect.to:
                    self._inboxes[host].append(effect.message)
            else:
                self.effects.append(effect)
        return self

    def join(self, *hosts, **size):
        for host in hosts:
            self.apply(self.coordinator.receive(host, m.Join(peer(host, **size), 900)))
        return self

    def start(self):
        return self.join(*self.hosts).ready(*self.hosts)

    def ready(self, *ranks, world=None):
        for rank in ranks:
            self.say(rank, m.Ready(1, world or len(self.hosts)))
        return self

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            self.apply(self.coordinator.tick(0.1))
        return self

    def lose(self, host):
        self.apply(self.coordinator.lose(host, "its connection closed"))

    def signal_host(self, host):
        self.apply(self.coordinator.receive(host, m.HostSignalled()))

    def say(self, rank, event, restart=None):
        message = m.FromRank(self.restart_count if restart is None else restart, rank, event)
        self.apply(self.coordinator.receive(rank, message))

    def signal_rank(self, rank, restart=None):
        self.say(rank, m.Signalled(), restart)

    def fail(self, rank, kind=Kind.RAISED, restart=None):
        self.say(rank, m.Failed(self.fault(kind)), restart)

    def fault(self, kind):
        return Fault(kind=kind, summary=f"was {kind.name}")

    def enter_barrier(self, rank, name="met", value=None, *, number=1, root=0, is_broadcast=False):
        name = BarrierName(name) if isinstance(name, str) else name
        self.say(rank, m.AtBarrier(number, name, value, root, is_broadcast))

    def leave_barrier(self, rank, number=1):
        self.say(rank, m.LeftBarrier(number, "raised OSError"))

    def returns(self, *ranks):
        for rank in ranks:
            self.enter_barrier(rank, RETURNED)

    def done(self, *ranks, restart=None):
        for rank in ranks:
            self.say(rank, m.Done(None if rank else "the result"), restart)

    def retire(self, rank):
        self.say(rank, m.Retired())

    def report(self, rank, step_seconds=None):
        self.say(rank, m.Reported(Progress(1, step_seconds, [(1, {"loss": 0.5})])))

    def print(self, rank, *lines):
        self.say(rank, m.Printed(list(lines)))

    def set_busy(self, rank, is_busy, is_writing=False):
        self.say(rank, m.Busy(is_busy, is_writing))

    def count_stop_calls(self, rank, count):
        self.say(rank, m.Calls(count))

    def send_stack(self, rank, text, handling=None):
        self.say(rank, m.Stack(text, handling))

    def stand_still(self, rank, record, *, is_at_barrier=False):
        self.say(rank, m.Standstill(record, is_at_barrier))

    def pulse(self, rank):
        self.say(rank, m.Pulse(0))

    @property
    def restart_count(self):
        """``None`` until the ranks have been told to start."""
        return max((each.restart for each in self._heard(0, m.Start)), default=None)

    def was_started(self, host):
        return any(each.restart == self.restart_count for each in self._heard(host, m.Start))

    def was_dismissed(self, host):
        return bool(self._heard(host, m.Dismissed))

    def was_let_go(self, host):
        return bool(self._heard(host, m.Drained))

    def orders(self, rank, kind):
        meant = [each for each in self._heard(rank, m.ToRanks) if each.only in (None, rank) and each.but != rank]
        return [each.order for each in meant if isinstance(each.order, kind)]

    def assignments(self, rank):
        return len(self.orders(rank, m.Assignment))

    def was_asked_to_stop(self, rank):
        return bool(self.orders(rank, m.Stop))

    def stop_calls(self, rank):
        return [each.call for each in self.orders(rank, m.StopAt)]

    def requests_for_stack(self, rank):
        return len(self.orders(rank, m.SendStack))

    def barrier_replies(self, rank):
        return [each.error or each.value for each in self.orders(rank, m.PassedBarrier)]

    def reminders(self, host):
        return [each.text for each in self._heard(host, m.Waiting)]

    def has_heard_the_end(self, host):
        return bool(self._heard(host, m.Finished))

    @property
    def has_ended(self):
        return any(map(self.has_heard_the_end, self.hosts))

    @property
    def verdict(self):
        """``None`` after a success. No host has heard two endings, or another than its peers."""
        first, *others = filter(None, ([each.verdict for each in self._heard(h, m.Finished)] for h in self.hosts))
        assert len(first) == 1 and all(each == first for each in others)
        return first[0]

    @property
    def results(self):
        [finished] = self._heard(0, m.Finished)
        return finished.results

    def _heard(self, host, kind):
        return [each for each in self._inboxes[host] if isinstance(each, kind)]
