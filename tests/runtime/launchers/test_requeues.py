"""A batch job with no ``checkpoint_dir`` goes on from its checkpoints when it is requeued, and only then."""

import re

import pytest
from flytekit import task

from flytekitplugins.distributed import Distributed, get_context
from tests.rigs.commands import write
from tests.rigs.processes import wait_until
from tests.rigs.slurm import Slurm


@task(task_config=Distributed())
def counts(rate: int, fails: str) -> tuple[int, str]:
    ctx = get_context()
    step = checkpoint.step + 1 if (checkpoint := ctx.load_checkpoint()) else 1
    with ctx.save_checkpoint(step) as folder:
        (folder / "state").touch()
    if fails and open(fails).read():  # noqa: SIM115
        raise RuntimeError(f"interrupted at step {step} of run {ctx.run_id}")
    return step, ctx.run_id


@pytest.mark.parametrize("scheduler", ["slurm", "pbs", "lsf"])
def test_only_the_same_call_in_a_later_start_of_the_same_job_resumes(scheduler, tmp_path, monkeypatch):
    names = {
        "slurm": ("SLURM_JOB_ID", "SLURM_SUBMIT_DIR"),
        "pbs": ("PBS_JOBID", "PBS_O_WORKDIR"),
        "lsf": ("LSB_JOBID", "LS_SUBCWD"),
    }[scheduler]
    (submitted := tmp_path / "submitted").mkdir()
    switch = write(tmp_path / "fails", "yes")

    def start(job, number):
        for name, value in {names[0]: job, names[1]: submitted, "SLURM_RESTART_COUNT": number}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr("os.getsid", lambda pid: number)

    def interrupted(rate=1):
        with pytest.raises(RuntimeError, match="interrupted") as raised:
            counts(rate=rate, fails=str(switch))
        step, run_id = re.search(r"step (\d+) of run (\w+)", str(raised.value)).groups()
        return int(step), run_id

    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", "1x1")
    start("7", 0)
    first, again = interrupted(), interrupted()
    assert first[0] == again[0] == 1 and first[1] != again[1], "a second call in one start is another run"
    start("8", 1)
    assert interrupted()[0] == 1
    start("7", 1)
    assert interrupted(rate=2)[0] == 1
    switch.write_text("")
    assert counts(rate=1, fails=str(switch)) == (2, first[1])
    places = list((submitted / "flyte-checkpoints").iterdir())
    assert len(places) == 3 and {each.stat().st_mode & 0o777 for each in places} == {0o700}


def test_a_call_that_succeeds_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_SUBMIT_DIR", str(tmp_path))
    assert [counts(rate=1, fails="")[0] for _ in range(2)] == [1, 1]
    assert list(tmp_path.iterdir()) == []


REQUEUED = """
    import time
    from flytekit import task
    from flytekitplugins.distributed import Distributed, get_context

    @task(task_config=Distributed(nproc_per_node=2))
    def train() -> str:
        ctx = get_context()
        if checkpoint := ctx.load_checkpoint():
            return f"resumed from {checkpoint.step}"
        with ctx.save_checkpoint(5) as folder:
            (folder / str(ctx.rank)).touch()
        print("saved")
        while not ctx.should_stop():
            time.sleep(0.05)
        return "stopped"
"""


@pytest.mark.slow
def test_a_real_requeue(network, tmp_path):
    slurm, log = Slurm(network, requeue_delay=8), write(tmp_path / "log", "")
    script = write(tmp_path / "job.sh", f"#!/bin/sh\npyflyte run {write(tmp_path / 'train.py', REQUEUED)} train\n")
    options = ["--parsable", "--requeue", "--open-mode=append", f"--output={log}", "--nodes=1"]
    job = slurm.run(["sbatch", *options, script], cwd=tmp_path).strip()
    wait_until(lambda: log.read_text().count("saved") == 2, "the first start to save")
    slurm.run(["scontrol", "requeue", job])
    wait_until(lambda: "resumed from 5" in log.read_text(), "the second start to resume")
    assert not (tmp_path / "flyte-checkpoints").exists()
