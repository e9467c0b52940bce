from tests.rigs.slurm import NODES, Slurm

SEAT = ("rank", "local_rank", "node_rank", "machine", "hosts", "platform")


def test_one_task_per_rank(network, launch, weight):
    command = ["srun", "-N2", "-n3", "--distribution=cyclic", *launch.pyflyte("training")]
    Slurm(network).run(command, env=launch.env("2xauto"))
    assert launch.results() == [weight] * 3
    assert launch.places(*SEAT) == [
        (rank, rank // 2, rank % 2, NODES[rank % 2], list(NODES), "slurm") for rank in range(3)
    ]


def test_one_task_per_node_in_the_order_of_a_host_file(network, launch, weight, tmp_path):
    order = list(reversed(NODES))
    (tmp_path / "hostfile").write_text("\n".join(order) + "\n")
    env = {**launch.env("2x2"), "SLURM_HOSTFILE": tmp_path / "hostfile"}
    Slurm(network).run(["srun", "-n2", *launch.pyflyte("training")], env=env)
    assert launch.results() == [weight] * 2
    assert launch.places(*SEAT) == [(rank, rank % 2, rank // 2, order[rank // 2], order, "slurm") for rank in range(4)]


def test_another_number_of_nodes_is_refused(network, launch):
    job = Slurm(network).start(["srun", "-N1", "-n1", *launch.pyflyte("draw")], env=launch.env("2x2"))
    assert job.wait() != 0
    assert "nnodes=2, but slurm started 1 host(s)" in job.output
    assert launch.records("place") == []


def test_a_failing_rank_ends_its_peers_although_srun_does_not(network, launch):
    job = Slurm(network).start(["srun", "-N1", "-n2", *launch.pyflyte("fail_on_rank_1")], env=launch.env("1x2"))
    assert job.wait() == 1
    assert "rank 1 on node09 raised ValueError: the loss is not a number" in job.output
