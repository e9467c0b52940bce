"""Real ranks that wait for each other in real collectives."""

import re

import pytest

from flytekitplugins.distributed import HangError
from flytekitplugins.distributed.runtime.coordinator.watchdog import Watchdog
from tests.rigs.commands import run, write
from tests.runtime.failures.tasks import deadlocking

HERE = r"at \S+/deadlocking.py:\d+"
FOURTH = rf"collective 4 of the default group, all_reduce of 8 x Float {HERE}"


@pytest.fixture(autouse=True)
def impatience(time_limits):
    """The ranks tell of a standstill at once, in place of after five seconds."""
    time_limits(standstill=0.2, batch=0.2, settle_after_collective=1)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def headline(task, **inputs):
    with pytest.raises(HangError) as raised:
        task(**inputs)
    assert not raised.value.retryable
    return str(raised.value).splitlines()[0], str(raised.value)


@pytest.mark.timeout(120)
def test_a_rank_that_has_returned_while_another_waits_fails_the_job_with_no_setting():
    first, text = headline(deadlocking.two, how="returns", rank=0)
    assert re.fullmatch(
        f"rank 0 on localhost has returned from the function, but rank 1 waits for it in {FOURTH}", first
    )
    assert "entered by rank 1; not by rank 0." in text and "different numbers of batches" in text
    _, returned, waiting = text.split("Stack of ")
    assert returned == "rank 0:\n  has returned from the function, and waits for the other ranks\n"
    assert "dist.all_reduce(torch.ones(8), group=group)" in waiting and "flytekitplugins" not in waiting


@pytest.mark.parametrize(
    ("how", "told"),
    [
        ("skips", "has returned from the function, but ranks 0-1, 3 wait for it in collective 5 "),
        slow("destroys its group and returns", "has returned from the function, but rank.* for it in collective 4 "),
        ("saves", rf"has called save_checkpoint\(1\), but ranks 0-1, 3 wait for it in {FOURTH}"),
        slow("reduces once more", "waits in collective 6 .*, but ranks 0-1, 3 have returned from the function"),
        slow("waits late for one more", "waits in collective 6 "),
        ("broadcasts", f"entered broadcast of 8 x Float {HERE} as collective 4 .*, but ranks 0-1, 3 entered all_red"),
        slow("enters a barrier", f"entered barrier {HERE} as collective 4 "),
        slow("reduces more", "entered all_reduce of 800 x Float.* but rank.* entered all_reduce of 8 x Float"),
    ],
)
def test_the_rank_that_is_out_of_step_is_named(how, told):
    assert re.match(f"rank 2 on localhost-1 {told}", headline(deadlocking.four, how=how, rank=2)[0])


def test_a_subgroup_is_found_to_be_deadlocked_while_the_other_ranks_go_on():
    first, _ = headline(deadlocking.four, how="returns", rank=3, subgroup=True)
    assert first.startswith("rank 3 on localhost-1 has returned from the function, but ranks 1-2 wait for it in coll")
    assert "of group 1," in first


@pytest.mark.slow
def test_uneven_batches_under_ddp_are_traced_to_the_backward_pass():
    first, text = headline(deadlocking.has_uneven_batches)
    assert first.startswith("rank 0 on localhost has returned from the function, but rank 1 waits for it")
    assert re.search(rf"all_reduce of 20 x Float {HERE}$", first) and ".backward()" in text


def test_an_exception_is_the_cause_of_the_deadlock_in_its_finally_block():
    with pytest.raises(ValueError, match="rank 0 on localhost: bad batch"):
        deadlocking.two(how="raises before a barrier", rank=0)


def test_an_exception_that_all_ranks_have_handled_is_not_the_cause():
    assert headline(deadlocking.trains_in_an_except_block)[0].startswith("rank 0 on localhost has returned")


@pytest.mark.slow
def test_the_record_of_a_destroyed_group_is_not_taken_for_its_successors(tmp_path):
    with pytest.raises(HangError, match=r"^rank 0 on localhost is the odd one out"):
        deadlocking.hangs_in_its_second_group(store=f"file://{tmp_path}/store")


@pytest.mark.slow
def test_a_script_that_has_ended_while_another_rank_waits_fails_the_job(tmp_path):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        for _ in range(1 + dist.get_rank()):
            dist.barrier()
    """
    output = run("flyte-distributed", "run", "--nproc-per-node", 2, write(tmp_path / "uneven.py", source), code=1)
    assert re.search(r"rank 0 on \S+ has returned .* in collective 2 .*, barrier at \S+uneven.py:5", output)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", deadlocking.HEALTHY)
def test_a_slow_rank_is_no_deadlock(pattern, tmp_path, monkeypatch):
    monkeypatch.setenv("STORES", str(tmp_path))
    assert deadlocking.is_healthy(pattern=pattern, pauses=[[3.0, 3.0, 1.5]]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("runs", [3, pytest.param(12, marks=pytest.mark.soak)])
def test_a_model_that_outlives_destroy_process_group_does_not_hang_its_rank(runs):
    for _ in range(runs):  # Without a reference to the group, two runs in five hang.
        deadlocking.destroys_its_group_under_a_model()


@pytest.mark.slow
def test_a_models_group_is_not_kept_beyond_the_model(tmp_path):
    deadlocking.makes_a_group_per_fold(store=f"file://{tmp_path}/store")


@pytest.mark.slow
def test_stacks_are_logged_when_ranks_wait_for_one_that_shows_no_life(monkeypatch, time_limits, capsys):
    time_limits(least_quiet=1)
    monkeypatch.setattr(Watchdog, "saw_life", lambda self, now: self.begin(now))  # A slow start lengthens no limit.
    assert deadlocking.is_held_in_native_code() == 1
    _, held, returned = capsys.readouterr().err.split("Stack of ")
    assert held.startswith("rank 1:") and 'system(b"sleep 6")' in held
    assert returned.startswith("rank 0:\n  has returned from the function")


@pytest.mark.parametrize(
    ("how", "seen"), [("returns", "has returned from the function"), slow("sleeps", "time.sleep(")]
)
def test_without_the_recorder_the_stacks_name_the_rank(how, seen):
    with pytest.raises(HangError, match=r"^rank 0 on localhost is the odd one out") as raised:
        deadlocking.has_no_recorder(how=how)
    assert seen in str(raised.value).split("Stack of ")[1] and "Unfinished" not in str(raised.value)


@pytest.mark.parametrize(("main", "kind"), [("returns", "thread"), slow("saves", "thread"), slow("returns", "timer")])
def test_there_is_no_proof_while_a_thread_of_the_users_may_still_enter(main, kind):
    assert deadlocking.enters_from_a_thread(main=main, kind=kind) == 1


def test_there_is_one_once_that_thread_has_ended():
    assert headline(deadlocking.enters_from_a_thread, main="returns", kind="idle")[0].startswith(
        "rank 0 on localhost has"
    )
