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


def test_a_deadlock_is_found_among_processes_that_are_already_ranks(network, launch):
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=first", "--no-python"]
    job = network.add("first").start([*torchrun, *launch.pyflyte("return_early_on_rank_1")], env=launch.env("1x2"))
    assert job.wait() != 0
    assert "rank 1 on first has returned from the function, but rank 0 waits for it in collective 1" in job.output


def test_the_context_under_kfpytorchs_elastic(network, launch, weight):
    require_module("flytekitplugins.kfpytorch")
    network.add("first").run([sys.executable, Path(__file__).with_name("under_elastic.py")], env=launch.env("1x2"))
    assert launch.results() == [weight]
    assert launch.places("rank", "local_rank", "world_size", "platform") == [
        (rank, rank, 2, "torchrun") for rank in range(2)
    ]
