import itertools
import os
import pty
import re
import subprocess
import sys

import pytest
from flytekit import current_context, task
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed import Distributed
from flytekitplugins.distributed.monitor.console import Lines
from tests.rigs.commands import write


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def chatter() -> None:
    rank = current_context().distributed_training_context.rank
    for number in range(3_000):
        print(rank, number, "é" * 40)


def test_lines_are_whole_labelled_and_in_order(capsys):
    chatter()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 12_000
    for rank in range(4):
        expected = [f"[rank {rank}] {rank} {number} {'é' * 40}" for number in range(3_000)]
        assert [line for line in lines if line.startswith(f"[rank {rank}]")] == expected


@task(task_config=Distributed(nproc_per_node=3, log_ranks=[1]))
def speaks() -> None:
    os.write(2, b"native \xff\n")
    subprocess.run(["echo", "from a child"], check=True)
    print("no end", end="")


def test_log_ranks_picks_who_prints_and_all_kinds_of_output_arrive(capsys):
    speaks()
    assert tuple(capsys.readouterr()) == ("[rank 1] from a child\n[rank 1] no end\n", "[rank 1] native \\xff\n")


@pytest.mark.slow
def test_in_a_terminal_rank_0s_bar_and_the_status_are_drawn_live(tmp_path):
    source = """
        import pathlib, time
        from flytekit import current_context, task
        from flytekitplugins.distributed import Distributed
        from tqdm import tqdm

        @task(task_config=Distributed(nproc_per_node=2))
        def train() -> None:
            ctx = current_context().distributed_training_context
            for step in tqdm(range(2), desc="epoch", mininterval=0):
                ctx.report(41 + step, loss=0.25)
                while step and not pathlib.Path("seen").exists():
                    time.sleep(0.01)

        if __name__ == "__main__":
            train()
    """
    reader, terminal = pty.openpty()
    command = [sys.executable, write(tmp_path / "bar.py", source)]
    process = subprocess.Popen(command, stderr=terminal, cwd=tmp_path, env={**os.environ, "TERM": "xterm"})
    os.close(terminal)
    screen = b""
    while not (re.search(rb"\[rank 0\] epoch:  50%", screen) and re.search(rb"step 42.*loss.0\.25", screen)):
        screen += os.read(reader, 4096)
    (tmp_path / "seen").touch()
    while screen.count(b"2/2") < 2:
        screen += os.read(reader, 4096)
    assert process.wait(60) == 0
    os.close(reader)
    assert b"[rank 1] epoch:  50%" not in screen


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text(st.characters(exclude_characters="\r\n\x1b", codec="utf-8"))), st.data())
def test_lines_survive_any_split_of_the_bytes(lines, data):
    ending = data.draw(st.sampled_from(["\n", "\r\n"]))
    stream = "".join(line + ending for line in lines).encode()
    cuts = sorted(data.draw(st.sets(st.integers(0, len(stream)))) | {0, len(stream)})
    splitter = Lines()
    assert [line for a, b in itertools.pairwise(cuts) for line in splitter.feed(stream[a:b])] == lines


def test_a_bar_shows_its_last_state_and_output_without_an_end_is_bounded():
    splitter = Lines()
    assert (splitter.feed(b"\r10%\r20%"), splitter.bar) == ([], "20%")
    assert splitter.feed(b"\n\rinner 1%\x1b[A\n\rinner 2%\x1b[A") == ["20%"]
    assert (splitter.feed(b"\r100%\n"), splitter.bar) == (["100%"], "")
    assert splitter.feed(b"x" * (2**20 + 1)) == ["x" * (2**20 + 1)]
