import gzip
import json
import os
import signal
import time

import pytest

from flytekitplugins.distributed.storage.backend import FsspecBackend
from tests.rigs.commands import run_here, write

SCRIPT = """
    import errno, os, socket, sys, time

    if os.environ["RANK"] == "0":
        try:
            socket.socket().bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        except OSError as error:
            print("before the import", errno.errorcode[error.errno])
    import torch

    torch.distributed.init_process_group("gloo")
    if "fail" in sys.argv and os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(7)
    torch.distributed.all_reduce(total := torch.ones(1))
    print("total", int(total), sys.argv[1:])
    if "wait" in sys.argv:
        time.sleep(3600)
"""


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "train.py", SCRIPT)


def test_it_takes_torchruns_flags_restarts_and_holds_the_port_while_torch_loads(script, short_exits):
    flags = ["--nnodes", 2, "--nproc_per_node", 1, "--max-restarts", 1]
    output = run_here("run", *flags, "-m", "train", "fail", "--nnodes", "a b", cwd=script.parent)
    assert "rank 1 on localhost-1 exited with code 7" in output
    assert "[rank 1] total 2 ['fail', '--nnodes', 'a b']" in output
    assert "[rank 0] before the import EADDRINUSE" in output


@pytest.mark.parametrize("ending", ["", "sys.exit(0)"])
def test_a_script_ends_as_it_would_under_python(ending, tmp_path):
    source = f"""
        import atexit, gzip, sys, threading
        plain, packed, late = open("plain", "w"), gzip.open("packed", "wt"), open("late", "w")
        def write():
            plain.write("kept")
            packed.write("kept")
        write()
        threading.Timer(0.5, late.write, ["thread "]).start()
        atexit.register(late.write, "handler")
        {ending}
    """
    run_here("run", write(tmp_path / "leaves.py", source), cwd=tmp_path)
    assert (tmp_path / "plain").read_bytes() == gzip.decompress((tmp_path / "packed").read_bytes()) == b"kept"
    assert (tmp_path / "late").read_text() == "thread handler"


def test_a_scripts_children_are_waited_for_however_long_they_take(tmp_path, time_limits):
    source = """
        import multiprocessing, pathlib, time
        def finish():
            time.sleep(1)
            pathlib.Path("finished").touch()
        multiprocessing.get_context("fork").Process(target=finish).start()
    """
    time_limits(exit_handlers=0)
    run_here("run", write(tmp_path / "forks.py", source), cwd=tmp_path)
    assert (tmp_path / "finished").exists()


@pytest.mark.slow
def test_under_torchrun_each_copy_is_a_rank_and_a_scripts_exit_handler_still_has_its_group(network, tmp_path):
    source = """
        import atexit, os, torch
        from flytekitplugins.distributed import get_context
        torch.distributed.init_process_group("gloo")
        farewell = f"left as rank {get_context().rank} of {get_context().world_size}\\n".encode()
        atexit.register(lambda: (torch.distributed.barrier(), os.write(1, farewell)))
    """
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29500", "--no-python"]
    output = network.run([*torchrun, "flyte-distributed", "run", write(tmp_path / "leaves.py", source)])
    assert output.count("left as rank 0 of 2") == output.count("left as rank 1 of 2") == 1


@pytest.mark.slow
def test_hosts_that_are_started_by_hand_join_and_stop_together(script, network):
    pods = [
        network.add(f"box-{index}").start(
            ["flyte-distributed", "run", "--nnodes=2", f"--node-rank={index}", "--master-addr=box-0", script, "wait"]
        )
        for index in range(2)
    ]
    for pod in pods:
        pod.wait_for("total 2")
    pods[1].signal(signal.SIGTERM)
    assert [pod.wait() for pod in pods] == [143, 143]
    assert "rank 1 on box-1 (host 1) was stopped by SIGTERM" in pods[0].output


def test_in_a_sagemaker_job_it_reads_the_variables_and_writes_the_failure_file(tmp_path):
    source = """
        import os, sys
        print("one of", os.environ["WORLD_SIZE"], sys.argv[1:])
        sys.exit(7 if "fail" in sys.argv and os.environ["RANK"] == "1" else 0)
    """
    write(tmp_path / "train.py", source)
    env = {
        "SAGEMAKER_BASE_DIR": str(tmp_path),
        "SM_CURRENT_HOST": "algo-1",
        "SM_HOSTS": '["algo-1"]',
        "SM_SOURCE_DIR": str(tmp_path),
        "SM_ENTRY_SCRIPT": "train.py",
        "SM_DISTRIBUTED_CONFIG": '{"process_count_per_node": 3}',
    }
    output = run_here("run", env={**env, "SM_HPS": json.dumps({"name": '"a b"', "rate": 0.1})})
    assert "[rank 2] one of 3 ['--name', 'a b', '--rate', '0.1']" in output
    assert not (tmp_path / "output").exists()

    run_here("run", env={**env, "SM_HPS": '{"mode": "fail"}'}, code=7)
    assert (tmp_path / "output" / "failure").read_text().startswith("rank 1 on algo-1 exited with code 7")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "There is no script to run"),
        (["absent.py"], "There is no script at"),
        (["--nproc-per-node", "0", __file__], "nproc_per_node must be"),
        (["--nnodes", "2", "--node-rank", "2", "--master-addr", "a", __file__], "--node-rank from 0 to N-1"),
        (["--nnodes=2", "--rdzv-endpoint=a:b", __file__], "--rdzv-endpoint holds 'a:b'"),
        (["--log-ranks=all", __file__], "--log-ranks takes numbers"),
        (["--no-python", "absent"], "--no-python takes a program"),
        (["--virtual-local-rank", __file__], "--virtual-local-rank is not supported"),
    ],
)
def test_bad_input_is_one_clear_line(arguments, message):
    (line,) = run_here("run", *arguments, code=1).splitlines()
    assert message in line


@pytest.mark.parametrize("other_rank", ["pass", "os._exit(0)"])
def test_the_hang_clock_stops_while_the_last_upload_of_a_script_runs(other_rank, tmp_path, monkeypatch):
    source = f"""
        import os
        from flytekitplugins.distributed import get_context
        get_context().report(1)
        with get_context().save_checkpoint(1, background=True) as folder:
            (folder / "state").touch()
        if get_context().rank == 1:
            {other_rank}
    """
    write_parts = FsspecBackend.write_parts

    def write_slowly(self, uri, *arguments):
        time.sleep(3 if uri.endswith("state") else 0)
        write_parts(self, uri, *arguments)

    monkeypatch.setattr(FsspecBackend, "write_parts", write_slowly)
    options = ["--nproc-per-node", 2, "--hang-timeout", 1, "--checkpoint-dir", tmp_path / "saved"]
    run_here("run", *options, write(tmp_path / "saves.py", source))
    assert len(list(tmp_path.glob("saved/*/manifest.json"))) == 1


def test_a_signal_reaches_a_handler_that_python_has_not_set(background, tmp_path):
    source = """
        import faulthandler, signal, time
        faulthandler.register(signal.SIGUSR2)
        print("registered")
        time.sleep(600)
    """
    job = background.start("flyte-distributed", "run", write(tmp_path / "dumps.py", source))
    job.wait_for("registered")
    os.kill(job.pid, signal.SIGUSR2)
    job.wait_for(r'dumps.py", line \d+ in <module>')
