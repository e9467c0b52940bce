import json
import sys
from pathlib import Path

import pytest
from flytekit import task

from flytekitplugins.distributed import Distributed, RankError, run_script
from tests.rigs.commands import python, write

SCRIPT = """
    import argparse, json, os, sys
    import neighbour

    parser = argparse.ArgumentParser()
    parser.add_argument("out")
    for name in os.environ["NAMES"].split():
        parser.add_argument(f"--{name}")
    if __name__ == "__main__":
        values = vars(parser.parse_args())
        with open(f"{values.pop('out')}-{os.environ.get('RANK')}", "w") as file:
            json.dump(values, file)
        sys.exit(int(values.get("code", 0)))
"""


@pytest.fixture
def script(tmp_path):
    write(tmp_path / "neighbour.py", "")
    return write(tmp_path / "train.py", SCRIPT)


def test_hyperparameters_make_the_round_trip_exactly(script, tmp_path, monkeypatch):
    texts = {"a": "two words", "b": "'\"$(touch x)`;", "c": "line\nbreak", "d": "", "e": "--not-a-flag", "f": "1.10"}
    others = {"g": False, "h": [1, "x y"], "i": -1e-5, "j": None, "k": {"é": 0.1 + 0.2}}
    monkeypatch.setenv("NAMES", " ".join([*texts, *others, "path"]))
    before = sys.argv[:], sys.path[:]

    run_script(script, tmp_path / "out", **texts, **others, path=Path("/a b"))

    seen = json.loads((tmp_path / "out-None").read_text())
    assert {name: seen[name] for name in texts} == texts
    assert {name: json.loads(seen[name]) for name in others} == others
    assert seen["path"] == "/a b"
    assert (sys.argv, sys.path) == before


@task(task_config=Distributed(nproc_per_node=2))
def runs(script: str, out: str, code: int) -> int:
    run_script(script, out, code=code)
    return 1


def test_in_a_task_every_rank_runs_it_and_only_exit_0_is_a_return(script, tmp_path, monkeypatch):
    monkeypatch.setenv("NAMES", "code")
    assert runs(script=str(script), out=str(tmp_path / "out"), code=0) == 1
    assert sorted(path.name for path in tmp_path.glob("out-*")) == ["out-0", "out-1"]
    with pytest.raises(RankError, match="exited with code 3"):
        runs(script=str(script), out=str(tmp_path / "out"), code=3)


def test_bad_arguments_are_explained(script):
    with pytest.raises(FileNotFoundError, match="There is no script at"):
        run_script("absent.py")
    with pytest.raises(TypeError, match="what JSON can hold"):
        run_script(script, model=object())


def test_a_program_gets_a_signal_that_came_while_it_was_being_started(tmp_path):
    source = """
        import signal, subprocess, psutil
        from flytekitplugins.distributed.runtime.rank.scripts import run_program

        class Interrupted(psutil.Popen):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options, stdout=subprocess.PIPE)
                self.stdout.readline()
                signal.raise_signal(signal.SIGUSR1)

        psutil.Popen = Interrupted
        run_program(["sh", "-c", 'trap "exit 5" USR1; echo; for _ in $(seq 300); do sleep 0.1; done'])
    """
    python(tmp_path / "starts.py", source, code=5)
