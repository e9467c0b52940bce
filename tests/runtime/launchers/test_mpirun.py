from tests.rigs.mpirun import mpirun
from tests.rigs.startup import short_exit


def test_one_host_trains_in_place_over_loopback(network, launch, weight):
    host = network.add("first", hostname="unresolvable")
    host.name = "localhost"
    env = {**launch.env("2x1"), short_exit.VARIABLE: None}  # These ranks end as a user's do.
    host.run([*mpirun((host, 2)), *launch.pyflyte("training")], env=env)
    assert launch.results() == [weight, weight]
    assert launch.places("rank", "local_rank", "node_rank", "platform", "master_addr") == [
        (0, 0, 0, "mpi", "127.0.0.1"),
        (1, 1, 0, "mpi", "127.0.0.1"),
    ]
    for place in launch.records("place"):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
            assert place["exported"][name] == str(place[name.lower()])


def test_two_hosts_train_on_each_platform_share_results_and_refuse_what_cannot_work(
    network, launch, weight, blobstore, tmp_path
):
    first, second = network.add("first"), network.add("second")
    (tmp_path / "init.env").write_text(f"export DLTS_SD_worker0_IP={first.address}\n")
    philly = {
        host.name: {"PHILLY_CONTAINER_IP": host.address, "PHILLY_CONTAINER_PORT_RANGE_START": port}
        for host, port in ((first, 9000), (second, 9500))
    }
    azure = {"AZUREML_RUN_ID": "run", "AZ_BATCH_MASTER_NODE": f"{first.address}:6000"}
    trainings = {
        "mpi": launch.add("training", "2xauto"),
        "azureml": launch.add("training", "2xauto", env=azure),
        "philly": launch.add("training", "2xauto", env_on=philly),
        "amlk8s": launch.add("training", "2xauto", env={"AMLK8S_NUM_WORKER": 2}),
    }
    draws = [launch.add("drawing", "2xauto") for _ in range(2)]
    too_large = launch.add("draw", "1x4")
    without_prefix = launch.add("saving", "2xauto")
    with_prefix = launch.add("saving", "2xauto", "--raw-output-data-prefix", blobstore.prefix)

    output = first.run([*mpirun((first, 2), (second, 1)), *launch.in_turn()], env={**launch.env(), **blobstore.env})

    seats = [(0, 0, 0, "first"), (1, 1, 0, "first"), (2, 0, 1, "second")]
    for platform, training in trainings.items():
        assert training.results() == [weight] * 3
        assert training.places("rank", "local_rank", "node_rank", "machine", "platform", "hosts", "master_addr") == [
            (*seat, platform, ["first", "second"], first.address) for seat in seats
        ]
    assert set(trainings["philly"].places("master_port")) == {(9000,)}

    # Every copy gets the one result, and none is cached.
    assert [draw.places("rank") for draw in draws] == [[(0,), (1,), (2,)]] * 2
    once, again = (draw.results() for draw in draws)
    assert once == once[:1] * 3 and again == again[:1] * 3 and once != again

    assert too_large.was_refused() and "1 x 4 = 4 ranks, but mpi started 3" in output

    # File outputs across hosts need a prefix that all reach.
    assert without_prefix.was_refused() and "--raw-output-data-prefix" in output
    assert with_prefix.results() == ["from first"] * 3


def test_a_shared_folder_carries_files_and_a_failing_rank_ends_peers_that_wait_in_a_barrier(network, launch):
    first, second = network.add("first"), network.add("second")
    saving = launch.add("saving", "2x1")
    launch.add("fail_on_rank_1", "2x1")
    command = [*mpirun((first, 1), (second, 1)), *launch.in_turn()]
    job = first.start(command, env={**launch.env(), "TMPDIR": network.root})
    assert job.wait() != 0
    assert saving.results() == ["from first"] * 2
    assert "rank 1 on second raised ValueError: the loss is not a number" in job.output
