from pathlib import Path

import pytest

JOBS = Path(__file__).with_name("tasks") / "jobs.py"


# Of three hosts the middle one is lost, so the last takes over its rank.
@pytest.mark.parametrize("most", [2, pytest.param(3, marks=pytest.mark.soak)])
def test_an_elastic_job_goes_on_without_a_host_from_its_checkpoint_and_admits_a_replacement(most, cluster, time_limits):
    time_limits(last_call=4)
    sizes, env = [most, most - 1, most], {"ELASTIC_SIZES": f"{most - 1}:{most}"}
    job = cluster.job(JOBS, "take_steps", {"sizes": sizes}, registration_env=env).start()
    job.pods[0].wait_for("waiting after step 1")
    job.unschedulable.add(1)
    job.delete(1)
    job.pods[0].wait_for("waiting after step 2")
    job.start(1)

    assert job.wait().outputs == {"o0": [f"step {step} on {size}" for step, size in enumerate(sizes, 1)]}
    assert job.exit_codes() == {**dict.fromkeys(range(most), 0), 1: 137}
    assert (job.writes(), job.survivors()) == (1, [])
