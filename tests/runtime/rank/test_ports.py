"""A rank's port stays bound, and in a local run nothing listens on it beyond loopback."""

import re
import sys

import pytest

from tests.rigs.commands import run, write
from tests.runtime.rank.tasks import plain

TRAINS = """
    import dataclasses, errno, multiprocessing, os, socket, psutil

    @dataclasses.dataclass
    class Batch:
        number: int

    if __name__ == "__main__":
        try:
            socket.socket().bind(("127.0.0.1", int(os.environ["MASTER_PORT"])))
        except OSError as error:
            print("the port is", errno.errorcode[error.errno])
        import torch

        torch.distributed.init_process_group("gloo")
        sockets = [*psutil.Process().net_connections(), *psutil.Process().parent().net_connections()]
        print("listens on", {each.laddr.ip for each in sockets if each.status == "LISTEN"})
        print("DDP is guarded:", torch.nn.parallel.DistributedDataParallel.__init__.__code__.co_name == "initialise")
        if os.environ.get("SPAWN") and os.environ["RANK"] == "0":
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # As a DataLoader's worker may be.
                print("spawned", [each.number for each in pool.map(Batch, [7]) if type(each) is Batch])
        torch.distributed.barrier()
"""


@pytest.mark.parametrize(
    "how", ["script", *(pytest.param(each, marks=pytest.mark.slow) for each in ("program", "task"))]
)
def test_torchs_store_listens_on_loopback_alone_however_late_torch_is_imported(how, tmp_path, monkeypatch, capfd):
    script, ranks = write(tmp_path / "train.py", TRAINS), 1 if how == "task" else 2
    command = ["flyte-distributed", "run", "--nproc-per-node", ranks]
    if how == "task":
        monkeypatch.setenv("SPAWN", "1")
        plain.runs(script=str(script))
        output = "".join(capfd.readouterr())
    elif how == "script":
        output = run(*command, script, env={"SPAWN": "1"})
    else:
        output = run(*command, "--no-python", sys.executable, script)
    assert re.findall(r"listens on (.*)", output) == ["{'127.0.0.1'}"] * ranks
    assert output.count("the port is EADDRINUSE") == ranks
    if how != "program":
        assert output.count("DDP is guarded: True") == ranks
        assert "spawned [7]" in output, "a spawned worker could not return a class of the script"
