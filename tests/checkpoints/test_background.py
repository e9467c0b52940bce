"""Saves that the task process uploads while real ranks go on. The store is a folder whose uploads can be held."""

import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
from flytekit import task

from flytekitplugins.distributed import Distributed, DistributedError, HangError, get_context
from flytekitplugins.distributed.context import checkpoints_of
from flytekitplugins.distributed.storage.backend import FsspecBackend
from tests.checkpoints.jobs import steps_in
from tests.rigs.processes import wait_until

PAIR = {"nnodes": 2, "nproc_per_node": 1}


@pytest.fixture
def gates(tmp_path, monkeypatch):
    """A folder. The upload of step N makes ``sent-N`` there, waits while ``hold-N`` exists, and obeys ``refuse-N``.

    This process is the task process, so the ranks are not affected.
    """
    write_parts = FsspecBackend.write_parts

    def gated(self, target, *rest):
        if step := re.search(r"-step-(\d+)-\w+/files/", target):
            (tmp_path / f"sent-{step[1]}").touch()
            wait_until(lambda: not (tmp_path / f"hold-{step[1]}").exists(), "the upload to be let through")
            if (tmp_path / f"refuse-{step[1]}").exists():
                raise PermissionError("refused by the test")
        return write_parts(self, target, *rest)

    monkeypatch.setattr(FsspecBackend, "write_parts", gated)
    yield tmp_path
    for gate in tmp_path.glob("hold-*"):
        gate.unlink()


def save(step, background=True):
    with get_context().save_checkpoint(step, background=background) as folder:
        (folder / str(get_context().rank)).write_text(str(step))
    return folder


def load():
    checkpoint = get_context().load_checkpoint()
    assert {file.name: file.read_text() for file in checkpoint.path.iterdir()} == dict.fromkeys(
        "01", str(checkpoint.step)
    )
    return checkpoint.step


def await_stop():
    while not get_context().should_stop():
        time.sleep(0.01)


def lift_soon(gate):
    """Anything that should wait for the gate, and does not, has gone past it by then."""
    threading.Timer(0.5, lambda: gate.unlink(missing_ok=True)).start()


def test_the_ranks_go_on_during_the_upload_and_a_load_waits_for_it(gates, root):
    @task(task_config=Distributed(**PAIR, checkpoint_dir=root))
    def train() -> int:
        save(1)
        wait_until((gates / "sent-1").exists, "the upload to begin")
        assert steps_in(root) == []
        lift_soon(gates / "hold-1")
        return load()

    (gates / "hold-1").touch()
    assert train() == 1


def test_with_one_upload_running_and_one_waiting_a_further_save_waits(gates, root):
    @task(task_config=Distributed(**PAIR, checkpoint_dir=root))
    def train() -> None:
        save(1)
        save(2)
        wait_until((gates / "sent-1").exists, "the upload to begin")
        assert not (gates / "sent-2").exists()
        lift_soon(gates / "hold-1")
        with get_context().save_checkpoint(3, background=True) as folder:
            assert 1 in steps_in(root)
            (folder / "state").touch()
        for step in range(4, 10):
            folder = save(step)
        wait_until(lambda: len(os.listdir(folder.parent)) <= 2, "the files of the earlier saves to leave the disk")

    (gates / "hold-1").touch()
    train()
    assert steps_in(root) == [8, 9]


def test_a_finished_write_survives_the_crash_of_its_rank_and_the_restart_reads_it_from_disk(gates, root):
    @task(task_config=Distributed(nproc_per_node=2, checkpoint_dir=root, max_restarts=1))
    def train() -> int:
        if get_context().restart_count == 0:
            save(1)
            os.kill(os.getpid(), signal.SIGKILL)
        lift_soon(gates / "hold-1")
        for file in Path(get_context().load_checkpoint().uri).iterdir():
            with file.open("r+") as stored:
                stored.write("x")  # A download would now fail its checksum.
        return load()

    (gates / "hold-1").touch()
    assert train() == 1


def test_a_failed_job_stores_what_its_ranks_have_handed_over(gates, root, capsys):
    @task(task_config=Distributed(**PAIR, checkpoint_dir=root))
    def train() -> None:
        save(1)
        save(2)
        raise ValueError("a bug")

    def lift_after_the_verdict():
        wait_until(lambda: "step 2 is still being stored" in capsys.readouterr().err, "the failure to be shown")
        (gates / "hold-1").unlink()

    (gates / "hold-1").touch()
    threading.Thread(target=lift_after_the_verdict, daemon=True).start()
    with pytest.raises(ValueError, match="a bug"):
        train()
    assert steps_in(root) == [1, 2]


