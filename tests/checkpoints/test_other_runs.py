"""A run never takes another experiment's checkpoints for its own, and never removes what another run has kept."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from flytekit import FlyteDirectory, FlyteFile, map_task, task

from flytekitplugins.distributed import Distributed, DistributedError, Keep, get_context
from flytekitplugins.distributed.config.transport import dump_config, load_config
from flytekitplugins.distributed.task import input_hashes
from tests.checkpoints.jobs import steps_in
from tests.rigs.commands import run, without_torch, write

LOWEST_LOSS = Keep(last=1, best="loss", mode="min")


def count_on():
    """Saves the step after the newest checkpoint's, and returns it."""
    ctx = get_context()
    step = checkpoint.step + 1 if (checkpoint := ctx.load_checkpoint()) else 1
    with ctx.save_checkpoint(step) as folder:
        (folder / "state").touch()
    return step


def fit(rate: int, steps: int) -> int:
    return count_on()


def declared(function, root, **config):
    return task(function, task_config=Distributed(checkpoint_dir=str(root), **config))


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", "1x1")


def files_in(root):
    return {file: file.read_bytes() for file in root.rglob("*") if file.is_file()}


def test_a_rerun_with_another_input_is_refused_before_anything_is_loaded_or_removed(root):
    train = declared(fit, root, nnodes=2)
    assert [train(rate=1, steps=2) for _ in range(2)] == [1, 2]
    before = files_in(root)
    ways = r"differed in rate, steps\..*its own checkpoint_dir.*inputs_may_change=\('rate', 'steps'\)"
    with pytest.raises(DistributedError, match=ways) as raised:
        train(rate=10, steps=3)
    assert not raised.value.retryable and files_in(root) == before


@pytest.mark.parametrize("question", [("latest",), ("best",), ("step", 1), ("all",), "save"])
def test_every_way_to_its_checkpoints_is_refused(question, job, root):
    job(inputs={"rate": "1", "old": "1"}).save(1, metrics={"loss": 1.0})
    other = job(run="other", inputs={"rate": "10", "new": "1"}, keep=LOWEST_LOSS)
    with pytest.raises(DistributedError, match=r"differed in rate\."):
        other.save(2) if question == "save" else other.load(*question)
    assert steps_in(root) == [1]
    assert job(run="third", inputs={"rate": "1", "new": "1"}).step() == 1


def test_of_two_experiments_that_start_together_neither_removes_the_others_nor_resumes_from_them(job, root):
    first, second = job(inputs={"rate": "1"}), job(run="other", inputs={"rate": "10"})
    commit = first.start_save(1)
    second.save(2)
    commit()
    for step in (3, 4, 5):
        second.save(step)
    assert steps_in(root) == [1, 4, 5]
    with pytest.raises(DistributedError, match="differed in rate"):
        job(attempt=1, inputs={"rate": "1"}).load()


@pytest.mark.usefixtures("in_this_process")
def test_the_named_inputs_may_change_and_are_left_out_of_the_folders_hash(root):
    train = declared(fit, root / "one", inputs_may_change=["steps"])
    assert [train(rate=1, steps=steps) for steps in (2, 3)] == [1, 2]
    with pytest.raises(DistributedError, match=r"differed in rate\."):
        train(rate=10, steps=4)
    assert train.with_config(inputs_may_change=True)(rate=10, steps=4) == 3
    hashed = declared(fit, root / "{inputs}", inputs_may_change=("steps",))
    assert [hashed(rate=rate, steps=steps) for rate, steps in ((1, 2), (1, 3), (10, 3))] == [1, 2, 1]


@pytest.mark.usefixtures("in_this_process")
def test_the_hash_of_all_inputs_names_the_folder_that_it_always_has(root):
    declared(fit, root / "{inputs}")(rate=1, steps=2)
    assert [each.name for each in root.iterdir()] == ["c9fae86f237dc54f"]


