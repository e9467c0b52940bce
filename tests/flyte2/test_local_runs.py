"""Flyte 2's local runs, each in a process of its own; tests/rigs/flyte2_sdk.py says why."""

import re
import sys
from pathlib import Path

import pytest
import torch

from examples import digits
from tests.rigs.commands import EXAMPLES, ROOT, run
from tests.rigs.processes import signal_a_thread

CASES = Path(__file__).with_name("tasks") / "local_cases.py"


def test_every_local_case(tmp_path):
    output = run(sys.executable, CASES, cwd=tmp_path, env={"HOME": str(tmp_path)})
    expected = re.findall(r"^def (case_\w+)", CASES.read_text(), re.MULTILINE)
    assert re.findall(r"^(case_\w+) passed", output, re.MULTILINE) == expected != [], output


@pytest.mark.slow
def test_sigterm_to_the_command_lets_the_ranks_save_and_spends_no_retry(background):
    job = background.start("env", "-C", CASES.parent, "flyte", "run", "--local", CASES.name, "until_stopped")
    job.wait_for(r"(?s)training.*training")
    signal_a_thread(job.pid)
    assert job.wait() != 0
    assert (job.output.count("] training"), job.output.count("] saving")) == (2, 2)
    background.await_no_process()


@pytest.mark.slow
def test_the_digits_example_reaches_the_weights_of_the_flytekit_one(monkeypatch):
    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", "1x2")
    output = run("flyte", "run", "--local", "flyte2_digits.py", "digits", "--epochs", 1, cwd=EXAMPLES)
    ours = torch.load(re.search(r"weights in (\S+)", output)[1])
    torch.testing.assert_close(
        ours, torch.load(digits.train(data=digits.prepare(), epochs=1).download()), rtol=0, atol=0
    )


# tests/integrations has the callbacks, which know no SDK, and local_cases.py a retry that resumes.
@pytest.mark.soak
@pytest.mark.parametrize("trainer", ["lightning", "huggingface"])
def test_a_trainers_callback_resumes_a_stopped_run_to_the_weights_of_an_undisturbed_one(trainer, tmp_path):
    output = run(sys.executable, CASES.with_name("trainers.py"), trainer, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    undisturbed, resumed = re.findall(r"^weights: (.+)", output, re.MULTILINE)
    assert resumed == undisturbed
    assert "Found the checkpoint of step 3" in output
