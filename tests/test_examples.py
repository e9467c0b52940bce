"""The torch examples, run as their docstrings say. Those of the other frameworks are in frameworks/."""

import re
import signal

import pytest
import torch

from examples import digits
from tests.rigs.commands import EXAMPLES, run

pytestmark = pytest.mark.slow


def pyflyte_run(example, *arguments, **options):
    return run("pyflyte", "run", EXAMPLES / example, *arguments, **options)


def test_hello_prints_every_ranks_place(tmp_path):
    output = pyflyte_run("hello.py", "hello", cwd=tmp_path)
    assert "[rank 3] rank 3 of 4 on localhost-1 (host 1 of 2, local rank 1 of 2)" in output


def test_digits_learns(tmp_path):
    output = pyflyte_run("digits.py", "digits", cwd=tmp_path)
    assert "on 2 x 2 ranks" in output
    assert float(re.search(r"held-out accuracy: (\S+)", output)[1]) > 0.9


def test_ddp_on_four_ranks_reaches_the_weights_of_one_process_on_the_whole_batch():
    data = digits.prepare()
    distributed = torch.load(digits.train(data=data, epochs=2).download())

    images, labels = torch.load(data.train.download())
    model = digits.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in 2 * torch.arange(len(labels)).split(digits.BATCH):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()

    torch.testing.assert_close(distributed, model.state_dict(), rtol=0, atol=1e-5)
    assert not torch.allclose(distributed["0.weight"], digits.network()[0].weight, atol=1e-2)


def test_the_next_task_loads_the_sharded_checkpoint(tmp_path):
    output = pyflyte_run("fsdp.py", "sharded", cwd=tmp_path)
    assert float(re.search(r"held-out error: (\S+)", output)[1]) < 0.2


def test_the_failing_example_names_rank_3(tmp_path):
    output = pyflyte_run("failing.py", "train", cwd=tmp_path, code=1)
    assert "rank 3 on localhost-1 raised ValueError: batch 7 has no labels" in output
    assert "in load_batch" in output


def test_the_preemptible_example_goes_on_where_it_was_stopped(background, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = background.start("pyflyte", "run", EXAMPLES / "preemptible.py", "train", "--steps", 10**6)
    first.wait_for("saving step 100")
    first.signal(signal.SIGTERM)
    assert first.wait() == 1
    stopped_at = int(re.findall(r"saving step (\d+)", first.output)[-1])

    output = pyflyte_run("preemptible.py", "train", "--steps", stopped_at + 50)
    assert f"starting at step {stopped_at}\n" in output
    assert abs(float(output.split()[-1]) - 1) < 0.01
