"""A registered job's record and deck across Flyte's retries, on the rig."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from flytekitplugins.distributed.monitor import timeline
from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.monitor.record import AttemptRecord
from flytekitplugins.distributed.storage.files import Storage
from tests.rigs.commands import write
from tests.rigs.processes import wait_until

TASKS = Path(__file__).with_name("tasks") / "recorded.py"
LATE, BETWEEN, OUTAGE = 2, 2, 1.5


def test_the_record_and_the_deck_tell_of_a_job_that_was_restarted_and_retried(cluster, tmp_path):
    first = cluster.job(TASKS, "delayed", env={"NOTES": tmp_path, "LATE": LATE, "AWS_MAX_ATTEMPTS": 1})
    began = time.monotonic()
    assert first.start().wait().phase == "retryable"
    time.sleep(BETWEEN)
    slow_load = cluster.store.outage("*/_flytecheckpoints/distributed*/0000*manifest*")
    second = first.retry().start()
    slow_load.lift_after(OUTAGE)
    assert second.wait().phase == "succeeded"
    wall = time.monotonic() - began
    assert second.exit_codes() == {0: 0, 1: 0}

    snapshot = read_records([first, second], tmp_path)
    check_time_split(timeline.split_time(snapshot.attempts[:2]), wall, tmp_path)
    assert re.search(r"in 2 attempts: joining .*training that was done again .*waiting between", second.pods[0].output)
    points = snapshot.metrics["loss"].points
    assert (round(points[0].step), round(points[-1].step)) == (1, 45)

    check_deck_of_the_failure(first.files()["deck.html"].decode(), first.pod_names[1])
    check_deck_of_the_success(second.files()["deck.html"].decode())
    run_ids = printed_run_ids(first, second)
    assert (len(run_ids), len(set(run_ids))) == (6, 1)


def read_records(jobs, folder):
    """Returns what one more attempt would know of these."""
    places = [str(write(folder / job.name / "record.json", job.files()["record.json"].decode()).parent) for job in jobs]
    AttemptRecord(history := History(), Storage(), str(folder / "next"), places).store()
    return history.snapshot()


def check_time_split(split, wall, notes):
    for name in (timeline.KEPT, timeline.REDONE, timeline.SAVING, timeline.LOADING):
        measured = sum(map(float, (notes / name).read_text().split()))
        assert split.seconds[name] == pytest.approx(measured, rel=0.05, abs=1), name
    # On a busy machine these two also hold an unknown time for which a process has waited for a core.
    assert split.seconds[timeline.JOINING] > LATE / 2 and split.seconds[timeline.WAITING] > BETWEEN
    assert split.total == pytest.approx(wall, rel=0.1)


def check_deck_of_the_failure(page, pod):
    assert re.search(f'"cause"><b>rank 1 on {pod}[^<]*pre-empted', page)
    assert "last words of round 1</pre>" in page


def check_deck_of_the_success(page):
    tabs = re.findall(r'handleLinkClick\(this\)">([^<]*)', page)
    assert tabs[0] == "Distributed" and {"Mine", "Output"} <= set(tabs)
    assert '"state succeeded"' in page and "in 2 attempts" in page
    assert "<span>accuracy</span><b>0.6</b>" in page
    assert "goodbye from rank 1" in page
    assert re.search(r"<code>s3://[^<]*/logs-\w+</code>", page)


def printed_run_ids(*jobs):
    return re.findall(r"\] run (\w+)", "".join(pod.output for job in jobs for pod in job.pods.values()))


def test_an_attempt_is_dated_from_the_start_of_its_process_to_a_tick_of_the_kernel():
    program = (
        "import time; began = time.monotonic()\n"
        "from flytekitplugins.distributed.task.task_process import _age\n"
        "print(began, time.monotonic(), _age(), time.monotonic())"
    )
    launched, tick = time.monotonic(), 0.01
    began, before, age, after = map(float, subprocess.check_output([sys.executable, "-c", program]).split())
    assert before - began <= age <= after - launched + 2 * tick


def test_the_curves_outlive_a_host_0_that_is_killed_and_started_again(cluster, time_limits):
    time_limits(first_record=0.5)
    job = cluster.job(TASKS, "endless").start()
    wait_until(lambda: b'"loss"' in job.files().get("record.json", b""), "a stored curve")
    job.hosts[0].signal_all(signal.SIGKILL)
    assert job.exit_codes() == {0: 137, 1: 0}
    record = json.loads(job.files()["record.json"])
    assert record["curves"]["loss"]["points"] and record["times"]["rounds"][0]["training"] > 0


@pytest.mark.soak
def test_mlflow_shows_one_run_for_a_job_that_was_restarted_and_retried(cluster, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    env = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    first = cluster.job(TASKS, "tracked", env=env).start()
    assert first.wait().phase == "retryable"
    second = first.retry().start()
    assert second.wait().phase == "succeeded"

    client = MlflowClient(env["MLFLOW_TRACKING_URI"])
    [run] = client.search_runs(["0"])
    assert [each.value for each in client.get_metric_history(run.info.run_id, "round")] == [0, 1, 2]
    assert printed_run_ids(first, second) == [run.info.run_name] * 12
