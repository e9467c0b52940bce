"""When a save is due: the rule on a fake clock, what it counts, and how the ranks agree on it."""

import ctypes
import itertools
import os
import random
import signal
import time
from datetime import timedelta

import pytest

from flytekitplugins.distributed import DistributedError, get_context
from flytekitplugins.distributed.checkpoints.cadence import Experience, save_interval
from flytekitplugins.distributed.concurrency import start_thread
from flytekitplugins.distributed.runtime.protocol import messages as m
from flytekitplugins.distributed.runtime.rank.agreements import Agreements
from flytekitplugins.distributed.testing import fake_context
from tests.checkpoints.state_cases import on_ranks
from tests.monitor.test_time_split import Attempt
from tests.rigs.processes import wait_until
from tests.runtime.coordinator.staging import Stage

WEEK, STEP = 7 * 86400, 1


def lifetimes(between_failures, seed):
    """The seconds from each start of the ranks to their failure. The last start lives until the week is over."""
    draw, left = random.Random(seed), WEEK
    while (life := draw.expovariate(1 / between_failures)) < left:
        left -= life
        yield life
    yield left


def kept_by_the_rule(lives, pause):
    kept, training, known_pause = 0, 0, 0
    for failures, life in enumerate(lives):
        while True:
            interval = STEP
            while (due := save_interval(Experience(known_pause, training + interval, failures))) > interval + 0.01:
                interval = due
            if interval + pause > life:
                break
            kept, training, life, known_pause = kept + interval, training + interval, life - interval - pause, pause
        training += min(life, interval)
    return kept + min(life, interval)


