"""What happens to the control connections of a healthy job does not end it."""

import signal
import time
from functools import partial
from pathlib import Path

import pytest

from tests.rigs.commands import without_torch, write
from tests.rigs.pods import PORT
from tests.rigs.processes import wait_until

JOBS = Path(__file__).with_name("tasks") / "jobs.py"
WAITS = """
    import os, sys, time
    # One write, because torchrun's ranks share their output.
    os.write(1, "training {RANK} of {WORLD_SIZE}\\n".format_map(os.environ).encode())
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
"""


def test_a_job_survives_reset_after_reset_also_while_its_result_is_stored(cluster, tmp_path, time_limits):
    time_limits(heartbeat=0.2)
    gate, upload = tmp_path / "gate", cluster.store.hold("*/outputs.pb")
    job = cluster.job(JOBS, "saves_until", {"gate": str(gate)}).start()
    job.pods[1].wait_for("loaded step 1")

    def reset(times):
        for turn in range(times):
            # Each end is in turn the one that is told of the reset, and host 0's own agent has its share.
            wait_until(partial(job.hosts[turn % 2].reset_connections, PORT), "a connection to reset")
            time.sleep(0.5)

    reset(4)
    gate.touch()
    upload.wait()
    reset(2)
    upload.lift()
    assert job.wait().outputs == {"o0": [True, True]}
    assert job.exit_codes() == {0: 0, 1: 0} and job.writes("error.pb") == 0


def by_hand(host, index, script, gate):
    options = ["--nnodes=2", f"--node-rank={index}", "--master-addr=box-0", f"--master-port={PORT}"]
    return host.start(["flyte-distributed", "run", *options, script, gate], env=without_torch(script.parent))


@pytest.mark.slow
def test_neither_idle_connections_nor_a_second_copy_of_a_host_disturb_a_job(network, tmp_path):
    script, gate = write(tmp_path / "waits.py", WAITS), tmp_path / "gate"
    hosts = [network.add(f"box-{index}") for index in range(3)]
    first = by_hand(hosts[0], 0, script, gate)
    first.wait_for("Waiting for")
    source = f"""
        import resource, socket, time
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        idle = [socket.create_connection(("box-0", {PORT})) for _ in range(1500)]
        print("connected", flush=True)
        time.sleep(600)
    """
    hosts[2].start(["python", write(tmp_path / "idles.py", source)]).wait_for("connected")
    second = by_hand(hosts[1], 1, script, gate)
    second.wait_for("training 1 of 2")
    assert max(process.num_fds() for process in hosts[0].processes()) < 200
    by_hand(hosts[2], 1, script, gate).wait_for("another process is its member 1")
    gate.touch()
    assert (first.wait(), second.wait()) == (0, 0)
    assert len(first.output) < 2000 and "Traceback" not in first.output


@pytest.mark.slow
def test_two_jobs_under_torchrun_on_neighbouring_ports_do_not_meet_and_survive_resets(network, tmp_path):
    script, gate, host = write(tmp_path / "waits.py", WAITS), tmp_path / "gate", network.add("box")
    jobs = []
    for port in (14211, 14210):
        torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--no-python"]
        jobs.append(host.start([*torchrun, "flyte-distributed", "run", script, gate]))
        for rank in range(2):
            jobs[-1].wait_for(f"training {rank} of 2")
    assert all(host.reset_connections(port) > 0 for port in (14212, 14213))
    time.sleep(2)
    gate.touch()
    assert [job.wait() for job in jobs] == [0, 0]


@pytest.mark.parametrize("address", ["127.0..1", "a" * 70 + ".invalid"])
def test_an_address_that_cannot_be_one_is_an_error_at_once(address, network, tmp_path):
    command = ["flyte-distributed", "run", "--nnodes=2", "--node-rank=1", f"--master-addr={address}", __file__]
    process = network.start(command, env=without_torch(tmp_path))
    assert process.wait() == 1
    assert f"{address!r}, is neither a host name nor an IP address" in process.output


def test_a_containers_first_process_ends_on_sigterm_while_it_imports(cluster):
    job = cluster.job(JOBS, "saves_until", {"gate": ""}, env={"IMPORT_GATE": 1}).start(1, pid1=True)
    job.pods[1].wait_for("importing")
    first = job.containers[1][0]
    first.signal(signal.SIGTERM)
    assert first.wait() == 143


@pytest.mark.smoke
def test_sigterm_between_the_ranks_success_and_its_storing_loses_nothing(cluster, tmp_path):
    upload = cluster.store.hold("*/outputs.pb")
    job = cluster.job(JOBS, "saves_until", {"gate": str(tmp_path)}).start(pid1=True)
    upload.wait()
    for pod in job.pods.values():
        pod.signal(signal.SIGTERM)
    wait_until(lambda: "finishing.json" in job.files(), "the notice that makes a retry wait for this result")
    upload.lift()
    assert job.wait().outputs == {"o0": [False, False]}


def test_sigterm_cuts_short_a_rank_that_is_slow_to_exit_so_that_the_result_is_stored(cluster, time_limits):
    time_limits(exit_after_signal=0.5)
    job = cluster.job(JOBS, "lingers").start(pid1=True)
    job.pods[0].wait_for("lingering")
    job.drain(0)
    assert job.exit_codes() == {0: 0}
    assert {"outputs.pb", "finishing.json"} <= job.files().keys() and "Ending rank 0" in job.pods[0].output
