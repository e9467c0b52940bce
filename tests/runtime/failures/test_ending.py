"""What the ranks get to do once the job has failed or is stopping, and what its verdict says of the next attempt."""

import atexit
import os
import signal
import threading
import time
from pathlib import Path

import pytest
from flytekit import task

from flytekitplugins.distributed import Distributed, DistributedError, get_context
from flytekitplugins.distributed.limits import LIMITS
from flytekitplugins.distributed.runtime.host.starters import InterpreterStarter
from tests.rigs.processes import wait_until

kept = []


def meet(folder, ranks):
    Path(folder, f"ready-{get_context().rank}").touch()
    wait_until(lambda: len(list(Path(folder).glob("ready-*"))) == ranks, "the other ranks")


def leave_things_open(folder):
    ctx = get_context()
    if ctx.restart_count:
        return
    atexit.register(Path(folder, f"exited-{ctx.rank}").touch)
    if ctx.rank == 0:
        signal.signal(signal.SIGTERM, lambda *_: (Path(folder, "noticed").touch(), exit(1)))
    log = open(Path(folder, f"log-{ctx.rank}"), "w")  # noqa: SIM115
    log.write("step 41")
    kept.append(open(Path(folder, f"global-{ctx.rank}"), "w"))  # noqa: SIM115
    kept[-1].write("step 41")
    meet(folder, 4)
    if ctx.rank == 1:
        threading.Timer(0.5, Path(folder, "thread").touch).start()
        raise ValueError("bad batch")
    if ctx.rank != 2:
        time.sleep(3600)


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def fails_with_things_open(folder: str) -> None:
    leave_things_open(folder)


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, max_restarts=1))
def restarts_with_things_open(folder: str) -> None:
    leave_things_open(folder)


@pytest.mark.parametrize("job", ["fails", "restarts", pytest.param("has no fork server", marks=pytest.mark.slow)])
def test_a_failed_rank_exits_as_python_does_and_its_peers_get_notice(job, tmp_path, monkeypatch):
    monkeypatch.setattr(InterpreterStarter, "is_needed", lambda env: job == "has no fork server")
    monkeypatch.setattr(LIMITS, "abort", 10)
    monkeypatch.setattr(LIMITS, "settle", 2)
    if job == "restarts":
        restarts_with_things_open(folder=str(tmp_path))
    else:
        with pytest.raises(ValueError, match="bad batch"):
            fails_with_things_open(folder=str(tmp_path))

    assert (tmp_path / "noticed").exists() and (tmp_path / "thread").exists()
    # Rank 0 has a handler, rank 1 has raised and rank 2 has returned. SIGTERM would end rank 3 at once.
    assert sorted(file.name for file in tmp_path.glob("exited-*")) == ["exited-0", "exited-1", "exited-2"]
    for rank in range(3):
        assert (tmp_path / f"log-{rank}").read_text() == "step 41"
        assert (tmp_path / f"global-{rank}").read_text() == "step 41"


@task(task_config=Distributed(nproc_per_node=3))
def fails_beside(folder: str, peer: str) -> None:
    ctx = get_context()
    if ctx.rank == 0 and peer == "a handler that only sets a flag":
        signal.signal(signal.SIGTERM, lambda *_: None)
    if ctx.rank == 1 and peer == "its own endless exit handler":
        atexit.register(time.sleep, 3600)
    Path(folder, f"pid-{ctx.rank}").write_text(str(os.getpid()))
    meet(folder, 3)
    if ctx.rank == 1:
        if peer == "a frozen peer":
            os.kill(int(Path(folder, "pid-0").read_text()), signal.SIGSTOP)
        raise ValueError("bad batch")
    time.sleep(3600)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("peer", ["peers with nothing to do", "a frozen peer"])