def kept_by(interval, lives, pause):
    return sum(life // (interval + pause) * interval for life in lives) + min(lives[-1] % (interval + pause), interval)


@pytest.mark.parametrize("pause", [0.1, 1, 10, 60])
@pytest.mark.parametrize("between_failures", [600, 3600, 6 * 3600, 2 * 86400])
def test_the_rule_keeps_nearly_as_much_as_the_best_fixed_interval(pause, between_failures):
    weeks = [list(lifetimes(between_failures, seed)) for seed in range(2 if between_failures < 10**4 else 10)]
    best = max(sum(kept_by(1.1**power, lives, pause) for lives in weeks) for power in range(120))
    share = sum(kept_by_the_rule(lives, pause) for lives in weeks) / best
    print(f"share {share:.4f}")
    assert share >= 0.97


def test_pauses_take_at_most_a_twentieth_until_the_second_failure_and_the_interval_grows():
    assert [save_interval(Experience(2, 300, failures)) for failures in (0, 1, 2)] == pytest.approx([38, 38, 20])
    assert save_interval(Experience(2, 10_000, 0)) == 200
    assert save_interval(Experience(0, 10_000, 0)) == 0


def stopped(attempt, *, is_stored):
    attempt.now += 9
    attempt.history.spent("saving", 9, attempt.step, True)
    if is_stored:
        attempt.history.checkpointed(attempt.step, "uri")
    return attempt.fail()


def test_only_failures_that_lost_work_count_and_they_count_over_all_attempts():
    first = Attempt().start().train(10).save(2).train(5).fail()  # A crash.
    first.start(loads=(10, 1), setting_up=4).fail()  # A crash before the first step.
    stopped(first.start(loads=(10, 1)).train(10), is_stored=True)
    second = stopped(Attempt().start(loads=(20, 1)).train(10), is_stored=False)
    third = Attempt().start(loads=(20, 1)).train(10).save(3).train(1).save(300).train(1)
    seen = Experience.of([first.end(False), second.end(False), *third.history.attempts()])
    assert (seen.failures, seen.pause, seen.training) == (2, 3, pytest.approx(47, abs=4))


def test_an_attempt_whose_host_vanished_counts_although_its_record_shows_no_end():
    vanished, retry = Attempt().start().train(10).save(2).train(5), Attempt().start(loads=(10, 1))
    assert Experience.of([*vanished.history.attempts(), *retry.history.attempts()]) == Experience(2, 15, 1)


def propose(stage, turn):
    stage.coordinator._round.propose_save(turn)
    return stage.wait(0.1).orders(0, m.SaveDue)[-1].poll


def test_a_poll_that_a_rank_does_not_answer_is_withdrawn_and_its_late_answer_is_ignored():
    stage = Stage(2).start()
    stage.say(0, m.Calls(5, first := propose(stage, 1)))
    assert stage.wait(2.2).orders(0, m.SaveAt) == [m.SaveAt(None)]
    second = stage.orders(0, m.SaveDue)[-1]
    for rank, count, poll in [(1, 5, first), (0, 6, second.poll), (1, 8, second.poll)]:
        stage.say(rank, m.Calls(count, poll))
    assert second.turn == 1 and stage.wait(10).orders(1, m.SaveAt) == [m.SaveAt(None), m.SaveAt(9)]


@pytest.mark.parametrize("order", ["save, stop", "stop, save"])
@pytest.mark.parametrize("call", range(2, 6))
def test_a_loop_that_asks_both_questions_never_stops_without_its_save(order, call):
    (agreements := Agreements()).expect_stop()
    agreements.stop_at(call)
    for _ in range(5):
        answers = {name: agreements.should_stop(for_a_save=name == "save") for name in order.split(", ")}
        if answers["stop"]:
            break
    assert answers == {"save": True, "stop": True}


def calls_that_are_due(seconds: float) -> list[str]:
    """The ranks run at different speeds, and nothing else keeps them in step."""
    ctx, due = get_context(), []
    for call in itertools.count(1):
        time.sleep(random.random() * 0.002 * (1 + ctx.rank))
        if ctx.should_save(timedelta(seconds=seconds) if seconds else None):
            due.append(call)
            if len(due) % 2:  # Every other answer is ignored.
                with ctx.save_checkpoint(call, background=True) as folder:
                    (folder / "file").touch()
        if len(due) == 6:
            break
    return [str(due)]


@pytest.mark.parametrize("seconds", [0, 0.03], ids=["by the rule", "by the clock"])
def test_a_save_is_due_at_the_same_call_on_all_ranks(seconds):
    first, *others = on_ranks(3, calls_that_are_due, seconds=float(seconds))
    assert others == [first, first] and first.startswith("[1, ") == (not seconds)


def holds_the_gil(flag: str) -> list[int]:
    """Rank 1 waits, with the GIL held, for something that rank 0 does only after its next calls."""
    ctx, soon = get_context(), timedelta(seconds=0.2)
    ctx.should_save(soon)
    if ctx.rank == 1:
        assert ctypes.PyDLL(None).system(f"until [ -e '{flag}' ]; do sleep 0.02; done".encode()) == 0
    else:
        time.sleep(0.5)
    first = ctx.should_save(soon)
    open(flag, "w").close()
    return [0 if first else next(call for call in itertools.count(1) if time.sleep(0.01) or ctx.should_save(soon))]


def test_a_rank_that_holds_its_gil_while_it_waits_for_a_peer_causes_no_deadlock(tmp_path, time_limits):
    time_limits(save_agreement=0.5)
    first, second = on_ranks(2, holds_the_gil, flag=str(tmp_path / "flag"))
    assert first == second


def own_loop() -> list[int]:
    ctx = get_context()
    if checkpoint := ctx.load_checkpoint():
        return [checkpoint.step]
    for step in itertools.count(1):
        if step == 3 and ctx.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        if ctx.should_save(timedelta(days=1)):
            with ctx.save_checkpoint(step) as folder:
                (folder / "file").touch()
        if ctx.should_stop():
            break
    return []


def test_a_stop_signal_makes_a_save_due(tmp_path):
    with pytest.raises(DistributedError, match="SIGTERM"):
        on_ranks(2, own_loop, tmp_path)
    assert min(on_ranks(2, own_loop, tmp_path)) >= 3


def waits_for_its_upload(folder: str) -> list[bool]:
    ctx, soon = get_context(), timedelta(milliseconds=1)
    with ctx.save_checkpoint(1, background=True) as files:
        (files / "file").write_text("weights")
    while_uploading = [time.sleep(0.01) or ctx.should_save(soon) for _ in range(30)]
    open(f"{folder}/asked", "w").close()
    wait_until(lambda: ctx.should_save(soon), "a save to be due")
    return while_uploading


def test_no_save_is_due_while_an_upload_runs(bucket, tmp_path):
    upload = bucket.hold("*/files/file")
    start_thread(lambda: (wait_until((tmp_path / "asked").exists, "the rank to have asked"), upload.lift()))
    assert not any(on_ranks(1, waits_for_its_upload, f"{bucket.prefix}/run", folder=str(tmp_path)))


def test_a_number_counts_calls_and_a_fake_stop_comes_at_its_step():
    with fake_context(stop_at=7) as ctx:
        answers = [(ctx.should_save(3), ctx.should_stop()) for _ in range(7)]
    assert [step for step, (saves, _) in enumerate(answers, 1) if saves] == [3, 6, 7]
    assert [stops for _, stops in answers] == [False] * 6 + [True]


@pytest.mark.parametrize("every", [0, -1, 2.5, 60.0, True, "10", timedelta(0)])
def test_a_bad_interval_is_refused(every):
    with fake_context() as ctx, pytest.raises(ValueError, match=r"every is a whole number .* a datetime\.timedelta"):
        ctx.should_save(every)
