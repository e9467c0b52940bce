"""A whole job with no process, socket or clock, from one seed.

The coordinator, both ends of every session and the encoding are the real ones. The network, the agents and the ranks
are models, which act in an order that the seed decides.
"""

import heapq
import itertools
import random
from collections import defaultdict
from dataclasses import dataclass, field

from flytekitplugins.distributed.config import Distributed
from flytekitplugins.distributed.diagnosis.faults import Fault, Kind
from flytekitplugins.distributed.diagnosis.stacks import RETURNED, BarrierName
from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.monitor.timeline import Progress
from flytekitplugins.distributed.runtime.coordinator.logic import Coordinator, Send
from flytekitplugins.distributed.runtime.coordinator.members import Members
from flytekitplugins.distributed.runtime.plan import Membership
from flytekitplugins.distributed.runtime.protocol import messages as m
from flytekitplugins.distributed.runtime.protocol.framing import decode, encode
from flytekitplugins.distributed.runtime.protocol.session import Liveness, Session
from tests.runtime.coordinator.staging import peer

TICK = 0.25
LIVENESS = Liveness(30, has_heartbeats=True)
#: What can happen to one rank, which a restart can mend.
RANK_INCIDENTS = {"raises": Kind.RAISED, "is killed": Kind.KILLED, "hangs": Kind.HUNG}
HOST_INCIDENTS = ("host is killed", "host freezes", "host is signalled", "host never comes")


class End:
    """One end of a TCP connection. What it sends arrives in order and late, or after a break not at all."""

    def __init__(self, job):
        self.job, self.silence, self.is_broken, self._last_arrival = job, 0.0, False, 0.0
        self.other = self.on_message = self.on_break = None

    def send_bytes(self, body):
        self.send_event(lambda: self.other.on_message(body))

    def send_event(self, arrive):
        def deliver():
            if not self.is_broken:
                self.other.silence = 0
                arrive()

        self._last_arrival = max(self._last_arrival, self.job.now + self.job.latency())
        self.job.at(self._last_arrival, deliver)

    def abort(self):
        if not self.is_broken:
            self.is_broken = self.other.is_broken = True
            for end in (self, self.other):
                # An end that does not get the reset finds out when it next writes, at the latest with a heartbeat.
                delay = self.job.random.choice([0.001, 0.001, self.job.random.uniform(0, 2)])
                self.job.after(delay, lambda end=end: end.on_break and end.on_break())


@dataclass
class Rank:
    number: int
    restart: int
    step: int = 0
    is_alive: bool = True
    is_stuck: bool = False
    has_returned: bool = False
    is_stopping: bool = False
    stop_at: int | None = None
    barriers: int = 0


