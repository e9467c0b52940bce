"""Inputs, outputs and mocks behave as those of a plain task, although the function runs in other processes."""

import os
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import pydantic
import pytest
from flytekit import FlyteDirectory, FlyteFile, current_context, map_task, task, workflow
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.type_engine import TypeTransformerFailedError
from flytekit.testing import patch, task_mock

from flytekitplugins.distributed import Distributed
from tests.rigs.commands import python, write


def context():
    return current_context().distributed_training_context


@pytest.mark.slow
def test_calls_in_a_forked_pool_have_their_own_checkpoints_inputs_and_folders(tmp_path):
    source = """
        import multiprocessing, time
        from pathlib import Path
        import numpy as np
        from flytekit import current_context, task
        from flytekitplugins.distributed import Distributed

        @task(task_config=Distributed())
        def fit(lr: float, data: np.ndarray) -> list[float]:
            ctx, notes = current_context().distributed_training_context, Path(current_context().working_directory, "n")
            if ctx.load_checkpoint() is None:
                with ctx.save_checkpoint(1) as folder:
                    (folder / "lr").write_text(str(lr))
            with notes.open("a") as file:
                file.write(str(lr))
            return [float((ctx.load_checkpoint().path / "lr").read_text()), float(notes.read_text()), float(data[0])]

        def call(lr):
            return fit(lr=lr, data=np.array([lr]))

        if __name__ == "__main__":
            with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
                print(pool.map(call, [0.1, 0.2, 0.3], chunksize=1))
    """
    assert python(tmp_path / "pool.py", source).endswith(f"{[[lr] * 3 for lr in (0.1, 0.2, 0.3)]}\n")


@dataclass
class Files:
    file: FlyteFile
    folder: FlyteDirectory


class Model(pydantic.BaseModel):
    file: FlyteFile


_kept_until_exit = []


@task(task_config=Distributed())
def writes(where: str) -> tuple[FlyteFile, list[FlyteFile], FlyteDirectory, Files, Model]:
    if where == "a temporary directory":
        _kept_until_exit.append(tempfile.TemporaryDirectory())
        out = Path(_kept_until_exit[0].name, "out")
    else:
        os.chdir(tempfile.mkdtemp(dir=where))
        out = Path("out")
    out.mkdir()
    file = str(out / "model.txt")
    Path(file).write_text("new")
    folder = FlyteDirectory(str(out))
    return FlyteFile(file), [file], folder, Files(FlyteFile(file), folder), Model(file=FlyteFile(file))


@pytest.mark.parametrize("temporary", [False, True], ids=["another directory", "a temporary directory"])
def test_returned_files_do_not_depend_on_the_rank_once_it_has_gone(temporary, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "out" / "model.txt", "old")
    file, [listed], folder, files, model = writes(where="a temporary directory" if temporary else str(tmp_path))
    paths = [file, listed, Path(folder, "model.txt"), files.file, Path(files.folder, "model.txt"), model.file]
    assert [Path(path).read_text() for path in paths] == ["new"] * 6


@task(task_config=Distributed())
def loses_its_directory(path: str) -> FlyteFile:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
    return FlyteFile(path)


def test_a_working_directory_that_is_gone_does_not_fail_the_task(tmp_path):
    assert Path(loses_its_directory(path=str(write(tmp_path / "model.txt", "new")))).read_text() == "new"


@pytest.mark.slow
def test_edited_source_is_named_and_its_result_is_not_cached(tmp_path):
    write(tmp_path / "helper.py", "FACTOR = 1\n")
    write(
        tmp_path / "tasks.py",
        """
        import helper
        from flytekit import task
        from flytekitplugins.distributed import Distributed

        @task(task_config=Distributed(), cache=True, cache_version="1")
        def fit(n: int) -> int:
            return helper.FACTOR * n + 0
        """,
    )
    source = """
        import importlib, pathlib, sys, helper, tasks

        def call(n):
            print("result", tasks.fit(n=n), file=sys.stderr)

        for number, (name, old, new) in enumerate([("tasks.py", "+ 0", "+ 500"), ("helper.py", "1", "10")], start=1):
            original = pathlib.Path(name).read_text()
            pathlib.Path(name).write_text(original.replace(old, new))
            call(number)
            pathlib.Path(name).write_text(original)
            call(number)
        pathlib.Path("helper.py").write_text("FACTOR = 100")
        importlib.reload(helper)
        call(3)
    """
    lines = python(tmp_path / "caller.py", source, cwd=tmp_path, env={"HOME": str(tmp_path)}).splitlines()
    edited = "[distributed] {} changed after this process imported it"
    assert [line.partition(". The ranks")[0] for line in lines] == [
        *(edited.format(tmp_path / "tasks.py"), "result 501", "result 1"),
        *(edited.format(tmp_path / "helper.py"), "result 20", "result 2"),
        "result 300",
    ]


