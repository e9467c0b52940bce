"""``complete()`` under a real mpirun on two hosts."""

import json
import sys
from dataclasses import replace

import pytest

from flytekitplugins.distributed.clusters import complete, detect
from flytekitplugins.distributed.errors import ClusterError
from tests.rigs.mpirun import mpirun

PROGRAM = """
import json, os, pathlib, socket, sys
from flytekitplugins.distributed import ClusterError, clusters

def master(**changes):
    env = {name: value for name, value in {**os.environ, **changes}.items() if value}
    found = clusters.complete(clusters.detect(env))
    return [found.master_addr, found.master_port, found.local_rank]

seen = {"preset": master(MASTER_ADDR="first", MASTER_PORT="7000"), "imported": "mpi4py" in sys.modules}
seen["usual port"] = clusters.detect().master_port
held = socket.create_server(("", seen["usual port"] + 1)) if os.environ["OMPI_COMM_WORLD_RANK"] == "0" else None
seen["free"] = master()
seen["port only"] = master(MASTER_PORT="7000", OMPI_COMM_WORLD_LOCAL_RANK="")
clusters.network.outward_addresses = lambda _: ["198.51.100.1", "127.0.0.1"]
try:
    master()
except ClusterError as error:
    seen["unreachable"] = str(error)
pathlib.Path(sys.argv[1], os.environ["OMPI_COMM_WORLD_RANK"]).write_text(json.dumps(seen))
"""
RANK_1_OF_2 = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}


def test_rank_0_offers_an_address_that_all_reach_and_a_free_port(network, tmp_path):
    first, second = network.add("first"), network.add("second")
    # An address that only the first host has, as Docker's bridge is, and the user's own preference at that.
    first.run(["sh", "-ec", "ip link add private0 type bridge; ip address add 198.51.100.1/24 dev private0"])
    first.run(["ip", "link", "set", "private0", "up"])
    second.run(["ip", "route", "add", "unreachable", "198.51.100.0/24"])
    only_eth0 = ["--mca", "btl_tcp_if_include", "eth0", "--prtemca", "prte_if_include", "eth0"]
    command = [*mpirun((first, 1), (second, 2)), *only_eth0, sys.executable, "-c", PROGRAM, tmp_path]
    first.run(command, env={"GLOO_SOCKET_IFNAME": "private0"})

    ranks = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(3)]
    port = ranks[0]["free"][1]
    assert port > ranks[0]["usual port"] + 1
    for seen, local_rank in zip(ranks, (0, 0, 1), strict=True):
        assert (seen["preset"], seen["imported"]) == (["first", 7000, local_rank], False)
        assert seen["free"] == [first.address, port, local_rank]
        assert seen["port only"] == [first.address, 7000, local_rank]
        assert "(198.51.100.1, 127.0.0.1)" in seen["unreachable"]


def test_without_mpi4py_the_error_gives_both_ways_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ClusterError, match=r"pip install 'flytekitplugins-distributed\[mpi\]'.*MASTER_ADDR"):
        complete(detect(RANK_1_OF_2))


def test_on_sagemaker_the_first_host_will_do_without_mpi4py(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    found = detect({**RANK_1_OF_2, "SM_CURRENT_HOST": "algo-1", "SM_HOSTS": '["algo-1", "algo-2"]'})
    assert complete(found) == replace(found, master_addr="algo-1", needs_broadcast=False)
