"""Detection under a real srun."""

import json
import shlex
import sys

from tests.rigs.components import require_program
from tests.rigs.slurm import Slurm

PROGRAM = """
import json
from flytekitplugins.distributed import clusters
p = clusters.detect()
print("FOUND", json.dumps([p.rank, p.role, p.current_host, p.node_rank, p.local_rank, p.world_size, p.master_addr]))
"""
PER_NODE = [[0, "host", "node09", 0, 0, 2, "node09"], [1, "host", "node10", 1, 0, 2, "node09"]]
LOCAL = [[0, "local", "localhost", 0, 0, 1, "127.0.0.1"]]


def found(output):
    return sorted(json.loads(line.partition("FOUND")[2]) for line in output.splitlines() if "FOUND" in line)


def test_steps_are_told_from_shells_and_batch_scripts(network, tmp_path):
    (tmp_path / "show.py").write_text(PROGRAM)
    show = [sys.executable, str(tmp_path / "show.py")]
    slurm = Slurm(network)

    assert found(slurm.run(["srun", "-N2", "-n2", "--mpi=pmi2", *show])) == PER_NODE
    assert found(slurm.run(["srun", "-N2", "-n3", "--distribution=cyclic", *show])) == [
        [0, "rank", "node09", 0, 0, 3, "node09"],
        [1, "rank", "node10", 1, 0, 3, "node09"],
        [2, "rank", "node09", 0, 1, 3, "node09"],
    ]

    (tmp_path / "hostfile").write_text("node10\nnode09\n")
    assert found(slurm.run(["srun", "-n2", *show], env={"SLURM_HOSTFILE": tmp_path / "hostfile"})) == [
        [0, "host", "node10", 0, 0, 2, "node10"],
        [1, "host", "node09", 1, 0, 2, "node10"],
    ]
    unknown_order = slurm.start(["srun", "-n2", "--distribution=arbitrary", "--nodelist=node10,node09", *show])
    assert unknown_order.wait() != 0
    assert unknown_order.output.count("Set MASTER_ADDR to that node") == 2

    slurm.run(["sbatch", "-N2", "-n4", f"--output={tmp_path}/batch", "--wait", "--wrap", shlex.join(show)])
    assert found((tmp_path / "batch").read_text()) == LOCAL

    # Typed into an interactive shell, which `script` gives a terminal: the program alone, then as a step of its own.
    (tmp_path / "typed").write_text(
        f"{shlex.join(show)} > alone; srun --overlap -n2 {shlex.join(show)} > nested < /dev/null; exit\n"
    )
    session = f"{require_program('script')} -qec 'srun -N2 -n4 --pty sh' /dev/null < typed"
    slurm.run(["sh", "-c", session], cwd=tmp_path)
    assert found((tmp_path / "alone").read_text()) == LOCAL
    assert found((tmp_path / "nested").read_text()) == PER_NODE
