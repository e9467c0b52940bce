"""Recorded environments of each platform, and environments that only look like one."""

import contextlib
import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed.clusters import amlk8s, choose_role, detect, fit, without_launcher
from flytekitplugins.distributed.errors import ClusterError


def parse(line):
    return dict(word.split("=", 1) for word in shlex.split(line))


def ompi(rank, size, local_rank, local_size):
    prefix = "OMPI_COMM_WORLD"
    return (
        f"{prefix}_RANK={rank} {prefix}_SIZE={size} {prefix}_LOCAL_RANK={local_rank} {prefix}_LOCAL_SIZE={local_size} "
        f"{prefix}_NODE_RANK={local_rank}"
    )


def spec(name, cluster, kind, index):
    return f"{name}='{json.dumps({'cluster': cluster, 'task': {'type': kind, 'index': index}})}'"


TORCHRUN = (
    "TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=2 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 "
    "GROUP_RANK=1 GROUP_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=29500"
)
STEP = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[1-2] SLURM_NODEID=1 SLURMD_NODENAME=n2"
PER_NODE = f"{STEP} SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_PROCID=1 SLURM_LOCALID=0"
PER_RANK = f"{STEP} SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_PROCID=3 SLURM_LOCALID=1"
HOOK = "PYTORCH_VERSION=2.3 SLURM_NTASKS=2 RANK=1 LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=61007"
ELASTIC = "PET_NNODES=3:3 PET_RDZV_BACKEND= PET_RDZV_ENDPOINT=job-worker-0:23456"
MASTER = "RANK=1 MASTER_ADDR=job-master-0 MASTER_PORT=23456"
WITH_PS = {"ps": ["192.0.2.4:2222"], "worker": ["192.0.2.4:2223", "192.0.2.5:2222", "192.0.2.6:2222"]}
POOLS = {"workerpool0": ["p0-0:2222"], "workerpool1": ["p1-0:2222", "p1-1:2222"], "workerpool2": ["p2-0:2222"]}
BATCH = "AWS_BATCH_JOB_NUM_NODES=3 AWS_BATCH_JOB_MAIN_NODE_INDEX=1"
BATCH_MAIN = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS=192.0.2.9"
AZURE_HOSTS = tuple(f"192.0.2.{n}" for n in (17, 18, 21, 22, 23, 24, 25))
PHILLY = "PHILLY_CONTAINER_IP=192.0.2.7 PHILLY_CONTAINER_PORT_RANGE_START=40000"
SKYPILOT = "SKYPILOT_NODE_RANK=1 'SKYPILOT_NODE_IPS=192.0.2.4\n192.0.2.5' SKYPILOT_NUM_NODES=2"

