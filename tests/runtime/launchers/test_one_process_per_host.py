"""Platforms that start one process on each host and tell it little."""

import pytest

MASTER = {"MASTER_ADDR": "job-master-0", "MASTER_PORT": 23456}
BATCH = {"AWS_BATCH_JOB_NUM_NODES": 2, "AWS_BATCH_JOB_MAIN_NODE_INDEX": 1}


@pytest.mark.parametrize(
    ("ranks", "variables"),
    [
        (2, [{**MASTER, "RANK": index, "WORLD_SIZE": 2} for index in range(2)]),
        (4, [{**MASTER, "RANK": index, "WORLD_SIZE": 2} for index in range(2)]),
        (4, [{**MASTER, "RANK": index, "WORLD_SIZE": 8} for index in range(2)]),
        (
            2,
            [
                {**BATCH, "AWS_BATCH_JOB_NODE_INDEX": 1},
                {**BATCH, "AWS_BATCH_JOB_NODE_INDEX": 0, "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS": "192.0.2.2"},
            ],
        ),
    ],
    ids=["Vertex AI's RANK", "WORLD_SIZE counts pods", "WORLD_SIZE counts ranks", "AWS Batch"],
)
def test_ranks_are_unique_and_reach_children(network, launch, ranks, variables):
    hosts = [network.add("job-master-0"), network.add("job-worker-0")]
    jobs = [
        host.start(launch.pyflyte("drawing"), env={**launch.env(f"2x{ranks}"), **own})
        for host, own in zip(hosts, variables, strict=True)
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    one, other = launch.results()
    assert one == other
    assert launch.places("rank", "machine") == [(rank, hosts[rank // ranks].name) for rank in range(2 * ranks)]
    for place in launch.records("place"):
        node, local = divmod(place["rank"], ranks)
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK")
        assert [int(place["exported"][name]) for name in names] == [place["rank"], 2 * ranks, local, node, node]
