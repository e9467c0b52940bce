"""A returned directory has the files of every host, wherever it is in the value and whichever ranks return it."""

import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from flytekit import FlyteContext, FlyteDirectory, current_context, task
from pydantic import BaseModel

from flytekitplugins.distributed import Distributed, DistributedError, get_context

FOUR = Distributed(nnodes=2, nproc_per_node=2)
SHARDS = {"same": "same"} | {f"shards/[{rank}]": f"of {rank}" for rank in range(4)}


def written(name):
    """Each rank writes its shard to its host's folder of that name, and each host two files that all hosts have."""
    ctx, folder = get_context(), Path(current_context().working_directory, name)
    (folder / "shards").mkdir(parents=True, exist_ok=True)
    (folder / "shards" / f"[{ctx.rank}]").write_text(f"of {ctx.rank}")
    if ctx.local_rank == 0:
        (folder / "config").write_text(f"{name} on host {ctx.node_rank}")
        (folder / "same").write_text("same")
    return str(folder)


def content(directory):
    root = Path(os.fspath(directory))
    return {str(file.relative_to(root)): file.read_text() for file in root.rglob("*") if file.is_file()}


@dataclass(frozen=True)
class Inner:
    folder: FlyteDirectory


@dataclass
class Result:
    score: float
    inner: Inner
    by_name: dict[str, FlyteDirectory]


class Model(BaseModel):
    folder: FlyteDirectory | None


@task(task_config=FOUR)
def in_every_place(who: str) -> tuple[FlyteDirectory, FlyteDirectory | None, list[FlyteDirectory], Result, Model]:
    ctx = get_context()
    time.sleep(0.3 * ctx.local_rank)  # Rank 0 returns long before its neighbour has written.
    plain, path, first, second, inner, named, model = map(written, "abcdefg")
    if who == "the output rank" and ctx.rank != (3 if os.environ.get("LAST") else 0):
        return "anything"
    listed = [FlyteDirectory(first), second]
    result = Result(0.5, Inner(FlyteDirectory(inner)), {"best": FlyteDirectory(named)})
    return (
        FlyteDirectory(plain),
        path,
        listed[:: -1 if ctx.rank == 2 else 1],
        result,
        Model(folder=FlyteDirectory(model)),
    )


@pytest.mark.parametrize(("who", "output_rank"), [("all", 0), ("the output rank", -1)])
def test_it_has_every_hosts_files_and_under_one_name_the_output_ranks(who, output_rank, monkeypatch, capsys):
    monkeypatch.setenv("LAST", "1" if output_rank else "")
    plain, path, listed, result, model = in_every_place.with_config(output_rank=output_rank)(who=who)
    folders = [plain, path, *listed, result.inner.folder, result.by_name["best"], model.folder]
    assert list(map(content, folders)) == [{**SHARDS, "config": f"{name} on host {-output_rank}"} for name in "abcdefg"]
    assert result.score == 0.5 and "output" not in capsys.readouterr().err


@task(task_config=FOUR)
def in_other_folders(shared: str, destination: str) -> tuple[FlyteDirectory, FlyteDirectory, FlyteDirectory]:
    ctx, own = get_context(), Path(tempfile.mkdtemp(dir=current_context().working_directory))
    for folder in (own, Path(shared)):
        (folder / str(ctx.rank)).touch()
    if ctx.rank in (1, 3):
        (own / "not on rank 0").write_text(str(ctx.rank))
    return FlyteDirectory(str(own)), FlyteDirectory(shared), FlyteDirectory(written("a"), remote_directory=destination)


@pytest.mark.slow
def test_each_ranks_own_folder_counts_a_whole_one_is_left_alone_and_a_destination_is_kept(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    own, whole, _ = in_other_folders(shared=str(shared), destination=str(tmp_path / "chosen"))
    assert content(own) == {**dict.fromkeys("0123", ""), "not on rank 0": "1", "not on rank 0.rank-3": "3"}
    assert whole.path == str(shared)
    assert content(tmp_path / "chosen") == {**SHARDS, "config": "a on host 0"}


@task(task_config=Distributed(nnodes=2, nproc_per_node=2, output_rank="all"))
def of_all_ranks() -> tuple[FlyteDirectory, Result, list[FlyteDirectory]]:
    ctx = get_context()
    alone, inner, listed = (FlyteDirectory(written(name)) for name in "abc")
    by_name = {str(ctx.rank): FlyteDirectory(tempfile.mkdtemp(dir=current_context().working_directory))}
    return None if ctx.rank else alone, Result(0.5, Inner(inner), by_name), [] if ctx.rank else [listed]


@pytest.mark.slow
def test_the_same_holds_for_all_ranks_values(capsys):
    alone, result, [listed] = of_all_ranks()
    for name, folder in zip("abc", (alone, result.inner.folder, listed), strict=True):
        assert content(folder) == {**SHARDS, "config": f"{name} on host 0", "config.rank-2": f"{name} on host 1"}
    assert sorted(result.by_name) == list("0123")
    assert "stored as config.rank-2" in capsys.readouterr().err


@task(task_config=FOUR)
def beside() -> FlyteDirectory:
    folder, work = Path(written("a")), current_context().working_directory
    Path(work, "notes").touch()
    return FlyteDirectory([str(folder.resolve()), ".", "..", work][get_context().rank])


@pytest.mark.slow
def test_a_folder_behind_a_link_is_found_and_another_ranks_placeholder_adds_nothing(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    (tmp_path / "real" / ".env").touch()
    monkeypatch.chdir(tmp_path / "real")
    access = FlyteContext.current_context().file_access
    monkeypatch.setattr(type(access), "get_random_local_directory", lambda _: tempfile.mkdtemp(dir=tmp_path / "link"))
    assert content(beside()) == {**SHARDS, "config": "a on host 0"}


@pytest.mark.parametrize("other", ["s3://another-tasks/model", "absent"])
def test_a_ranks_directory_that_cannot_be_united_is_not_dropped(other):
    @task(task_config=Distributed(nnodes=2, output_rank="all"))
    def train() -> FlyteDirectory:
        return FlyteDirectory(other if get_context().rank else written("a"))

    with pytest.raises(DistributedError, match="ranks 0 and 1 returned different values for o0"):
        train()


class Open(BaseModel, extra="allow"):
    name: str


@pytest.mark.slow
def test_nor_is_a_models_undeclared_field():
    @task(task_config=Distributed(nnodes=2, output_rank="all"))
    def train() -> Open:
        return Open(name="a", **({"loss": 1} if get_context().rank else {}))

    with pytest.raises(DistributedError, match="different values for the extra fields of o0"):
        train()
