"""The logs and the attempts' records on their way to a store, which is a folder here."""

import math
import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from flytekitplugins.distributed.monitor import console
from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.monitor.record import AttemptRecord, LogFolder, RecordKeeper, RepeatedUpload
from flytekitplugins.distributed.monitor.series import MAX_POINTS
from flytekitplugins.distributed.monitor.timeline import KEPT, Progress, split_time
from flytekitplugins.distributed.storage.files import Storage
from tests.checkpoints.jobs import intercepted_storage
from tests.rigs.commands import write
from tests.rigs.processes import wait_until

FORMAT_1 = """{"format": 1, "times": {"began": 1000.0, "joining": 1.0, "stored": 5, "has_failed": true, "rounds": [
    {"starting": 2.0, "loading": 0.0, "saving": 1.0, "training": 8.0, "saves": [[5, 5.0]], "save_count": 1,
     "resumed": null, "steps": [1, 8]}]},
  "curves": {"loss": {"points": [[1, 0.5, 0.4, 0.6, 2]], "latest": null, "first_not_finite": [1, 8]}}}"""


def attempt(folder, number, steps, value):
    history = History()
    history.started(0, ["a"])
    history.progressed(0, Progress(len(steps), None, [(step, {"loss": value}) for step in steps]))
    AttemptRecord(history, Storage(), f"{folder}/{number}", [f"{folder}/{n}" for n in range(number)]).store()
    return history.snapshot()


def test_curves_go_on_and_steps_that_are_done_again_replace_the_old_ones(tmp_path):
    attempt(tmp_path, 0, range(1, 5000), 3.0)
    attempt(tmp_path, 1, range(4000, 9000), 2.0)
    job = attempt(tmp_path, 3, range(8000, 10_000), 1.0)  # The third attempt has left no record.
    points = job.metrics["loss"].points
    assert len(points) <= MAX_POINTS and len(job.attempts) == 3
    for first, last, value in [(0, 3900, 3), (4100, 7900, 2), (8100, 10_000, 1)]:
        assert {point.mean for point in points if first < point.step < last} == {value}


def test_a_container_that_is_started_again_adds_to_its_attempts_record(tmp_path):
    write(tmp_path / "0" / "record.json", FORMAT_1)
    attempt(tmp_path, 0, [], 0)
    attempt(tmp_path, 0, [9], 2.0)
    job = attempt(tmp_path, 1, [10], 1.0)
    assert [point.mean for point in job.metrics["loss"].points] == [0.5, 2, 1]
    first, second = job.attempts
    assert (first.began, first.stored, [each.steps for each in first.rounds]) == (1000, 5, [(1, 8), None, (9, 9)])
    assert first.began + first.seconds == pytest.approx(second.began, abs=60)


def test_a_record_that_the_store_would_not_show_is_not_replaced(tmp_path):
    file, answers = write(tmp_path / "record.json", FORMAT_1), [PermissionError("refused")] * 2

    def intercept(name, arguments, call):
        if answers:
            raise answers.pop()
        return call()

    record = AttemptRecord(history := History(), intercepted_storage(intercept), str(tmp_path), [])
    with pytest.raises(PermissionError):
        record.store()
    assert file.read_text() == FORMAT_1
    record.store()
    record.store()
    assert len(history.snapshot().attempts[0].rounds) == 2 and '"loss"' in file.read_text()


def test_a_container_that_is_started_again_keeps_the_logs_of_those_before_it(tmp_path):
    for text in "abc":
        folder = LogFolder(tmp_path / text, Storage(), str(tmp_path / "stored"), is_output=True)
        for length in (1, 2):
            write(tmp_path / text / "rank-0.log", text * length)
            folder.store()
    stored = {str(file.parent.relative_to(tmp_path)): file.read_text() for file in tmp_path.glob("stored/**/*.log")}
    assert stored == {"stored": "aa", "stored/start-2": "bb", "stored/start-3": "cc"}


def test_format_1_still_opens(tmp_path):
    write(tmp_path / "0" / "record.json", FORMAT_1)
    job = attempt(tmp_path, 1, [], 0)
    assert math.isnan(job.metrics["loss"].latest) and job.metrics["loss"].points[0].high == 0.6
    assert split_time(job.attempts[:1]).seconds[KEPT] == 5


