"""Deadlocks and silences, by a clock that the test advances. The test writes the ranks' records."""

import itertools

import pytest

from flytekitplugins.distributed.diagnosis.faults import Kind
from flytekitplugins.distributed.diagnosis.stacks import RETURNED
from flytekitplugins.distributed.frameworks.collectives import Collective, CollectiveRecord, GroupRecord
from flytekitplugins.distributed.runtime.protocol import messages as m
from tests.runtime.coordinator.staging import Stage


def record(*operations, is_open=False, group="default", members=None, is_complete=True, **last):
    """The last of the operations may be open."""
    last = {"is_awaited": is_open, **last}
    calls = [Collective(number=n, operation=each, signature=each) for n, each in enumerate(operations[:-1], start=1)]
    calls.append(
        Collective(number=len(operations), operation=operations[-1], signature=operations[-1], is_open=is_open, **last)
    )
    recorded = GroupRecord(title=group, members=members, last_number=len(calls), collectives=calls)
    return CollectiveRecord({group: recorded}, is_complete)


WAITING = record("sum", "sum", is_open=True)
BEHIND = record("sum")


def test_a_rank_that_has_returned_is_named_in_any_order_of_the_news():
    for order in itertools.permutations(range(3)):
        stage = Stage().start()
        stage.returns(1)
        for rank in order:
            stage.wait(7).stand_still(rank, BEHIND if rank == 1 else WAITING, is_at_barrier=rank == 1)
        cause = stage.wait(5).verdict.cause
        assert (cause.kind, cause.rank, cause.retryable) == (Kind.DEADLOCK, 1, False)


def test_the_smaller_party_of_a_mismatch_is_found_from_the_answers_of_all_ranks():
    stage = Stage().start()
    records = [record("sum", "broadcast", is_open=True), WAITING, WAITING]
    for rank in range(2):  # These two alone would not show which of them is wrong.
        stage.stand_still(rank, records[rank])
    stage.wait(1)
    for rank in range(3):
        stage.say(rank, m.Stack("here", None, records[rank]))
    assert stage.verdict.text.startswith("rank 0 on h0 entered broadcast as collective 2 of default, but ranks 1-2")


@pytest.mark.parametrize(
    ("waiting", "returned"),
    [
        pytest.param(WAITING, record("sum", "sum"), id="it has done its part"),
        pytest.param(WAITING, WAITING, id="it has left its part running"),
        pytest.param(record("sum", is_open=True, group="pair", members=[0, 2]), BEHIND, id="it is no member"),
        pytest.param(record("sum", "sum", is_open=True, is_awaited=False), BEHIND, id="nothing waits for it"),
        pytest.param(WAITING, record("sum", group="other", is_complete=False), id="its record is too short"),
    ],
)
def test_a_rank_may_return_while_others_wait_for_a_slow_third(waiting, returned):
    stage = Stage().start()
    stage.returns(1)
    stage.stand_still(1, returned, is_at_barrier=True)
    stage.stand_still(0, waiting)
    assert not stage.wait(3600).has_ended


@pytest.mark.parametrize(("barrier", "fails"), [(RETURNED, True), ("called save_checkpoint(1)", False)])
def test_a_collective_that_is_queued_on_a_gpu_need_not_be_awaited_against_a_rank_that_has_returned(barrier, fails):
    stage = Stage().start()
    stage.enter_barrier(1, barrier)
    stage.stand_still(1, BEHIND, is_at_barrier=True)
    stage.stand_still(0, record("sum", "sum", is_open=True, is_awaited=False, holds_device=True))
    assert stage.wait(30).has_ended is fails


def test_a_barrier_that_a_rank_has_passed_since_or_that_one_of_its_threads_waits_at_proves_nothing():
    stage = Stage().start()
    stage.enter_barrier(1)
    stage.stand_still(1, BEHIND, is_at_barrier=True)
    stage.enter_barrier(0)
    stage.enter_barrier(2)
    stage.stand_still(0, WAITING)
    stage.wait(10).enter_barrier(1, number=2)
    stage.stand_still(2, WAITING)
    stage.wait(10).stand_still(1, BEHIND, is_at_barrier=False)
    assert not stage.wait(3600).has_ended


