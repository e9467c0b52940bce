"""The options with which `flyte-distributed run` finds its hosts, and those that torchrun lacks."""

import random
import signal

import pytest

from flytekitplugins.distributed import ClusterError
from flytekitplugins.distributed.clusters.variables import endpoint
from flytekitplugins.distributed.placement import host_port
from tests.rigs.commands import run_here, without_torch, write
from tests.rigs.mpirun import mpirun
from tests.rigs.processes import signal_a_thread
from tests.rigs.slurm import Slurm

RUN = ["flyte-distributed", "run"]


@pytest.fixture
def place(tmp_path):
    source = """
        import os
        from flytekitplugins.distributed import get_context
        ctx = get_context()
        os.write(1, f"I am {ctx.rank} of {ctx.world_size} in {os.environ['TORCHELASTIC_RUN_ID']}\\n".encode())
    """
    return write(tmp_path / "place.py", source)


def test_torchruns_variables_give_the_size_and_empty_ones_are_unset(place):
    empty = dict.fromkeys(["PET_MASTER_ADDR", "PET_NODE_RANK", "PET_RDZV_ENDPOINT", "PET_MASTER_PORT"], "")
    assert "I am 3 of 4" in run_here("run", place, env={"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", **empty})


def test_they_also_give_it_on_hosts(place, network):
    env = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_MASTER_ADDR": "box-0", "PET_MASTER_PORT": "23456"}
    pods = [network.add(f"box-{n}").start([*RUN, place], env={**env, "PET_NODE_RANK": str(n)}) for n in range(2)]
    assert [pod.wait() for pod in pods] == [0, 0]
    assert "I am 3 of 4" in pods[1].output


@pytest.mark.parametrize(
    ("nnodes", "machines"),
    [
        ("3", [1, 0, 0]),
        pytest.param("1:2", [1, 0], marks=pytest.mark.slow),
        pytest.param("3:4", [1, 0, 1, 2], marks=pytest.mark.soak),
    ],
)
def test_with_c10d_hosts_that_run_one_command_line_are_numbered(place, network, nnodes, machines, time_limits):
    time_limits(last_call=150)  # The job starts as soon as it has its most.
    hosts = [network.add(f"box-{number}") for number in range(max(machines) + 1)]
    options = [
        f"--nnodes={nnodes}",
        "--nproc-per-node=1",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=box-0",
        "--rdzv-id=a",
    ]
    pods = [hosts[number].start([*RUN, *options, "--max-restarts=1", place]) for number in machines]
    assert {pod.wait() for pod in pods} == {0}, [pod.output for pod in pods]
    output = "".join(pod.output for pod in pods)
    assert all(f"I am {rank} of {len(pods)} in a" in output for rank in range(len(pods)))


def test_an_endpoint_is_read_back_as_it_was_written():
    draw = random.Random(1)
    for _ in range(300):
        host, port = draw.choice(["a", "a-1.b", "10.0.0.1", "::1", "fe80::1%eth0"]), draw.randint(1, 65535)
        assert endpoint(host_port(host, port), "X") == (host, port)
    for bad in ("a:0", "a:65536", "a:b", "::1", ":1", "a b", "[a"):
        with pytest.raises(ClusterError, match="HOST:PORT"):
            endpoint(bad, "X")


def test_a_loopback_master_with_no_host_0_there_names_the_variable(place, network, time_limits):
    time_limits(loopback_join=0.5)
    options = ["--nnodes=2", "--node-rank=1", "--master-addr=localhost"]
    pod = network.add("box").start([*RUN, *options, place])
    assert pod.wait() == 1
    assert "That address means this machine" in pod.output and "Set MASTER_ADDR or --master-addr" in pod.output


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["mpirun", "srun"])
def test_under_another_launcher_each_copy_is_a_rank(place, network, launcher):
    if launcher == "srun":
        job = Slurm(network).start(["srun", "-N1", "-n2", *RUN, place])
    else:
        host = network.add("box")
        job = host.start([*mpirun((host, 2)), *RUN, place])
    assert job.wait() == 0, job.output
    assert job.output.count("I am 0 of 2") == job.output.count("I am 1 of 2") == 1


@pytest.mark.parametrize(
    ("option", "shown"), [("--log-ranks=0,3", [0, 3]), ("--local-ranks-filter=1", [1, 3]), ("--log-ranks=", [])]
)
def test_only_some_ranks_are_shown_and_all_have_a_file(place, tmp_path, option, shown):
    output = run_here("run", "--nnodes=2", "--nproc-per-node=2", option, "--log-dir", tmp_path / "logs", place)
    assert [rank for rank in range(4) if f"I am {rank}" in output] == shown
    assert (tmp_path / "logs" / "rank-2.log").read_text() == "I am 2 of 4 in none\n"


def test_an_option_without_effect_says_so(place):
    assert "--numa-binding has no effect here" in run_here("run", "--numa-binding=node", place)


