"""What a task's ranks do as torchrun's would. tests/conformance compares scripts under the two."""

import os
import signal
import sys
from datetime import timedelta

import pytest
import torch
from flytekit import task

from flytekitplugins.distributed import Distributed, get_context
from tests.rigs.commands import python, write

PLACE_AT_IMPORT = f"{os.environ.get('RANK')}/{os.environ.get('WORLD_SIZE')}"


@task(task_config=Distributed(nproc_per_node=2, output_rank="all"))
def places_at_import() -> list[str]:
    return [PLACE_AT_IMPORT]


def test_a_module_that_reads_its_place_when_it_is_imported_gets_that_of_each_call():
    assert places_at_import() == ["0/2", "1/2"]
    assert places_at_import.with_config(nnodes=3, nproc_per_node=1)() == ["0/3", "1/3", "2/3"]


def test_ranks_have_what_the_caller_has_at_each_call(tmp_path):
    source = """
        import os, resource
        from flytekit import task
        from flytekitplugins.distributed import Distributed

        def state():
            mask = os.umask(0)
            os.umask(mask)
            return str([mask, os.sched_getaffinity(0), resource.getrlimit(resource.RLIMIT_NOFILE), os.nice(0)])

        @task(task_config=Distributed(nproc_per_node=2))
        def in_rank() -> str:
            return state()

        if __name__ == "__main__":
            for change in (
                lambda: None,
                lambda: os.umask(0o077),
                lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
                lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (500, 600)),
                lambda: os.nice(1),
            ):
                change()
                print("same:", in_rank() == state())
    """
    assert python(tmp_path / "changing.py", source).count("same: True") == 5


@task(task_config=Distributed(nproc_per_node=2, output_rank="all"))
def own_store() -> list[str]:
    ctx, port = get_context(), int(os.environ["MASTER_PORT"])
    store = torch.distributed.TCPStore(ctx.master_addr, port, 2, ctx.is_main, timedelta(seconds=60))
    store.set(f"from {ctx.rank}", "hello")
    ctx.init_process_group(store=store)
    return [store.get(f"from {1 - ctx.rank}").decode()]


def test_rank_0_may_serve_a_store_of_its_own_on_the_master_port():
    assert own_store() == ["hello", "hello"]


@task(task_config=Distributed(nproc_per_node=2))
def reporting_logs() -> int:
    for step in range(3):
        get_context().report(step, loss=0.5, grad_norm=None, phase="warm-up")
    return 1


def test_reporting_what_is_no_number_warns_once_for_all_ranks(capfd):
    assert reporting_logs() == 1
    log = capfd.readouterr().err
    assert (log.count("leaves out grad_norm: NoneType"), log.count("leaves out phase: str")) == (1, 1)


@task(task_config=Distributed(nnodes=2, nproc_per_node=8, max_restarts=3))
def with_constants(folder: str) -> None:
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    open(os.path.join(folder, f"round-{get_context().restart_count}"), "w").close()
    TorchElasticEnvironment().validate_settings(num_devices=8, num_nodes=2)


@pytest.mark.slow
def test_lightnings_refusal_of_a_smaller_local_run_points_at_the_shrinking(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)does not match the world size.*set FLYTE_DISTRIBUTED_LOCAL=2x8"):
        with_constants(folder=str(tmp_path))
    assert os.listdir(tmp_path) == ["round-0"]


WARNED = """
    import os, signal, time
    from flytekit import task
    from flytekitplugins.distributed import Distributed, get_context

    @task(task_config=Distributed(nproc_per_node=2))
    def waits(flag: str) -> str:
        if get_context().rank == 1:
            signal.signal(int(os.environ["NUMBER"]), lambda *_: open(flag, "w").close())
        print("ready")
        while not os.path.exists(flag):
            time.sleep(0.02)
        return "went on"

    if __name__ == "__main__":
        signal.signal(int(os.environ["NUMBER"]), lambda *_: print("the caller heard", flush=True))
        print(waits(flag=__file__ + ".flag"))
"""


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_schedulers_warning_reaches_the_handlers_and_ends_nothing(background, tmp_path, number):
    job = background.start(sys.executable, write(tmp_path / "warned.py", WARNED), env={"NUMBER": str(int(number))})
    job.wait_for(r"(?s)ready.*ready")
    for process in background.processes():  # Slurm may signal these too.
        if "fork_server" in " ".join(process.cmdline()) and process.children():
            process.send_signal(number)
    job.signal(number)
    assert job.wait() == 0
    assert "the caller heard" in job.output and "went on" in job.output


LATE = """
    import os
    {top}
    from flytekit import task
    from flytekitplugins.distributed import Distributed, run_script

    @task(task_config=Distributed(nproc_per_node=2))
    def threads() -> None:
        {body}

    if __name__ == "__main__":
        threads()
"""
SETTING = "os.environ['OMP_NUM_THREADS'] = '2'; import torch; print('threads:', torch.get_num_threads())"


@pytest.mark.slow
def test_a_function_may_set_a_variable_before_it_imports_torch(tmp_path):
    assert "[rank 1] threads: 2" in python(tmp_path / "late.py", LATE.format(top="", body=SETTING))


@pytest.mark.slow
def test_a_script_that_sets_one_after_its_task_has_imported_torch_is_told_so(tmp_path):
    script = write(tmp_path / "script.py", f"import os; {SETTING}")
    output = python(tmp_path / "late.py", LATE.format(top="import torch", body=f"run_script({str(script)!r})"))
    assert output.count("The script set OMP_NUM_THREADS=2 too late") == 1
