"""torchrun's options, variables and signals mean the same to `flyte-distributed run`."""

import pytest

from flytekitplugins.distributed.cli.run import run as command
from tests.conformance.cases import COMMAND_LINES, SIGNALS, after_signal, ending
from tests.rigs.commands import run, run_here


def test_every_spelling_of_every_option_of_torchruns_is_taken():
    from torch.distributed.run import get_args_parser

    theirs = {name for action in get_args_parser()._actions for name in action.option_strings} - {"-h", "--help"}
    ours = {name for option in command.params for name in option.opts}
    assert {name.replace("_", "-") for name in theirs} <= ours


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMAND_LINES)
def test_a_command_line_means_the_same(name, folder, under_torchrun):
    case, expected = COMMAND_LINES[name], under_torchrun["command lines"][name]
    assert len(expected["lines"]) == 2
    arguments = ["run", "--nproc-per-node=2", *case.arguments]
    if "PYTHONPATH" in case.env:  # Only a new interpreter reads it.
        output = run("flyte-distributed", *arguments, env=case.env)
    else:
        output = run_here(*arguments, env=case.env, only_stdout=True)
    assert ending(output, folder) == expected


@pytest.mark.slow
@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_the_ranks_get_the_launchers_signal_and_the_time_to_save(number, background, folder, under_torchrun):
    code, saved = after_signal(background, ["flyte-distributed", "run", "--nproc-per-node=2"], number, folder)
    assert saved == under_torchrun["signals"][number.name] and saved["0"] == number.name
    assert code == 128 + number
