"""With output_rank="all", every rank's part is in the output, or the task fails and says why."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from flytekit import FlyteDirectory, FlyteFile, StructuredDataset, current_context, task
from flytekit.core.base_task import IgnoreOutputs

from flytekitplugins.distributed import Distributed, DistributedError
from flytekitplugins.distributed.adapter.fingerprints import fingerprint
from flytekitplugins.distributed.flyte1.conversions import FlytekitValues

ALL = Distributed(nnodes=2, nproc_per_node=2, output_rank="all")
ROWS = pd.DataFrame({"n": range(10, 20), "flag": True, "kind": pd.Categorical(list("ab") * 5)})


def context():
    return current_context().distributed_training_context


PARTS = {
    "strided": lambda rank: ROWS.iloc[rank::4],
    "sliced": lambda rank: ROWS.iloc[3 * rank : 3 * rank + 3],
    "labelled": lambda rank: ROWS.set_index("n").iloc[rank::4],
    "named, from 0": lambda rank: ROWS.iloc[:2].rename_axis("epoch"),
    "two levels": lambda rank: ROWS.set_index(["kind", "n"]).iloc[rank::4],
    "none on rank 0": lambda rank: ROWS.iloc[rank - 1 :: 3] if rank else None,
    "from 0": lambda rank: ROWS.iloc[rank::4].reset_index(drop=True),
    "from 0 as plain numbers": lambda rank: ROWS.iloc[[0, 1]],
    "untyped empty part": lambda rank: ROWS if rank == 2 else pd.DataFrame(columns=ROWS.columns),
    "bare empty part": lambda rank: ROWS if rank == 2 else pd.DataFrame(),
}


@task(task_config=ALL)
def frame(how: str) -> pd.DataFrame:
    return PARTS[how](context().rank)


@pytest.mark.parametrize("how", PARTS)
@pytest.mark.slow
def test_an_index_is_kept_unless_every_part_counts_from_0_and_column_types_survive(how):
    parts = [part for rank in range(4) if (part := PARTS[how](rank)) is not None and len(part)]
    expected = pd.concat(parts, ignore_index=how.startswith("from 0"))
    pd.testing.assert_frame_equal(frame(how=how), expected, check_index_type=False)


@task(task_config=ALL)
def tables(uri: str) -> tuple[pa.Table, StructuredDataset]:
    rank = context().rank
    table = pa.table({"n": pa.array([rank], pa.int32()) if rank else pa.array([], pa.string())})
    return table, StructuredDataset(dataframe=pd.DataFrame({"n": [rank]}), uri=uri)


def test_arrow_types_survive_an_empty_part_and_parts_with_one_uri_do_not_replace_each_other(tmp_path):
    table, _ = tables(uri=str(tmp_path / "out"))
    assert table == pa.table({"n": pa.array([1, 2, 3], pa.int32())})
    assert pd.read_parquet(tmp_path / "out")["n"].tolist() == [0, 1, 2, 3]


@task(task_config=ALL)
def by_uri(folder: str) -> tuple[StructuredDataset, StructuredDataset]:
    part, written = ROWS.iloc[context().rank :: 4], f"{folder}/written-{context().rank}"
    part.to_parquet(written)
    return StructuredDataset(uri=written), StructuredDataset(dataframe=part, uri=f"{folder}/own-{context().rank}")


def test_parts_with_uris_of_their_own_are_written_there_and_keep_their_index(tmp_path):
    for joined in by_uri(folder=str(tmp_path)):
        pd.testing.assert_frame_equal(joined.open(pd.DataFrame).all().sort_index(), ROWS, check_index_type=False)
    assert [len(pd.read_parquet(tmp_path / f"own-{rank}")) for rank in range(4)] == [3, 3, 2, 2]


@task(task_config=ALL)
def only_later_ranks_have_a_score() -> tuple[list[int], float]:
    return [context().rank], (0.5 if context().rank >= 2 else None)


def test_a_required_output_comes_from_the_lowest_rank_that_has_it():
    assert only_later_ranks_have_a_score() == ([0, 1, 2, 3], 0.5)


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
    same_tensor: torch.Tensor
    only_rank_0: int | None
    not_rank_0: int | None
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
        torch.ones(3),
        None if rank else 5,
        6 if rank else None,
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
    assert (joined.same_keys, joined.only_rank_0, joined.not_rank_0) == ({"a": 1, "b": 2}, 5, 6)


DIFFERING = {
    "o0": lambda rank: (rank // 3, None),
    r"o1\['weights'\]": lambda rank: (1, {"weights": np.full(3, rank // 3)}),
    r"o1\['scores'\]": lambda rank: (1, {"scores": {"a": 1} if rank < 3 else [1]}),
    "o1": lambda rank: (1, FlyteFile(own_file(f"own-{rank}", str(rank // 3)))),
}


@task(task_config=ALL)
def differs(place: str) -> tuple[int, Any]:
    return DIFFERING[place](context().rank) if place else (1, 2, 3) if context().rank == 2 else None


@pytest.mark.parametrize("place", DIFFERING)
def test_a_value_that_would_be_dropped_fails_the_task(place):
    with pytest.raises(DistributedError, match=f"ranks 0 and 3 returned different values for {place}, .*return None"):
        differs(place=place)


def test_so_does_a_tuple_of_another_length():
    with pytest.raises(DistributedError, match=r"rank 2 .* has 2 outputs, but this rank returned a tuple of length 3"):
        differs(place="")


@dataclass
class Pair:
    left: Any
    right: Any = None


def model(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(2, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Pair({"x", "y", str(n)}, float("nan")),
        lambda n: [torch.full((2,), n, dtype=torch.bfloat16), torch.tensor(n)],
        lambda n: pd.DataFrame({"a": [n]}),
        lambda n: model(n).state_dict(),
        model,
    ],
)
def test_fingerprints_follow_the_content(make):
    first, again, other = (fingerprint(make(number), FlytekitValues.content_of) for number in (1, 1, 2))
    assert first == again != other


@task(task_config=ALL)
def several(absent: list[int], how: str) -> tuple[list[int], pd.DataFrame, FlyteDirectory, int]:
    rank = context().rank
    if rank in absent:
        if how == "ignored":
            raise IgnoreOutputs
        return None
    return [rank], pd.DataFrame({"rank": [rank]}), str(Path(own_file(f"out/{rank}", "")).parent), 7


@pytest.mark.parametrize("how", ["none", "ignored"])
@pytest.mark.parametrize("absent", [[0], [0, 1, 2], [3]])
@pytest.mark.slow
def test_no_part_is_lost_when_ranks_have_none(absent, how):
    numbers, rows, directory, other = several(absent=absent, how=how)
    expected = [rank for rank in range(4) if rank not in absent]
    assert numbers == rows["rank"].tolist() == sorted(int(file.name) for file in Path(directory).iterdir()) == expected
    assert other == 7


def test_outputs_are_ignored_only_if_every_rank_says_so():
    with pytest.raises(IgnoreOutputs):
        several(absent=[0, 1, 2, 3], how="ignored")


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, output_rank="all"))
def clashing_names() -> FlyteDirectory:
    rank = context().rank
    for name in [["a", "a.rank-1", "b", "c/inner"], ["a", "a.rank-1", "b/inner", "c"]][rank]:
        own_file(f"out/{name}", f"{name} of {rank}")
    return FlyteDirectory(str(Path(current_context().working_directory, "out")))


def test_no_file_is_overwritten_whatever_the_names():
    root = Path(clashing_names())
    stored = {str(file.relative_to(root)): file.read_text() for file in root.rglob("*") if file.is_file()}
    assert len(set(stored.values())) == 8
    assert (stored["a"], stored["a.rank-1"], stored["b/inner"]) == ("a of 0", "a.rank-1 of 0", "b/inner of 1")
