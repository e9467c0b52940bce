"""Platforms that start one process on each host and tell it little."""

HOSTS = ("job-master-0", "job-worker-0")
BATCH = {"AWS_BATCH_JOB_NUM_NODES": 2, "AWS_BATCH_JOB_MAIN_NODE_INDEX": 1}


def numbered(world_size, port):
    shared = {"MASTER_ADDR": HOSTS[0], "MASTER_PORT": port, "WORLD_SIZE": world_size}
    return [{**shared, "RANK": index} for index in range(2)]


#: The ranks on each host, and each host's variables.
PLATFORMS = {
    "Vertex AI's RANK": (2, numbered(2, port=23456)),
    "WORLD_SIZE counts pods": (3, numbered(2, port=23457)),
    "WORLD_SIZE counts ranks": (3, numbered(6, port=23458)),
    "AWS Batch": (
        2,
        [
            {**BATCH, "AWS_BATCH_JOB_NODE_INDEX": 1},
            {**BATCH, "AWS_BATCH_JOB_NODE_INDEX": 0, "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS": "192.0.2.2"},
        ],
    ),
}


def test_ranks_are_unique_and_reach_children(network, launch):
    hosts = [network.add(name) for name in HOSTS]
    steps = {
        platform: launch.add("drawing", f"2x{ranks}", env_on=dict(zip(HOSTS, variables, strict=True)))
        for platform, (ranks, variables) in PLATFORMS.items()
    }
    command = launch.in_turn()
    for job in [host.start(command, env=launch.env()) for host in hosts]:
        assert job.wait() == 0

    for platform, (ranks, _) in PLATFORMS.items():
        step = steps[platform]
        assert step.records("exit") == [0, 0], platform
        one, other = step.results()
        assert one == other, platform
        assert step.places("rank", "machine") == [(rank, HOSTS[rank // ranks]) for rank in range(2 * ranks)], platform
        for place in step.records("place"):
            node, local = divmod(place["rank"], ranks)
            names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK")
            exported = [int(place["exported"][name]) for name in names]
            assert exported == [place["rank"], 2 * ranks, local, node, node], platform
