"""A job's verdict does not depend on its log."""

import os
import re
import subprocess
import threading

import pytest

from flytekitplugins.distributed import log
from flytekitplugins.distributed.monitor import console
from tests.rigs.commands import python, run, without_torch, write
from tests.rigs.components import PATH
from tests.rigs.processes import DEADLINE, wait_until


@pytest.mark.parametrize(
    ("redirect", "code"),
    [
        (">&- 2>&- <&-", 7),
        (">/dev/full 2>/dev/full", 0),
        pytest.param("2>&-", 7, marks=pytest.mark.slow),
        pytest.param(">&- 2>&- <&-", 0, marks=pytest.mark.slow),
        pytest.param(">/dev/full 2>/dev/full", 7, marks=pytest.mark.slow),
    ],
)
def test_the_exit_code_is_the_jobs_when_output_cannot_be_written(redirect, code, tmp_path):
    script = write(tmp_path / "talks.py", f"import sys; print('out'); print('err', file=sys.stderr); sys.exit({code})")
    command = f'exec flyte-distributed run --nproc-per-node 2 --max-restarts 1 "$0" {redirect}'
    run("sh", "-c", command, script, env=without_torch(tmp_path), code=code)


@pytest.mark.slow
def test_the_caller_gets_the_ranks_error_when_standard_error_is_full(tmp_path):
    source = """
        import os
        from flytekit import task
        from flytekitplugins.distributed import Distributed

        @task(task_config=Distributed(nproc_per_node=2))
        def fails() -> None:
            raise KeyError("the real error")

        if __name__ == "__main__":
            os.dup2(os.open("/dev/full", os.O_WRONLY), 2)
            try:
                fails()
            except KeyError as error:
                print(error)
    """
    assert python(tmp_path / "full.py", source) == "'the real error'\n"


def test_a_job_goes_on_while_its_log_is_not_read_and_says_what_it_dropped(tmp_path):
    source = f"""
        from pathlib import Path
        for number in range(40_000):
            print(number, "x" * 1000)
        Path({str(tmp_path / "done")!r}).touch()
    """
    command = ["flyte-distributed", "run", write(tmp_path / "talks.py", source)]
    env = {**os.environ, "PATH": PATH, **without_torch(tmp_path)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        wait_until((tmp_path / "done").exists, "the script to get past its output")
        output, _ = process.communicate(timeout=DEADLINE)
    dropped = sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) lines were dropped", output))
    assert process.returncode == 0 and dropped > 0
    assert output.count("[rank 0] ") + dropped == 40_000


def test_what_waits_for_a_paused_reader_is_written_in_order_when_it_is_back(monkeypatch, time_limits):
    written, is_back = [], threading.Event()
    monkeypatch.setattr(log, "write", lambda stream, text: is_back.wait() and written.append(text))
    time_limits(log_stall=0.01)
    monkeypatch.setattr(console, "_MOST_WAITING", 3)
    output = console.OutputWriter()
    for line in ("1\n", "2\n", "3\n", "4\n"):
        output.put("stdout", line)
    assert not output.close(DEADLINE, 0.01)
    output.put("stderr", "the verdict\n", may_drop=False)
    is_back.set()
    assert output.close(DEADLINE, DEADLINE)
    notice = "[distributed] 2 lines were dropped, because the log was not being read.\n"
    assert written == ["1\n", "2\n", notice, "the verdict\n"]
