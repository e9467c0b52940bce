"""Inputs on their way into the ranks, and outputs on their way back."""

import enum
import hashlib
import os
import threading
import time
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pytest
import torch
from flytekit import FlyteDirectory, FlyteFile, StructuredDataset, current_context, task
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.type_engine import TypeEngine, TypeTransformerFailedError

from flytekitplugins.distributed import Distributed, DistributedError
from flytekitplugins.distributed.adapter.output_types import OutputKind

TWO_BY_TWO = {"nnodes": 2, "nproc_per_node": 2}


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


@task(task_config=Distributed(**TWO_BY_TWO, output_rank=-1))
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

    assert result.number == 13
    assert {name: getattr(result, name) for name in simple} == simple
    assert isinstance(result.plain, Plain) and result.plain.value == 7
    assert result.array.tolist() == [0, 1, 2]
    assert result.frame.equals(frame) and result.dataset.open(pd.DataFrame).all().equals(frame)
    assert torch.equal(result.module.weight, module.weight)


@task(task_config=Distributed(**TWO_BY_TWO, output_rank="all"))
def changes_in_place(tensor: torch.Tensor, items: list[int]) -> list[float]:
    ctx = context()
    ctx.init_process_group()
    tensor += ctx.rank + 1
    items.append(1)
    torch.distributed.barrier()
    return [tensor.item() * len(items)]


def test_each_rank_has_a_private_copy():
    tensor = torch.zeros(1)
    assert changes_in_place(tensor=tensor, items=[]) == [1, 2, 3, 4]
    assert tensor.item() == 0


@task(task_config=Distributed(**TWO_BY_TWO, output_rank="all"))
def reads(file: FlyteFile, bundle: Bundle, files: list[FlyteFile], unused: FlyteFile) -> list[str]:
    context().init_process_group()
    torch.distributed.barrier()
    paths = [Path(file), Path(bundle.file), Path(files[0]), Path(bundle.folder, "inner", "part")]
    return [" ".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}:{path.stat().st_ino}" for path in paths)]


def test_remote_inputs_are_downloaded_lazily_whole_and_once_per_host(blobstore, monkeypatch):
    for name, value in blobstore.local_env.items():
        monkeypatch.setenv(name, str(value))
    data = os.urandom(3 * 2**20)
    for name in ("file", "folder/inner/part"):
        blobstore.write(f"{blobstore.prefix}/{name}", data)
    file, folder = FlyteFile(f"{blobstore.prefix}/file"), FlyteDirectory(f"{blobstore.prefix}/folder")
    absent = FlyteFile(f"{blobstore.prefix}/absent")

    seen = reads(file=file, bundle=Bundle("b", file, folder), files=[file], unused=absent)

    assert {entry.split(":")[0] for line in seen for entry in line.split()} == {hashlib.sha256(data).hexdigest()}
    assert seen[0] == seen[1] != seen[2] == seen[3]
    assert len(set(seen[0].split())) == 2


@task(task_config=Distributed(nproc_per_node=2))
def others_return(what: str) -> int:
    if context().is_main:
        return 1
    if what == "ignored":
        raise IgnoreOutputs
    return threading.Lock() if what == "a lock" else bytes(500 * 2**20)


@pytest.mark.parametrize("what", ["a lock", "500 MB", "ignored"])
def test_a_value_that_is_not_used_never_leaves_its_rank(what):
    assert others_return(what=what) == 1


@task(task_config=Distributed(nproc_per_node=2))
def returns(what: str) -> torch.nn.Module:
    context().init_process_group()
    if what == "ignored":
        raise IgnoreOutputs
    if what == "sharded":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(torch.nn.Linear(2, 2))
    return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)) if what == "ddp" else what


def test_the_ddp_wrapper_is_unwrapped_and_other_mistakes_are_explained(loading_modules):
    assert type(returns(what="ddp")) is torch.nn.Linear
    with pytest.raises(DistributedError, match=r"sharded.*torch\.distributed\.checkpoint"):
        returns(what="sharded")
    with pytest.raises(TypeTransformerFailedError, match="Failed to convert outputs"):
        returns(what="text")
    with pytest.raises(IgnoreOutputs):
        returns(what="ignored")


def write_files():
    ctx, folder = context(), Path(current_context().working_directory, "out")
    (folder / "inner").mkdir(parents=True, exist_ok=True)
    time.sleep(0.3 * ctx.local_rank)  # Rank 0 returns long before its neighbour has written.
    (folder / "inner" / f"shard[{ctx.rank}]").write_text(str(ctx.rank))
    if ctx.local_rank == 0:
        (folder / "same").write_text("same")
        (folder / "differs").write_text(ctx.current_host)
    return folder


def contents(directory):
    root = Path(directory.download())
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


@task(task_config=Distributed(**TWO_BY_TWO, output_rank="all"))
def merges() -> tuple[list[int], pd.DataFrame, StructuredDataset, FlyteDirectory, int, list[str]]:
    rank, folder = context().rank, write_files()
    frame, table = pd.DataFrame({"rank": [rank]}), StructuredDataset(dataframe=pa.table({"rank": [rank]}))
    return [rank] * rank, frame, table, FlyteDirectory(str(folder)), None if rank else 0, []


def test_all_joins_lists_frames_and_directories(capsys):
    numbers, frame, dataset, directory, other, nothing = merges()

    assert (numbers, other, nothing) == ([1, 2, 2, 3, 3, 3], 0, [])
    assert frame.equals(pd.DataFrame({"rank": range(4)}))
    assert dataset.open(pa.Table).all()["rank"].to_pylist() == [0, 1, 2, 3]
    shards = {f"inner/shard[{rank}]": str(rank) for rank in range(4)}
    assert contents(directory) == {**shards, "same": "same", "differs": "localhost", "differs.rank-2": "localhost-1"}
    assert "stored as differs.rank-2" in capsys.readouterr().err


@dataclass
class Holder:
    folder: FlyteDirectory


@task(task_config=Distributed(**TWO_BY_TWO, output_rank="all"))
def optional_parts() -> tuple[list[int] | None, pd.DataFrame | None, FlyteDirectory | None, Holder]:
    rank, folder = context().rank, FlyteDirectory(str(write_files()))
    if rank == 0:
        return None, None, None, Holder(folder)
    return [rank], pd.DataFrame({"rank": [rank]}), folder, Holder(folder)


def test_optional_outputs_merge_too():
    numbers, frame, directory, holder = optional_parts()
    assert numbers == frame["rank"].tolist() == [1, 2, 3]
    assert {"inner/shard[0]", "inner/shard[3]"} < set(contents(directory)) == set(contents(holder.folder))


def test_parts_that_together_are_too_large_say_so(monkeypatch):
    monkeypatch.setattr("flytekitplugins.distributed.runtime.protocol.framing.LIMIT", 100_000)
    with pytest.raises(DistributedError, match="Return large values as a FlyteFile") as raised:
        long_parts()
    assert not raised.value.retryable


@task(task_config=Distributed(nproc_per_node=4, output_rank="all"))
def long_parts() -> list[str]:
    return ["x" * 30_000]


@task(task_config=Distributed(**TWO_BY_TWO))
def one_hosts_directory() -> FlyteDirectory:
    return write_files()


def test_a_directory_is_read_only_when_every_rank_has_finished_writing():
    shards = {f"inner/shard[{rank}]": str(rank) for rank in range(4)}
    assert contents(one_hosts_directory()) == {**shards, "same": "same", "differs": "localhost"}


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