def test_a_hang_is_blamed_on_the_rank_at_the_end_of_a_chain_of_waits():
    stage = Stage(hang_timeout=10).start()
    stage.report(0)
    stage.wait(11).say(0, m.Stack("a", None, record("sum", is_open=True, group="left", members=[0, 1])))
    stage.say(1, m.Stack("b", None, record("sum", is_open=True, group="right", members=[1, 2])))
    stage.say(2, m.Stack("c", None, CollectiveRecord({}, True)))
    lines = stage.verdict.text.splitlines()
    assert lines[0].startswith("rank 2 on h2 is the odd one out") and lines[3] == "Stack of rank 2:"
    assert lines[2] == "Unfinished: collective 1 of right, sum: entered by rank 1; not by rank 2."


def test_a_timeout_in_a_collective_that_all_ranks_had_entered_blames_no_other_rank():
    stage = Stage().start()
    stage.say(1, m.Failed(stage.fault(Kind.COLLECTIVE), WAITING))
    stage.wait(6)
    for rank in (0, 2):
        stage.say(rank, m.Stack("in all_reduce", None, WAITING))
    assert (
        stage.verdict.text.startswith("rank 1 on h1 was COLLECTIVE") and "entered by ranks 0-2." in stage.verdict.text
    )


@pytest.mark.parametrize(
    ("stacks", "headline"),
    [
        (["in all_reduce", "in load_batch"], "rank 1 on h1 is the odd one out"),
        (["in all_reduce", None], "rank 1 on h1 is the odd one out"),
        ([None, "in load_batch"], "rank 1 on h1 is the odd one out"),
        (["in load_batch", "in load_batch"], "rank 0 on h0 is stuck where all ranks are"),
    ],
)
def test_without_records_the_stacks_decide_between_two_ranks(stacks, headline):
    """``None`` is a rank that has returned."""
    stage = Stage(2, hang_timeout=10).start()
    stage.report(0)
    stage.returns(*(rank for rank, stack in enumerate(stacks) if stack is None))
    stage.wait(11)
    for rank, stack in enumerate(stacks):
        stage.send_stack(rank, stack or "in gather")
    assert stage.verdict.text.startswith(headline)


def seconds_until_stacks(stage):
    before = stage.requests_for_stack(0)
    return next(second for second in range(1, 5000) if stage.wait(1).requests_for_stack(0) > before)


@pytest.mark.parametrize(
    ("prepare", "seconds"),
    [
        pytest.param(lambda stage: None, 600, id="nothing is known"),
        pytest.param(lambda stage: stage.report(0, 0.1), 45, id="quick steps"),
        pytest.param(lambda stage: stage.report(0, 120), 1200, id="slow steps"),
        pytest.param(lambda stage: stage.returns(1), 45, id="a rank has returned"),
        pytest.param(lambda stage: stage.stand_still(1, WAITING), 45, id="a rank waits in a collective"),
        pytest.param(lambda stage: [stage.report(0, 0.1), stage.set_busy(0, True)], 600, id="a checkpoint"),
        pytest.param(lambda stage: stage.set_busy(0, True, is_writing=True), 45, id="writing a checkpoint"),
        pytest.param(lambda stage: [stage.report(0, 0.1), stage.wait(40).pulse(2)], 80, id="collectives are life"),
    ],
)
def test_stacks_are_logged_once_a_silence_is_long_for_this_job(prepare, seconds):
    prepare(stage := Stage().start())
    assert seconds_until_stacks(stage) == pytest.approx(seconds, abs=1)


def test_stacks_are_logged_while_a_checkpoint_is_written_although_hang_timeout_is_paused():
    stage = Stage(hang_timeout=10).start()
    stage.report(0, 0.1)
    stage.set_busy(0, True, is_writing=True)
    assert seconds_until_stacks(stage) == pytest.approx(45, abs=1) and not stage.has_ended


@pytest.mark.parametrize("hang_timeout", [None, 10])
def test_each_silence_is_logged_once_and_the_job_goes_on(hang_timeout, capsys):
    stage = Stage(hang_timeout=hang_timeout).start()
    stage.wait(601).send_stack(0, "in load_data")
    assert stage.wait(99).requests_for_stack(0) == 1 and not stage.has_ended
    log = capsys.readouterr().err
    assert log.count("No progress and no output for 603 s") == 1 and "in load_data" in log
    stage.print(0, "alive")
    assert seconds_until_stacks(stage) == pytest.approx(1400, abs=1)
