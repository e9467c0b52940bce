import sys
from pathlib import Path

from tests.rigs.components import require_module


def test_torchruns_ranks_on_two_hosts_train_and_their_deadlock_is_found(network, launch, weight, time_limits):
    time_limits(standstill=0.5)
    hosts = [network.add("first"), network.add("second")]
    training = launch.add("training", "2x1")
    launch.add("return_early_on_rank_1", "2x1")
    torchrun, command = ["torchrun", "--nnodes=2", "--nproc-per-node=1", "--master-addr=first"], launch.in_turn()
    jobs = [
        host.start([*torchrun, f"--node-rank={index}", "--no-python", *command], env=launch.env())
        for index, host in enumerate(hosts)
    ]
    assert 0 not in [job.wait() for job in jobs]
    assert training.records("exit") == [0, 0] and training.results() == [weight, weight]
    assert training.places("rank", "node_rank", "hosts", "platform") == [
        (rank, rank, ["first", "second"], "torchrun") for rank in range(2)
    ]
    deadlock = "rank 1 on second has returned from the function, but rank 0 waits for it in collective 2"
    assert deadlock in jobs[0].output


def test_the_context_under_kfpytorchs_elastic(network, launch, weight):
    require_module("flytekitplugins.kfpytorch")
    network.add("first").run([sys.executable, Path(__file__).with_name("under_elastic.py")], env=launch.env("1x2"))
    assert launch.results() == [weight]
    assert launch.places("rank", "local_rank", "world_size", "platform") == [
        (rank, rank, 2, "torchrun") for rank in range(2)
    ]
