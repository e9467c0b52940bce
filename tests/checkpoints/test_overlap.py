"""Two jobs in one location: an attempt and its retry, an execution and its recovery, and two unrelated runs."""

from pathlib import Path

import pytest

from flytekitplugins.distributed import DistributedError, Keep
from tests.checkpoints.jobs import flyte_attempt


@pytest.fixture(params=["default storage", "checkpoint_dir", "checkpoint_dir with no attempt numbers"])
def attempt(request, job, root):
    """Makes the job of an attempt, on a host whose clock is days off. Slurm, for one, does not number attempts."""

    def make(number):
        where = flyte_attempt(root, number) if request.param == "default storage" else root
        origin = {"run": f"job {number}"} if "no attempt" in request.param else {"attempt": number}
        made = job(where, skew=(-1) ** number * 10**6, **origin)
        made.locations.write_history(made.storage)
        return made

    make.is_numbered = "no attempt" not in request.param
    return make


def keeps_renewing(job, *, then=lambda: None, at=float("inf")):
    def on_sleep():
        job.store.lease.renew()
        if job.time.now >= at:
            job.time.on_sleep = lambda: None
            then()

    job.store.lease.renew()
    job.time.on_sleep = on_sleep


@pytest.mark.parametrize("signalled", [True, False])
def test_a_retry_waits_for_the_save_in_flight(signalled, attempt, time):
    old = attempt(0)
    old.save(1)
    if signalled:
        old.store.lease.stop()
    commit = old.start_save(23)
    keeps_renewing(old, then=lambda: (commit(), old.store.close()), at=35)
    assert attempt(1).step() == 23
    assert 35 <= time.now <= 36


def test_a_retry_waits_for_a_stopping_attempt_that_has_not_begun_to_save(attempt, time):
    old = attempt(0)
    assert old.step() is None
    old.store.lease.stop()
    keeps_renewing(old, then=lambda: (old.save(23), old.store.close()), at=20)
    assert attempt(1).step() == 23


def test_the_wait_ends_with_what_is_left_of_the_grace_period(attempt, time):
    old = attempt(0)
    old.save(1)
    old.store.lease.stop()
    old.start_save(2)
    time.sleep(45)
    keeps_renewing(old)
    assert (attempt(1).step(), time.now) == (1, 60)


@pytest.mark.parametrize("ending", ["closed", "closed while saving", "killed while training"])
def test_nothing_waits_for_an_attempt_that_has_ended(ending, attempt, time):
    old = attempt(0)
    commit = old.start_save(1)
    old.store.lease.renew()
    commit()
    if ending == "closed while saving":
        old.store.lease.stop()
        old.start_save(2)
    old.store.lease.renew()
    if ending != "killed while training":
        old.store.close()
    assert (attempt(1).step(), time.now) == (1, 0)


def test_an_attempt_that_was_killed_while_saving_costs_one_short_wait_and_is_cleared_away(attempt, root, time):
    old = attempt(0)
    old.save(1)
    old.start_save(2)
    old.store.lease.renew()
    assert (attempt(1).step(), time.now) == (1, 10)
    later = attempt(2)
    assert (later.step(), time.now) == (1, 10)
    later.save(3)
    later.save(4)
    assert sorted(path.name.split("-")[2] for path in root.rglob("*-step-*")) == ["3", "4"]


@pytest.mark.slow
def test_an_object_stores_own_clock_shows_that_a_grace_period_is_over(job, blobstore, s3, time):
    from time import sleep

    old = job(blobstore.prefix, backends=s3, grace=1)
    old.start_save(1)
    old.store.lease.renew()
    sleep(2)
    assert (job(blobstore.prefix, backends=s3, attempt=1).step(), time.now) == (None, 0)


def test_an_outage_is_not_taken_for_the_earlier_attempts_death(attempt, time):
    old = attempt(0)
    commit = old.start_save(23)
    old.store.lease.renew()
    retry = attempt(1)

    def outage(name, arguments, call):
        if 1 <= time.now < 30:
            raise TimeoutError
        return call()

    retry.intercept = outage
    time.on_sleep = lambda: time.now >= 38 and old.store.lease.saving and (commit(), old.store.close())
    assert retry.step() == 23


def test_a_superseded_attempt_never_outranks_or_evicts_its_successor(attempt):
    old = attempt(0)
    old.save(5)
    late = old.start_save(9)
    retry = attempt(1)
    assert retry.step() == 5
    kept = [retry.save(step) for step in (20, 21)]
    late()
    for step in (10, 11, 12):
        old.save(step)
    assert retry.step() == attempt(2).step() == 21
    assert all(folder.exists() for folder in kept)


