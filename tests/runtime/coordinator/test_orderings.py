"""Every order in which the coordinator can hear of faults, stop signals, returns, barriers and stale messages."""

import itertools

import pytest

from flytekitplugins.distributed.diagnosis.faults import Kind
from tests.runtime.coordinator.staging import Stage

EVENTS = {
    "0 returns": lambda stage: stage.returns(0),
    "0 is at a barrier": lambda stage: stage.enter_barrier(0),
    "1 raises": lambda stage: stage.fail(1),
    "1 is killed": lambda stage: stage.fail(1, Kind.KILLED),
    "2 has a peer's error": lambda stage: stage.fail(2, Kind.COLLECTIVE),
    "h2 is signalled": lambda stage: stage.signal_host(2),
    "2 is signalled": lambda stage: stage.signal_rank(2),
    "h1 is lost": lambda stage: stage.lose(1),
    "stale": lambda stage: (stage.fail(0, Kind.KILLED, restart=0), stage.signal_rank(0, 0), stage.done(1, restart=0)),
}


def on_its_last_restart():
    stage = Stage(max_restarts=1).start()
    stage.fail(0)
    return stage.wait(1).ready(0, 1, 2)


@pytest.mark.parametrize("pause", [0, 0.1])
@pytest.mark.parametrize("stop", [None, "h2 is signalled", "2 is signalled"])
@pytest.mark.parametrize("waiting", ["0 returns", "0 is at a barrier"])
@pytest.mark.parametrize("fault", ["1 raises", "1 is killed", "h1 is lost"])
def test_the_cause_is_the_fault_or_the_stop_whichever_came_first(fault, waiting, stop, pause):
    for order in itertools.permutations(filter(None, [fault, waiting, stop, "2 has a peer's error", "stale"])):
        stage = on_its_last_restart()
        for event in order:
            EVENTS[event](stage)
            stage.wait(pause)
        cause = stage.wait(21).verdict.cause
        is_stop = stop and order.index(stop) < order.index(fault)
        assert (cause.rank, cause.kind is Kind.STOPPED) == ((2, True) if is_stop else (1, False)), order
        assert stage.restart_count == 1


@pytest.mark.parametrize("stop", ["h2 is signalled", "2 is signalled"])
def test_a_result_counts_only_if_every_rank_had_returned_before_the_stop(stop):
    for order in itertools.permutations([0, 1, 2, stop, "stale"]):
        stage = on_its_last_restart()
        for event in order:
            EVENTS[event](stage) if event in EVENTS else stage.returns(event)
        assert not stage.has_ended
        stage.done(0, 1, 2)
        if all(order.index(rank) < order.index(stop) for rank in range(3)):
            assert (stage.verdict, stage.results) == (None, {0: "the result"}), order
        else:
            assert stage.verdict.cause.kind is Kind.STOPPED, order


def test_success_needs_every_rank_and_stale_messages_do_not_stand_in_for_one():
    for order in itertools.permutations([0, 1, 2, "stale"]):
        stage, left = on_its_last_restart(), {0, 1, 2}
        for event in order:
            EVENTS[event](stage) if event in EVENTS else stage.done(event)
            left.discard(event)
            assert stage.has_ended == (not left), order
        assert stage.verdict is None


@pytest.mark.parametrize("fault", ["1 raises", "1 is killed", "h1 is lost"])
def test_a_fault_before_a_ranks_result_fails_the_job_although_all_have_returned(fault):
    for order in itertools.permutations([0, 2, fault, "stale"]):
        stage = on_its_last_restart()
        stage.returns(0, 1, 2)
        for event in order:
            EVENTS[event](stage) if event in EVENTS else stage.done(event)
        assert stage.wait(1).verdict.cause.rank == 1, order


def test_how_a_ranks_process_ends_after_its_own_report_changes_nothing():
    stage = Stage().start()
    stage.done(1)
    stage.fail(1, Kind.KILLED)
    stage.done(0, 2)
    assert stage.verdict is None

    stage = Stage().start()
    stage.fail(1)
    stage.fail(1, Kind.KILLED)
    assert stage.wait(1).verdict.cause.kind is Kind.RAISED


def test_nothing_that_comes_after_the_verdict_gives_a_second_one():
    for event in EVENTS.values():
        stage = on_its_last_restart()
        stage.done(0, 1, 2)
        event(stage)
        assert stage.wait(30).verdict is None
