"""Pods find each other, whatever the order in which they and their names come up."""

import contextlib
import json
import struct
from pathlib import Path

import pytest

from tests.rigs.pods import PORT
from tests.rigs.processes import DEADLINE, wait_until

JOBS = Path(__file__).with_name("tasks") / "jobs.py"


# torch's store gives up on its host after 60 s.
@pytest.mark.parametrize("seconds", [1, pytest.param(65, marks=pytest.mark.soak)])
def test_host_0_is_late_and_no_name_resolves_or_matches_its_machine(seconds, cluster, time_limits):
    time_limits(reminder=1)
    job = cluster.job(JOBS, "sum_of_ranks")
    job.start(1, hostname="machine-b", resolvable=False)
    job.pods[1].wait_for(job.pod_names[0])
    with pytest.raises(TimeoutError):
        job.wait(seconds)
    job.start(0, hostname="machine-a", resolvable=False)
    job.pods[0].wait_for(job.pod_names[1])

    for host in job.hosts.values():
        host.publish()

    assert job.wait().outputs == {"o0": 3}
    assert job.exit_codes() == {0: 0, 1: 0}


def assert_names_the_absent_host(job, absent):
    verdict = job.wait()
    assert verdict.phase == "retryable"
    assert job.pod_names[absent] in verdict.message.splitlines()[0]
    assert "join_timeout" in verdict.message
    assert job.survivors() == []


def test_a_host_that_never_comes_is_named_in_a_retryable_error(cluster):
    assert_names_the_absent_host(cluster.job(JOBS, "impatient").start(0), 1)


def test_a_job_that_was_started_as_one_pod_names_the_backend_plugin(cluster):
    verdict = cluster.run(JOBS, "places", form="pod")
    assert (verdict.phase, list(verdict.files)) == ("permanent", ["error.pb"])
    assert "pytorch" in verdict.message and "plugin" in verdict.message


def frame(body):
    return struct.pack(">I", len(body)) + body


NONSENSE = [
    b"GET / HTTP/1.1\r\n\r\n",
    struct.pack(">I", 2**32 - 1),
    frame(b""),
    frame(b"\xff\xfe not JSON"),
    frame(b"[1, 2]"),
    frame(b"[" * 3000),
    frame(json.dumps({"type": "hello", "proof": 7}).encode()),
]


def connect(stranger, host):
    def attempt():
        connection = stranger.socket()
        if connection.connect_ex((host.address, PORT)) == 0:
            connection.settimeout(DEADLINE)
            return connection
        return connection.close()

    return wait_until(attempt, "the control port")


def read_until_dropped(connection):
    with connection, contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def test_strangers_on_the_control_port_are_dropped_and_a_job_in_the_master_and_worker_form_goes_on(
    cluster, tmp_path, time_limits
):
    time_limits(handshake=5)
    gate = tmp_path / "gate"
    job = cluster.job(JOBS, "places_after", {"gate": str(gate)}, form="master").start(0)
    stranger = cluster.network.add("stranger")

    def talk_nonsense():
        for nonsense in NONSENSE:
            connection = connect(stranger, job.hosts[0])
            connection.sendall(nonsense)
            read_until_dropped(connection)

    silent, stalled = connect(stranger, job.hosts[0]), connect(stranger, job.hosts[0])
    stalled.sendall(frame(b"{}")[:-1])
    talk_nonsense()
    # A pod of another job, to which a stale DNS record gives this job's host 0 as its own.
    other = cluster.job(JOBS, "impatient")
    cluster.network.resolve(other.pod_names[0], job.hosts[0].address)
    assert_names_the_absent_host(other.start(1), 0)
    assert "does not belong to this job" in other.pods[1].output

    job.start(1).pods[1].wait_for("at the gate")
    talk_nonsense()
    read_until_dropped(silent)
    read_until_dropped(stalled)
    assert not job.ended
    gate.touch()

    # That form's WORLD_SIZE counts pods, and the ranks' own must not.
    assert job.wait().outputs == {"o0": [f"{rank}/4 on {job.pod_names[rank // 2]}" for rank in range(4)]}
    assert job.exit_codes() == {0: 0, 1: 0}
    assert job.writes() == 1