@pytest.mark.parametrize("call", ["save", "load"])
def test_a_failed_upload_raises_once_at_the_next_call_on_every_rank(call, gates, root):
    @task(task_config=Distributed(**PAIR, checkpoint_dir=root, output_rank="all"))
    def train() -> list[str]:
        save(1)
        save(2)
        with pytest.raises(DistributedError) as caught:
            for _ in range(3):  # The third save, at the latest, has to wait for the one that fails.
                save(3) if call == "save" else load()
        save(4)
        assert load() == 4
        return [str(caught.value)]

    (gates / "refuse-2").touch()
    first, second = train()
    assert all(re.search("checkpoint of step 2 was not stored.*refused by the test", each) for each in (first, second))
    assert not list(root.glob("*-step-2-*"))


def test_a_failed_upload_with_no_later_call_fails_the_task(gates, root):
    @task(task_config=Distributed(**PAIR, checkpoint_dir=root))
    def train() -> None:
        save(1)
        save(2)

    (gates / "refuse-2").touch()
    with pytest.raises(DistributedError, match=r"checkpoint of step 2 was not stored.*refused by the test"):
        train()
    assert steps_in(root) == [1]


@pytest.mark.parametrize(
    ("background", "held", "stored"), [(True, (2, 3), [1, 4]), (False, (2, 3), [1, 4]), (True, (2, 3, 4), [1])]
)
def test_on_a_stop_the_running_upload_finishes_and_then_the_newest_goes_first(background, held, stored, gates, root):
    @task(task_config=Distributed(**PAIR, checkpoint_dir=root, grace_period=3))
    def train() -> None:
        save(1)
        save(2)
        wait_until((gates / "sent-1").exists, "the upload to begin")
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGTERM]).start()
        save(3)  # It is waiting for room when the signal comes.
        await_stop()
        threading.Timer(0.4, lambda: (gates / "sent-4").exists() and (gates / "overtaken").touch()).start()
        lift_soon(gates / "hold-1")
        save(4, background)

    for step in (1, *held):
        (gates / f"hold-{step}").touch()
    with pytest.raises(DistributedError, match="SIGTERM") as caught:
        train()
    assert caught.value.retryable and not (gates / "overtaken").exists()
    assert steps_in(root) == stored


def test_a_failed_upload_does_not_refuse_the_save_that_answers_a_stop(gates, root):
    @task(task_config=Distributed(checkpoint_dir=root))
    def train() -> None:
        folder = save(1)
        wait_until(lambda: not folder.exists(), "the save to be given up")
        os.kill(os.getpid(), signal.SIGTERM)
        await_stop()
        save(2)
        sys.exit(143)

    (gates / "refuse-1").touch()
    with pytest.raises(DistributedError, match="SIGTERM"):
        train()
    assert steps_in(root) == [2]


@pytest.mark.parametrize(("trouble", "stored"), [("hold", [1, 2]), ("refuse", [])])
def test_a_save_never_counts_without_the_best_model_that_it_refers_to(trouble, stored, gates, root):
    @task(task_config=Distributed(checkpoint_dir=root))
    def train() -> None:
        checkpoints = checkpoints_of(get_context())
        with checkpoints.save(1, background=True, tag="best") as folder:
            (folder / "state").touch()
        os.kill(os.getpid(), signal.SIGTERM)
        await_stop()
        lift_soon(gates / "hold-1")
        with checkpoints.save(2, refers_to=["best"]) as folder:
            (folder / "state").touch()
        (gates / "seen").write_text(str(steps_in(root)))

    (gates / f"{trouble}-1").touch()
    with pytest.raises(DistributedError):
        train()
    assert steps_in(root) == stored
    assert not stored or (gates / "seen").read_text() == "[1, 2]"


def test_a_hung_job_waits_for_its_uploads_no_longer_than_the_grace_period(gates, root):
    @task(task_config=Distributed(checkpoint_dir=root, hang_timeout=0.5, grace_period=0.5))
    def train() -> None:
        save(1)
        get_context().report(1)
        time.sleep(600)

    (gates / "hold-1").touch()
    with pytest.raises(HangError):
        train()
    assert (gates / "sent-1").exists() and steps_in(root) == []


def test_a_file_that_changes_after_the_block_does_not_count(gates, root):
    @task(task_config=Distributed(checkpoint_dir=root))
    def train() -> None:
        folder = save(1)
        wait_until((gates / "sent-1").exists, "the upload to begin")
        (folder / "0").write_text("later")
        (gates / "hold-1").unlink()

    (gates / "hold-1").touch()
    with pytest.raises(DistributedError, match="Files changed or appeared"):
        train()
    assert steps_in(root) == []
