"""Runs every case under the installed torchrun and writes torchrun.json: ``python -m tests.conformance.record``."""

import json
import os
import tempfile
from pathlib import Path

from tests.conformance import cases
from tests.rigs.commands import Background, run

TORCHRUN = [
    "torchrun",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


def ending(case, folder):
    """torchrun would mix its ranks' lines, so it writes them to files."""
    logs = folder.with_name("logs")
    command = [*TORCHRUN, "--redirects=1", f"--log-dir={logs}", *case.arguments]
    run(*command, cwd=folder, env={**cases.callers_variables(), **case.env}, code=min(case.code, 1))
    by_rank = {path.parent.name: path.read_text().splitlines() for path in sorted(logs.rglob("stdout.log"))}
    lines, files = {rank: own for rank, own in by_rank.items() if own}, cases.files_in(folder)
    assert lines or files, f"{case} shows nothing that could be compared."
    return {"lines": lines, "files": files}


def saved_after(number, folder):
    code, saved = cases.after_signal(Background(folder.parent), TORCHRUN, number, folder)
    assert code == 1
    return saved


def in_a_new_folder(record, case):
    with tempfile.TemporaryDirectory() as root:
        return record(case, cases.working_folder(Path(root)))


if __name__ == "__main__":
    os.environ.pop("OMP_NUM_THREADS", None)
    results = {
        "scripts": {name: in_a_new_folder(ending, case) for name, case in cases.SCRIPT_CASES.items()},
        "command lines": {name: in_a_new_folder(ending, case) for name, case in cases.COMMAND_LINES.items()},
        "signals": {number.name: in_a_new_folder(saved_after, number) for number in cases.SIGNALS},
    }
    cases.RECORDED.write_text(json.dumps(results, indent=1) + "\n")
