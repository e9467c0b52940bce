"""Each file in scripts/ ends on two ranks of `flyte-distributed run` and of run_script() as it did under torchrun.

docs/torchrun.md gives the reason for each exception below.
"""

from contextlib import nullcontext

import pytest
from flytekit import task

from flytekitplugins.distributed import Distributed, RankError, run_script
from tests.conformance.cases import ARGUMENTS, EXIT_CODES, SCRIPT_CASES, SCRIPTS, ending
from tests.rigs.commands import run_here

pytestmark = pytest.mark.slow

#: Under run_script() the process belongs to the task, which goes on after the script.
NOT_IN_A_TASK = {"program_name", "hard_exit", "exec_itself", "exception_hook", "unbuffered_output", "crash"}


@task(task_config=Distributed(nproc_per_node=2))
def once(script: str) -> None:
    run_script(script, *ARGUMENTS)


@task(task_config=Distributed(nproc_per_node=2, max_restarts=1))
def with_a_restart(script: str) -> None:
    run_script(script, *ARGUMENTS)


@pytest.mark.parametrize("name", SCRIPTS)
def test_under_the_command(name, folder, under_torchrun):
    case = SCRIPT_CASES[name]
    output = run_here("run", "--nproc-per-node=2", *case.arguments, code=case.code, only_stdout=True)
    assert ending(output, folder) == under_torchrun["scripts"][name]


@pytest.mark.parametrize("name", sorted(SCRIPTS.keys() - NOT_IN_A_TASK))
def test_in_a_task(name, folder, under_torchrun, capfd):
    with pytest.raises((RankError, ValueError), match="rank 1 on localhost") if name in EXIT_CODES else nullcontext():
        (with_a_restart if name == "restart" else once)(script=str(SCRIPTS[name]))
    assert ending(capfd.readouterr().out, folder) == under_torchrun["scripts"][name]
