"""With output_rank="all", data frames are joined, also beside other outputs and where some ranks have none.

Every rank has to import pandas, so each job goes through many cases.
"""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from flytekit import FlyteDirectory, StructuredDataset, current_context, task
from flytekit.core.base_task import IgnoreOutputs

from flytekitplugins.distributed import Distributed, get_context

THREE = Distributed(nproc_per_node=3, output_rank="all")
ROWS = pd.DataFrame({"n": range(10, 20), "flag": True, "kind": pd.Categorical(list("ab") * 5)})
PARTS = {
    "strided": lambda rank: ROWS.iloc[rank::3],
    "sliced": lambda rank: ROWS.iloc[3 * rank : 3 * rank + 3],
    "labelled": lambda rank: ROWS.set_index("n").iloc[rank::3],
    "named, from 0": lambda rank: ROWS.iloc[:2].rename_axis("epoch"),
    "two levels": lambda rank: ROWS.set_index(["kind", "n"]).iloc[rank::3],
    "none on rank 0": lambda rank: ROWS.iloc[rank - 1 :: 2] if rank else None,
    "from 0": lambda rank: ROWS.iloc[rank::3].reset_index(drop=True),
    "from 0 as plain numbers": lambda rank: ROWS.iloc[[0, 1]],
    "untyped empty part": lambda rank: ROWS if rank == 2 else pd.DataFrame(columns=ROWS.columns),
    "bare empty part": lambda rank: ROWS if rank == 2 else pd.DataFrame(),
}


@task(task_config=THREE)
def frames() -> tuple[(pd.DataFrame,) * len(PARTS)]:
    return tuple(part_of(get_context().rank) for part_of in PARTS.values())


def test_an_index_is_kept_unless_every_part_counts_from_0_and_column_types_survive():
    for how, joined in zip(PARTS, frames(), strict=True):
        parts = [part for rank in range(3) if (part := PARTS[how](rank)) is not None and len(part)]
        expected = pd.concat(parts, ignore_index=how.startswith("from 0"))
        pd.testing.assert_frame_equal(joined, expected, check_index_type=False, obj=how)


@task(task_config=THREE)
def datasets(
    folder: str,
) -> tuple[pa.Table, StructuredDataset, StructuredDataset, StructuredDataset, StructuredDataset]:
    rank = get_context().rank
    (part := ROWS.iloc[rank::3]).to_parquet(written := f"{folder}/written-{rank}")
    return (
        pa.table({"n": pa.array([rank], pa.int32()) if rank else pa.array([], pa.string())}),
        StructuredDataset(dataframe=pa.table({"n": [rank]})),
        StructuredDataset(dataframe=pd.DataFrame({"n": [rank]}), uri=f"{folder}/common"),
        StructuredDataset(uri=written),
        StructuredDataset(dataframe=part, uri=f"{folder}/own-{rank}"),
    )


@pytest.mark.slow
def test_arrow_types_survive_an_empty_part_and_a_uri_gets_the_whole_or_a_ranks_own_part(tmp_path):
    table, wrapped, _, *with_own_uris = datasets(folder=str(tmp_path))
    assert table == pa.table({"n": pa.array([1, 2], pa.int32())})
    assert wrapped.open(pa.Table).all()["n"].to_pylist() == [0, 1, 2]
    assert pd.read_parquet(tmp_path / "common")["n"].tolist() == [0, 1, 2]
    for joined in with_own_uris:
        pd.testing.assert_frame_equal(joined.open(pd.DataFrame).all().sort_index(), ROWS, check_index_type=False)
    assert [len(pd.read_parquet(tmp_path / f"own-{rank}")) for rank in range(3)] == [4, 3, 3]


def folder_with_own_file():
    (folder := Path(current_context().working_directory, "out")).mkdir(exist_ok=True)
    (folder / str(get_context().rank)).touch()
    return FlyteDirectory(str(folder))


def ranks_in(directory):
    return sorted(int(file.name) for file in Path(directory).iterdir())


@task(task_config=THREE)
def several(plan: list[str]) -> tuple[list[int], pd.DataFrame, FlyteDirectory, int]:
    if plan[rank := get_context().rank] == "ignored":
        raise IgnoreOutputs
    if plan[rank] == "none":
        return None
    return [rank], pd.DataFrame({"rank": [rank]}), Path(folder_with_own_file().path), 7


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["none part part ignored", "ignored part none"])
def test_no_part_is_lost_when_ranks_have_none(plan):
    plan = plan.split()
    numbers, rows, directory, other = several.with_config(nnodes=len(plan), nproc_per_node=1)(plan=plan)
    expected = [rank for rank, does in enumerate(plan) if does == "part"]
    assert numbers == rows["rank"].tolist() == ranks_in(directory) == expected
    assert other == 7


@dataclass
class Holder:
    folder: FlyteDirectory


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, output_rank="all"))
def optional_parts() -> tuple[list[int] | None, pd.DataFrame | None, FlyteDirectory | None, Holder]:
    rank, folder = get_context().rank, folder_with_own_file()
    if rank == 0:
        return None, None, None, Holder(folder)
    return [rank], pd.DataFrame({"rank": [rank]}), folder, Holder(folder)


@pytest.mark.slow
def test_optional_outputs_merge_too():
    numbers, frame, directory, holder = optional_parts()
    assert numbers == frame["rank"].tolist() == [1, 2, 3]
    assert ranks_in(directory) == ranks_in(holder.folder) == [0, 1, 2, 3]
