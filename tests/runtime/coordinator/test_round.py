"""Barriers, stopping, hangs and blame within one start of the ranks, by a clock that the test advances."""

import itertools

import pytest

from flytekitplugins.distributed.diagnosis.faults import Fault, Kind
from tests.runtime.coordinator.staging import Stage


@pytest.mark.parametrize(("is_broadcast", "replies"), [(False, [None, ["a", "b", "c"], None]), (True, ["b"] * 3)])
def test_a_barrier_opens_when_the_last_rank_comes(is_broadcast, replies):
    for order in itertools.permutations(range(3)):
        stage = Stage().start()
        for rank in order:
            assert not any(stage.barrier_replies(each) for each in range(3))
            stage.enter_barrier(rank, value="abc"[rank], root=1, is_broadcast=is_broadcast)
        assert [stage.barrier_replies(rank) for rank in range(3)] == [[reply] for reply in replies]


def test_a_rank_that_leaves_a_barrier_is_named_to_those_before_and_after_it():
    for order in itertools.permutations(range(3)):
        stage = Stage().start()
        for rank in order:
            stage.leave_barrier(1) if rank == 1 else stage.enter_barrier(rank)
        assert stage.barrier_replies(0) == stage.barrier_replies(2) == ["Rank 1 on h1 raised OSError"]
        for rank in order:
            stage.enter_barrier(rank, value=rank, number=2)
        assert stage.barrier_replies(0)[-1] == [0, 1, 2]


def test_ranks_at_different_barriers_fail_the_job():
    stage = Stage().start()
    stage.enter_barrier(0, "called save_checkpoint(1)")
    stage.returns(2)
    stage.wait(1)  # The third rank has yet to show which of the two is the odd one.
    stage.enter_barrier(1, "called save_checkpoint(1)")
    text = stage.wait(1).verdict.text
    assert text.startswith(
        "rank 2 on h2 has returned from the function, but ranks 0-1 have called save_checkpoint(1)\n"
    )


def test_between_equal_parties_the_rank_that_has_made_a_call_is_blamed():
    stage = Stage().start()
    stage.enter_barrier(0, "called load_state()")
    stage.returns(2)
    assert stage.wait(6).verdict.text.startswith("rank 0 on h0 has called load_state(), but rank 2 has returned")


def test_all_ranks_stop_one_call_after_the_highest_count_and_a_failed_rank_is_not_awaited():
    for order in itertools.permutations(range(3)):
        stage = Stage().start()
        stage.signal_host(0)
        for rank in order:
            assert stage.was_asked_to_stop(rank) and not stage.stop_calls(rank)
            stage.fail(2) if rank == 2 else stage.count_stop_calls(rank, 40 + rank)
        assert stage.wait(1).stop_calls(0) == stage.stop_calls(1) == [42]


def test_ranks_have_the_whole_grace_period_and_a_second_signal_does_not_extend_it():
    stage = Stage(grace_period=60).start()
    stage.signal_host(1)
    stage.fail(0, Kind.COLLECTIVE)
    stage.wait(30).signal_host(2)
    assert not stage.wait(29).has_ended
    assert stage.wait(2).verdict.text.startswith("rank 1 on h1 was stopped by SIGTERM")


def test_a_host_that_is_lost_while_stopping_ends_the_grace_period():
    stage = Stage(grace_period=60).start()
    stage.signal_host(1)
    stage.lose(1)
    assert stage.wait(1).verdict.cause.kind is Kind.STOPPED


def test_a_result_that_outlasts_the_grace_period_is_lost():
    stage = Stage(grace_period=10).start()
    stage.returns(0, 1, 2)
    stage.signal_host(0)
    assert not stage.was_asked_to_stop(0)
    assert stage.wait(11).verdict.cause.kind is Kind.STOPPED


def test_a_peers_error_waits_for_its_cause():
    stage = Stage().start()
    stage.fail(0, Kind.COLLECTIVE)
    stage.wait(4.5).print(2, "batch 41 looks odd")
    stage.fail(2)
    verdict = stage.wait(0.3).verdict
    assert (verdict.cause.rank, list(verdict.last_lines)) == (2, ["batch 41 looks odd"])
    assert verdict.text.endswith("Also failed, after it or because of it: rank 0.")


@pytest.mark.parametrize("handling", [None, Fault(kind=Kind.RAISED, summary="raised ValueError")])
def test_a_peers_error_with_no_cause_is_explained_by_the_stacks(handling):
    stage = Stage().start()
    stage.fail(0, Kind.COLLECTIVE)
    stage.fail(1, Kind.COLLECTIVE)
    assert stage.wait(5.2).requests_for_stack(2) == 1
    stage.send_stack(2, "in clean_up", handling)
    told = "raised ValueError" if handling else "did not take part in a collective"
    assert stage.wait(4).verdict.text.startswith(f"rank 2 on h2 {told}")


def test_the_hang_clock_starts_at_the_first_report_and_any_rank_resets_it():
    stage = Stage(hang_timeout=10).start().wait(100)
    for rank in range(3):
        stage.report(rank)
        assert stage.wait(10).requests_for_stack(0) == 0
    stage.wait(1).send_stack(0, "in all_reduce")
    stage.send_stack(2, "in all_reduce")
    verdict = stage.wait(4).verdict
    assert verdict.text.startswith("rank 1 on h1 is the odd one out") and "no answer" in verdict.text


def test_a_checkpoint_pauses_the_hang_clock_for_an_hour_at_most():
    stage = Stage(hang_timeout=10).start()
    stage.report(0)
    stage.set_busy(1, True)
    stage.wait(100).set_busy(1, False)
    stage.wait(9).set_busy(2, True)
    assert not stage.wait(3590).has_ended
    assert "a checkpoint has taken more than 3600 s" in stage.wait(20).verdict.text


def test_the_hang_clock_ends_when_all_ranks_have_returned():
    stage = Stage(hang_timeout=10).start()
    stage.report(0)
    stage.returns(0, 1, 2)
    stage.wait(100).done(0, 1, 2)
    assert stage.verdict is None
