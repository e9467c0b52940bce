"""Which GPUs a rank gets. nvidia-smi is a script here, and a stand-in plays a torch that can use GPUs."""

import os
import re
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from flytekitplugins.distributed import ClusterError
from flytekitplugins.distributed.clusters import accelerators
from flytekitplugins.distributed.clusters.accelerators import Gpus
from flytekitplugins.distributed.frameworks import devices
from flytekitplugins.distributed.frameworks.devices import GpuShare
from flytekitplugins.distributed.frameworks.torch import loading_onto_own_gpu
from flytekitplugins.distributed.placement import Placement
from flytekitplugins.distributed.runtime.rank import entry
from tests.rigs import stand_in_torch
from tests.rigs.commands import run, write
from tests.rigs.components import PATH
from tests.rigs.mpirun import mpirun

SCRIPT = """
    import os
    from flytekitplugins.distributed import get_context
    get_context().init_process_group()
    print("on the CPU:", os.environ.get("ACCELERATE_USE_CPU"))
"""
BOTH = "cpu:gloo,cuda:nccl"


@pytest.fixture
def with_gpus(tmp_path):
    return partial(stand_in_torch.on_a_host, tmp_path / "bin")


def chosen(output):
    return sorted(re.findall(r"device (cuda:\d)", output)), set(re.findall(r"backend (\S+)", output))


def test_auto_gives_each_gpu_a_rank_with_both_back_ends(with_gpus, tmp_path):
    output = run("flyte-distributed", "run", write(tmp_path / "s.py", SCRIPT), env=with_gpus(4, usable=4))
    assert chosen(output) == (["cuda:0", "cuda:1", "cuda:2", "cuda:3"], {BOTH})
    assert output.count("on the CPU: None") == 4


def test_without_the_tool_the_framework_is_asked(with_gpus, tmp_path):
    env = {**with_gpus(0, usable=8), "PATH": PATH}
    command = (
        "from flytekitplugins.distributed import cli, clusters; "
        "clusters.accelerators._DRIVER_FILES = ['/dev/null']; cli.main()"
    )
    output = run(sys.executable, "-c", command, "run", write(tmp_path / "s.py", SCRIPT), env=env)
    assert chosen(output) == ([f"cuda:{n}" for n in range(8)], {BOTH})
    assert output.count("on the CPU: None") == 8


def test_if_the_tool_fails_the_frameworks_count_is_used(with_gpus, tmp_path):
    output = run("flyte-distributed", "run", write(tmp_path / "s.py", SCRIPT), env=with_gpus(None, usable=8))
    assert chosen(output) == ([f"cuda:{n}" for n in range(8)], {BOTH})


@pytest.mark.parametrize(
    ("left", "told"), [(0, "can use none .*Error 802"), (1, "can use 1"), ("crash", "cannot count"), (2, None)]
)
def test_ranks_do_not_restart_on_a_host_that_has_lost_a_gpu(with_gpus, tmp_path, left, told):
    source = f"""
        import os, pathlib
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            pathlib.Path("count").write_text("{left}")
            raise RuntimeError("CUDA error: unspecified launch failure")
    """
    env = with_gpus(2, usable=write(tmp_path / "count", "2"))
    command = "flyte-distributed", "run", "--nproc-per-node=1", "--max-restarts=3", write(tmp_path / "s.py", source)
    output = run(*command, cwd=tmp_path, env=env, code=None if told else 0)
    assert "Restart 1 of 3" in output and "Restart 2" not in output
    assert not told or re.search(rf"had 2 GPU\(s\) when the job began, and now torch .*{told}", output)


@pytest.mark.parametrize(("visible", "backend"), [("$OMPI_COMM_WORLD_RANK", BOTH), ("1", "gloo")])
def test_the_back_end_follows_from_comparing_the_ranks_gpus(network, with_gpus, tmp_path, visible, backend):
    host, script = network.add("box"), write(tmp_path / "s.py", SCRIPT)
    command = [*mpirun((host, 2)), "sh", "-c", f"CUDA_VISIBLE_DEVICES={visible} exec flyte-distributed run {script}"]
    job = host.start(command, env=with_gpus(2, usable=2))
    assert job.wait() == 0, job.output
    assert chosen(job.output) == (["cuda:0", "cuda:0"], {backend})


@pytest.mark.parametrize("binding", [{"SLURM_TRES_PER_TASK": "gres/gpu:1"}, {"SLURM_GPUS_PER_TASK": "1"}])
def test_slurm_may_show_each_task_its_own_gpu_as_number_0(binding):
    env = {"PATH": "", "CUDA_VISIBLE_DEVICES": "0", **binding}
    first, second = (devices.find("torch", {**env, "SLURM_PROCID": task}).ids for task in "01")
    assert first != second
    assert devices.guess_share(1, 1, 2, env).has_each_rank_its_own
    assert not devices.guess_share(1, 1, 2, {}).has_each_rank_its_own


