"""PBS, LSF and SkyPilot: every copy of a launch, node files as users save them, and launches that cannot be one job."""

import contextlib
import socket
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed.clusters import detect, without_launcher
from flytekitplugins.distributed.errors import ClusterError
from tests.clusters.test_detection import parse

quick = settings(derandomize=True, max_examples=60, deadline=None)
host_lists = st.lists(st.text("an01-", min_size=1, max_size=6).map("n{}".format), min_size=2, max_size=4, unique=True)


@pytest.fixture(scope="module")
def node_file(tmp_path_factory):
    return tmp_path_factory.mktemp("pbs") / "nodes"


def detect_on(machine, line):
    with mock.patch.object(socket, "gethostname", return_value=machine):
        return detect(parse(line))


def launches(path, hosts, per_host, node, local):
    """What each launcher tells one copy, when it starts ``per_host`` copies on each of ``hosts``."""
    rank = node * per_host + local
    pbs = f"PBS_JOBID=7.pbs PBS_NODEFILE={path}"
    pals = f"{pbs} PBS_NODENUM=0 PBS_TASKNUM=1 PALS_RANKID={rank} PALS_NODEID={node}"
    slots = " ".join(f"{host} {per_host}" for host in hosts)
    jsrun = f"LSB_JOBID=7 JSM_NAMESPACE_RANK={rank} JSM_NAMESPACE_SIZE={len(hosts) * per_host}"
    return {
        "PALS": f"{pals} PALS_LOCAL_RANKID={local} PALS_LOCAL_SIZE={per_host}",
        "PALS with no local size": pals,
        "pbsdsh": f"{pbs} PBS_NODENUM={node} PBS_VNODENUM={rank} PBS_TASKNUM={rank + 2}",
        "blaunch": f"LSB_JOBID=7 'LSB_MCPU_HOSTS={slots}' LSF_PM_TASKID={rank + 1}",
        "blaunch with a file": f"LSB_JOBID=7 LSB_DJOB_HOSTFILE={path} LSF_PM_TASKID={rank + 1}",
        "jsrun": f"{jsrun} 'LSB_MCPU_HOSTS=batch2 1 {slots}' JSM_NAMESPACE_LOCAL_SIZE={per_host}",
        "jsrun with no launch node": f"{jsrun} 'LSB_MCPU_HOSTS={slots}'",
    }


@quick
@given(host_lists, st.integers(1, 3), st.sampled_from(["", "\ufeff"]), st.sampled_from(["\n", "\r\n", " \n\n", "#a\n"]))
def test_all_copies_agree_on_one_job_however_the_node_file_was_saved(node_file, hosts, per_host, mark, line_end):
    node_file.write_bytes((mark + "".join((host + line_end) * per_host for host in hosts)).encode())
    world, role = len(hosts) * per_host, "host" if per_host == 1 else "rank"
    ports = {}
    for rank in range(world):
        node, local = divmod(rank, per_host)
        for name, line in launches(node_file, hosts, per_host, node, local).items():
            found = detect_on(f"{hosts[node]}.example", line)
            assert (found.role, found.rank, found.world_size) == (role, rank, world), name
            assert (found.current_host, found.master_addr) == (hosts[node], hosts[0]), name
            assert ports.setdefault(name, found.master_port) == found.master_port


@quick
@given(st.binary(max_size=20) | st.text("ab 12\n\0-", max_size=12).map(str.encode), st.integers(0, 3))
def test_any_list_of_hosts_is_refused_or_gives_a_consistent_place(node_file, content, index):
    node_file.write_bytes(content)
    listed = content.decode(errors="replace")
    for env in (
        {"PBS_NODEFILE": str(node_file), "PALS_RANKID": str(index)},
        {"LSB_MCPU_HOSTS": listed, "LSF_PM_TASKID": str(index)},
        {"LSB_MCPU_HOSTS": listed, "JSM_NAMESPACE_RANK": str(index)},
        {"SKYPILOT_NODE_IPS": listed, "SKYPILOT_NODE_RANK": str(index)},
    ):
        with contextlib.suppress(ClusterError):
            found = detect(env)
            assert 0 <= found.rank < found.world_size
            assert found.master_addr.split() == [found.master_addr]


@quick
@given(st.lists(st.ip_addresses(v=4).map(str), min_size=2, max_size=5), st.sampled_from(["\n", "\r\n", " ", "\n\n"]))
def test_skypilot_keeps_the_order_of_its_addresses(addresses, separator):
    for index, address in enumerate(addresses):
        found = detect({"SKYPILOT_NODE_IPS": separator.join([*addresses, ""]), "SKYPILOT_NODE_RANK": str(index)})
        assert (found.role, found.node_rank, found.current_host) == ("host", index, address)
        assert (found.hosts, found.master_addr) == (tuple(addresses), addresses[0])


