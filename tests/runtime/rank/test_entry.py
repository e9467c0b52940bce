"""What a rank is given, and that it behaves as a plain script's process would."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from flytekitplugins.distributed.runtime.host.starters import forked
from tests.rigs.commands import run, write
from tests.runtime.rank.tasks import plain, with_torch


@pytest.mark.slow
def test_ranks_get_every_variable_that_torchrun_sets(tmp_path):
    script = write(tmp_path / "env.py", "import json, os\nprint(json.dumps(list(os.environ)))")
    output = run("torchrun", "--nproc-per-node", 1, "--master-addr", "127.0.0.1", "--master-port", 0, script)
    set_by_torchrun = set(json.loads(output.splitlines()[-1])) - set(os.environ) - {"COLUMNS"}
    set_by_torchrun -= {"TORCHELASTIC_SIGNALS_TO_HANDLE"}  # torchrun sets this one for itself.
    assert "GROUP_RANK" in set_by_torchrun

    last = plain.environments.with_config(nnodes=2)()[3]
    assert set_by_torchrun <= set(last)
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [last[name] for name in names] == ["3", "1", "1", "1", "4", "2", "127.0.0.1"]


def test_each_call_has_the_callers_environment_and_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("GREETING", "hello")
    first = plain.environments()[0]
    assert (first["GREETING"], first["OMP_NUM_THREADS"]) == ("hello", "1")

    monkeypatch.delenv("GREETING")
    monkeypatch.chdir(tmp_path)
    second = plain.environments()[0]
    assert "GREETING" not in second
    assert second["cwd"] == str(tmp_path)


@pytest.mark.slow
def test_torch_has_the_number_of_threads_that_is_set_at_each_call(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert with_torch.threads() == ["1", "1"]
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert with_torch.threads() == ["2", "2"]


def test_it_runs_after_torch_has_started_threads_in_the_caller_and_no_name_is_looked_up(monkeypatch):
    torch.ones(500, 500) @ torch.ones(500, 500)
    for name in ("getfqdn", "gethostbyname", "gethostbyaddr"):
        monkeypatch.setattr(f"socket.{name}", lambda *_: "1.0.0.ip6.arpa")
    assert with_torch.all_reduce(value=1) == 2


@pytest.mark.slow
def test_two_runs_at_once_do_not_meet():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda value: with_torch.all_reduce(value=value), [1, 2])) == [2, 4]


@pytest.mark.slow
def test_ranks_come_from_the_fork_server_and_a_dead_server_is_replaced():
    assert "fork_server" in plain.command_of_rank()
    server = list(forked._servers.values())[-1]  # The others stay warm for other tests.
    server.process.kill()
    server.process.wait()
    assert "fork_server" in plain.command_of_rank()


@pytest.mark.slow
def test_a_server_that_is_not_quiet_is_not_forked_from(monkeypatch, tmp_path):
    thread = "import threading, time\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    write(tmp_path / "sitecustomize.py", thread)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "host.supervisor" in plain.command_of_rank.with_config(nproc_per_node=1)()


@pytest.mark.slow
def test_neuron_parallel_compile_goes_in_front_of_the_launch(monkeypatch, tmp_path):
    wrapper = f'#!/bin/sh\nEXTRACT_GRAPHS=yes "$@" && sleep 1 && touch {tmp_path}/compiled\n'
    write(tmp_path / "neuron_parallel_compile", wrapper).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("RUN_NEURON_PARALLEL_COMPILE", "1")
    assert plain.command_of_rank.with_config(nproc_per_node=1)().endswith(" yes")
    assert (tmp_path / "compiled").exists()


def test_workers_forks_and_exit_handlers_work_as_in_a_script(tmp_path):
    assert with_torch.uses_workers(folder=str(tmp_path)) == 45
    assert sorted(os.listdir(tmp_path)) == ["0", "1"]


@pytest.mark.parametrize(("variable", "expected", "notices"), [("", "2x2", 1), ("3x1", "3x1", 0)])
def test_a_large_shape_shrinks_with_one_line_unless_it_is_set(variable, expected, notices, monkeypatch, capsys):
    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", variable)
    assert plain.shape() == expected
    assert capsys.readouterr().err.count("FLYTE_DISTRIBUTED_LOCAL=16x8") == notices
