import sys
from pathlib import Path

from tests.rigs.components import require_module


def test_torchrun_on_two_hosts(network, launch, weight):
    hosts = [network.add("first"), network.add("second")]
    torchrun = ["torchrun", "--nnodes=2", "--nproc-per-node=1", "--master-addr=first", "--no-python"]
    jobs = [
        host.start([*torchrun, f"--node-rank={index}", *launch.pyflyte("training")], env=launch.env("2x1"))
        for index, host in enumerate(hosts)
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    assert launch.results() == [weight, weight]
    assert launch.places("rank", "node_rank", "hosts", "platform") == [
        (rank, rank, ["first", "second"], "torchrun") for rank in range(2)
    ]


def test_the_context_under_kfpytorchs_elastic(network, launch, weight):
    require_module("flytekitplugins.kfpytorch")
    network.add("first").run([sys.executable, Path(__file__).with_name("under_elastic.py")], env=launch.env("1x2"))
    assert launch.results() == [weight]
    assert launch.places("rank", "local_rank", "world_size", "platform") == [
        (rank, rank, 2, "torchrun") for rank in range(2)
    ]