@pytest.mark.parametrize(
    "line",
    [
        "PALS_RANKID=1 PALS_NODEID=1 PALS_LOCAL_SIZE=1",
        "PALS_RANKID=1 PALS_NODEID=1 WORLD_SIZE=2",
        "PALS_RANKID=1 PALS_NODEID=1 PMI_RANK=1 PMI_SIZE=2 FLYTE_DISTRIBUTED_PLATFORM=pbs",
        "PBS_NODENUM=1 PBS_VNODENUM=2 PBS_TASKNUM=147 WORLD_SIZE=2",
        "PBS_NODENUM=1 PBS_TASKNUM=0800000A WORLD_SIZE=2",
        "'LSB_MCPU_HOSTS=a 2 b 2' LSF_PM_TASKID=2 WORLD_SIZE=2",
        "'LSB_MCPU_HOSTS=front 1 a 40 b 40' JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2",
    ],
)
def test_one_copy_on_each_host_of_several_slots_is_a_host(node_file, line):
    node_file.write_text("a\na\nb\nb\n")
    found = detect_on("b", f"PBS_NODEFILE={node_file} {line}")
    assert (found.role, found.hosts, found.node_rank, found.master_addr) == ("host", ("a", "b"), 1, "a")


def test_a_launch_on_other_hosts_needs_its_master():
    line = "'LSB_MCPU_HOSTS=batch2 1 a 42 b 42 c 42' JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=4"
    with pytest.raises(ClusterError, match=r"on b, does not fit .* set MASTER_ADDR"):
        detect_on("b", line)
    assert detect_on("b", f"{line} MASTER_ADDR=b").master_addr == "b"


def test_ranks_on_one_host_of_the_allocation_meet_on_loopback():
    line = "'LSB_MCPU_HOSTS=a 4 b 4' JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 JSM_NAMESPACE_LOCAL_SIZE=2"
    found = detect_on("b", line)
    assert (found.role, found.hosts, found.local_rank, found.master_addr) == ("rank", ("b",), 1, "127.0.0.1")


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        (None, "PALS_RANKID=1", "nodes cannot be read on b: No such file.*a folder that all nodes share"),
        (b"\r\n\n", "PALS_RANKID=1", "nodes lists no host"),
        (b"a slots=2\n", "PALS_RANKID=1", "holds 'a slots=2' where one host name belongs"),
        ("a\nb\n".encode("utf-16"), "PALS_RANKID=1", "where one host name belongs"),
        (b"a\nb\n", "PALS_RANKID=2 PALS_NODEID=1", "does not fit a job of 2 copies.*PALS_RANKID=2.*Set WORLD_SIZE"),
        (b"a\na\nb\nb\n", "PALS_RANKID=1 PALS_NODEID=1", "does not fit a job of 4 copies.*Set WORLD_SIZE"),
        (b"a\na\nb\nb\n", "PBS_NODENUM=1 PBS_TASKNUM=08000001", "4 lines for 2 host.*mpiprocs=1"),
        (None, "'LSB_MCPU_HOSTS=a 2 b 2' LSF_PM_TASKID=2", "does not fit a job of 4 copies.*Set WORLD_SIZE"),
        (None, "'LSB_MCPU_HOSTS=a 2 b' LSF_PM_TASKID=1", "LSB_MCPU_HOSTS must list.*'a 2 b'"),
        (None, "'LSB_MCPU_HOSTS=a 999999999' LSF_PM_TASKID=1", "LSB_MCPU_HOSTS must list"),
        (None, "'LSB_MCPU_HOSTS=a 2' LSF_PM_TASKID=0", "blaunch counts from 1"),
        (None, "'SKYPILOT_NODE_IPS=a b' SKYPILOT_NODE_RANK=2", "lists 2 node.*SKYPILOT_NODE_RANK=2"),
        (None, "SKYPILOT_NODE_IPS=a SKYPILOT_NODE_RANK=0 SKYPILOT_NUM_NODES=2", "lists 1 node.*SKYPILOT_NUM_NODES=2"),
    ],
)
def test_a_launch_that_cannot_be_one_job_says_why(tmp_path, content, line, message):
    if content:
        (tmp_path / "nodes").write_bytes(content)
    with pytest.raises(ClusterError, match=message):
        detect_on("b", f"PBS_NODEFILE={tmp_path}/nodes {line}")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("PBS_JOBID=1 PBS_NODEFILE=/gone PBS_NODENUM=0 PBS_VNODENUM=0 PBS_TASKNUM=1", "neither mpiexec nor pbsdsh"),
        ("LSB_JOBID=7 'LSB_MCPU_HOSTS=a 4 b 4'", "neither jsrun nor blaunch"),
        ("'LSB_MCPU_HOSTS=a 4 b 4' JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=1", "a single copy has no peers"),
        ("SKYPILOT_NODE_RANK=0 SKYPILOT_NODE_IPS=192.0.2.4", "has one node"),
    ],
)
def test_a_process_without_peers_is_local_and_says_why(line, reason):
    found = detect(parse(line))
    assert (found.platform, found.role, found.warnings) == ("local", "local", ())
    assert reason in found.evidence[-1]


def test_ranks_keep_the_allocation_but_not_the_numbering():
    kept = parse("PBS_JOBID=7.pbs PBS_NODEFILE=f LSB_JOBID=7 'LSB_MCPU_HOSTS=a 2 b 2' LSB_DJOB_HOSTFILE=f")
    for line in launches("f", ["a", "b"], 2, 1, 1).values():
        assert without_launcher({**parse(line), **kept}) == kept
