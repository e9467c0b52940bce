"""What the ranks get to do once the job has failed or is stopping, and what its verdict says of the next attempt."""

import os
import signal

import pytest

from flytekitplugins.distributed import DistributedError
from flytekitplugins.distributed.runtime.host.starters import InterpreterStarter
from tests.rigs.commands import write
from tests.runtime.failures.tasks import ending


@pytest.mark.parametrize(
    "job", ["fails", *(pytest.param(each, marks=pytest.mark.slow) for each in ("restarts", "has no fork server"))]
)
def test_a_failed_rank_exits_as_python_does_and_its_peers_get_notice(job, tmp_path, monkeypatch, time_limits):
    monkeypatch.setattr(InterpreterStarter, "is_needed", lambda env: job == "has no fork server")
    time_limits(abort=10, settle=2)
    if job == "restarts":
        ending.leaves_things_open.with_config(max_restarts=1)(folder=str(tmp_path))
    else:
        with pytest.raises(ValueError, match="bad batch"):
            ending.leaves_things_open(folder=str(tmp_path))

    assert (tmp_path / "noticed").exists() and (tmp_path / "thread").exists()
    # Rank 0 has a handler, rank 1 has raised and rank 2 has returned. SIGTERM would end rank 3 at once.
    assert sorted(file.name for file in tmp_path.glob("exited-*")) == ["exited-0", "exited-1", "exited-2"]
    for rank in range(3):
        assert (tmp_path / f"log-{rank}").read_text() == "step 41"
        assert (tmp_path / f"global-{rank}").read_text() == "step 41"


@pytest.mark.timeout(120)
def test_the_verdict_waits_neither_for_a_frozen_rank_nor_for_one_with_nothing_to_do(tmp_path, time_limits, capsys):
    time_limits(exit_after_failure=3600)
    with pytest.raises(ValueError, match="bad batch"):
        ending.fails_beside_a_frozen_and_an_idle_rank(folder=str(tmp_path))
    assert "still busy" not in capsys.readouterr().err


@pytest.mark.slow
def test_cleaning_up_has_a_limit_for_the_failed_rank_and_for_its_peers(tmp_path, time_limits, capsys):
    time_limits(exit_after_failure=4, abort=3)
    with pytest.raises(ValueError, match="bad batch"):
        ending.fails_with_handlers_that_do_not_end(folder=str(tmp_path))
    assert "Ending ranks 0-1, still busy" in capsys.readouterr().err


def ending_after(*acts, folder, verdicts, **options):
    with pytest.raises((DistributedError, ValueError)):
        ending.does.with_config(checkpoint_dir=folder, **options)(acts=list(acts))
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


def test_ranks_that_work_independently_hear_of_a_stop_at_once(tmp_path):
    with pytest.raises(DistributedError, match="was stopped by SIGTERM"):
        ending.works_independently(folder=str(tmp_path))
    assert [(tmp_path / f"agreed-{rank}").read_text() for rank in range(2)] == ["False", "True"]


IMPORTS_SLOWLY = """
    import os, time
    from flytekit import task
    from flytekitplugins.distributed import Distributed, get_context

    if os.environ.get("RANK") == "1":
        print("importing")
        time.sleep(3600)

    @task(task_config=Distributed(nproc_per_node=2, grace_period=3600))
    def train() -> None:
        print("waiting for the other")
        with get_context().save_checkpoint(1):
            pass
"""


@pytest.mark.slow
def test_a_stop_while_a_rank_imports_does_not_wait_out_the_grace_period(background, tmp_path):
    job = background.start("pyflyte", "run", write(tmp_path / "slow.py", IMPORTS_SLOWLY), "train")
    job.wait_for("importing")
    job.wait_for("waiting for the other")
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait() != 0
    assert "stopped by SIGTERM" in job.output and "nothing to save, since rank 1 had not started" in job.output
    background.await_no_process()