@task(task_config=Distributed(nproc_per_node=4))
def others_return_what_cannot_be_sent() -> int:
    if (rank := context().rank) == 3:
        raise IgnoreOutputs
    return bytes(500 * 2**20) if rank == 2 else threading.Lock() if rank else 1


@pytest.mark.slow
def test_a_value_that_is_not_used_never_leaves_its_rank():
    assert others_return_what_cannot_be_sent() == 1


@task(task_config=Distributed(nproc_per_node=2))
def returns_no_number(ignores: bool) -> int:
    if ignores:
        raise IgnoreOutputs
    return "text"


@pytest.mark.parametrize(
    ("ignores", "error", "text"),
    [(False, TypeTransformerFailedError, "Failed to convert outputs"), (True, IgnoreOutputs, None)],
)
def test_flytekits_own_errors_reach_the_caller(ignores, error, text):
    with pytest.raises(error, match=text):
        returns_no_number(ignores=ignores)


@task(task_config=Distributed(nproc_per_node=2))
def train(n: int) -> int:
    return n * context().world_size


@workflow
def pipeline() -> tuple[int, list[int]]:
    return train(n=1), map_task(train)(n=[2, 3])


def test_a_mock_answers_and_the_task_runs_again_after_it():
    with task_mock(train) as mock:
        mock.return_value = 7
        assert (train(n=5), pipeline()) == (7, (7, [7, 7]))
        mock.assert_any_call(n=5)

    @patch(train)
    def patched(mock):
        mock.return_value = 8
        return train(n=5)

    assert (patched(), train(n=5)) == (8, 10)


@pytest.mark.slow
def test_no_result_is_cached_of_another_shape_or_of_code_that_was_edited_during_the_call(tmp_path):
    write(tmp_path / "helper.py", "FACTOR = 1\n")
    write(
        tmp_path / "tasks.py",
        """
        import pathlib, uuid, helper
        from flytekit import dynamic, task
        from flytekitplugins.distributed import Distributed, get_context

        @dynamic(cache=True, cache_version="1")
        def sweep() -> str:
            return fit(n=3)

        @task(task_config=Distributed(max_restarts=1), cache=True, cache_version="1")
        def fit(n: int) -> str:
            if pathlib.Path("edit").exists() and not get_context().restart_count:
                pathlib.Path("helper.py").write_text("FACTOR = 10")
                raise RuntimeError("This line plays a failure.")
            return f"{helper.FACTOR} {get_context().world_size} {uuid.uuid4()}"
        """,
    )
    source = """
        import os, pathlib
        from flytekit import map_task
        from tasks import fit, sweep

        os.environ["FLYTE_DISTRIBUTED_LOCAL"] = "1x2"
        assert fit(n=1).startswith("1 2") and map_task(fit)(n=[1])[0].startswith("1 2")
        assert sweep().startswith("1 2")
        del os.environ["FLYTE_DISTRIBUTED_LOCAL"]
        assert sweep().startswith("1 1")
        assert fit(n=1) == fit(n=1) and fit(n=1).startswith("1 1") and map_task(fit)(n=[1])[0].startswith("1 1")

        shrunk = fit.with_config(nnodes=9)
        assert shrunk(n=1) != shrunk(n=1)

        pathlib.Path("edit").touch()
        assert fit(n=2).startswith("10 1")
        pathlib.Path("edit").unlink()
        pathlib.Path("helper.py").write_text("FACTOR = 1\\n")
        assert fit(n=2).startswith("1 1")
    """
    python(tmp_path / "caller.py", source, cwd=tmp_path, env={"HOME": str(tmp_path)})
