"""framework="mpi" across hosts: the real mpirun over the job's own sshd."""

import json
from pathlib import Path

from tests.rigs.components import require_module, require_program
from tests.rigs.hosts import require_sshd

JOBS = Path(__file__).with_name("tasks") / "jobs.py"


def test_one_world_spans_the_hosts_also_after_a_restart(cluster, time_limits):
    require_module("mpi4py")
    require_program("mpirun")
    require_sshd()
    time_limits(mpirun_exit=0)  # Rank 5's exit handler outlasts this, and mpirun must not be killed under it.
    job = cluster.job(JOBS, "mpi_places")
    for index in range(3):
        job.start(index, hostname="machine", resolvable=index == 0, env={"OWN": f'it\'s "{index}" $HOME'})

    assert job.wait().outputs["o0"] == [
        f'{rank}/6 is {rank}/6 on {job.pod_names[rank // 2]}, machine, with it\'s "{rank // 2}" $HOME'
        for rank in range(6)
    ]
    assert "only the first time" in job.pods[0].output
    assert job.exit_codes() == {0: 0, 1: 0, 2: 0}
    assert "the exit handler has ended" in job.pods[2].output
    assert job.survivors() == []
    assert len(json.loads(job.files()["secret.json"])["secret"]) == 64
    assert [path for host in job.hosts.values() for path in host.tmp.rglob("*_key")] == []
