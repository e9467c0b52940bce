"""A rank's port stays bound, and in a local run nothing listens on it beyond loopback."""

import re
import sys

import pytest

from tests.rigs.commands import python, run, write

TRAINS = """
    import dataclasses, errno, os, socket, psutil

    @dataclasses.dataclass
    class Batch:
        number: int

    def collate(numbers):
        return Batch(*numbers)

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
            options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": collate}
            loader = torch.utils.data.DataLoader([7], **options)
            print("spawned", [each.number for each in loader if type(each) is Batch])
        torch.distributed.barrier()
"""
TASK = """
    from flytekit import task
    from flytekitplugins.distributed import Distributed, run_script

    @task(task_config=Distributed(nproc_per_node=2))
    def trains() -> None:
        run_script("train.py")

    if __name__ == "__main__":
        trains()
"""


@pytest.mark.parametrize(
    "how", ["script", *(pytest.param(each, marks=pytest.mark.slow) for each in ("program", "task"))]
)
def test_torchs_store_listens_on_loopback_alone_however_late_torch_is_imported(how, tmp_path):
    script, command = write(tmp_path / "train.py", TRAINS), ["flyte-distributed", "run", "--nproc-per-node", 2]
    if how == "task":
        output = python(tmp_path / "job.py", TASK, cwd=tmp_path, env={"SPAWN": "1"})
    elif how == "script":
        output = run(*command, script, env={"SPAWN": "1"})
    else:
        output = run(*command, "--no-python", sys.executable, script)
    assert re.findall(r"listens on (.*)", output) == ["{'127.0.0.1'}"] * 2
    assert output.count("the port is EADDRINUSE") == 2
    if how != "program":
        assert output.count("DDP is guarded: True") == 2
        assert "spawned [7]" in output, "a spawned worker could not return a class of the script"