def test_a_hang_is_ended(tmp_path):
    source = """
        import time
        from flytekitplugins.distributed import get_context
        get_context().report(1)
        time.sleep(3600)
    """
    output = run_here("run", "--hang-timeout=1", write(tmp_path / "hangs.py", source), code=None)
    assert "hang_timeout" in output and "hangs.py" in output


COUNTING = """
    import time
    from flytekitplugins.distributed import get_context
    ctx = get_context()
    first = last.step if (last := ctx.load_checkpoint()) else 0
    ctx.should_stop(sync=False)
    print("from", first, last and (last.path / str(ctx.rank)).read_text())
    while not first and not ctx.should_stop():
        time.sleep(0.02)
    with ctx.save_checkpoint(first + 1, background=True) as folder:
        (folder / str(ctx.rank)).write_text("kept")
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_script_that_has_its_context_saves_on_a_signal_and_the_next_run_resumes(background, tmp_path, number):
    arguments = ["--nproc-per-node=2", "--checkpoint-dir", tmp_path / "saved", write(tmp_path / "c.py", COUNTING)]
    job = background.start("env", "--default-signal", *RUN, *arguments)
    job.wait_for(r"(?s)from 0.*from 0")
    job.signal(number)
    assert job.wait() == 128 + number
    assert run_here("run", *arguments).count("from 1 kept") == run_here("run", *arguments).count("from 2 kept") == 2


@pytest.mark.parametrize("is_background", [False, True])
def test_a_hard_exit_is_a_success_unless_a_save_may_still_be_uploading(tmp_path, is_background):
    source = f"""
        import os
        from flytekitplugins.distributed import get_context
        with get_context().save_checkpoint(1, background={is_background}) as folder:
            (folder / "model").touch()
        os._exit(0)
    """
    run_here("run", "--checkpoint-dir", tmp_path / "saved", write(tmp_path / "s.py", source), code=int(is_background))


def test_a_warning_signal_reaches_only_those_of_a_programs_processes_that_handle_it(background, tmp_path):
    program = "trap 'touch heard' USR1; echo ready; until test -e heard; do sleep 0.1 || exit 9; done"
    command = [*RUN, "--no-python", "sh", "-c", f'sh -c "{program}" && echo ended']
    job = background.start("env", "-C", tmp_path, *command, env=without_torch(tmp_path))
    job.wait_for("ready")
    job.signal(signal.SIGUSR1)
    assert job.wait() == 0 and "ended" in job.output


def test_a_program_gets_a_signal_that_another_thread_of_its_rank_has_taken(background, tmp_path):
    program = 'trap "exit 0" USR1; echo rank=$PPID.; while sleep 0.1; do :; done'
    job = background.start(*RUN, "--no-python", "sh", "-c", program, env=without_torch(tmp_path))
    signal_a_thread(int(job.wait_for(r"rank=(\d+)\.")[1]), signal.SIGUSR1)
    assert job.wait() == 0


def test_is_host_says_which_of_the_copies_is_host_0(place, network):
    host, options = network.add("box"), ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=box"]
    other = host.start([*RUN, *options, "--rdzv-conf=is_host=false", place])
    other.wait_for("Waiting for box")
    first = host.start([*RUN, *options, "--rdzv-conf=timeout=60,is_host=1", place])
    assert (first.wait(), other.wait()) == (0, 0) and "I am 0 of 2" in first.output


def test_checkpoints_without_a_place_are_refused(tmp_path):
    assert "Add --checkpoint-dir" in run_here("run", write(tmp_path / "c.py", COUNTING), code=1)


@pytest.mark.parametrize(
    ("first_line", "is_cut_off"),
    [
        ("", False),
        ("len(sys.argv) > 1 or os.execv(sys.executable, [sys.executable, '-u', __file__, 'again'])", False),
        ("from flytekitplugins.distributed import get_context; get_context()", True),
    ],
)
def test_sigterm_ends_a_script_at_once_unless_it_has_its_context(background, tmp_path, first_line, is_cut_off):
    script = write(tmp_path / "s.py", f"import os, sys, time\n{first_line}\nprint('ready')\ntime.sleep(3600)")
    job = background.start(*RUN, f"--grace-period={1 if is_cut_off else 3600}", script)
    job.wait_for("ready")
    job.signal()
    assert job.wait() == 143
    assert ("The grace_period (1 s) ended" in job.output) == is_cut_off


def test_a_second_ctrl_c_does_not_wait(background, tmp_path):
    source = "import signal, time\nsignal.signal(2, lambda *_: print('heard'))\nprint('ready')\ntime.sleep(3600)"
    job = background.start("env", "--default-signal", *RUN, "--grace-period=3600", write(tmp_path / "s.py", source))
    for line in ("ready", "heard"):
        job.wait_for(line)
        job.signal(signal.SIGINT)
    assert job.wait() == 130
    background.await_no_process()
