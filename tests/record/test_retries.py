"""A registered job's record across Flyte's retries, on the rig."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from flytekitplugins.distributed.monitor import time_split
from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.record.attempts import AttemptRecord
from flytekitplugins.distributed.script_work import plain_storage
from tests.rigs.processes import wait_until

TASKS = Path(__file__).with_name("tasks") / "recorded.py"
LATE, BETWEEN, OUTAGE = 4, 5, 3


def test_the_time_split_agrees_with_what_the_job_and_the_test_have_measured(cluster, tmp_path):
    job, began = cluster.job(TASKS, "delayed", env={"NOTES": tmp_path, "LATE": LATE}), time.monotonic()
    for attempt in range(3):
        outage = cluster.store.outage("*/_flytecheckpoints/distributed*/0000*manifest*")
        job.start()
        if attempt:
            outage.lift_after(OUTAGE)
        outage.lift()
        verdict, wall = job.wait(), time.monotonic() - began
        (tmp_path / str(attempt)).mkdir()
        (tmp_path / str(attempt) / "record.json").write_bytes(job.files()["record.json"])
        if attempt < 2:
            time.sleep(BETWEEN)
            job = job.retry()
    assert verdict.phase == "succeeded"

    history = History()
    AttemptRecord(history, plain_storage(), str(tmp_path / "3"), [str(tmp_path / name) for name in "012"]).store()
    snapshot = history.snapshot()
    split = time_split.split_time(snapshot.attempts[:3])
    print(split.seconds, wall)
    for name in (time_split.KEPT, time_split.REDONE, time_split.SAVING, time_split.LOADING):
        measured = sum(map(float, (tmp_path / name).read_text().split()))
        print(name, measured)
        assert split.seconds[name] == pytest.approx(measured, rel=0.05, abs=1), name
    # On a busy machine these two also hold an unknown time for which a process has waited for a core.
    assert split.seconds[time_split.JOINING] > LATE and split.seconds[time_split.WAITING] > 2 * BETWEEN
    assert split.total == pytest.approx(wall, rel=0.1)

    assert re.search(r"in 3 attempts: joining .*training that was done again .*waiting between", job.pods[0].output)
    points = snapshot.metrics["loss"].points
    assert (round(points[0].step), round(points[-1].step)) == (1, 120)
    (tmp_path / "deck.html").write_bytes(deck := job.files()["deck.html"])
    assert b"in 3 attempts" in deck and re.search(rb"<code>s3://[^<]*/logs-\w+</code>", deck)


def test_an_attempt_is_dated_from_the_start_of_its_process_to_a_tick_of_the_kernel():
    program = (
        "import time; began = time.monotonic()\n"
        "from flytekitplugins.distributed.adapter.calls import _age\n"
        "print(began, time.monotonic(), _age(), time.monotonic())"
    )
    launched, tick = time.monotonic(), 0.01
    began, before, age, after = map(float, subprocess.check_output([sys.executable, "-c", program]).split())
    assert before - began <= age <= after - launched + 2 * tick


def test_the_curves_outlive_a_host_0_that_is_killed_and_started_again(cluster):
    job = cluster.job(TASKS, "endless").start()
    wait_until(lambda: b'"loss"' in job.files().get("record.json", b""), "a stored curve")
    job.hosts[0].signal_all(signal.SIGKILL)
    assert job.exit_codes() == {0: 137, 1: 0}
    record = json.loads(job.files()["record.json"])
    assert record["curves"]["loss"]["points"] and record["times"]["rounds"][0]["training"] > 0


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
    printed = re.findall(r"\] run (\w+)", "".join(pod.output for job in (first, second) for pod in job.pods.values()))
    assert printed == [run.info.run_name] * 12