@pytest.mark.usefixtures("in_this_process")
def test_local_files_count_by_their_content(root, tmp_path):
    import pandas as pd  # Other tests' ranks import this file.

    def reads(file: FlyteFile, folders: list[FlyteDirectory], rows: pd.DataFrame) -> int:
        return count_on()

    train, rows = declared(reads, root), pd.DataFrame({"n": [1, 2]})
    file, inner = write(tmp_path / "a.csv", "1"), write(tmp_path / "data" / "inner" / "b.csv", "1")
    inputs = {"file": FlyteFile(str(file)), "folders": [FlyteDirectory(str(tmp_path / "data"))], "rows": rows}
    assert [train(**inputs), train(**inputs | {"file": FlyteFile(str(shutil.copy(file, tmp_path / "moved.csv")))})] == [
        1,
        2,
    ]
    file.write_text("2")
    inner.write_text("2")
    with pytest.raises(DistributedError, match=r"differed in file, folders, rows\."):
        train(**inputs | {"rows": rows + 1})


@dataclass
class Settings:
    data: FlyteFile
    options: dict


@pytest.mark.usefixtures("in_this_process")
def test_so_do_linked_folders_tensors_and_files_in_a_dataclass_and_the_order_of_a_dict_does_not(root, tmp_path):
    def reads(folder: FlyteDirectory, weights: torch.Tensor, settings: Settings) -> int:
        return count_on()

    def call(options, fill=1.0):
        settings = Settings(FlyteFile(str(file)), options)
        folder = FlyteDirectory(str(tmp_path / "links"))
        return declared(reads, root)(folder=folder, weights=torch.full([3], fill), settings=settings)

    file = write(tmp_path / "data" / "a.csv", "1")
    (tmp_path / "links").mkdir()
    for name, target in (("train", "data"), ("loop", "links")):
        (tmp_path / "links" / name).symlink_to(tmp_path / target)
    assert [call({"a": 1, "b": 2}), call({"b": 2, "a": 1})] == [1, 2]
    with pytest.raises(DistributedError, match=r"differed in settings, weights\."):
        call({"a": 2, "b": 1}, 2.0)
    file.write_text("2")
    with pytest.raises(DistributedError, match=r"differed in folder, settings\."):
        call({"a": 1, "b": 2})


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("limit", ["_MOST_FILES", "_MOST_BYTES"])
def test_data_sets_that_differ_only_beyond_what_is_read_whole_are_told_apart(limit, root, tmp_path, monkeypatch):
    def reads(folder: FlyteDirectory) -> int:
        return count_on()

    monkeypatch.setattr(input_hashes, limit, 1)
    for version in "12":
        write(tmp_path / version / "test", "same")
        for number in range(100):
            write(tmp_path / version / "train" / str(number), version)
    assert [declared(reads, root)(folder=str(tmp_path / "1")) for _ in range(2)] == [1, 2]
    with pytest.raises(DistributedError, match="differed in folder"):
        declared(reads, root)(folder=str(tmp_path / "2"))


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize("limit", ["_MOST_FILES", "_MOST_BYTES"])
@pytest.mark.parametrize("is_copied", [True, False])
def test_an_edit_at_the_end_of_a_large_data_set_is_refused(limit, is_copied, root, tmp_path, monkeypatch):
    def reads(folder: FlyteDirectory) -> int:
        return count_on()

    def call():
        return declared(reads, root)(folder=FlyteDirectory(str(data), remote_directory=None if is_copied else False))

    monkeypatch.setattr(input_hashes, limit, 1)
    data, beginning = tmp_path / "data", "x" * 2**17
    write(data / "a", "read whole")
    write(data / "b", beginning + "1")
    os.utime(data / "b", (1, 1))
    assert call() == 1
    os.utime(data / "a", (2, 2))
    assert call() == 2
    write(data / "b", beginning + "2")
    with pytest.raises(DistributedError, match="differed in folder"):
        call()


