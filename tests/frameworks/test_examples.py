import re
from pathlib import Path

import pytest

from tests.rigs.commands import EXAMPLES
from tests.rigs.components import require_module

pytestmark = pytest.mark.slow


def assert_trained_together(output):
    """Each rank sees other data, so their weights are equal only if they exchanged gradients."""
    first, second = re.findall(r"one of 2 replicas, weights ([0-9.]+)", output)
    assert first == second, output


@pytest.mark.parametrize(
    ("example", "module"),
    [("keras_digits", "tf_keras"), ("jax_digits", "jax"), ("mpi_digits", "mpi4py"), ("lightning_digits", "lightning")],
)
def test_the_example_trains_on_two_hosts(pyflyte_run, example, module):
    require_module(module)
    output = pyflyte_run(EXAMPLES / f"{example}.py", "train")
    assert_trained_together(output)
    assert 0.8 < float(output.split()[-1]) <= 1


def test_hugging_faces_trainer_fine_tunes_on_two_hosts(pyflyte_run):
    require_module("transformers")
    output = pyflyte_run(EXAMPLES / "finetune_gpt2.py", "finetune", "--steps", "3")
    assert_trained_together(output)
    first, _, last = map(float, re.findall(r"\[rank 0\] \{'loss': '?([0-9.]+)", output))
    assert last < first
    model = Path(output.splitlines()[-1])
    assert (model / "model.safetensors").stat().st_size > 300e6
    assert (model / "tokenizer.json").exists()