def test_one_crowded_host_makes_all_ranks_choose_gloo():
    views = [(0, 2), (0, 2), (1, 1), (1, 1)]
    assert devices.share_of(1, views) == GpuShare(2, 1, 2, has_each_rank_its_own=False)
    assert devices.share_of(1, views[:3]) == GpuShare(2, 1, 2, has_each_rank_its_own=True)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="This torch can use the machine's GPUs.")
def test_gpus_that_the_real_torch_cannot_use_are_a_warning_with_both_sides(with_gpus, tmp_path):
    script = write(tmp_path / "s.py", "print('trained')")
    output = run("flyte-distributed", "run", script, env=with_gpus(2))
    assert f"nvidia-smi's list has 2, but torch {torch.__version__} for " in output
    assert "It runs on the CPU." in output and output.count("trained") == 2


@pytest.fixture
def check(with_gpus, monkeypatch):
    """Checks a host on which a task has asked for 8 GPUs."""

    def check(listed, usable, **variables):
        env = {**os.environ, **with_gpus(listed, usable), "FLYTE_DISTRIBUTED_GPUS": "8", **variables}
        monkeypatch.setattr(sys, "path", [env["PYTHONPATH"], *sys.path])
        return devices.check("torch", devices.find("torch", env), env)

    return check


@pytest.mark.parametrize(
    ("listed", "usable", "variables", "told"),
    [
        (8, 0, {}, r"list has 8, and torch 2.13.0\+cu130 for CUDA 13.0 can use none .*Error 802: system not yet"),
        (8, 7, {}, "list has 8, and torch .* can use 7"),
        (7, 7, {}, "list has 7"),
        (0, 0, {}, "list has none"),
        (None, 7, {}, "this host has 7"),
        (None, "crash", {}, "this host has none"),
        (8, 8, {"CUDA_VISIBLE_DEVICES": "0"}, "CUDA_VISIBLE_DEVICES=0 has 1"),
    ],
)
def test_fewer_gpus_than_the_task_has_asked_for_are_a_retryable_error(check, listed, usable, variables, told):
    with pytest.raises(ClusterError, match=rf"asks for 8 GPU.*{told}.*set FLYTE_DISTRIBUTED_GPUS") as raised:
        check(listed, usable, **variables)
    assert raised.value.retryable


@pytest.mark.parametrize(("listed", "usable"), [(8, 8), (None, 8), (9, 9)])
def test_enough_gpus_pass(check, listed, usable):
    gpus, warning = check(listed, usable)
    assert (len(gpus), warning) == (usable, None)


def test_gpus_that_nothing_can_count_are_not_missing(monkeypatch):
    """AMD's have no nvidia-smi, and MPI may come without torch."""
    monkeypatch.setattr(devices, "_ask", lambda *_: None)
    env = {"PATH": "", "FLYTE_DISTRIBUTED_GPUS": "8"}
    monkeypatch.setattr(accelerators, "_DRIVER_FILES", ["/dev/null"])
    assert devices.check("mpi", Gpus(), env) == (Gpus(), None)
    monkeypatch.setattr(accelerators, "_DRIVER_FILES", [])
    with pytest.raises(ClusterError, match="this host has none"):
        devices.check("mpi", Gpus(), env)


def test_neuron_cores_may_stand_for_the_gpus_that_a_task_has_asked_for(check):
    assert check(0, 0, NEURON_RT_NUM_CORES="2")[1] is None


def test_a_check_that_crashes_is_a_warning_and_takes_no_gpu_away(check):
    gpus, warning = check(8, "crash")
    assert len(gpus) == 8 and "It is not known whether torch can use" in warning and "status 139" in warning


def test_inputs_load_onto_each_ranks_own_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", stand_in_torch)
    monkeypatch.setenv("STAND_IN_GPUS", "4")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with loading_onto_own_gpu(GpuShare(4, 3, 4)):
        assert [stand_in_torch.load("file", map_location=each) for each in ("cuda:0", "cpu")] == ["cuda:3", "cpu"]
    assert stand_in_torch.load("file", "cuda:0") == "cuda:0"


@pytest.mark.parametrize(
    ("platform", "given", "named"),
    [("aws_batch", None, "eth1"), ("aws_batch", "", "eth1"), ("aws_batch", "efa", "efa"), ("slurm", None, None)],
)
def test_nccl_is_told_the_proven_interface_on_aws_batch_alone(monkeypatch, platform, given, named):
    monkeypatch.setattr(os, "environ", {} if given is None else {"NCCL_SOCKET_IFNAME": given})
    monkeypatch.setattr(entry.network, "interface_of", {"192.0.2.7": "eth1"}.get)
    setup = Mock(placement=Placement(platform=platform, role="rank", current_host="a"))
    entry.export(Mock(platform=platform), setup, "192.0.2.7", Path("error"))
    assert os.environ.get("NCCL_SOCKET_IFNAME") == named
