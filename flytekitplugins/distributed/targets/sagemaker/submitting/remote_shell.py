"""Finds the shell targets on a SageMaker job's hosts, for remote debugging. AWS's modules load on first use."""

import time
from typing import TYPE_CHECKING

from ....config import Duration, SageMaker, seconds
from ....config.values import check_duration
from ....errors import DistributedError
from ..payload import ENTRY_POINT, release_uri
from .template import SHELL_HOSTS_VARIABLE

if TYPE_CHECKING:
    from .job_status import JobDescription

_POLL_SECONDS = 5


def shell_targets(job_name: str, *, region: str | None = None, timeout: Duration = 600) -> list[str]:
    """Waits until a SageMaker job's hosts are up, and returns their ids for ``aws ssm start-session --target``.

    Args:
        job_name: The training job of a task with ``SageMaker(shell=True)``. The task's links and log show its name.
        region: The job's AWS region. By default that of the AWS configuration.
        timeout: How long to wait for the hosts, in seconds or as a ``timedelta``.

    Returns:
        The ids of the first ``shell_hosts`` hosts, or of all hosts if the job has fewer.

    Raises:
        DistributedError: The job is unknown, has no shell or has ended, or the timeout has passed.

    Example::

        >>> shell_targets("my-job", region="us-west-2")
        ['sagemaker-training-job:my-job_algo-1']
    """
    from ..s3 import AWS_ERRORS
    from . import jobs

    check_duration("timeout", timeout, allow_zero=True)
    region = jobs.resolve_region(region)
    deadline = time.monotonic() + seconds(timeout)
    while True:
        try:
            job = _shell_job(job_name, region)
        except AWS_ERRORS as error:
            if not jobs.is_transient(error):
                raise DistributedError(f"SageMaker job {job_name} cannot be looked up. {error}") from error
            state = f"unknown: {error}"
        else:
            if job.secondary_status == "Training":
                count = min(int(job.environment.get(SHELL_HOSTS_VARIABLE, SageMaker.shell_hosts)), job.instance_count)
                return [f"sagemaker-training-job:{job_name}_algo-{number}" for number in range(1, count + 1)]
            state = job.state
        if (left := deadline - time.monotonic()) <= 0:
            raise DistributedError(
                f"The hosts of SageMaker job {job_name} were not up within {seconds(timeout):g} s; its status is "
                f"{state}. Try again, or raise the timeout.",
                retryable=True,
            )
        time.sleep(min(left, _POLL_SECONDS))


def release(job_name: str, region: str) -> None:
    """Ends the job's wait for a remote shell, so that training starts. Works before the wait has begun, too."""
    from ..s3 import LONG_TIMEOUTS, S3Objects

    job = _shell_job(job_name, region)
    if list(job.entry_point) != [ENTRY_POINT]:
        raise DistributedError(f"SageMaker job {job_name} is no Distributed task, so it has no wait to release.")
    S3Objects(LONG_TIMEOUTS).write(release_uri(job.arguments), b"")


def _shell_job(name: str, region: str) -> "JobDescription":
    from . import jobs

    if (job := jobs.describe(name, region)) is None:
        raise DistributedError(f"There is no SageMaker job {name} in {region}. Check the name and the region.")
    if not job.remote_debug:
        raise DistributedError(f"SageMaker job {name} has no shell. Run the task with SageMaker(shell=True).")
    if job.status != "InProgress" or job.secondary_status == "Uploading":
        raise DistributedError(f"SageMaker job {name} is {job.secondary_status}, and its hosts take no more shells.")
    return job