# The expected values are written as field=value, with lists joined by commas.
SAMPLES = {
    "torchrun": (
        TORCHRUN,
        "platform=torchrun role=rank rank=5 world_size=8 local_rank=1 local_world_size=4 node_rank=1 nnodes=2 "
        "master_addr=a master_port=29500 restart_count=2 hosts=",
    ),
    "torchrun under srun": (f"{PER_NODE} {TORCHRUN}", "platform=torchrun rank=5 hosts=n1,n2 current_host=n2"),
    "torchrun under mpirun": (f"{ompi(1, 2, 0, 1)} {TORCHRUN}", "platform=torchrun rank=5 world_size=8"),
    "torchrun in a PyTorchJob": (f"{ELASTIC} {TORCHRUN}", "platform=torchrun role=rank"),
    "torch's variables alone": (
        "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=a",
        "platform=env role=rank rank=3 local_rank=1 local_world_size=None node_rank=None master_port=55551",
    ),
    "Open MPI, one rank": (ompi(0, 1, 0, 1), "platform=mpi role=rank rank=0 world_size=1 master_addr=127.0.0.1"),
    "Open MPI, one host": (ompi(1, 2, 1, 2), "node_rank=0 nnodes=1 master_addr=127.0.0.1 needs_broadcast=False"),
    "Open MPI, the launcher's address is not the master's": (
        f"{ompi(3, 4, 1, 2)} 'OMPI_MCA_orte_parent_uri=1022885888.0;tcp://192.0.2.186,198.51.100.8'",
        "platform=mpi node_rank=None master_addr=None needs_broadcast=True",
    ),
    "Open MPI, presets": (
        f"{ompi(3, 4, 1, 2)} MASTER_ADDR=a MASTER_PORT=7",
        "master_addr=a master_port=7 needs_broadcast=False",
    ),
    "MPICH": (
        "PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2",
        "platform=mpi rank=2 world_size=4 local_rank=0 local_world_size=2",
    ),
    "MVAPICH": (
        "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_RANK=1 MV2_COMM_WORLD_LOCAL_SIZE=2",
        "platform=mpi rank=1 local_rank=1 master_addr=127.0.0.1",
    ),
    "mpirun in Slurm": (f"{PER_NODE} {ompi(1, 2, 0, 1)}", "platform=mpi role=rank"),
    "srun with PMI": (f"{PER_RANK} PMI_RANK=3 PMI_SIZE=4", "platform=slurm local_rank=1 master_addr=n1"),
    "srun with a wrapper's exports": (f"{PER_RANK} RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 MASTER_ADDR=n1", "platform=slurm"),
    "srun per node": (PER_NODE, "platform=slurm role=host hosts=n1,n2 node_rank=1 world_size=2 master_addr=n1"),
    "srun per node under enroot's hook": (f"{PER_NODE} {HOOK}", "platform=slurm role=host nnodes=2 master_port=61007"),
    "enroot's hook, taken at its word": (f"{PER_NODE} {HOOK} FLYTE_DISTRIBUTED_PLATFORM=env", "role=rank rank=1"),
    "another launcher under srun per node": (f"{PER_NODE} {HOOK} RANK=2 WORLD_SIZE=4", "platform=env role=rank rank=2"),
    "srun per rank, in a job named interactive": (
        f"{PER_RANK} SLURM_JOB_NAME=interactive",
        "platform=slurm role=rank rank=3 world_size=4 local_rank=1 local_world_size=2 current_host=n2",
    ),
    "srun, uneven and cyclic": (
        "SLURM_STEP_NODELIST=n[1-4] SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_NTASKS=64 SLURM_PROCID=3 SLURM_NODEID=3 "
        "SLURM_LOCALID=0",
        "world_size=7 node_rank=3 local_world_size=1 current_host=n4",
    ),
    "srun, one task of a larger allocation": (
        "SLURM_STEP_NODELIST=n2 SLURM_STEP_NUM_TASKS=1 SLURM_NTASKS=8 SLURM_PROCID=0",
        "role=host nnodes=1 master_addr=127.0.0.1",
    ),
    "Kubeflow, elastic form": (
        f"{ELASTIC} _F_WN=job-worker-2 MASTER_ADDR=localhost",
        "platform=kubeflow role=host hosts=job-worker-0,job-worker-1,job-worker-2 node_rank=2 world_size=3 "
        "current_host=job-worker-2 master_addr=job-worker-0 master_port=23456",
    ),
    "Kubeflow, a range": (
        "PET_NNODES=2:4 PET_NPROC_PER_NODE=auto PET_RDZV_ENDPOINT=job-worker-0:23456 PET_RDZV_ID=job",
        "hosts= nnodes=None node_rank=None world_size=None master_addr=job-worker-0 master_port=23456",
    ),
    "Kubeflow, a range on a named pod": (
        "PET_NNODES=2:10 PET_RDZV_ENDPOINT=job-worker-0:23456 HOSTNAME=job-worker-2",
        "hosts= rank=None node_rank=2 current_host=job-worker-2 master_addr=job-worker-0",
    ),
    "Kubeflow, WORLD_SIZE counts pods": (
        f"{MASTER} WORLD_SIZE=2",
        "role=host hosts=job-master-0,job-worker-0 nnodes=2 node_rank=1 current_host=job-worker-0",
    ),
    "Kubeflow, WORLD_SIZE counts ranks": (f"{MASTER} WORLD_SIZE=8 PET_NNODES=2 PET_NPROC_PER_NODE=4", "nnodes=2"),
    "TF_CONFIG, one worker": (
        spec("TF_CONFIG", {"worker": ["job-worker-0.ns.svc:2222"]}, "worker", 0),
        "platform=tf_config role=rank nnodes=1 rank=0 world_size=1 master_addr=job-worker-0.ns.svc",
    ),
    "TF_CONFIG, a parameter server": (
        spec("TF_CONFIG", WITH_PS, "ps", 0),
        "nnodes=3 world_size=3 rank=None master_addr=192.0.2.4 master_port=2223",
    ),
    "TF_CONFIG, chief first": (
        spec("TF_CONFIG", {"worker": ["b:1", "b:2"], "chief": ["[::1]:3"], "evaluator": ["c:1"]}, "worker", 1),
        "rank=2 world_size=3 local_rank=1 local_world_size=2 node_rank=1 hosts=::1,b master_addr=::1",
    ),
    **{
        f"TF_CONFIG, the groups that do not train are {group!r}": (
            spec("TF_CONFIG", {"ps": group, "evaluator": group, "worker": ["a:1", "b:1"]}, "worker", 1),
            "platform=tf_config rank=1 hosts=a,b",
        )
        for group in ({}, None, [], "", {"3": "c:1"})
    },
    "TF_CONFIG, groups keyed by index": (
        spec("TF_CONFIG", {"chief": {}, "master": None, "worker": {"1": "b:1", "0": "a:1"}}, "worker", 1),
        "rank=1 hosts=a,b master_addr=a",
    ),
    "Vertex AI": (
        f"{spec('CLUSTER_SPEC', POOLS, 'workerpool1', 1)} {spec('TF_CONFIG', WITH_PS, 'worker', 1)}",
        "platform=vertex role=host hosts=p0-0,p1-0,p1-1 node_rank=2 master_addr=p0-0 master_port=2222",
    ),
    "AWS Batch, main": (f"{BATCH} AWS_BATCH_JOB_NODE_INDEX=1", "platform=aws_batch node_rank=0 master_addr=None"),
    "AWS Batch, before main": (f"{BATCH} {BATCH_MAIN} AWS_BATCH_JOB_NODE_INDEX=0", "node_rank=1 master_addr=192.0.2.9"),
    "AWS Batch, after main": (f"{BATCH} {BATCH_MAIN} AWS_BATCH_JOB_NODE_INDEX=2", "role=host node_rank=2 nnodes=3"),
    "Azure, a host list": (
        f"AZ_BATCH_HOST_LIST={','.join(AZURE_HOSTS)} AZ_BATCHAI_TASK_INDEX=4",
        "platform=azureml nnodes=7 world_size=7 node_rank=4 master_addr=192.0.2.17",
    ),
    "Azure, the master is host 0": (
        "'AZ_BATCH_NODE_LIST=a;b;c' AZ_BATCH_MASTER_NODE=b:6000 AZ_BATCHAI_TASK_INDEX=0",
        "hosts=b,a,c node_rank=1 current_host=a",
    ),
    "Azure, no peers": ("AZ_BATCH_MASTER_NODE=192.0.2.4:6000", "role=local master_addr=192.0.2.4"),
    "Azure ML, TensorFlow": (
        f"AZ_BATCH_MASTER_NODE=192.0.2.9:6000 {spec('TF_CONFIG', WITH_PS, 'worker', 1)}",
        "platform=tf_config role=rank rank=1 world_size=3 master_addr=192.0.2.4",
    ),
    "Azure, an empty TF_CONFIG": ("AZ_BATCH_MASTER_NODE=a:6000 TF_CONFIG={}", "platform=azureml role=local"),
    "Azure, srun": (f"AZ_BATCH_MASTER_NODE=a:6000 {PER_NODE}", "platform=slurm role=host"),
    "Azure ML, several nodes": (
        f"AZ_BATCH_MASTER_NODE=192.0.2.4:6000 {ompi(3, 4, 1, 2)}",
        "platform=azureml role=rank master_addr=192.0.2.4 master_port=55551 needs_broadcast=False",
    ),
    "Azure ML, one node": (f"AZ_BATCHAI_MPI_MASTER_NODE=192.0.2.4 {ompi(1, 2, 1, 2)}", "master_addr=192.0.2.4"),
    "Azure ML, no master": (f"AZUREML_RUN_ID=r {ompi(1, 2, 1, 2)}", "platform=azureml master_addr=127.0.0.1"),
    "Azure ML, PyTorch": (
        "AZUREML_RUN_ID=r RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 NODE_RANK=1 MASTER_ADDR=a MASTER_PORT=6105",
        "platform=azureml rank=3 node_rank=1 master_port=6105",
    ),
    "Philly, rank 0": (
        f"{PHILLY} {ompi(0, 4, 0, 2)}",
        "platform=philly master_addr=192.0.2.7 master_port=40000 needs_broadcast=True",
    ),
    "Philly, another rank": (f"{PHILLY} {ompi(1, 2, 1, 2)}", "master_addr=None needs_broadcast=True"),
    "AMLK8S, one node": (f"AMLK8S_NUM_WORKER=1 {ompi(1, 2, 1, 2)}", "platform=amlk8s master_addr=127.0.0.1"),
    "jsrun": (
        "LSB_JOBID=7 'LSB_MCPU_HOSTS=batch2 1 h22n07 42 h22n08 42' JSM_NAMESPACE_RANK=7 JSM_NAMESPACE_SIZE=12 "
        "JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=6",
        "platform=lsf role=rank rank=7 world_size=12 local_rank=1 local_world_size=6 master_addr=h22n07",
    ),
    "blaunch": ("'LSB_MCPU_HOSTS=a 1 b 1' LSF_PM_TASKID=2", "platform=lsf role=host hosts=a,b node_rank=1"),
    "SkyPilot": (SKYPILOT, "platform=skypilot role=host nnodes=2 node_rank=1 master_addr=192.0.2.4"),
    "torchrun under SkyPilot": (f"{SKYPILOT} {TORCHRUN}", "platform=torchrun"),
    "mpirun in PBS": (f"PBS_JOBID=7 PBS_NODENUM=1 PBS_TASKNUM=2 {ompi(1, 2, 0, 1)}", "platform=mpi"),
    "an override": (f"{PER_RANK} {TORCHRUN} FLYTE_DISTRIBUTED_PLATFORM=Slurm", "platform=slurm rank=3"),
}

