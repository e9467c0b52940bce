"""Inputs on their way into the ranks, and outputs on their way back."""

import enum
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pydantic
import pytest
import torch
from flytekit import FlyteDirectory, FlyteFile, StructuredDataset, current_context, task
from flytekit.core.type_engine import TypeEngine

from flytekitplugins.distributed import Distributed
from flytekitplugins.distributed.task.sdk import OutputKind


def context():
    return current_context().distributed_training_context


@pytest.fixture
def loading_modules(monkeypatch):
    """From torch 2.6 on, flytekit cannot load a whole module in any task without this."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Bundle:
    name: str
    file: FlyteFile
    folder: FlyteDirectory


class Model(pydantic.BaseModel):
    rate: float


class Plain:
    def __init__(self, value):
        self.value = value


class Everything(NamedTuple):
    number: int
    moment: datetime
    span: timedelta
    colour: Colour
    maybe: int | None
    table: dict[str, list[float]]
    untyped: dict
    model: Model
    plain: Plain
    array: np.ndarray
    frame: pd.DataFrame
    dataset: StructuredDataset
    module: torch.nn.Module


@task(task_config=Distributed(nnodes=2, output_rank=-1))
def echo(
    number: int,
    moment: datetime,
    span: timedelta,
    colour: Colour,
    maybe: int | None,
    table: dict[str, list[float]],
    untyped: dict,
    model: Model,
    plain: Plain,
    array: np.ndarray,
    frame: pd.DataFrame,
    dataset: StructuredDataset,
    module: torch.nn.Module,
) -> Everything:
    assert isinstance(plain, Plain) and isinstance(model, Model) and colour is Colour.RED
    assert dataset.open(pd.DataFrame).all().equals(frame)
    number += context().rank
    return Everything(number, moment, span, colour, maybe, table, untyped, model, plain, array, frame, dataset, module)


@pytest.mark.slow
def test_every_type_makes_the_round_trip(loading_modules):
    frame, module = pd.DataFrame({"a": [1, 2]}), torch.nn.Linear(2, 2)
    simple = {
        "moment": datetime(2020, 1, 2, tzinfo=timezone.utc),
        "span": timedelta(seconds=3),
        "colour": Colour.RED,
        "maybe": None,
        "table": {"é\n": [0.1]},
        "untyped": {"a": [1, "b"]},
        "model": Model(rate=0.5),
    }
    dataset = StructuredDataset(dataframe=frame)
    result = echo(number=10, plain=Plain(7), array=np.arange(3), frame=frame, dataset=dataset, module=module, **simple)

    assert result.number == 11
    assert {name: getattr(result, name) for name in simple} == simple
    assert isinstance(result.plain, Plain) and result.plain.value == 7
    assert result.array.tolist() == [0, 1, 2]
    assert result.frame.equals(frame) and result.dataset.open(pd.DataFrame).all().equals(frame)
    assert torch.equal(result.module.weight, module.weight)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (int, False),
        (dict[str, list[int]], False),
        (Model, False),
        (Any, True),
        (Bundle, True),
        (FlyteFile | None, True),
    ],
)
def test_file_backed_types_are_recognised(kind, expected):
    assert OutputKind.of(TypeEngine.to_literal_type(kind).to_flyte_idl()).is_file_backed is expected
