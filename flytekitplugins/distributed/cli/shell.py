"""``flyte-distributed shell``: opens a shell on a host of a SageMaker job."""

import os
import shlex
import shutil

import rich_click as click

from ..errors import DistributedError


@click.command()
@click.argument("job")
@click.option("--region", help="The job's AWS region. By default that of the AWS configuration.")
@click.option("--host", type=click.IntRange(min=1), default=1, show_default=True, help="N opens the shell on algo-N.")
@click.option(
    "--timeout", type=click.FloatRange(min=0), default=600, show_default=True, help="Seconds to wait for the hosts."
)
@click.option("--list", "list_ids", is_flag=True, help="Print the hosts' target ids and open no shell.")
@click.option("--release", is_flag=True, help="End the job's wait, so that training starts.")
@click.option("--stop", is_flag=True, help="Stop the job.")
def shell(job: str, region: str | None, host: int, timeout: float, list_ids: bool, release: bool, stop: bool) -> None:
    """Open a shell on a host of the SageMaker job JOB, whose task has SageMaker(shell=True)."""
    if list_ids + release + stop > 1:
        raise click.UsageError("Give only one of --list, --release and --stop.")
    from ..targets.sagemaker.s3 import AWS_ERRORS
    from ..targets.sagemaker.submitting import remote_shell as shells

    try:
        from ..targets.sagemaker.submitting import jobs

        region = jobs.resolve_region(region)
        if release:
            shells.release(job, region)
            click.echo(f"Released {job}.")
        elif stop:
            if not (jobs.stop(job, region) or jobs.describe(job, region)):
                raise DistributedError(f"There is no SageMaker job {job} in {region}. Check the name and the region.")
            click.echo(f"{job} is stopping or has ended.")
        else:
            click.echo(f"Waiting up to {timeout:g} s for the hosts of {job}.", err=True)
            targets = shells.shell_targets(job, region=region, timeout=timeout)
            if list_ids:
                click.echo("\n".join(targets))
            else:
                _open(targets, host, region)
    except (*AWS_ERRORS, DistributedError, ValueError) as error:
        raise click.ClickException(str(error)) from error


def _open(targets: list[str], host: int, region: str) -> None:
    if host > len(targets):
        raise DistributedError(
            f"--host is {host}, but the job offers a shell on {len(targets)} host(s). Choose a lower number, or raise "
            "shell_hosts in SageMaker(...)."
        )
    command = ["aws", "ssm", "start-session", "--region", region, "--target", targets[host - 1]]
    if not shutil.which("aws"):
        raise DistributedError(
            f"A session needs the AWS CLI and its Session Manager plugin. Install them and run: {shlex.join(command)}"
        )
    # The AWS CLI replaces this process, so that its session gets the terminal and Ctrl-C.
    os.execvp(command[0], command)