@pytest.mark.parametrize("limit", ["_MOST_FILES", "_MOST_BYTES"])
def test_without_dates_a_sample_knows_a_copy_of_a_data_set_from_another_set(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(input_hashes, limit, 1)
    hashes = []
    for time, version in enumerate("112"):
        for number in range(101):
            write(file := tmp_path / str(time) / str(number), (version if number else "0") * 2**17)
            os.utime(file, (time, time))
        hashes.append(input_hashes._by_content(str(file.parent), raw_prefix=str(tmp_path / "raw"), dated=False))
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_name_that_is_no_input_is_refused_as_the_task_is_declared(root):
    with pytest.raises(ValueError, match=r"inputs_may_change names 'step', which is no input.*It has rate, steps"):
        declared(fit, root, inputs_may_change=("step",))
    with pytest.raises(ValueError, match="no input"):
        declared(fit, root).with_config(inputs_may_change=["epochs"])
    for bad in ("steps", [1], 3):
        with pytest.raises(ValueError, match=r'True, or names such as \("steps",\)'):
            Distributed(inputs_may_change=bad)
    with pytest.raises(ValueError, match="the elements would resume from each other's"):
        map_task(declared(fit, root / "{inputs}", inputs_may_change=True))
    for allowed in (True, ("rate", "steps")):
        config = Distributed(inputs_may_change=allowed)
        assert load_config("task", dump_config("task", config)) == config


@pytest.mark.slow
def test_a_scripts_named_arguments_are_its_inputs(root, tmp_path):
    source = """
        from flytekitplugins.distributed import get_context
        step = checkpoint.step + 1 if (checkpoint := get_context().load_checkpoint()) else 1
        with get_context().save_checkpoint(step) as folder:
            (folder / "state").touch()
    """
    script, command = write(tmp_path / "train.py", source), ["flyte-distributed", "run", "--checkpoint-dir", root]
    options = {"env": without_torch(tmp_path)}
    run(*command, script, "--rate", "-1", "--max-steps=2", "model.depth=3", "--layers", "1", "2", **options)
    changed = ["--rate=-2", "--max_steps", "3", "model.depth=4", "--layers", "1", "2", "--resume"]
    assert "differed in max_steps, model.depth, rate, resume." in run(*command, script, *changed, code=1, **options)
    run(*command, "--inputs-may-change", "rate,max-steps,model.depth,resume", script, *changed, **options)
    assert "differed in positional, resume." in run(*command, script, "data", *changed[:-1], code=1, **options)
    run(*command, "--inputs-may-change", "all", script, "--rate=5", **options)
    run(*command, shutil.copy(script, tmp_path / "evaluate.py"), "--split", "test", **options)
    assert steps_in(root) == [3, 4]


def test_a_checkpoint_goes_only_if_the_rule_that_it_was_saved_under_agrees(job, root):
    first = job(keep=Keep(last=3, best="loss", mode="min", every=4))
    for step, loss in enumerate([5, 1, 5, 5, 5, 5, 5], 1):
        first.save(step, metrics={"loss": loss})
    assert steps_in(root) == [2, 4, 5, 6, 7]
    second = job(run="second", keep=Keep(last=1))
    second.save(9, metrics={"loss": 0})
    assert steps_in(root) == [2, 4, 6, 7, 9]
    second.save(10, metrics={"loss": 0.5})
    assert steps_in(root) == [2, 4, 7, 10], "a better one that is not kept has taken the best one's place"
    third = job(run="third", keep=LOWEST_LOSS)
    third.save(11, metrics={"loss": 0.1})
    assert steps_in(root) == [4, 7, 11]


def test_another_runs_checkpoint_with_no_recorded_rule_stays(job, root):
    shutil.copytree(Path(__file__).with_name("format-1-with-labels"), root)
    later = job(run="later", keep=Keep(last=1))
    for step in (3, 4, 5):
        later.save(step)
    assert steps_in(root) == [1, 2, 5]


def test_this_runs_own_from_before_an_upgrade_go_by_its_rule(job, root):
    shutil.copytree(Path(__file__).with_name("format-1-with-labels"), root)
    [run_id] = {each.read_text().split('"run": "')[1].split('"')[0] for each in root.glob("*/origin.json")}
    job(run=run_id, attempt=1, keep=Keep(last=1)).save(3)
    assert steps_in(root) == [3]


@pytest.mark.parametrize(
    "given",
    [
        "s3:/bucket",
        Path("s3://bucket/a"),
        "s3:bucket",
        "gs//bucket",
        " s3://bucket",
        "S3://b",
        "s3://",
        "s3:///a",
        "://a",
        "abfs:\\\\container",
        "a\0b",
        "runs\n",
        " ",
    ],
)
def test_a_mistyped_location_is_refused_at_once(given):
    with pytest.raises(ValueError, match="checkpoint_dir"):
        Distributed(checkpoint_dir=given)


@pytest.mark.parametrize(
    "given", ["s3://b", "file:///a", "memory:///a", "./s3:/a", "runs/12:30", "lr:0.1", "s3", "a b"]
)
def test_an_unusual_location_is_accepted(given):
    assert Distributed(checkpoint_dir=given).checkpoint_dir == given
