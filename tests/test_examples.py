"""The examples, called in this process so that their ranks come from a warm fork server.

test_examples_on_hosts.py runs the one for JAX, test_package.py runs hello.py, and those for Keras, SageMaker and
Flyte 2 run in targets/sagemaker and flyte2.
"""

import re
import signal
import traceback
from importlib import import_module
from pathlib import Path

import pytest

from flytekitplugins.distributed import list_checkpoints
from tests.rigs.commands import EXAMPLES
from tests.rigs.components import require_module
from tests.rigs.models import tiny_gpt2

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_exits")]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    import_module("torch._dynamo")  # The fork server then imports it too, in place of each rank.


def assert_trained_together(output):
    """Each rank sees other data, so their weights are equal only if they exchanged gradients."""
    first, second = re.findall(r"one of 2 replicas, weights ([0-9.]+)", output)
    assert first == second, output


def test_digits_learns(capfd):
    from examples.digits import digits

    accuracy, output = digits(), capfd.readouterr().out
    assert accuracy > 0.9
    assert "on 2 x 2 ranks" in output and f"held-out accuracy: {accuracy:.3f}" in output


def test_the_next_task_loads_the_sharded_checkpoint(monkeypatch):
    from examples.fsdp import sharded

    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", "2x1")
    assert sharded() < 0.2


def test_the_failing_example_names_rank_3(capfd):
    from examples.failing import train

    with pytest.raises(ValueError, match="rank 3 on localhost-1: batch 7 has no labels") as raised:
        train()
    assert "rank 3 on localhost-1 raised ValueError: batch 7 has no labels" in capfd.readouterr().err
    assert "in load_batch" in "".join(traceback.format_exception(raised.value))


def test_the_preemptible_example_goes_on_where_it_was_stopped(background, monkeypatch, capfd):
    from examples.preemptible import train

    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", "2x1")
    first = background.start("pyflyte", "run", EXAMPLES / "preemptible.py", "train", "--steps", 10**6)
    first.wait_for(r"\] step 100")
    first.signal(signal.SIGTERM)
    assert first.wait() == 1
    assert (stopped_at := list_checkpoints("checkpoints")[-1].step) >= 100

    assert train(steps=stopped_at + 50) == pytest.approx(1, abs=0.01)
    assert f"Found the checkpoint of step {stopped_at} " in capfd.readouterr().err


@pytest.mark.parametrize(
    ("example", "module", "inputs"),
    [
        ("mpi", "mpi4py", {}),
        ("lightning", "lightning", {"epochs": 2}),
        pytest.param("keras", "tf_keras", {}, marks=pytest.mark.soak),
    ],
)
def test_another_framework_trains_on_two_hosts(example, module, inputs, capfd):
    require_module(module)
    assert 0.8 < import_module(f"examples.{example}_digits").train(**inputs) <= 1
    assert_trained_together(capfd.readouterr().out)


@pytest.mark.parametrize("is_tiny", [True, pytest.param(False, marks=pytest.mark.soak)], ids=["tiny", "distilgpt2"])
def test_hugging_faces_trainer_fine_tunes_on_two_hosts(is_tiny, tmp_path, capfd):
    require_module("transformers")
    from examples.finetune_gpt2 import TEXTS, finetune

    inputs = {"model_name": tiny_gpt2(tmp_path / "tiny", TEXTS)} if is_tiny else {}
    model, output = Path(finetune(steps=3, **inputs)), capfd.readouterr().out
    assert_trained_together(output)
    first, _, last = map(float, re.findall(r"\[rank 0\] \{'loss': '?([0-9.]+)", output))
    assert last < first
    assert (model / "model.safetensors").stat().st_size > (3e6 if is_tiny else 300e6)
    assert (model / "tokenizer.json").exists()