@dataclass
class Host:
    job: "Job"
    index: int
    session: Session = field(default_factory=lambda: Session(LIVENESS))
    ranks: list = field(default_factory=list)
    is_up: bool = False
    has_joined: bool = False
    #: Each ending that it has heard or concluded: a Finished, or why it has lost host 0.
    endings: list = field(default_factory=list)
    ended_at: float | None = None

    def boot(self):
        self.is_up = True
        self.dial()

    def dial(self):
        if not self.is_up or self.ended_at is not None:
            return
        job, ours, theirs = self.job, End(self.job), End(self.job)
        ours.other, theirs.other = theirs, ours
        attach = m.Attach(self.index, f"token {self.index}", self.session.counts, self.has_joined)
        ours.on_message = lambda body: self.hear(ours, decode(body, m.ToAgent))
        ours.on_break = lambda: self.redial(ours)
        ours.send_event(lambda: job.accept(theirs, attach, lambda counts: self.welcomed(ours, counts)))
        job.connections[self.index] = ours

    def redial(self, end):
        if self.is_up and self.job.connections[self.index] is end:
            self.session.detach("reset")
            self.job.after(self.job.random.choice([0, 0, 0, self.job.random.uniform(0, 2)]), self.dial)

    def welcomed(self, end, counts):
        if self.is_up:
            self.session.attach(end, counts)
            if not self.has_joined:
                self.has_joined = True
                self.send(m.Join(peer(self.index, self.job.ranks_per_host), 60))

    def tick(self):
        if self.is_up and self.has_joined and self.ended_at is None and (why := self.session.tick(TICK)):
            self.end(why)

    def end(self, ending):
        self.endings.append(ending)
        self.ended_at = self.job.now
        self.end_ranks()

    def end_ranks(self):
        for rank in self.ranks:
            rank.is_alive = False

    def send(self, message):
        if self.is_up:
            self.session.send(encode(message))

    def say(self, rank, event):
        if rank.is_alive:
            self.send(m.FromRank(rank.restart, rank.number, event))

    def hear(self, end, message):
        if not self.is_up or end is not self.session.connection or not self.session.receive(message):
            return
        match message:
            case m.Start():
                self.end_ranks()
                self.ranks = [Rank(message.first_rank + n, message.restart) for n in range(self.job.ranks_per_host)]
                for rank in self.ranks:
                    self.job.ranks[message.restart][rank.number] = self, rank
                    ready = m.Ready(1, message.world_size)
                    self.job.after(self.job.random.uniform(0, 1), lambda r=rank, e=ready: self.say(r, e))
            case m.ToRanks():
                for rank in self.ranks:
                    if rank.is_alive and message.only in (None, rank.number) and message.but != rank.number:
                        self.obey(rank, message.order)
            case m.Finished():
                self.end(message)

    def obey(self, rank, order):
        match order:
            case m.Assignment():
                assert rank.step == 0
                self.take_step(rank)
            case m.PassedBarrier() if rank.has_returned:
                self.say(rank, m.Done(None if rank.is_stopping else rank.number + 1))
            case m.PassedBarrier():
                assert order.value == rank.barriers  # A doubled message would have let it pass an earlier one twice.
                self.take_step(rank)
            case m.Stop():
                rank.is_stopping = True
                self.say(rank, m.Calls(rank.step))
            case m.StopAt():
                rank.stop_at = order.call
            case m.SendStack():
                self.say(rank, m.Stack("in the user's code" if rank.is_stuck else "in all_reduce"))

    def take_step(self, rank):
        job = self.job
        if not (self.is_up and rank.is_alive):
            return
        if rank.is_stopping and rank.stop_at is None:
            job.after(TICK, lambda: self.take_step(rank))
            return
        rank.step += 1
        self.say(rank, m.Reported(Progress(1, None, [(rank.step, {})])))
        if job.is_blocked(self, rank):
            return
        if rank.step == job.steps or rank.step == rank.stop_at:
            rank.has_returned, rank.barriers = True, rank.barriers + 1
            self.say(rank, m.AtBarrier(rank.barriers, RETURNED, None, 0, False))
        elif job.saves and rank.step % 2 == 0:
            rank.barriers += 1
            self.say(rank, m.AtBarrier(rank.barriers, BarrierName("saved"), rank.barriers, 0, True))
        else:
            job.after(job.random.uniform(0.5, 1), lambda: self.take_step(rank))


@dataclass
class Incident:
    what: str
    host: int
    rank: int
    step: int
    happened_at: float | None = None


