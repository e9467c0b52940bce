"""With output_rank="all", every rank's part is in the output, or the task fails and says why."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from flytekit import FlyteDirectory, FlyteFile, current_context, task
from flytekit.core.base_task import IgnoreOutputs

from flytekitplugins.distributed import Distributed, DistributedError

ALL = Distributed(nnodes=2, nproc_per_node=2, output_rank="all")
TWO = Distributed(nnodes=2, nproc_per_node=1, output_rank="all")


def context():
    return current_context().distributed_training_context


def own_file(name, text):
    path = Path(current_context().working_directory, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


@dataclass
class Report:
    total: int | None
    by_rank: dict[int, float]
    labels: list[str]


class Results(NamedTuple):
    own_keys: dict[str, int]
    same_keys: dict[str, int]
    nested: dict[str, dict[str, int | None]]
    files: dict[str, FlyteFile]
    report: Report
    only_rank_0: int | None
    not_rank_0: int | None
    required: float
    ranks: list[int]
    empty: list[str]
    same_file: FlyteFile
    remote: FlyteDirectory


@task(task_config=ALL)
def joinable() -> Results:
    rank = context().rank
    return Results(
        {f"{rank}-{n}": n for n in range(rank)},
        dict(sorted({"a": 1, "b": 2}.items(), reverse=rank % 2)),
        {"scores": {str(rank): rank or None, "shared": 9}, f"of {rank // 2}": {}},
        {str(rank): FlyteFile(own_file(f"own-{rank}", str(rank))), "same": FlyteFile(own_file(f"one-{rank}", "same"))},
        Report(7 if rank == 3 else None, {rank: rank / 2}, ["cat", "dog"]),
        None if rank else 0,
        6 if rank else None,
        0.5 if rank >= 2 else None,
        [rank] * rank,
        [],
        own_file(f"same-{rank}", "same"),
        FlyteDirectory("s3://bucket/data"),
    )


def test_dicts_are_joined_by_key_and_dataclasses_by_field_and_equal_values_count_once():
    joined = joinable()
    assert joined.own_keys == {f"{rank}-{n}": n for rank in range(4) for n in range(rank)}
    assert joined.nested == {"scores": {"0": None, "1": 1, "2": 2, "3": 3, "shared": 9}, "of 0": {}, "of 1": {}}
    assert {key: Path(file).read_text() for key, file in joined.files.items()} == {
        key: key for key in [*"0123", "same"]
    }
    assert joined.report == Report(7, {0: 0, 1: 0.5, 2: 1, 3: 1.5}, ["cat", "dog"])
    assert (joined.same_keys, joined.only_rank_0, joined.not_rank_0) == ({"a": 1, "b": 2}, 0, 6)
    assert (joined.required, joined.ranks, joined.empty) == (0.5, [1, 2, 2, 3, 3, 3], [])


DIFFERING = {
    "o0": lambda rank: (rank, None),
    r"o1\['weights'\]": lambda rank: (1, {"weights": import_module("numpy").full(3, rank)}),
    r"o1\['scores'\]": lambda rank: (1, {"scores": [1] if rank else {"a": 1}}),
    "o1": lambda rank: (1, FlyteFile(own_file(f"own-{rank}", str(rank)))),
}


@task(task_config=TWO)
def differs(place: str) -> tuple[int, Any]:
    return DIFFERING[place](context().rank // 2) if place else (1, 2, 3) if context().rank else None


@pytest.mark.parametrize("place", DIFFERING)
def test_a_value_that_would_be_dropped_fails_the_task(place):
    with pytest.raises(DistributedError, match=f"ranks 0 and 2 returned different values for {place}, .*return None"):
        differs.with_config(nnodes=3, nproc_per_node=1)(place=place)


@pytest.mark.slow
def test_so_does_a_tuple_of_another_length():
    with pytest.raises(DistributedError, match=r"rank 1 .* has 2 outputs, but this rank returned a tuple of length 3"):
        differs(place="")


@task(task_config=TWO)
def ignores(ranks: list[int]) -> list[int]:
    if context().rank in ranks:
        raise IgnoreOutputs
    return []


def test_outputs_are_ignored_if_every_rank_says_so():
    with pytest.raises(IgnoreOutputs):
        ignores(ranks=[0, 1])


@task(task_config=Distributed(nproc_per_node=4, output_rank="all"))
def long_parts() -> list[str]:
    return ["x" * 30_000]


@pytest.mark.slow
def test_parts_that_together_are_too_large_say_so(monkeypatch):
    monkeypatch.setattr("flytekitplugins.distributed.runtime.protocol.framing.LIMIT", 100_000)
    with pytest.raises(DistributedError, match="Return large values as a FlyteFile") as raised:
        long_parts()
    assert not raised.value.retryable


@task(task_config=TWO)
def clashing_names() -> FlyteDirectory:
    rank = context().rank
    for name in [["a", "a.rank-1", "b", "c/inner"], ["a", "a.rank-1", "b/inner", "c"]][rank]:
        own_file(f"out/{name}", f"{name} of {rank}")
    return FlyteDirectory(str(Path(current_context().working_directory, "out")))


@pytest.mark.slow
def test_no_file_is_overwritten_whatever_the_names():
    root = Path(clashing_names())
    stored = {str(file.relative_to(root)): file.read_text() for file in root.rglob("*") if file.is_file()}
    assert len(set(stored.values())) == 8
    assert (stored["a"], stored["a.rank-1"], stored["b/inner"]) == ("a of 0", "a.rank-1 of 0", "b/inner of 1")
