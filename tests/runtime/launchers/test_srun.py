from tests.rigs.slurm import NODES, Slurm

SEAT = ("rank", "local_rank", "node_rank", "machine", "hosts", "platform")


def test_one_task_per_rank_trains_and_a_failing_rank_ends_its_peers_although_srun_does_not(network, launch, weight):
    training = launch.add("training", "2xauto")
    launch.add("fail_on_rank_1", "2xauto")
    job = Slurm(network).start(["srun", "-N2", "-n3", "--distribution=cyclic", *launch.in_turn()], env=launch.env())
    assert job.wait() == 1
    assert training.results() == [weight] * 3
    assert training.places(*SEAT) == [
        (rank, rank // 2, rank % 2, NODES[rank % 2], list(NODES), "slurm") for rank in range(3)
    ]
    assert "rank 1 on node10 raised ValueError: the loss is not a number" in job.output


def test_one_task_per_node_follows_the_order_of_a_host_file_and_refuses_another_size(network, launch, weight, tmp_path):
    order = list(reversed(NODES))
    (tmp_path / "hostfile").write_text("\n".join(order) + "\n")
    too_many, training = launch.add("draw", "3x2"), launch.add("training", "2x2")
    env = {**launch.env(), "SLURM_HOSTFILE": tmp_path / "hostfile"}
    output = Slurm(network).run(["srun", "-n2", *launch.in_turn()], env=env)
    assert too_many.was_refused() and "nnodes=3, but slurm started 2 host(s)" in output
    assert training.results() == [weight] * 2
    assert training.places(*SEAT) == [
        (rank, rank % 2, rank // 2, order[rank // 2], order, "slurm") for rank in range(4)
    ]
