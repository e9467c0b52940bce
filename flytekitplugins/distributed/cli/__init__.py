"""The ``flyte-distributed`` command."""

import rich_click as click

from .checkpoint_list import checkpoints
from .doctor import doctor
from .info import info
from .render import render
from .run import run
from .shell import shell


@click.group()
@click.version_option(package_name="flytekitplugins-distributed")
def main() -> None:
    """Inspect, check and run distributed jobs."""


main.add_command(info)
main.add_command(doctor)
main.add_command(run)
main.add_command(checkpoints)
main.add_command(render)
main.add_command(shell)
