"""A task's inputs in its ``checkpoint_dir``."""

import enum
import functools
import os

import pytest
from flytekit import map_task, task
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed import Distributed, get_context
from flytekitplugins.distributed.config.input_fields import fill

TEXTS = st.text() | st.text("./%~\\*", max_size=3) | st.text("aé", min_size=90, max_size=120)


class Size(enum.Enum):
    SMALL = "small"


def count(name: str, rate: float, size: Size, wide: bool, layers: list[int]) -> int:
    checkpoint = get_context().load_checkpoint()
    step = checkpoint.step + 1 if checkpoint else 1
    with get_context().save_checkpoint(step) as folder:
        (folder / "state").touch()
    return step


INPUTS = {"name": "../a b", "rate": 0.5, "size": Size.SMALL, "wide": False, "layers": [1]}


@settings(max_examples=200, derandomize=True)
@given(TEXTS, TEXTS)
def test_any_text_becomes_one_path_part_of_its_own(first, second):
    part, other = (fill("{inputs.name}", lambda _, text=text: text) for text in (first, second))
    assert os.path.normpath(f"/root/{part}") == f"/root/{part}" and "/" not in part
    assert len(part.encode()) <= 100
    assert (part == other) == (first == second)


def test_inputs_are_filled_in_and_other_braces_stay(tmp_path):
    template = "{inputs.name}-{inputs.rate}-{inputs.size}-{inputs.wide}-{other}"
    assert task(count, task_config=Distributed(checkpoint_dir=tmp_path / template))(**INPUTS) == 1
    assert os.listdir(tmp_path) == ["..%2Fa%20b-0.5-small-False-{other}"]


def test_each_element_of_a_map_task_resumes_from_its_own(tmp_path):
    counter = task(count, task_config=Distributed(checkpoint_dir=tmp_path / "{inputs}"))
    fixed = {name: value for name, value in INPUTS.items() if name != "name"} | {"layers": []}
    assert counter(name="b", **fixed) == 1
    assert map_task(functools.partial(counter, **fixed))(name=["a", "b"]) == [1, 2]


def test_a_map_task_is_refused_if_only_a_fixed_input_is_in_the_path():
    counter = task(count, task_config=Distributed(checkpoint_dir="runs/{inputs.rate}"))
    with pytest.raises(ValueError, match=r"resume from each other's checkpoints\. Put \{inputs\}"):
        map_task(functools.partial(counter, rate=0.5))


@pytest.mark.parametrize(("name", "fault"), [("nmae", "is no input of"), ("", "is no input"), ("layers", "no number")])
def test_an_unusable_input_is_refused_when_the_task_is_declared(name, fault):
    with pytest.raises(ValueError, match=rf"names '{name}', which .*{fault}.* Use \{{inputs.name\}}, "):
        task(count, task_config=Distributed(checkpoint_dir=f"runs/{{inputs.{name}}}"))
