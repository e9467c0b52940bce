"""Joining, restarting and elastic membership, by a clock that the test advances."""

import pytest

from flytekitplugins.distributed.checkpoints.requests import AwaitSaves
from flytekitplugins.distributed.diagnosis.faults import Fault, Kind
from flytekitplugins.distributed.runtime.coordinator.logic import AskToStart, Departing, Restarting, Stopping
from flytekitplugins.distributed.runtime.protocol import messages as m
from tests.runtime.coordinator.staging import Stage, peer


def test_ranks_start_when_the_last_host_joins_and_work_when_the_last_rank_is_ready():
    stage = Stage().join(2, 0).wait(60)
    assert stage.restart_count is None
    stage.join(1).ready(2, 0)
    assert stage.restart_count == 0 and stage.assignments(0) == 0
    stage.ready(1)
    assert [stage.assignments(rank) for rank in range(3)] == [1, 1, 1]


def test_absent_hosts_are_named_while_they_are_awaited_and_when_the_time_is_up():
    stage = Stage(4, join_timeout=30).join(0, 2).wait(29)
    assert stage.reminders(2) == ["Waiting for h1, h3 to join (2 of 4 are here)."] * 3
    assert not stage.has_ended
    cause = stage.wait(2).verdict.cause
    assert cause.retryable and cause.headline.startswith("h1, h3 did not join within join_timeout (30 s)")


def test_hosts_that_join_after_another_has_failed_its_check_get_its_verdict():
    stage, fault = Stage(), Fault(kind=Kind.RAISED, summary="has too few GPUs", host="h2", retryable=True)
    stage.apply(stage.coordinator.receive(2, m.Join(peer(2), 900, fault))).join(0, 1)
    assert stage.verdict.cause == fault and all(stage.has_heard_the_end(host) for host in range(3))


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize(
    ("usual", "small"),
    [((8, 8), (1, 0)), ((8, 8), (7, 7)), ((1, 8), (1, 4)), ((32, 0), (1, 0))],
    ids=["no GPU", "one GPU fewer", "a rank per host", "Neuron"],
)
def test_a_registered_job_under_auto_fails_retryably_and_names_its_smaller_host(usual, small, is_first):
    stage = Stage(nproc_per_node="auto", has_equal_hosts=True)
    for host in (1, 0, 2) if is_first else (0, 2, 1):
        ranks, gpus = small if host == 1 else usual
        stage.join(host, ranks=ranks, gpus=gpus)
    cause = stage.verdict.cause
    assert cause.retryable and stage.restart_count is None
    assert cause.headline.startswith(f"h1 has {small[1]} GPU(s) and {small[0]} rank(s), but h0 has {usual[1]} GPU(s)")


@pytest.mark.parametrize("options", [{"nproc_per_node": "auto"}, {"has_equal_hosts": True}], ids=str)
def test_other_jobs_may_have_unequal_hosts(options):
    assert Stage(2, **options).join(0, gpus=8).join(1, gpus=4).restart_count == 0


def test_a_host_that_is_lost_before_the_start_can_be_replaced():
    stage = Stage().join(0, 1)
    stage.lose(1)
    assert stage.join(2).wait(60).restart_count is None
    assert stage.join(1).restart_count == 0


@pytest.mark.parametrize("joined", [(0, 1), (0, 1, 2)])
def test_a_stop_before_the_ranks_work_ends_the_job_at_once(joined):
    stage = Stage(max_restarts=3).join(*joined)
    stage.signal_host(1)
    assert stage.verdict.cause.headline.startswith("h1 was stopped by SIGTERM")


def test_ranks_that_never_start_are_named_and_not_restarted():
    stage = Stage(join_timeout=30, max_restarts=3).join(0, 1, 2).ready(1).wait(31)
    assert stage.verdict.text.startswith("ranks 0, 2 did not start within join_timeout")


def test_restarts_are_counted_for_all_hosts_together():
    stage = Stage(max_restarts=2).start()
    for count in (1, 2):
        stage.fail(count)
        assert stage.wait(1).restart_count == count and not stage.has_ended
        stage.ready(0, 1, 2)
    stage.fail(0)
    assert stage.wait(1).verdict.cause.rank == 0
    assert [failure.rank for failure in stage.history.snapshot().failures] == [1, 2, 0]


@pytest.mark.parametrize("then", [Stage.lose, Stage.signal_host])
def test_ranks_do_not_restart_on_a_host_that_is_lost_or_stopping(then):
    stage = Stage(max_restarts=2).start()
    stage.fail(1)
    then(stage, 2)
    assert stage.wait(1).has_ended and stage.restart_count == 0


def test_a_job_that_may_not_start_is_asked_again_for_a_host_that_joined_meanwhile():
    stage = Stage(fewest=2, max_restarts=1, asks_to_start=True).join(0, 1, 2)
    assert stage.effects == [AskToStart(has_everyone=False)]
    stage.apply(stage.coordinator.hear_whether_to_start(False))
    assert stage.effects[1:] == [AskToStart(has_everyone=True)] and stage.restart_count is None
    assert stage.apply(stage.coordinator.hear_whether_to_start(True)).restart_count == 0


@pytest.mark.parametrize("event", [Stage.lose, Stage.signal_host])
def test_leave_to_start_that_comes_too_late_starts_nothing(event):
    stage = Stage(asks_to_start=True).join(0, 1, 2)
    event(stage, 1)
    assert stage.apply(stage.coordinator.hear_whether_to_start(True)).restart_count is None


