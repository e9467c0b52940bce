"""A real Slurm cluster of two nodes, on hosts of the namespace rig."""

import os

from tests.rigs.components import missing, require_program

NODES = ("node09", "node10")

_CONFIGURATION = """
ClusterName=rig
SlurmctldHost=control
SlurmUser=root
AuthInfo=socket=/run/munge.socket,cred_expire={requeue_delay}
SchedulerParameters=sched_interval=1
StateSaveLocation={root}/state
SlurmctldPidFile={root}/slurmctld.pid
SlurmdSpoolDir=/run
SlurmdPidFile=/run/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SelectType=select/linear
LaunchParameters=use_interactive_step
NodeName=node[09-10] CPUs=8
PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE
"""


class Slurm:
    """Commands run on a third host, the controller's. Everything ends with the network."""

    def __init__(self, network, requeue_delay=120):
        for program in ("munged", "slurmctld", "slurmd", "srun"):
            require_program(program)
        if os.geteuid() != 0:
            missing("slurmd sets its tasks' groups, which only root may do")
        root = network.root / "slurm"
        (root / "state").mkdir(parents=True)
        (root / "slurm.conf").write_text(_CONFIGURATION.format(root=root, requeue_delay=requeue_delay))
        # Naming a plugin stops slurmd from looking for a cgroup file system, which nothing here uses.
        (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (root / "munge.key").write_bytes(os.urandom(128))
        self._env = {"SLURM_CONF": root / "slurm.conf"}
        self.control = network.add("control")
        self.nodes = [network.add(name) for name in NODES]

        # One munged per host: a shared one takes a message sent to two nodes for a replay.
        files = ["--socket=/run/munge.socket", "--pid-file=/run/munge.pid", "--seed-file=/run/munge.seed"]
        for host in (self.control, *self.nodes):
            host.start(["munged", "--foreground", "--force", f"--key-file={root}/munge.key", *files]).wait_for(
                "threads"
            )
        self.start(["slurmctld", "-D", "-i"]).wait_for("Running as primary controller")
        for daemon in [node.start(["slurmd", "-D"], env=self._env) for node in self.nodes]:
            daemon.wait_for("slurmd started")

    def start(self, command, *, env=None, **options):
        return self.control.start(command, env={**self._env, **(env or {})}, **options)

    def run(self, command, *, env=None, **options):
        return self.control.run(command, env={**self._env, **(env or {})}, **options)