LOOKALIKES = {
    "nothing": "",
    "ssh to an allocated node": "SLURM_JOB_ID=7",
    "a batch script": "SLURM_NNODES=2 SLURM_NODEID=0 SLURM_JOB_NODELIST=n[1-2] SLURM_PROCID=0 SLURM_NTASKS=8",
    "salloc's step": f"{PER_RANK} SLURM_STEP_ID=4294967290 SLURM_PROCID=0",
    "a pty shell": "SLURM_STEP_NODELIST=node[19,20] SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=0 SLURM_PTY_PORT=4",
    "a pty shell under enroot's hook": f"{PER_NODE} {HOOK} SLURM_PROCID=0 RANK=0 SLURM_PTY_PORT=4",
    "a default of some script": "LOCAL_RANK=-1 RANK=0 WORLD_SIZE=1",
    "MPI's configuration": "OMPI_MCA_btl=tcp OMPI_ALLOW_RUN_AS_ROOT=1 I_MPI_ROOT=/opt PMIX_RANK=0 PMI_RANK=0",
    "array jobs": "JOB_COMPLETION_INDEX=3 AWS_BATCH_JOB_ID=a:3 KUBERNETES_SERVICE_HOST=192.0.2.1",
    "an empty TF_CONFIG": "TF_CONFIG={}",
    "empty values": "RANK= WORLD_SIZE= MASTER_ADDR= SM_HOSTS= TF_CONFIG= FLYTE_DISTRIBUTED_PLATFORM=",
    "a rendezvous alone": "MASTER_ADDR=a MASTER_PORT=1 PET_NNODES=2",
    "Azure ML without a launcher": "AZUREML_RUN_ID=r AZUREML_EXPERIMENT_ID=e",
    "detection turned off": f"{PER_RANK} FLYTE_DISTRIBUTED_PLATFORM=local",
}

