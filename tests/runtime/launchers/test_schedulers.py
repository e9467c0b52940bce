"""Two hosts under batch schedulers. Slurm is real; the variables of the others are set by the test."""

import json

import pytest

from tests.rigs.commands import write
from tests.rigs.components import require_module, require_program
from tests.rigs.hosts import require_sshd
from tests.rigs.slurm import NODES, Slurm

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, pathlib, socket, sys

env = dict(os.environ)
seen = {"rank": int(env["RANK"]), "local_rank": int(env["LOCAL_RANK"]), "machine": socket.gethostname(), "env": env}
if "mpi" in sys.argv:
    from mpi4py import MPI

    seen["mpi_size"] = MPI.COMM_WORLD.allreduce(1)
pathlib.Path(__file__).with_name(f"{os.urandom(8).hex()}.report").write_text(json.dumps(seen))
"""
HOOK = (
    "export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=node09 "
    'MASTER_PORT=$((SLURM_JOB_ID % 4536 + 61000)); exec "$@"'
)
TWO_BY_TWO = [(0, 0, "node09"), (1, 1, "node09"), (2, 0, "node10"), (3, 1, "node10")]


class Script:
    """The command that runs ``SCRIPT``, and what its ranks reported, who must all be of one job."""

    def __init__(self, folder):
        self._path = write(folder / "report.py", SCRIPT)

    def command(self, *options):
        return ["flyte-distributed", "run", "--join-timeout=60", *options, self._path]

    def reports(self):
        reports = [json.loads(path.read_text()) for path in self._path.parent.glob("*.report")]
        jobs = {tuple(seen["env"][name] for name in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")) for seen in reports}
        assert [int(world_size) for world_size, _, _ in jobs] == [len(reports)]
        return sorted(reports, key=lambda seen: seen["rank"])

    def places(self):
        return [(seen["rank"], seen["local_rank"], seen["machine"]) for seen in self.reports()]


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@pytest.fixture
def hosts(network, tmp_path):
    (tmp_path / "nodes").write_text("node09\nnode10\n")
    return [network.add(name) for name in NODES]


@pytest.mark.parametrize(
    ("shared", "numbering"),
    [
        ({"PBS_JOBID": "7.pbs", "PALS_LOCAL_SIZE": 1}, lambda node: {"PALS_RANKID": node, "PALS_NODEID": node}),
        ({"PBS_JOBID": "7.pbs"}, lambda node: {"PBS_NODENUM": node, "PBS_TASKNUM": f"{node}0000002"}),
        ({"LSB_JOBID": 7, "LSB_MCPU_HOSTS": "node09 1 node10 1"}, lambda node: {"LSF_PM_TASKID": node + 1}),
        ({"SKYPILOT_NODE_IPS": "192.0.2.2\n192.0.2.3"}, lambda node: {"SKYPILOT_NODE_RANK": node}),
    ],
    ids=["PALS", "pbsdsh", "blaunch", "SkyPilot"],
)
def test_a_copy_on_each_host_makes_one_job(hosts, script, tmp_path, shared, numbering):
    env = {**shared, "PBS_NODEFILE": tmp_path / "nodes" if "PBS_JOBID" in shared else None}
    command = script.command("--nproc-per-node=2")
    jobs = [host.start(command, env={**env, **numbering(node)}) for node, host in enumerate(hosts)]
    assert [job.wait() for job in jobs] == [0, 0]
    assert script.places() == TWO_BY_TWO
    assert [name for seen in script.reports() for name in numbering(0) if name in seen["env"]] == []


def test_jsruns_copies_are_the_ranks_of_one_job(hosts, script):
    env = {"LSB_JOBID": 7, "LSB_MCPU_HOSTS": "batch2 1 node09 42 node10 42", "JSM_NAMESPACE_SIZE": 3}
    places = TWO_BY_TWO[:3]
    jobs = [
        hosts[NODES.index(name)].start(
            script.command(), env={**env, "JSM_NAMESPACE_RANK": rank, "JSM_NAMESPACE_LOCAL_RANK": local_rank}
        )
        for rank, local_rank, name in places
    ]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert script.places() == places


def test_enroots_hook_leaves_a_task_per_node_its_ranks(network, script):
    command = ["srun", "-N2", "-n2", "sh", "-c", HOOK, "sh", *script.command("--nnodes=2", "--nproc-per-node=2")]
    Slurm(network).run(command)
    assert script.places() == TWO_BY_TWO


def test_under_enroots_hook_a_task_that_names_no_hosts_has_a_rank_on_each_node(network, launch):
    Slurm(network).run(
        ["srun", "-N2", "-n2", "sh", "-c", HOOK, "sh", *launch.pyflyte("draw")], env=launch.env("1xauto")
    )
    assert launch.places("rank", "world_size", "machine") == [(0, 2, "node09"), (1, 2, "node10")]


@pytest.fixture
def mpi_command(script, tmp_path):
    require_module("mpi4py")
    require_program("mpirun")
    require_sshd()
    home = f"HOME={tmp_path}"  # As on a real cluster, the nodes share it, and with it the job's secret.
    return ["env", home, *script.command("--framework=mpi", "--nproc-per-node=2"), "mpi"]


def test_mpirun_ignores_slurms_allocation_and_the_ranks_keep_its_variables(network, script, mpi_command):
    Slurm(network).run(["srun", "-N2", "-n2", *mpi_command])
    assert script.places() == TWO_BY_TWO
    assert [(seen["mpi_size"], seen["env"]["SLURMD_NODENAME"]) for seen in script.reports()] == [
        (4, name) for _, _, name in TWO_BY_TWO
    ]


def test_mpirun_ignores_other_allocations_and_host_files(hosts, script, mpi_command, tmp_path):
    (tmp_path / "grid").write_text("node09 1 all.q@node09 UNDEFINED\nnode10 1 all.q@node10 UNDEFINED\n")
    env = {
        "PBS_JOBID": "7.pbs",
        "PBS_ENVIRONMENT": "PBS_BATCH",
        "PBS_NODEFILE": tmp_path / "nodes",
        "LSB_JOBID": 7,
        "LSB_MCPU_HOSTS": "node09 1 node10 1",
        "SGE_ROOT": tmp_path,
        "ARC": "lx-amd64",
        "PE_HOSTFILE": tmp_path / "grid",
        "JOB_ID": 7,
        **{f"{prefix}_default_hostfile": tmp_path / "nodes" for prefix in ("OMPI_MCA_orte", "PRTE_MCA_prte")},
    }
    jobs = [host.start(mpi_command, env={**env, "PALS_RANKID": node}) for node, host in enumerate(hosts)]
    assert [job.wait() for job in jobs] == [0, 0]
    assert [(seen["mpi_size"], seen["env"]["PBS_JOBID"]) for seen in script.reports()] == [(4, "7.pbs")] * 4