@pytest.mark.parametrize("text", ["", "{", "[]", FORMAT_1.replace('"format": 1', '"format": 2')])
def test_a_record_that_cannot_be_read_costs_only_itself(tmp_path, text):
    write(tmp_path / "0" / "record.json", text)
    attempt(tmp_path, 1, [1], 2.0)
    job = attempt(tmp_path, 2, [2], 1.0)
    assert [point.mean for point in job.metrics["loss"].points] == [2, 1]


def test_only_changed_files_are_uploaded_and_one_that_was_refused_is_tried_again(tmp_path):
    sent, refused = [], {"trace"}

    def intercept(name, arguments, call):
        if name == "write_parts":
            if (file := arguments[0].rpartition("/")[2]) in refused:
                raise PermissionError("refused")
            sent.append(file)
        return call()

    trace, notes = write(tmp_path / "own" / "a" / "trace", "one"), write(tmp_path / "own" / "notes", "notes")
    (tmp_path / "own" / "broken").symlink_to("absent")
    folder = LogFolder(tmp_path / "own", intercepted_storage(intercept), str(tmp_path / "stored"), is_output=False)
    with pytest.raises(PermissionError):
        folder.store()
    refused.clear()
    folder.store()
    trace.write_text("one two")
    notes.unlink()
    folder.store()
    assert sent == ["notes", "trace", "trace"]
    assert [(tmp_path / "stored" / name).read_text() for name in ("a/trace", "notes")] == ["one two", "notes"]


def test_a_store_that_keeps_failing_costs_one_warning(time_limits, capsys):
    time_limits(first_record=0.001)
    calls = []
    periodic = RepeatedUpload(lambda: calls.append(1) or 1 / 0, "The logs")
    wait_until(lambda: len(calls) > 2, "three tries")
    periodic.wait(60)
    assert capsys.readouterr().err.count("The logs may be incomplete (ZeroDivisionError") == 1


def test_a_ranks_files_stay_within_their_size_and_end_with_its_last_line(tmp_path, monkeypatch):
    monkeypatch.setattr(console, "MOST_BYTES", 1000)
    files = console.RankLogs({0: tmp_path})
    for number in range(1000):
        files.write(0, 3, [f"line {number}"])
    older, newer = ((tmp_path / name).read_text() for name in ("rank-3.1.log", "rank-3.log"))
    numbers = [int(line.split()[1]) for line in (older + newer).splitlines()]
    assert numbers == list(range(numbers[0], 1000)) and 1000 < len(older + newer) < 2020
    assert len(list(tmp_path.iterdir())) == 2


def test_the_wait_for_a_stalled_upload_ends_when_the_result_becomes_urgent(time_limits, capsys):
    time_limits(last_record=0.01)
    may_end, answers = threading.Event(), iter([False, True])
    RepeatedUpload(may_end.wait, "The logs").wait(3600, unless=lambda: next(answers))
    may_end.set()
    assert "did not take all of it in time" in capsys.readouterr().err


def test_the_last_lines_of_a_rank_wait_neither_for_other_files_nor_for_a_checkpoint(tmp_path, time_limits):
    time_limits(first_record=0.01)
    is_busy, may_go_on = threading.Event(), threading.Event()

    def slow(name, arguments, call):
        if name == "write_parts" and "sample" in arguments[0]:
            is_busy.set()
            may_go_on.wait()
        return call()

    for number in range(3000):
        write(tmp_path / "own" / f"sample-{number}", "image")
    log, stored = write(tmp_path / "own" / "rank-0.log", "first"), tmp_path / "stored" / "host" / "rank-0.log"
    job = SimpleNamespace(
        stored_logs=str(tmp_path / "stored"),
        storage=replace(intercepted_storage(slow), budget=threading.Semaphore(0)),
        plan=SimpleNamespace(leads=False, members=[SimpleNamespace(host="host")]),
        log_dir=lambda host: tmp_path / "own",
        attempts=[],
        keeps_output=True,
    )
    keeper = RecordKeeper(job, History())
    assert is_busy.wait(60)
    log.write_text("first, last")
    keeper.job_ended(has_failed=True)
    wait_until(lambda: stored.exists() and stored.read_text() == "first, last", "the last lines", timeout=60)
    shutil.rmtree(tmp_path / "own")
    may_go_on.set()