def test_the_services_reply_reaches_only_the_rank_that_asked_and_only_in_its_own_round():
    stage = Stage(max_restarts=1).start()
    for _ in range(2):
        stage.say(1, m.ServiceRequest(7, AwaitSaves()))
    early, late = stage.effects
    stage.apply(stage.coordinator.reply(early, m.Reply(7, "early")))
    stage.fail(0)
    stage.wait(1).ready(0, 1, 2).apply(stage.coordinator.reply(late, m.Reply(7, "late")))
    assert [stage.orders(rank, m.Reply) for rank in range(3)] == [[], [m.Reply(7, "early")], []]
    assert stage.effects[2:] == [Restarting()]


@pytest.mark.parametrize("is_late", [False, True])
def test_the_deadline_stops_the_job_and_a_stop_is_announced_once(is_late):
    stage = Stage(max_restarts=1).start()
    stage.returns(*range(3 if is_late else 2))
    stage.apply(stage.coordinator.reach_deadline("its deadline")).signal_host(1)
    stage.done(0, 1, 2)
    assert stage.effects == [Stopping(is_late)]
    assert stage.verdict is None if is_late else stage.verdict.text == "The job reached its deadline, and was stopped."


def test_a_bug_of_the_plugin_is_not_restarted_and_does_not_wait_for_a_stop():
    stage = Stage(max_restarts=1).start()
    stage.signal_host(0)
    stage.apply(stage.coordinator.receive(2, m.HostFailed(0, Fault(kind=Kind.INTERNAL, summary="has a bug"))))
    assert stage.verdict.text == "h2 has a bug"


def elastic():
    return Stage(fewest=2, max_restarts=1).start()


def test_an_elastic_job_starts_with_its_fewest_hosts_if_host_0_is_one():
    stage = Stage(4, fewest=2, max_restarts=1).join(1, 2)
    assert not stage.was_started(1)
    assert stage.join(0).was_started(1)


def test_a_later_host_takes_the_rank_of_a_lost_one():
    stage = elastic()
    stage.lose(1)
    stage.wait(1).ready(0, world=2)
    stage.apply(stage.coordinator.receive(2, m.FromRank(1, 1, m.Ready(1, 2))))
    assignment = stage.orders(2, m.Assignment)[-1]
    assert [name for name, _, _ in assignment.hosts] == ["h0", "h2"]
    assert [position for position, _ in assignment.ranks] == [0, 1]


def test_admitting_a_host_to_an_elastic_job_spends_no_restart():
    stage = Stage(fewest=2, max_restarts=1).join(0, 1).ready(0, 1, world=2)
    assert stage.join(2).was_started(2)
    stage.retire(0)
    stage.retire(1)
    stage.wait(1).ready(0, 1, 2).fail(2)
    assert stage.wait(1).restart_count == 2 and not stage.has_ended


def test_an_elastic_job_goes_on_without_a_lost_host_while_it_has_restarts():
    stage = elastic()
    stage.lose(2)
    assert stage.wait(1).restart_count == 1
    stage.ready(0, 1, world=2).lose(1)
    assert stage.wait(1).verdict.cause.headline.startswith("rank 1 on h1 was lost")


def test_a_drained_host_of_an_elastic_job_leaves_after_the_ranks_have_saved():
    stage = elastic()
    stage.signal_host(2)
    assert stage.wait(5).was_asked_to_stop(0) and not stage.was_dismissed(2)
    stage.done(0, 1, 2)
    assert stage.was_dismissed(2) and not stage.was_started(2)
    assert stage.restart_count == 1 and not stage.has_ended


def dismiss_host_2(when):
    stage = elastic()
    if when == "while new ranks start":
        stage.fail(0)
        stage.wait(1).signal_host(2)
    else:
        stage.signal_host(2)
        stage.done(0, 1)
        stage.fail(2)
    [departing] = [each.peer for each in stage.effects if isinstance(each, Departing)]
    return stage, departing


@pytest.mark.parametrize("when", ["while new ranks start", "after its rank has failed"])
def test_a_dismissed_host_answers_the_service_until_it_has_left_and_the_job_does_not_wait_for_it(when):
    stage, departing = dismiss_host_2(when)
    assert stage.was_dismissed(2) and not stage.was_let_go(2) and stage.coordinator.can_be_asked(departing)
    assert stage.ready(0, 1, world=2).assignments(0) == 2
    assert stage.apply(stage.coordinator.let_go(departing)).was_let_go(2)
    stage.lose(2)
    assert not stage.coordinator.can_be_asked(departing)
    stage.done(0, 1)
    assert stage.verdict is None


def test_the_replacement_of_a_dismissed_host_is_not_let_go_in_its_place():
    stage, departing = dismiss_host_2("after its rank has failed")
    stage.lose(2)
    assert not stage.join(2).apply(stage.coordinator.let_go(departing)).was_let_go(2)


def test_a_host_that_is_dismissed_with_a_rank_ready_costs_a_restart():
    stage = Stage(fewest=2, max_restarts=1).join(0, 1, 2).ready(2)
    stage.signal_host(2)
    assert stage.wait(1).restart_count == 1 and not stage.was_started(2)


def test_a_drained_host_that_has_no_rank_yet_leaves_at_once():
    stage = Stage(fewest=2, max_restarts=1).join(0, 1).ready(0, 1, world=2).join(2)
    stage.signal_host(2)
    assert stage.was_dismissed(2) and not stage.was_asked_to_stop(0)
    stage.lose(2)
    stage.done(0, 1)
    assert stage.verdict is None


@pytest.mark.parametrize("hosts", [(0,), (2, 0), (0, 2)])
def test_a_stop_on_host_0_ends_an_elastic_job(hosts):
    stage = elastic()
    for host in hosts:
        stage.signal_host(host)
    stage.done(0, 1, 2)
    assert stage.verdict.cause.kind is Kind.STOPPED
