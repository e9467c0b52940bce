"""A real mpirun across hosts of the namespace rig."""

from tests.rigs.components import require_module, require_program


def mpirun(*placed):
    """The start of a command, to run on the first host, for (host, number of ranks) pairs."""
    require_module("mpi4py")
    command = [require_program("mpirun"), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    # Ranks that wait would otherwise spin, on a machine with fewer cores than ranks.
    command += ["--mca", "mpi_yield_when_idle", "1"]
    command += ["--host", ",".join(f"{host.name}:{ranks}" for host, ranks in placed)]
    command += ["-n", str(sum(ranks for _, ranks in placed))]
    if len(placed) > 1:
        # In place of ssh, mpirun reaches a host by entering the namespaces of a process that idles there.
        doors = ""
        for host, _ in placed:
            pid = host.start(["sh", "-c", "echo $$; exec sleep infinity"]).wait_for(r"^\d+$")[0]
            doors += f"{host.name}) pid={pid};; "
        agent = placed[0][0].root / "enter"
        agent.write_text(f'#!/bin/sh\ncase $1 in {doors}esac\nshift\nexec nsenter -t $pid -n -m -u -w. sh -c "$*"\n')
        agent.chmod(0o755)
        command += ["--prtemca", "plm_ssh_agent", agent]
    return command
