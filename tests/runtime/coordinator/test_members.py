"""Who gets a session, and what a broken connection does to the job. The test is the network and the clock."""

import pytest

from flytekitplugins.distributed.diagnosis.faults import Kind
from flytekitplugins.distributed.runtime.coordinator.members import Members
from flytekitplugins.distributed.runtime.plan import Membership
from flytekitplugins.distributed.runtime.protocol import messages as m
from flytekitplugins.distributed.runtime.protocol.session import Liveness
from tests.runtime.coordinator.staging import Stage


class Wire:
    def __init__(self):
        self.silence, self.sent, self.is_aborted = 0.0, [], False

    def send_bytes(self, body):
        self.sent.append(body)

    def abort(self):
        self.is_aborted = True


class Connected(Stage):
    def __init__(self, *, has_heartbeats=True, host_timeout=30, **options):
        super().__init__(host_timeout=host_timeout, **options)
        self.members = Members(self.coordinator, Membership(("h0", "h1", "h2")), Liveness(host_timeout, has_heartbeats))
        self.wires, self.frozen = {}, set()
        for host in self.hosts:
            self.connect(host)

    def connect(self, host, sent=0, received=0):
        self.wires[host] = Wire()
        self.apply(self.members.attach(self.wires[host], m.Attach(host, "first", m.Counts(sent, received), False)))

    def reset(self, host, **options):
        self.apply(self.members.detach(host, self.wires[host], "its connection closed", **options))

    def arrive(self, host, message):
        self.apply(self.members.receive(host, self.wires[host], message))

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            for host in set(self.hosts) - self.frozen:
                self.wires[host].silence = 0
            self.apply(self.members.tick(0.1))
        return self

    def refusal(self, host, token, is_resuming=False):
        return self.members.answer(m.Attach(host, token, m.Counts(), is_resuming))[1]


def test_a_live_member_is_never_displaced_and_a_lost_one_cannot_resume():
    job = Connected()
    assert job.refusal(1, "second") == "another process is its member 1"
    assert "member 3 of a job that has 3" in job.refusal(3, "second")
    job.reset(1)
    assert job.wait(9).refusal(1, "second") and not job.refusal(1, "first", is_resuming=True)
    assert not job.wait(2).refusal(1, "second")
    assert "no longer counts this host" in job.refusal(1, "first", is_resuming=True)


def test_only_what_was_not_received_is_sent_again_and_the_old_connection_is_not_heard():
    job = Connected().start()
    old = job.wires[1]
    for body in (b"a", b"b", b"c"):
        job.members.send(1, body)
    job.arrive(1, m.Heartbeat(1))
    job.connect(1, received=2)
    assert old.is_aborted and job.wires[1].sent == [b"c"]
    job.apply(job.members.receive(1, old, m.Goodbye()) + job.members.detach(1, old, "late"))
    assert not job.wait(60).has_ended


@pytest.mark.parametrize(("host_timeout", "named_after"), [(30, 10), (300, 100)])
def test_a_killed_host_is_the_cause_although_its_peers_fail_and_are_signalled_first(host_timeout, named_after):
    job = Connected(host_timeout=host_timeout, grace_period=1).start()
    job.reset(2)
    job.fail(0, Kind.COLLECTIVE)
    job.signal_host(1)
    assert not job.wait(named_after - 0.5).has_ended
    assert job.wait(1).verdict.text.startswith("rank 2 on h2 was lost with its host: its connection closed")


def test_a_host_that_dies_after_its_stop_signal_was_stopped():
    job = Connected().start()
    job.signal_host(2)
    job.reset(2)
    assert job.wait(11).verdict.cause.kind is Kind.STOPPED


def test_an_exception_that_a_reset_has_held_up_is_still_the_cause():
    job = Connected(grace_period=1).start()
    job.reset(2)
    job.fail(0, Kind.COLLECTIVE)
    job.wait(8).signal_host(1)
    job.connect(2, sent=1)
    assert not job.wait(2).has_ended
    job.arrive(2, m.FromRank(0, 2, m.Failed(job.fault(Kind.RAISED))))
    assert job.wait(0.5).verdict.text.startswith("rank 2 on h2 was RAISED")


def test_the_hang_clock_waits_for_a_host_that_is_away():
    job = Connected(hang_timeout=2).start()
    job.report(2)
    job.reset(2)
    job.wait(9).connect(2)
    assert not job.wait(2).requests_for_stack(0)
    assert job.wait(1).requests_for_stack(0)


def test_the_ranks_do_not_start_with_a_host_that_may_be_dead():
    job = Connected().join(0, 1)
    job.reset(1)
    assert job.join(2).wait(11).restart_count is None
    job.connect(1)
    assert job.join(1).restart_count == 0


@pytest.mark.parametrize("how", ["goodbye", "garbled"])
def test_a_host_that_cannot_come_back_is_not_waited_for(how):
    job = Connected().start()
    job.arrive(1, m.Goodbye()) if how == "goodbye" else job.reset(1, is_final=True)
    assert job.wait(0.3).verdict.cause.host == "h1"


@pytest.mark.parametrize("host_timeout", [3, 30, 600])
def test_a_silent_host_is_lost_after_host_timeout(host_timeout):
    job = Connected(host_timeout=host_timeout).start()
    job.frozen = {1}
    assert not job.wait(host_timeout).has_ended
    assert f"h1 was lost with its host: no heartbeat for {host_timeout} s" in job.wait(2.5).verdict.text


def test_a_process_that_is_a_rank_may_be_silent_but_is_named_before_its_launcher_acts():
    job = Connected(has_heartbeats=False).start()
    job.frozen = {1}
    assert not job.wait(100).has_ended and job.wires[1].sent == []
    job.reset(1)
    job.fail(0, Kind.COLLECTIVE)
    assert job.wait(1.5).verdict.cause.rank == 1
