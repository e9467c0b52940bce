"""The vendors' tools are scripts here, printing what the real ones print."""

import os

import pytest

from flytekitplugins.distributed.clusters import accelerators
from flytekitplugins.distributed.errors import ClusterError
from flytekitplugins.distributed.frameworks import devices

FOUR_GPUS = "".join(f"GPU {n}: NVIDIA A10G (UUID: GPU-{n}f)\n" for n in range(4))


def visible_gpus(env):
    return list(devices.find("torch", env).entries)


def auto_nproc(env):
    return devices.auto_ranks(devices.find("torch", env), env)


@pytest.fixture
def with_tool(tmp_path):
    def with_tool(name, output, ending="exit 0"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n{ending}\n")
        (tmp_path / name).chmod(0o755)
        return {"PATH": str(tmp_path)}

    return with_tool


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, ["0", "1", "2", "3"]),
        ("", []),
        ("3, 1", ["3", "1"]),
        ("-1", []),
        ("0,2,-1,1", ["0", "2"]),
        ("1,7,0", ["1"]),
        ("0,0", []),
        ("NoDevFiles", []),
        ("GPU-1f,GPU-2f", ["GPU-1f", "GPU-2f"]),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(with_tool, value, expected):
    env = with_tool("nvidia-smi", FOUR_GPUS) | ({} if value is None else {"CUDA_VISIBLE_DEVICES": value})
    assert visible_gpus(env) == expected
    assert auto_nproc(env) == (len(expected) or 1)


def test_without_the_tool_the_variables_are_believed(tmp_path):
    assert visible_gpus({"PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "4,5"}) == ["4", "5"]
    assert auto_nproc({"PATH": str(tmp_path), "SM_NUM_GPUS": "8"}) == 8


@pytest.mark.parametrize("name", ["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_amds_variables_count_and_are_the_ones_that_divide_the_gpus(tmp_path, name):
    env = {"PATH": str(tmp_path), name: "2,3"}
    assert auto_nproc(env) == 2
    assert devices.find("torch", env).part(1, 1).as_variables() == {name: "3"}
    assert visible_gpus(env | {name: ""}) == []


def test_the_tool_is_found_where_gke_puts_it(with_tool, monkeypatch):
    assert "/usr/local/nvidia/bin" in accelerators._TOOL_FOLDERS
    monkeypatch.setattr(accelerators, "_TOOL_FOLDERS", [with_tool("nvidia-smi", FOUR_GPUS)["PATH"]])
    assert auto_nproc({"PATH": "/nowhere"}) == 4


@pytest.mark.parametrize("failure", ["exit 9", "exec /bin/sleep 60"])
def test_a_tool_that_fails_or_hangs_counts_as_absent(with_tool, time_limits, failure):
    time_limits(device_listing=0.5)
    env = with_tool("nvidia-smi", "NVIDIA-SMI has failed", failure)
    assert accelerators.find_gpus(env) is None and accelerators.may_have_gpus(env)
    assert visible_gpus(env | {"CUDA_VISIBLE_DEVICES": "4,5"}) == ["4", "5"]


def test_neuron_cores_count_when_there_is_no_gpu(with_tool):
    env = with_tool("neuron-ls", '[{"neuron_device": 0, "nc_count": 2}, {"neuron_device": 1, "nc_count": 4}]')
    assert auto_nproc(env) == 6
    assert auto_nproc(env | {"NEURON_RT_VISIBLE_CORES": "0-2,5"}) == 4
    assert auto_nproc(env | {"NEURON_RT_NUM_CORES": "3"}) == 3
    assert auto_nproc(env | {"CUDA_VISIBLE_DEVICES": "0,1"}) == 2


def test_an_unreadable_count_is_refused(with_tool):
    env = with_tool("neuron-ls", "no json")
    with pytest.raises(ClusterError, match=r"no json.*nproc_per_node"):
        auto_nproc(env)
    with pytest.raises(ClusterError, match=r"NEURON_RT_VISIBLE_CORES.*'3-1'"):
        auto_nproc(env | {"NEURON_RT_VISIBLE_CORES": "3-1"})


def test_cpus_never_count(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    assert auto_nproc({"PATH": str(tmp_path), "SM_NUM_CPUS": "96", "SM_NUM_GPUS": "0", "SM_NUM_NEURONS": "0"}) == 1
