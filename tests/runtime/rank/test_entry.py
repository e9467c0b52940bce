"""What a rank is given, and that it behaves as a plain script's process would."""

import atexit
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from flytekit import current_context, task

from flytekitplugins.distributed import Distributed
from flytekitplugins.distributed.runtime.host.starters import forked
from tests.rigs.commands import run, write

TWO_BY_TWO = Distributed(nnodes=2, nproc_per_node=2, output_rank="all")


@task(task_config=TWO_BY_TWO)
def environments() -> list[dict[str, str]]:
    return [{**os.environ, "cwd": os.getcwd(), "threads": str(torch.get_num_threads())}]


@pytest.mark.slow
def test_ranks_get_every_variable_that_torchrun_sets(tmp_path):
    script = write(tmp_path / "env.py", "import json, os\nprint(json.dumps(list(os.environ)))")
    output = run("torchrun", "--nproc-per-node", 1, "--master-addr", "127.0.0.1", "--master-port", 0, script)
    set_by_torchrun = set(json.loads(output.splitlines()[-1])) - set(os.environ) - {"COLUMNS"}
    set_by_torchrun -= {"TORCHELASTIC_SIGNALS_TO_HANDLE"}  # torchrun sets this one for itself.
    assert "GROUP_RANK" in set_by_torchrun

    last = environments()[3]
    assert set_by_torchrun <= set(last)
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [last[name] for name in names] == ["3", "1", "1", "1", "4", "2", "127.0.0.1"]


def test_each_call_has_the_callers_environment_and_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("GREETING", "hello")
    first = environments()[0]
    assert (first["GREETING"], first["OMP_NUM_THREADS"], first["threads"]) == ("hello", "1", "1")

    monkeypatch.delenv("GREETING")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.chdir(tmp_path)
    second = environments()[0]
    assert "GREETING" not in second
    assert (second["cwd"], second["OMP_NUM_THREADS"], second["threads"]) == (str(tmp_path), "2", "2")


@task(task_config=Distributed(nnodes=2, nproc_per_node=2))
def plain_torch(value: int) -> int:
    torch.distributed.init_process_group("gloo")
    total = (torch.ones(300, 300) @ torch.ones(300, 300))[0, 0] * value
    torch.distributed.all_reduce(total)
    assert {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    return int(total) // 300


def test_it_runs_after_torch_has_started_threads_in_the_caller():
    torch.ones(500, 500) @ torch.ones(500, 500)
    assert plain_torch(value=1) == 4


@pytest.mark.slow
def test_two_runs_at_once_do_not_meet():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda value: plain_torch(value=value), range(6))) == [0, 4, 8, 12, 16, 20]


def test_no_name_is_looked_up(monkeypatch):
    for name in ("getfqdn", "gethostbyname", "gethostbyaddr"):
        monkeypatch.setattr(f"socket.{name}", lambda *_: "1.0.0.ip6.arpa")
    assert plain_torch(value=1) == 4


def test_ranks_come_from_the_fork_server_and_a_dead_server_is_replaced():
    assert "fork_server" in command_of_rank()
    for server in forked._servers.values():
        server.process.kill()
        server.process.wait()
    assert "fork_server" in command_of_rank()


@task(task_config=Distributed(nproc_per_node=2))
def command_of_rank() -> str:
    return f"{' '.join(psutil.Process().cmdline())} {os.environ.get('EXTRACT_GRAPHS')}"


@pytest.mark.slow
def test_a_server_that_is_not_quiet_is_not_forked_from(monkeypatch, tmp_path):
    thread = "import threading, time\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    write(tmp_path / "sitecustomize.py", thread)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "host.supervisor" in command_of_rank()


@pytest.mark.slow
def test_neuron_parallel_compile_goes_in_front_of_the_launch(monkeypatch, tmp_path):
    wrapper = f'#!/bin/sh\nEXTRACT_GRAPHS=yes "$@" && sleep 1 && touch {tmp_path}/compiled\n'
    write(tmp_path / "neuron_parallel_compile", wrapper).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("RUN_NEURON_PARALLEL_COMPILE", "1")
    assert command_of_rank().endswith(" yes")
    assert (tmp_path / "compiled").exists()


@task(task_config=Distributed(nproc_per_node=2))
def uses_workers(folder: str) -> int:
    rank = current_context().distributed_training_context.rank
    atexit.register(Path(folder, str(rank)).touch)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(time.sleep, [600])  # Leaving the block ends it with SIGTERM.
        time.sleep(0.2)
    for _ in range(10):
        process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        process.start()
        process.terminate()
        process.join()
    if (child := os.fork()) == 0:
        sys.exit(3)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    return sum(torch.utils.data.DataLoader(range(10), batch_size=2, num_workers=2, collate_fn=lambda rows: sum(rows)))


def test_workers_forks_and_exit_handlers_work_as_in_a_script(tmp_path):
    assert uses_workers(folder=str(tmp_path)) == 45
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


@task(task_config=Distributed(nnodes=16, nproc_per_node=8))
def shape() -> str:
    ctx = current_context().distributed_training_context
    return f"{ctx.nnodes}x{ctx.local_world_size}"


@pytest.mark.parametrize(("variable", "expected", "notices"), [("", "2x2", 1), ("3x1", "3x1", 0)])
def test_a_large_shape_shrinks_with_one_line_unless_it_is_set(variable, expected, notices, monkeypatch, capsys):
    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", variable)
    assert shape() == expected
    assert capsys.readouterr().err.count("FLYTE_DISTRIBUTED_LOCAL=16x8") == notices
