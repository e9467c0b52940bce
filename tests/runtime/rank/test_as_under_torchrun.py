"""What a task's ranks do as torchrun's would. tests/conformance compares scripts under the two."""

import os
import signal
import sys
from unittest import mock

import pytest

from tests.rigs.commands import python, write
from tests.runtime.rank.tasks import plain, with_torch


def test_a_module_that_reads_its_place_when_it_is_imported_gets_that_of_each_call():
    assert plain.places_at_import() == ["0/2", "1/2"]
    assert plain.places_at_import.with_config(nnodes=3, nproc_per_node=1)() == ["0/3", "1/3", "2/3"]


@pytest.mark.slow
def test_ranks_have_what_the_caller_has_at_each_call(tmp_path):
    source = """
        import os, resource
        from flytekit import task
        from flytekitplugins.distributed import Distributed

        def state():
            mask = os.umask(0)
            os.umask(mask)
            return str([mask, os.sched_getaffinity(0), resource.getrlimit(resource.RLIMIT_NOFILE), os.nice(0)])

        @task(task_config=Distributed(nproc_per_node=1))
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


def test_rank_0_may_serve_a_store_of_its_own_on_the_master_port():
    assert with_torch.own_store() == ["hello", "hello"]


def test_reporting_what_is_no_number_warns_once_for_all_ranks(capfd):
    assert plain.reporting_logs() == 1
    log = capfd.readouterr().err
    assert (log.count("leaves out grad_norm: NoneType"), log.count("leaves out phase: str")) == (1, 1)


@pytest.mark.slow
def test_lightnings_refusal_of_a_smaller_local_run_points_at_the_shrinking(tmp_path):
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    # Lightning is asked here, since each rank would take seconds to import it.
    with mock.patch.dict(os.environ, WORLD_SIZE="4"), pytest.raises(ValueError) as refusal:
        TorchElasticEnvironment().validate_settings(num_devices=8, num_nodes=2)
    with pytest.raises(ValueError, match=r"(?s)does not match the world size.*set FLYTE_DISTRIBUTED_LOCAL=2x8"):
        plain.refuses(words=str(refusal.value), folder=str(tmp_path))
    assert os.listdir(tmp_path) == ["round-0"]


WARNED = """
    import os, signal, time
    from flytekit import task
    from flytekitplugins.distributed import Distributed, get_context

    def on_warnings(act):
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: act(signal.Signals(number).name))

    @task(task_config=Distributed(nproc_per_node=2))
    def waits() -> str:
        if get_context().rank == 1:
            on_warnings(lambda name: open(f"{__file__}.{name}", "w").close())
        print("ready")
        while not all(os.path.exists(f"{__file__}.SIGUSR{each}") for each in "12"):
            time.sleep(0.02)
        return "went on"

    if __name__ == "__main__":
        on_warnings(lambda name: os.write(1, f"the caller heard {name}\\n".encode()))
        print(waits())
"""


@pytest.mark.slow
def test_a_schedulers_warnings_reach_the_handlers_and_end_nothing(background, tmp_path):
    job = background.start(sys.executable, write(tmp_path / "warned.py", WARNED))
    job.wait_for(r"(?s)ready.*ready")
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        for process in background.processes():  # Slurm may signal these too.
            if "fork_server" in " ".join(process.cmdline()) and process.children():
                process.send_signal(number)
        job.signal(number)
        job.wait_for(f"the caller heard {number.name}")
    assert job.wait() == 0
    assert "went on" in job.output


@pytest.mark.slow
def test_a_function_may_set_a_variable_before_it_imports_torch(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert plain.sets_threads_and_imports_torch() == 2


def test_a_script_that_sets_one_after_its_task_has_imported_torch_is_told_so(tmp_path, monkeypatch, capfd):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    script = write(tmp_path / "script.py", "import os; os.environ['OMP_NUM_THREADS'] = '2'; import torch")
    with_torch.runs(script=str(script))
    assert capfd.readouterr().err.count("The script set OMP_NUM_THREADS=2 too late") == 1
