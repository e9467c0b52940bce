from pathlib import Path

JOBS = Path(__file__).with_name("tasks") / "jobs.py"


def test_an_elastic_job_goes_on_from_its_checkpoint_without_a_host_and_admits_its_replacement(cluster, time_limits):
    time_limits(last_call=4)
    job = cluster.job(JOBS, "take_steps", {"sizes": [2, 1, 2]}).start()
    job.pods[0].wait_for("waiting after step 1")
    job.unschedulable.add(1)
    job.delete(1)
    job.pods[0].wait_for("waiting after step 2")
    job.start(1)

    assert job.wait().outputs == {"o0": ["step 1 on 2", "step 2 on 1", "step 3 on 2"]}
    assert job.exit_codes() == {0: 0, 1: 137}
    assert (job.writes(), job.survivors()) == (1, [])