def test_an_attempt_whose_first_save_comes_after_its_successors_ranks_below_it(attempt):
    old, retry = attempt(0), attempt(1)
    if not attempt.is_numbered:
        assert old.step() is None  # Without numbers, the order is that of the first load or save.
    retry.save(21)
    retry.store.close()
    old.save(9)
    assert attempt(2).step() == 21


def test_so_does_one_whose_successor_has_lost_its_lease_and_died_as_it_began_a_folder(job):
    late, successor = job(attempt=0), job(attempt=1)
    successor.save(1)
    Path(successor.store.begin(2).origin).unlink()
    Path(successor.store.lease.uri).unlink()
    late.save(7)
    assert job(attempt=2).step() == 1


def test_a_superseded_attempt_leaves_the_checkpoint_that_its_successor_has_found(attempt):
    old = attempt(0)
    old.save(5)
    retry = attempt(1)
    found = retry.load()
    for step in (6, 7, 8) if attempt.is_numbered else (6,):  # Without numbers it cannot tell a retry from a reader.
        old.save(step)
    assert retry.read(found) == {"state": "5"}


def test_attempts_that_save_only_when_they_are_stopped_keep_two_checkpoints(attempt, root):
    for number in range(5):
        job = attempt(number)
        job.step()
        job.store.lease.stop()
        job.save(number)
        job.store.close()
    assert sorted(path.name.split("-")[2] for path in root.rglob("*-step-*")) == ["3", "4"]


def test_a_dead_job_with_a_short_grace_period_is_waited_for_once(job, time):
    old = job(grace=3)
    old.start_save(1)
    old.store.lease.renew()
    assert (job(attempt=1).step(), job(attempt=2).step(), time.now) == (None, None, 3)


def test_a_run_whose_checkpoints_a_later_run_has_removed_is_told_whose_it_gets(job):
    one, two = job(run="one"), job(run="two")
    one.save(100)
    two.save(1)
    two.save(2)
    assert one.step() == 2
    assert "another run with the same checkpoint_dir has removed them" in one.warnings[0]


def test_a_run_falls_back_on_its_own_permanent_checkpoint_before_another_runs(job):
    first = job(run="first", keep=Keep(last=1, every=4))
    first.save(4)
    other = job(run="other", keep=Keep(last=9))
    other.save(50)
    first.save(5)
    first.store.mark_damaged(first.load(), "state")
    assert first.step() == 4


def test_a_recovery_resumes_past_attempts_that_saved_nothing_and_changes_nothing_of_theirs(job, root):
    def start(number, execution, recovers=None):
        made = job(flyte_attempt(root, number, execution=execution, recovers=recovers), run=execution, attempt=number)
        made.locations.write_history(made.storage)
        return made

    def files_of_the_first():
        return {path: path.read_bytes() for path in root.glob("*/first*/**/*") if path.is_file()}

    start(0, "first").save(7)
    last = start(2, "first")
    before = files_of_the_first()
    start(0, "second", last.locations)
    last = start(2, "second")
    assert last.step() == 7
    third = start(0, "third", last.locations)
    assert third.step() == 7
    for step in (8, 9, 10):
        third.save(step)
    assert start(1, "third").step() == 10
    assert files_of_the_first() == before != {}


def test_two_runs_leave_each_others_saves_alone_and_say_that_they_share_a_location(job):
    one, two = job(run="one"), job(run="two")
    in_flight = one.start_save(100)
    for step in (1, 2, 3):
        two.save(step)
    in_flight()
    in_flight = two.start_save(4)
    for step in (101, 102, 103):
        one.save(step)
    in_flight()

    assert (one.step(), two.step(), job(run="three").step()) == (103, 4, 4)
    for run in (one, two):
        assert "Another run is saving" in run.warnings[-1] and "its own checkpoint_dir" in run.warnings[-1]


def test_files_that_vanish_in_flight_are_not_blamed_on_the_hosts(job, root):
    commit = job().start_save(1)
    next(Path(root).rglob("state")).unlink()
    with pytest.raises(DistributedError, match=r"lost state while it was being stored.*same checkpoint_dir"):
        commit()


def test_a_rerun_after_another_has_ended_is_not_warned_of(job):
    for run, steps in (("one", (1, 2, 3)), ("two", (4, 5, 6))):
        rerun = job(run=run, inputs={"rate": "same"})
        rerun.step()
        for step in steps:
            rerun.save(step)
        rerun.store.close()
        assert rerun.warnings == []
