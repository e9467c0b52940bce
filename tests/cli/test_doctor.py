import re
import socket
import threading
from dataclasses import replace

import pytest

from flytekitplugins.distributed.cli import checks
from flytekitplugins.distributed.clusters import local
from tests.rigs.commands import run, without_torch
from tests.rigs.components import require_module
from tests.rigs.mpirun import mpirun

pytestmark = pytest.mark.usefixtures("short_exits")

DOCTOR = ["flyte-distributed", "doctor", "--timeout"]
PATIENT = [*DOCTOR, "150"]


def pod(index, **more):
    return {"PET_NNODES": "2:2", "PET_RDZV_ENDPOINT": "j-worker-0:23456", "_F_WN": f"j-worker-{index}", **more}


def report(output):
    """By check, the last status and text."""
    return {check: (status, text) for status, check, text in re.findall(r": (ok|warn|skip|FAIL) +(\S+) +(.*)", output)}


def statuses(output):
    return {check: status for check, (status, _) in report(output).items()}


ALL_OK = dict.fromkeys(["detection", "interface", "join", "ports", "all-reduce", "names"], "ok")


@pytest.fixture
def hosts(network):
    require_module("torch")
    return [network.add(f"j-worker-{index}") for index in range(2)]


@pytest.fixture
def no_torch(tmp_path):
    return without_torch(tmp_path)


@pytest.mark.slow
def test_two_healthy_hosts(hosts):
    for job in [host.start(PATIENT, env=pod(index)) for index, host in enumerate(hosts)]:
        assert job.wait() == 0
        assert statuses(job.output) == ALL_OK
        assert report(job.output)["all-reduce"][1] == "2 rank(s) over gloo"


@pytest.mark.slow
def test_one_machine_without_a_cluster(hosts):
    assert statuses(hosts[0].run(PATIENT)) == ALL_OK


@pytest.mark.slow
def test_under_mpirun_a_wrong_interface_on_one_host_fails_both(hosts):
    wrong_on_one = ["sh", "-c", '[ $OMPI_COMM_WORLD_RANK = 0 ] || export GLOO_SOCKET_IFNAME=ib0; exec "$@"', "sh"]
    job = hosts[0].start([*mpirun((hosts[0], 1), (hosts[1], 1)), *wrong_on_one, *PATIENT])
    assert job.wait() != 0
    assert "j-worker-1 rank 1: FAIL interface  GLOO_SOCKET_IFNAME=ib0 selects no interface" in job.output
    assert re.search(r"FAIL all-reduce rank 1 on j-worker-1 .*ib0", job.output)


@pytest.mark.slow
def test_a_firewall_that_admits_only_the_master_port(hosts, no_torch):
    rules = (
        "ip rule add priority 1 ipproto tcp sport 23456 lookup main;"
        f"ip rule add priority 2 to {hosts[1].address} ipproto tcp prohibit"
    )
    hosts[0].run(["sh", "-ec", rules])
    for job in [host.start(PATIENT, env=pod(index, **no_torch)) for index, host in enumerate(hosts)]:
        assert job.wait() == 1
        assert report(job.output)["all-reduce"] == ("skip", "it needs the ports")
        assert statuses(job.output) == {**ALL_OK, "ports": "FAIL", "all-reduce": "skip"}
        assert re.search("j-worker-0 to j-worker-1 at .*Open all TCP ports", report(job.output)["ports"][1])


def test_hosts_that_cannot_meet_each_say_why(hosts, no_torch):
    hosts[0].unpublish()
    jobs = [host.start([*DOCTOR, "2"], env=pod(index, **no_torch)) for index, host in enumerate(hosts)]
    assert [job.wait() for job in jobs] == [1, 1]
    first, second = (report(job.output) for job in jobs)
    assert first["join"][0] == "FAIL"
    assert re.match(r"j-worker-1 did not join\. Start doctor on every host.*port 23456", first["join"][1])
    assert second["names"] == ("FAIL", "j-worker-0 does not resolve here. Fix DNS, or set MASTER_ADDR to its address.")


def test_a_port_that_is_taken(hosts, no_torch):
    with hosts[0].listen(23456):
        job = hosts[0].start(PATIENT, env=pod(0, **no_torch))
        assert job.wait() == 1
    assert "Cannot listen on port 23456" in report(job.output)["join"][1]


def test_a_launcher_that_is_not_understood_is_a_warning(no_torch):
    output = run(*PATIENT, env={**no_torch, "PMIX_RANK": "1"})
    assert re.search(r"warn detection .*PMIX_RANK=1", output)


def test_an_environment_that_cannot_be_read(hosts):
    job = hosts[0].start(PATIENT, env=pod(2))
    assert job.wait() == 1
    assert statuses(job.output) == {"detection": "FAIL"}


@pytest.mark.parametrize(
    ("variable", "value", "status"),
    [
        ("GLOO", "eth0,ib0", "ok"),
        ("GLOO", "eth", "FAIL"),
        ("GLOO", "^docker0", "FAIL"),
        ("GLOO", "lo", "FAIL"),
        ("NCCL", "eth", "ok"),
        ("NCCL", "=eth", "FAIL"),
        ("NCCL", "^docker0,lo", "ok"),
        ("NCCL", "^eth,ib", "FAIL"),
    ],
)
def test_each_librarys_interface_syntax(variable, value, status):
    env = {f"{variable}_SOCKET_IFNAME": value}
    [finding] = checks.interfaces(replace(local(), nnodes=2), env, ["lo", "eth0", "ib0"])
    assert finding.status == status


def test_a_resolver_that_never_answers_is_not_waited_for(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: release.wait())
    monkeypatch.setattr(checks, "_LOOKUP_SECONDS", 0.1)
    [finding] = checks.names(replace(local(), nnodes=2, rank=1, master_addr="first"))
    release.set()
    assert finding.status == "FAIL"
