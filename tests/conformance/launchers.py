"""The two commands that are compared, and what a run of either leaves."""

import os
import re
import subprocess
from dataclasses import dataclass

from tests.rigs.components import PATH
from tests.rigs.processes import DEADLINE

TORCHRUN = [
    "torchrun",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
COMMAND = ["flyte-distributed", "run", "--nproc-per-node=2"]


@dataclass
class Ending:
    """By rank the lines of standard output, and by name the files in the working directory."""

    lines: dict
    files: dict

    @classmethod
    def of(cls, lines, folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return cls({rank: own for rank, own in lines.items() if own}, files)


def labelled(output):
    lines = {}
    for rank, line in re.findall(r"^\[rank (\d+)\] (.*)", output, re.MULTILINE):
        lines.setdefault(int(rank), []).append(line)
    return lines


def finish(launcher, arguments, folder, code=0, env=None):
    """Runs in a new folder. torchrun would mix its ranks' lines, so it writes them to files."""
    folder.mkdir()
    logs = folder.with_suffix(".logs")
    options = ["--redirects=1", f"--log-dir={logs}"] if launcher is TORCHRUN else []
    done = subprocess.run(
        [*launcher, *options, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, "PATH": PATH, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert done.returncode == code, done.stdout + done.stderr
    by_rank = {int(path.parent.name): path.read_text().splitlines() for path in sorted(logs.rglob("stdout.log"))}
    return Ending.of(by_rank or labelled(done.stdout), folder)
