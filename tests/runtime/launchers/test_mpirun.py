import sys
from pathlib import Path

from tests.rigs.mpirun import mpirun


def test_one_host_trains_in_place_over_loopback(network, launch, weight):
    host = network.add("first", hostname="unresolvable")
    host.name = "localhost"
    host.run([*mpirun((host, 2)), *launch.pyflyte("training")], env=launch.env("2x1"))
    assert launch.results() == [weight, weight]
    assert launch.places("rank", "local_rank", "node_rank", "platform", "master_addr") == [
        (0, 0, 0, "mpi", "127.0.0.1"),
        (1, 1, 0, "mpi", "127.0.0.1"),
    ]
    for place in launch.records("place"):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
            assert place["exported"][name] == str(place[name.lower()])


def test_two_hosts_train_under_plain_mpi_azure_ml_philly_and_amlk8s(network, launch, weight):
    first, second = network.add("first"), network.add("second")
    (launch.folder / "init.env").write_text(f"export DLTS_SD_worker0_IP={first.address}\n")
    program = Path(__file__).with_name("on_each_platform.py")
    first.run([*mpirun((first, 2), (second, 1)), sys.executable, program], env=launch.env("2xauto"))
    assert launch.results() == [weight] * 12
    assert launch.places("platform", "rank", "local_rank", "node_rank", "machine", "hosts", "master_addr") == [
        (platform, *seat, ["first", "second"], first.address)
        for platform in ("amlk8s", "azureml", "mpi", "philly")
        for seat in [(0, 0, 0, "first"), (1, 1, 0, "first"), (2, 0, 1, "second")]
    ]
    assert {port for platform, port in launch.places("platform", "master_port") if platform == "philly"} == {9000}


def test_a_failing_rank_ends_peers_that_wait_in_a_barrier(network, launch):
    first, second = network.add("first"), network.add("second")
    job = first.start([*mpirun((first, 1), (second, 1)), *launch.pyflyte("fail_on_rank_1")], env=launch.env("2x1"))
    assert job.wait() != 0
    assert "rank 1 on second raised ValueError: the loss is not a number" in job.output


def test_every_copy_gets_the_one_result_and_none_is_cached(network, launch):
    host = network.add("first")
    for _ in range(2):
        host.run([*mpirun((host, 2)), *launch.pyflyte("drawing")], env=launch.env("1x2"))
    assert launch.places("rank") == [(0,), (0,), (1,), (1,)]
    results = launch.results()
    assert [results.count(value) for value in set(results)] == [2, 2]


def test_file_outputs_across_hosts_need_a_prefix_that_all_reach(network, launch, blobstore):
    first, second = network.add("first"), network.add("second")
    start = mpirun((first, 1), (second, 1))
    refused = first.start([*start, *launch.pyflyte("saving")], env=launch.env("2x1"))
    assert refused.wait() != 0
    assert "--raw-output-data-prefix" in refused.output
    assert launch.records("place") == []

    with_prefix = launch.pyflyte("saving", "--raw-output-data-prefix", blobstore.prefix)
    first.run([*start, *with_prefix], env={**launch.env("2x1"), **blobstore.env})
    assert launch.results() == ["from first", "from first"]

    first.run([*start, *launch.pyflyte("saving")], env={**launch.env("2x1"), "TMPDIR": network.root})
    assert launch.results() == ["from first"] * 4


def test_a_world_of_another_size_is_refused(network, launch):
    host = network.add("first")
    job = host.start([*mpirun((host, 1)), *launch.pyflyte("draw")], env=launch.env("1x4"))
    assert job.wait() != 0
    assert "1 x 4 = 4 ranks, but mpi started 1" in job.output
    assert launch.records("place") == []