class Job(History):
    """``incidents[n]`` happens in round n."""

    def __init__(self, seed):
        super().__init__()
        self.random = chance = random.Random(seed)
        self.now, self._events, self._order = 0.0, [], itertools.count()
        count = chance.choice(
            [chance.randint(1, 4), chance.randint(2, 4), chance.randint(2, 12), chance.randint(2, 64)]
        )
        self.ranks_per_host, self.steps, self.saves = chance.randint(1, 2), chance.randint(2, 6), chance.random() < 0.5
        self.world_size = count * self.ranks_per_host
        #: With gloo a dead rank breaks its peers' collectives, and with NCCL they go on waiting.
        self.peers_fail = chance.random() < 0.5
        self.max_restarts = chance.randint(0, 2)
        self.incidents = self._draw_incidents(count)
        kinds = {incident.what for incident in self.incidents}
        self.config = Distributed(
            nnodes=count,
            nproc_per_node=self.ranks_per_host,
            max_restarts=self.max_restarts,
            join_timeout=60,
            # A frozen host is named as lost only if the hang clock does not run out first.
            hang_timeout=45 if "host freezes" in kinds else 15,
        )
        membership = Membership(tuple(f"h{index}" for index in range(count)))
        self.coordinator = Coordinator(self.config, membership, self, m.Run())
        self.members = Members(self.coordinator, membership, LIVENESS)
        self.hosts = [Host(self, index) for index in range(count)]
        self.connections, self.ranks, self.resets = {}, defaultdict(dict), 0
        #: What the coordinator has told its observer: each failure's rank, and each rank's steps in this round.
        self.blamed, self._steps_heard = [], {}

    def run(self):
        absent = [incident.host for incident in self.incidents if incident.what == "host never comes"]
        for host in self.hosts:
            if host.index not in absent:
                self.at(self.random.uniform(0, 3) if host.index else 0, host.boot)
        for incident in self.incidents:
            if incident.what == "host is signalled" and incident.step == 0:
                self.at(self.random.uniform(3.5, 12), lambda incident=incident: self._strike(incident))
        self.after(TICK, self._tick)
        self.after(self.random.uniform(0, 4), self._reset)
        while self.now < 4 or any(host.is_up and host.ended_at is None for host in self.hosts):
            self.now, _, event = heapq.heappop(self._events)
            assert self.now < 400, "The job never ends."
            event()
        return self

    def at(self, time, event):
        heapq.heappush(self._events, (time, next(self._order), event))

    def after(self, delay, event):
        self.at(self.now + delay, event)

    def latency(self):
        return self.random.uniform(0, 0.4) if self.random.random() < 0.02 else 0.001

    def accept(self, end, attach, on_welcome):
        if not self.hosts[0].is_up:
            return
        counts, refusal = self.members.answer(attach)
        if refusal:
            return

        def on_message(body):
            if self.hosts[0].is_up:
                self._apply(self.members.receive(attach.index, end, decode(body, m.ToCoordinator)))

        end.on_message = on_message
        end.on_break = lambda: self.hosts[0].is_up and self._apply(self.members.detach(attach.index, end, "reset"))
        end.send_event(lambda: on_welcome(counts))
        self._apply(self.members.attach(end, attach))

    def is_blocked(self, host, rank):
        """Whether the rank gets no further, because it meets this round's incident or waits for the rank that does."""
        incident = self.incidents[rank.restart] if rank.restart < len(self.incidents) else None
        if not incident or rank.step != incident.step:
            return False
        if rank.number == incident.rank:
            self._strike(incident, rank)
        return incident.what != "host is signalled"

    def started(self, restart, hosts):
        self._steps_heard = defaultdict(int)

    def progressed(self, rank, progress):
        self._steps_heard[rank] += 1
        assert progress.samples[0][0] == self._steps_heard[rank], "A message was lost or doubled."

    def failed(self, restart, rank, text):
        self.blamed.append(rank)

    def _draw_incidents(self, count):
        incidents = []
        while len(incidents) <= self.max_restarts and self.random.random() < 0.75:
            what = self.random.choice([*RANK_INCIDENTS, *HOST_INCIDENTS])
            rank, step = self.random.randrange(self.world_size), self.random.randint(1, self.steps)
            if what == "host never comes" and (incidents or rank < self.ranks_per_host):
                continue
            if what == "host is signalled" and not incidents and self.random.random() < 0.5:
                step = 0  # At any moment, whatever the ranks are doing.
            incidents.append(Incident(what, rank // self.ranks_per_host, rank, step))
            if what in HOST_INCIDENTS:
                break
        return incidents

    def _strike(self, incident, rank=None):
        host, what = self.hosts[incident.host], incident.what
        if what == "host is signalled" and not host.has_joined:
            self.after(TICK, lambda: self._strike(incident))
            return
        incident.happened_at = self.now
        if what == "host is signalled":
            host.send(m.HostSignalled())
            return
        if what == "hangs":
            rank.is_stuck = True
        elif what in RANK_INCIDENTS:
            host.say(rank, m.Failed(Fault(kind=RANK_INCIDENTS[what], summary=what)))
            rank.is_alive = False
        else:
            host.is_up = False
        if what == "host is killed":
            for index in list(self.connections) if host.index == 0 else [host.index]:
                self.connections[index].abort()
        if what in ("hangs", "host freezes"):
            return
        for other, each in self.ranks[rank.restart].values() if self.peers_fail else ():
            broken = m.Failed(Fault(kind=Kind.COLLECTIVE, summary="lost a peer"))
            self.after(self.random.uniform(0, 1), lambda other=other, each=each, e=broken: self._break(other, each, e))
        if incident is self.incidents[-1] and len(self.incidents) > self.max_restarts and self.random.random() < 0.3:
            # The platform tears the job down because of the failure, before or after the verdict.
            for other in self.hosts:
                self.after(self.random.uniform(3, 6), lambda other=other: other.send(m.HostSignalled()))

    def _break(self, host, rank, failed):
        host.say(rank, failed)
        rank.is_alive = False

    def _reset(self):
        victims = self.hosts if self.random.random() < 0.3 else [self.random.choice(self.hosts)]
        for host in victims:
            # A host that is still away is spared, or its outages could add up until it is rightly lost.
            if host.index in self.connections and (host.session.is_up_to_date or not host.has_joined):
                self.connections[host.index].abort()
                self.resets += 1
        self.after(self.random.uniform(1, 8), self._reset)

    def _tick(self):
        if self.hosts[0].is_up:
            self._apply(self.members.tick(TICK))
        for host in self.hosts:
            host.tick()
        self.after(TICK, self._tick)

    def _apply(self, effects):
        for effect in effects:
            if isinstance(effect, Send):
                body = encode(effect.message)
                for index in effect.to:
                    self.members.send(index, body)