REFUSED = {
    "FLYTE_DISTRIBUTED_PLATFORM=slrum": "'slrum'.*one of: local, .*slurm",
    "FLYTE_DISTRIBUTED_PLATFORM=mpi": "none of the variables",
    ompi(4, 4, 0, 2): "OMPI_COMM_WORLD_RANK=4 must be less than OMPI_COMM_WORLD_SIZE=4",
    f"{TORCHRUN} RANK=one": "RANK must be a whole number.*'one'",
    f"{TORCHRUN} MASTER_PORT=70000": "MASTER_PORT must be a port.*70000",
    f"{TORCHRUN} MASTER_ADDR=": "MASTER_ADDR is not set",
    f"{PER_RANK} SLURM_STEP_TASKS_PER_NODE=2(x3)": r"describes 3 node\(s\).*names 2",
    f"{ELASTIC} HOSTNAME=machine-worker-1": "neither _F_WN nor its hostname",
    f"{ELASTIC} PET_NNODES=2:2 _F_WN=job-worker-2": "at least 3 pods, but it counts 2",
    f"{MASTER} PET_NNODES=2:2 WORLD_SIZE=3": "PET_NNODES=2:2 does not fit WORLD_SIZE=3",
    f"{ELASTIC} PET_NNODES=4:2": "PET_NNODES must be.*'4:2'",
    f"{MASTER} WORLD_SIZE=999999999": "more than 100,000 hosts",
    """TF_CONFIG='{"sparseCluster":{"worker":{},"ps":[]},"task":{"type":"chief","index":0}}'""": 'no "cluster"',
    spec("TF_CONFIG", {"chief": [""], "ps": [""]}, "chief", 0): "TF_CONFIG holds '' where an address",
    spec("TF_CONFIG", WITH_PS, "worker", 3): "worker 3, which its cluster does not list",
    spec("TF_CONFIG", {"worker": {"1": "b:1"}}, "worker", 1): 'every "worker", from index 0 on',
    spec("TF_CONFIG", {"worker": "a:1"}, "worker", 0): 'does not list the address of every "worker"',
    "TF_CONFIG={oops": "TF_CONFIG is not valid JSON.*{oops",
    spec("CLUSTER_SPEC", POOLS, "workerpool2", 0): "only worker pools 0 and 1 train",
    f"{BATCH} AWS_BATCH_JOB_NODE_INDEX=2": "PRIVATE_IPV4_ADDRESS is not set",
    f"AMLK8S_NUM_WORKER=2 {ompi(1, 4, 1, 2)}": "does not give DLTS_SD_worker0_IP",
}