def test_the_verdict_does_not_wait_for_ranks_that_cannot_use_the_time(peer, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(LIMITS, "exit_after_failure", 3600)
    with pytest.raises(ValueError, match="bad batch"):
        fails_beside(folder=str(tmp_path), peer=peer)
    assert "still busy" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("peer", "rank"), [("a handler that only sets a flag", 0), ("its own endless exit handler", 1)]
)
def test_cleaning_up_has_a_limit(peer, rank, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(LIMITS, "exit_after_failure", 5)
    monkeypatch.setattr(LIMITS, "abort", 4)
    with pytest.raises(ValueError, match="bad batch"):
        fails_beside(folder=str(tmp_path), peer=peer)
    assert f"Ending rank {rank}, still busy" in capsys.readouterr().err


def save(step, seconds=0):
    with get_context().save_checkpoint(step) as folder:
        (folder / str(get_context().rank)).write_text("weights")
        time.sleep(seconds)


def ending_after(*acts, folder, verdicts, **options):
    @task(task_config=Distributed(nproc_per_node=2, checkpoint_dir=folder, **options))
    def job(acts: list[str]) -> None:
        ctx = get_context()
        for step, act in enumerate(acts, start=1):
            match act:
                case "saves":
                    save(step)
                case "saves in the background":
                    with ctx.save_checkpoint(step, background=True) as saving:
                        (saving / str(ctx.rank)).write_bytes(bytes(2**24))
                case "saves for too long":
                    save(step, 3600)
                case "is stopped":
                    signal.raise_signal(signal.SIGTERM)
                    wait_until(ctx.should_stop, "the stop")
                case "exits":
                    raise SystemExit(143)
                case "raises":
                    raise ValueError("bad batch")

    with pytest.raises((DistributedError, ValueError)):
        job(acts=list(acts))
    return verdicts[-1].text


def resumes_from(step):
    return f"Another attempt would resume from the checkpoint of step {step}."


@pytest.mark.parametrize(
    ("acts", "outlook"),
    [
        (
            ["is stopped"],
            "Another attempt would find no checkpoint of save_checkpoint() or save_state() to resume from.",
        ),
        (["saves", "is stopped", "saves"], resumes_from(3)),
        (["saves", "is stopped", "saves", "exits"], resumes_from(3)),
    ],
)
def test_a_clean_stop_says_where_the_next_attempt_resumes_and_nothing_else(acts, outlook, tmp_path, verdicts):
    stopped, *rest = ending_after(*acts, folder=str(tmp_path), verdicts=verdicts).splitlines()
    assert "was stopped by SIGTERM" in stopped and rest == [outlook]


def test_a_save_that_the_grace_period_cuts_off_is_not_where_the_next_attempt_resumes(tmp_path, verdicts):
    acts = "saves", "is stopped", "saves for too long"
    text = ending_after(*acts, folder=str(tmp_path), verdicts=verdicts, grace_period=2)
    assert text.splitlines()[1:] == ["The grace_period (2 s) ended before ranks 0-1 had returned.", resumes_from(1)]


def test_a_failure_counts_the_upload_that_it_left_in_flight_and_earlier_runs_saves(tmp_path, verdicts, capsys):
    options = {"folder": str(tmp_path), "verdicts": verdicts, "inputs_may_change": ["acts"]}
    assert ending_after("saves", "saves in the background", "raises", **options).endswith(resumes_from(2))
    assert ending_after("raises", **options).endswith(resumes_from(2))
    assert capsys.readouterr().err.count(resumes_from(2)) == 2


def test_a_failure_promises_no_resume_from_a_run_with_other_inputs(tmp_path, verdicts):
    options = {"folder": str(tmp_path), "verdicts": verdicts}
    assert ending_after("saves", "raises", **options).endswith(resumes_from(1))
    assert ending_after("raises", **options).endswith("refused the checkpoint of step 1, whose run differed in acts.")


def test_a_local_run_without_checkpoint_dir_promises_no_resume(verdicts):
    last = ending_after("saves", "raises", folder=None, verdicts=verdicts).splitlines()[-1]
    assert last.startswith("The newest checkpoint is that of step 1") and "Without checkpoint_dir" in last


def test_a_store_that_cannot_be_read_does_not_hide_the_cause(tmp_path, verdicts):
    (tmp_path / "loop").symlink_to("loop")
    text = ending_after("raises", folder=str(tmp_path / "loop"), verdicts=verdicts)
    assert "raised ValueError" in text.splitlines()[0] and text.splitlines()[-1].startswith("It is not known which")


@task(task_config=Distributed(nproc_per_node=2, grace_period=3600))
def works_independently(folder: str) -> None:
    ctx = get_context()
    assert not ctx.should_stop(sync=False)
    if ctx.rank == 1:  # The agreed call is then a million calls away for rank 0.
        for _ in range(10**6):
            ctx.should_stop()
    meet(folder, 2)
    if ctx.rank == 1:
        signal.raise_signal(signal.SIGTERM)
    while not ctx.should_stop(sync=False):
        time.sleep(0.01)
    Path(folder, f"agreed-{ctx.rank}").write_text(str(ctx.should_stop()))


def test_ranks_that_work_independently_hear_of_a_stop_at_once(tmp_path):
    with pytest.raises(DistributedError, match="was stopped by SIGTERM"):
        works_independently(folder=str(tmp_path))
    assert [(tmp_path / f"agreed-{rank}").read_text() for rank in range(2)] == ["False", "True"]
