import math
import pickle
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed.monitor.history import MAX_LINES, MAX_METRICS, History
from flytekitplugins.distributed.monitor.series import MAX_POINTS, Series
from flytekitplugins.distributed.monitor.timeline import Progress


def report(history, rank, step, elapsed=None, **metrics):
    history.progressed(rank, Progress(1, elapsed, [(step, metrics)]))


def started(ranks=2):
    history = History()
    history.started(0, ["a"] * ranks)
    return history


def test_a_point_holds_the_mean_and_range_of_all_ranks_and_the_latest_value_is_the_lowest_ranks():
    history = started(3)
    for rank, loss in ((2, 6.0), (1, 1.0), (2, 2.0)):
        report(history, rank, 5, loss=loss)
    curve = history.snapshot().metrics["loss"]
    assert curve.points == (pytest.approx((5, 3.0, 1.0, 6.0, 3)),)
    assert curve.latest == 1.0


def test_a_long_curve_keeps_its_whole_span_and_a_single_spike():
    series = Series()
    for step in range(20_000):
        series.add(0, step, 99.0 if step == 12_345 else 1.0)
    points = series.curve().points
    assert MAX_POINTS / 2 <= len(points) <= MAX_POINTS
    assert points[0].step < 200
    assert points[-1].step > 19_800
    assert [point.step for point in points if point.high == 99] == [pytest.approx(12_345, abs=128)]


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.tuples(st.floats(-1e15, 1e15), st.floats(allow_nan=False, allow_infinity=False)), min_size=1))
def test_thinning_loses_no_value_and_no_extreme(samples):
    samples = samples + [(step, 0.0) for step in range(300)]
    series = Series()
    for step, value in samples:
        series.add(0, step, value)
    points = series.curve().points
    assert len(points) <= MAX_POINTS
    assert sum(point.weight for point in points) == len(samples)
    assert min(point.low for point in points) == min(value for _, value in samples)
    assert max(point.high for point in points) == max(value for _, value in samples)
    assert all(point.low <= point.mean <= point.high for point in points)


def test_values_that_are_not_finite_are_noted_and_kept_off_the_curve():
    history = started()
    report(history, 0, 1, loss=2.0)
    report(history, 0, 3, loss=math.nan)
    report(history, 1, 2, loss=math.inf)
    report(history, 1, math.nan, loss=7.0)
    curve = history.snapshot().metrics["loss"]
    assert [point.mean for point in curve.points] == [2.0]
    assert curve.first_not_finite == (1, 2)


def test_a_restart_redraws_the_steps_that_are_done_again_and_keeps_the_last_lines():
    history = started()
    for step in range(1, 6):
        report(history, 0, step, 1.0, loss=1.0)
    report(history, 0, 6, 1.0, loss=math.nan)
    history.printed(1, ["about to fail"])
    history.failed(0, 1, "rank 1 on a failed\n\nTraceback")
    history.started(1, ["a", "a"])
    assert history.snapshot().leader.step is None
    report(history, 0, 4, loss=0.5)

    job = history.snapshot()
    assert [(point.step, point.mean) for point in job.metrics["loss"].points] == [(1, 1), (2, 1), (3, 1), (4, 0.5)]
    assert job.metrics["loss"].first_not_finite is None
    assert job.ranks[1].lines == ("about to fail",)
    (failure,) = job.failures
    assert (failure.rank, failure.step, failure.cause, failure.details) == (1, 6, "rank 1 on a failed", "Traceback")


@pytest.mark.parametrize(
    ("batches", "seconds"),
    [
        pytest.param([(0, None), (10, 2.0), (20, 2.0)], 0.2, id="a report every ten steps"),
        pytest.param([(0, None), (0, 1.0), (1, 1.0)], 2.0, id="two reports a step"),
        pytest.param([(0, None), (10, 1.0), (0, 9.0), (10, 1.0)], 0.1, id="steps that begin again each epoch"),
        pytest.param([(0, None), (1, 60.0)] + [(n, 1.0) for n in range(2, 100)], 1.0, id="a slow first step fades"),
    ],
)
def test_the_pace_is_in_seconds_per_step(batches, seconds):
    history = started()
    for step, elapsed in batches:
        report(history, 0, step, elapsed)
    assert history.snapshot().leader.pace.per_step == pytest.approx(seconds, rel=0.01)


def test_lines_are_kept_as_a_terminal_would_show_them():
    history = started()
    history.printed(0, ["\x1b[31mred\x1b[0m\x07", "10%\r50%\r100%\r\n", "bad \udc80byte", "x" * 10**6])
    assert history.snapshot().ranks[0].lines == ("red", "100%", "bad byte", "x" * 297 + "...")


def test_a_long_failure_keeps_its_cause_and_its_innermost_frame():
    history = started()
    history.failed(0, 0, "the cause\n" + "frame\n" * 10**5 + "innermost")
    (failure,) = history.snapshot().failures
    assert failure.cause == "the cause"
    assert failure.details.endswith("innermost")
    assert len(failure.details) < 60_000


def test_the_record_grows_only_by_a_few_numbers_per_restart():
    history = started()

    def size_after(steps):
        for n in steps:
            report(history, n % 2, n, 0.5, loss=1.0, **{f"metric {n}": 1.0})
            history.printed(n % 2, [f"line {n}"])
            history.checkpointed(n, f"s3://bucket/{n}")
            if n % 10 == 0:
                history.failed(n // 10, 0, "cause")
                history.started(n // 10 + 1, ["a", "a"])
        return len(pickle.dumps({name: value for name, value in vars(history).items() if name != "_lock"}))

    restarts = (7200 - 900) // 10
    assert size_after(range(900)) + 80 * restarts > size_after(range(900, 7200))
    job = history.snapshot()
    assert (len(job.metrics), job.metrics_dropped) == (MAX_METRICS, True)
    assert (job.checkpoint_count, job.checkpoints[-1].step) == (7200, 7199)
    assert (len(job.ranks[1].lines), job.ranks[1].lines[-1]) == (MAX_LINES, "line 7199")


def test_saves_do_not_make_the_record_grow():
    history = started()

    def size_after(steps):
        for step in steps:
            history.spent("saving", 0.1, step)
        return len(pickle.dumps(history.snapshot()))

    assert size_after(range(900)) * 1.1 > size_after(range(900, 7200))


def test_a_snapshot_is_whole_and_stays_as_it_was_while_events_come():
    history = started()
    report(history, 0, 0, a=0.0, b=0.0)
    first = history.snapshot()
    writer = threading.Thread(target=lambda: [report(history, 0, n, a=n, b=n) for n in range(1, 10_000)])
    writer.start()
    while writer.is_alive():
        job = history.snapshot()
        assert job.metrics["a"] == job.metrics["b"]
        assert job.metrics["a"].latest == job.leader.step
    assert history.snapshot().leader.step == 9_999
    assert (first.ranks[0].step, len(first.metrics["a"].points)) == (0, 1)