def shown(value):
    return ",".join(value) if isinstance(value, tuple) else str(value)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_gives_its_answer(name):
    env, expected = map(parse, SAMPLES[name])
    found = detect(env)
    assert {field: shown(getattr(found, field)) for field in expected} == expected
    assert found.evidence


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_local(name):
    found = detect(parse(LOOKALIKES[name]))
    assert (found.platform, found.role, found.world_size) == ("local", "local", 1)
    assert (found.hosts, found.master_addr) == (("localhost",), "127.0.0.1")
    assert bool(found.warnings) == (name == "array jobs")


@pytest.mark.parametrize(
    "line",
    [
        "PMIX_RANK=1",
        "PMI_RANK=3",
        "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2",
        "ALPS_APP_PE=1",
        "_CONDOR_PROCNO=0 _CONDOR_NPROCS=2",
        "HOROVOD_RANK=0 HOROVOD_SIZE=4",
        "RANK=0 WORLD_SIZE=2",
        "JOB_COMPLETION_INDEX=1",
        "PALS_RANKID=1",
        "PBS_JOBID=7 PBS_NODENUM=0 PBS_TASKNUM=00000002",
        "LSF_PM_TASKID=2",
        "JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=2",
        "SKYPILOT_NODE_RANK=1",
    ],
)
@pytest.mark.parametrize("around", ["", "SLURM_JOB_ID=7", "LSB_JOBID=7", "AZ_BATCH_MASTER_NODE=a:6000"])
def test_signs_of_a_launcher_that_is_not_understood_give_a_warning(line, around):
    found = detect(parse(f"{around} {line}"))
    [warning] = found.warnings
    assert found.role == "local"
    assert all(part in warning for part in [*line.split(), "FLYTE_DISTRIBUTED_PLATFORM=local"])
    assert detect(parse(f"{around} {line} FLYTE_DISTRIBUTED_PLATFORM=local")).warnings == ()


