import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed.monitor.figures import duration, figure, rate
from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.monitor.status import status_line
from flytekitplugins.distributed.monitor.timeline import Progress


def test_the_line_follows_a_job_from_joining_to_its_verdict():
    now = 0
    history = History(clock=lambda: now)
    assert status_line(history) == "starting"
    history.joining(1, 2)
    assert status_line(history) == "joining 1/2 hosts"
    history.joining(2, 2)
    assert status_line(history) == "starting"
    history.started(0, ["a", "a", "b", "b"])
    history.joining(3, 4)
    assert status_line(history) == "running 4 ranks"
    history.progressed(2, Progress(1, None, [(1000, {"loss": 0.9})]))
    assert status_line(history) == "step 1,000 | loss 0.9"
    history.progressed(2, Progress(20, 0.5, [(1020, {"loss": 0.43219, "work_seconds": 0.01})]))
    assert status_line(history) == "step 1,020 | 40 steps/s | loss 0.4322"
    history.failed(0, 3, "rank 3 on b was killed\nmore")
    assert status_line(history) == "after a failure: rank 3 on b was killed"
    history.started(1, ["a", "a", "b", "b"])
    assert status_line(history) == "running 4 ranks | 1 restart"
    history.progressed(0, Progress(1, None, [(1010, {"loss": 0.5})]))
    now = 75
    history.finished(True)
    now = 500
    assert status_line(history) == "succeeded after 1 min 15 s | step 1,010 | loss 0.5 | 1 restart"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.dictionaries(st.text(), st.floats(), max_size=8), st.floats(), st.floats(), st.text())
def test_the_line_is_short_and_plain_whatever_is_reported(metrics, step, elapsed, cause):
    history = History()
    history.started(0, ["a"])
    history.progressed(0, Progress(1, None, [(0, {})]))
    history.progressed(0, Progress(1, elapsed, [(step, metrics)]))
    line = status_line(history)
    history.failed(0, 0, cause)
    line += status_line(history)
    assert len(line) < 700
    assert not [character for character in line if unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")]


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (duration, 0.0421, "42.1 ms"),
        (duration, 0.9999, "1 s"),
        (duration, 59.99, "1 min 00 s"),
        (duration, 7380, "2 h 03 min"),
        (figure, 123456.7, "123,457"),
        (figure, 3e-5, "3e-05"),
        (rate, 2.5, "2.5 s/step"),
        (rate, 0.0004, "2,500 steps/s"),
    ],
)
def test_figures_are_written_for_people(write, value, text):
    assert write(value) == text