@pytest.mark.parametrize("blank", ["", " "])
def test_an_empty_variable_counts_as_unset(blank):
    samples = [parse(line) for line, _ in SAMPLES.values()]
    sources = "".join(path.read_text() for path in Path(amlk8s.__file__).parent.glob("*.py"))
    blanks = dict.fromkeys(set(re.findall(r'"([A-Z_][A-Z0-9_]+)"', sources)).union(*samples), blank)
    assert {"PBS_NODEFILE", "SM_HOSTS", "LSB_DJOB_RANKFILE"} < blanks.keys()
    for env in [{}, *samples]:
        assert detect({**blanks, **env}) == detect(env)


@pytest.mark.parametrize(("fewest", "most", "role"), [(2, 2, "host"), (1, 4, "host"), (1, 1, "rank")])
def test_under_enroots_hook_a_task_for_other_hosts_keeps_a_rank_per_task(fewest, most, role):
    found = choose_role(detect(parse(f"{PER_NODE} {HOOK}")), fewest, most)
    assert (found.role, found.rank, found.world_size, found.master_addr) == (role, 1, 2, "n1")
    assert choose_role(detect(parse(PER_NODE)), fewest, most).role == "host"


@pytest.mark.parametrize("line", REFUSED, ids=REFUSED.values())
def test_an_impossible_environment_is_refused(line):
    with pytest.raises(ClusterError, match=REFUSED[line]):
        detect(parse(line))


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.data())
def test_a_damaged_sample_is_refused_or_stays_consistent(data):
    env = parse(data.draw(st.sampled_from([line for line, _ in SAMPLES.values()])))
    damage = st.sampled_from(["", "0", "1", "99", "-1", "²", "[", "null", "a:b", '{"cluster": 1}']) | st.text(
        max_size=6
    )
    env[data.draw(st.sampled_from(sorted(env)))] = data.draw(damage)
    with contextlib.suppress(ClusterError):
        found = detect(env)
        assert found.rank is None or 0 <= found.rank < found.world_size
        assert not found.hosts or len(found.hosts) == found.nnodes


@pytest.mark.parametrize("world_size", [2, 8])
def test_world_size_is_never_multiplied_twice(world_size):
    found = fit(detect(parse(f"{MASTER} WORLD_SIZE={world_size}")), nnodes=2, nproc_per_node=4)
    assert (found.nnodes, found.node_rank, found.hosts) == (2, 1, ("job-master-0", "job-worker-0"))


def test_a_stated_count_of_pods_is_not_reinterpreted():
    assert fit(detect(parse(f"{MASTER} PET_NNODES=8")), nnodes=2, nproc_per_node=4).nnodes == 8


def test_a_pod_without_its_name_in_a_variable_uses_its_hostname(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "job-worker-1")
    assert detect(parse(ELASTIC)).node_rank == 1


def test_amlk8s_reads_the_first_workers_address(tmp_path, monkeypatch):
    monkeypatch.setattr(amlk8s, "INIT_ENV", tmp_path / "init.env")
    amlk8s.INIT_ENV.write_text(
        'export DLTS_SD_worker1_IP=192.0.2.5\r\nexport DLTS_SD_worker0_IP="192.0.2.4"\r\n# DLTS_SD_worker0_IP=old\n'
    )
    found = detect(parse(f"AZ_CMK8S_JOB_WORK_DIR=/w AZUREML_RUN_ID=r {ompi(3, 4, 1, 2)}"))
    assert (found.platform, found.master_addr, found.needs_broadcast) == ("amlk8s", "192.0.2.4", False)


def test_a_host_file_decides_where_rank_0_is(tmp_path):
    (tmp_path / "hosts").write_text("# by rack\ngpu-node-801*8\ngpu-node-869*8\ngpu-node-583*8\ngpu-node-752*8\n")
    step = "SLURM_STEP_NODELIST=gpu-node-[583,752,801,869] SLURM_STEP_TASKS_PER_NODE=8(x4) SLURM_LOCALID=0"
    found = detect(parse(f"{step} SLURM_HOSTFILE={tmp_path}/hosts SLURM_PROCID=16 SLURMD_NODENAME=gpu-node-583"))
    assert (found.nnodes, found.world_size, found.master_addr, found.node_rank) == (4, 32, "gpu-node-801", 2)
    with pytest.raises(ClusterError, match=r"cannot tell where task 0 runs\. Set MASTER_ADDR"):
        detect(parse(f"{step} SLURM_HOSTFILE={tmp_path}/gone SLURM_PROCID=8 SLURMD_NODENAME=gpu-node-869"))


@pytest.mark.parametrize(
    ("one", "peer", "other_job"),
    [
        (PER_RANK, "SLURM_PROCID=2", "SLURM_STEP_ID=1"),
        (f"{ompi(0, 2, 0, 2)} PMIX_NAMESPACE=prterun-a-1@1", ompi(1, 2, 1, 2), "PMIX_NAMESPACE=prterun-a-2@1"),
        (
            f"{BATCH} {BATCH_MAIN} AWS_BATCH_JOB_NODE_INDEX=0 AWS_BATCH_JOB_ID=a#0",
            "AWS_BATCH_JOB_NODE_INDEX=2 AWS_BATCH_JOB_ID=a#2",
            "AWS_BATCH_JOB_ID=b#0",
        ),
    ],
    ids=["slurm", "mpi", "aws_batch"],
)
def test_a_job_has_a_port_of_its_own(one, peer, other_job):
    mine, same, other = (detect(parse(f"{one} {change}")).master_port for change in ("", peer, other_job))
    assert mine == same != other


def test_ranks_inherit_configuration_but_not_the_outer_numbering():
    kept = parse("OMPI_MCA_btl=tcp PMIX_MCA_gds=hash I_MPI_ROOT=/o MV2_USE_CUDA=1 SLURM_JOB_ID=7 RANKING=a PATH=/bin")
    outer = f"{TORCHRUN} {PER_RANK} {ELASTIC} {ompi(1, 2, 1, 2)} PMI_RANK=1 PMI_SIZE=2 PMIX_RANK=1 SLURM_NTASKS=4"
    env = {**parse(f"{outer} TF_CONFIG={{}} TORCHELASTIC_USE_AGENT_STORE=True"), **kept}
    assert without_launcher(env) == {**kept, "SLURMD_NODENAME": "n2"}


def test_detection_opens_no_socket_and_loads_no_framework():
    program = (
        "import sys\n"
        "from flytekitplugins.distributed import clusters\n"
        "sys.addaudithook(lambda event, _: event.startswith('socket.') and event != 'socket.gethostname' and 1 / 0)\n"
        f"for env in {[parse(line) for line, _ in SAMPLES.values()]}: clusters.detect(env)\n"
        "print(*{'mpi4py', 'torch', 'flytekit'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


JOBSET = {"JOBSET_NAME": "j", "JOB_COMPLETION_INDEX": "1", "NNODES": "2", "POD_NAMESPACE": "n", "MASTER_PORT": "29500"}


def test_a_pod_of_a_jobset_knows_its_peers():
    found = detect(JOBSET)
    assert (found.platform, found.role, found.current_host, found.nnodes) == ("jobset", "host", "j-workers-0-1", 2)
    assert (found.master_addr, found.master_port) == ("j-workers-0-0.j.n", 29500)
    with pytest.raises(ClusterError, match="does not fit"):
        detect({**JOBSET, "JOB_COMPLETION_INDEX": "2"})
