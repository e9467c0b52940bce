"""``flyte-distributed doctor``: runs a small job through the same launcher as a task, and reports what failed."""

import os
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import rich_click as click

from .. import clusters, job
from ..config import Distributed
from ..diagnosis.faults import Kind
from ..errors import DistributedError
from ..placement import Placement
from ..runtime.plan import make_plan
from ..runtime.spec import JobSpec
from . import checks
from .checks import Finding

#: The time that the doctor allows for starting and ending ranks, on top of its checks' own timeouts.
_SLACK_SECONDS = 60


class _Report:
    """Prints the doctor's findings as they arrive, and tracks the command's exit code."""

    def __init__(self) -> None:
        self.host = socket.gethostname()
        self.exit_code = 0

    def add(self, findings: Iterable[Finding]) -> int:
        for finding in findings:
            # Each line names its host, since a launcher interleaves the output of all hosts.
            click.echo(f"{self.host}: {finding.status:<4} {finding.check:<10} {finding.text}")
            self.exit_code |= finding.status == "FAIL"
        return self.exit_code


@click.command()
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=60,
    show_default=True,
    help="Seconds to wait for the other hosts, and again for each check that needs them.",
)
def doctor(timeout: int) -> None:
    """Check names, ports, the interface and an all-reduce, and say what to fix.

    Start it as you would start a task: on every host, or under mpirun, srun or torchrun. It exits with 1 if a check
    fails.
    """
    report = _Report()
    # A watchdog limits the whole command, since MPI's initialisation and DNS look-ups take no timeout.
    watchdog = threading.Timer(limit := 3 * timeout + _SLACK_SECONDS, _give_up, [report, limit])
    watchdog.daemon = True
    watchdog.start()
    try:
        placement = clusters.complete(clusters.detect())
    except DistributedError as error:
        report.add([Finding("FAIL", "detection", str(error))])
    else:
        _examine(placement, timeout, report)
    watchdog.cancel()
    sys.exit(report.exit_code)


def _give_up(report: _Report, limit: int) -> None:
    text = f"No result after {limit} s. Check that DNS answers and that the launcher's own connections are let through."
    os._exit(report.add([Finding("FAIL", "time", text)]))


def _examine(placement: Placement, timeout: int, report: _Report) -> None:
    report.host = placement.current_host + (f" rank {placement.rank}" if placement.role == "rank" else "")
    report.add([Finding("ok", "detection", f"{placement.platform}, with the role {placement.role}")])
    report.add(Finding("warn", "detection", warning) for warning in placement.warnings)
    report.add(checks.interfaces(placement, os.environ, [name for _, name in socket.if_nameindex()]))

    def conclude(findings: Iterable[Finding]) -> int:
        # Host names are checked last, since on Kubernetes and SageMaker they resolve only once the hosts are up.
        report.add(findings)
        return report.add(checks.names(placement))

    def end(result: job.JobResult) -> None:
        code = conclude(_findings(result, placement))
        if result.is_stuck:
            sys.exit(code)
        result.close()

    if placement.role == "host" and placement.nnodes is None:
        conclude([Finding("skip", "join", "membership is elastic, so the hosts to expect are not known")])
        return
    try:
        with tempfile.TemporaryDirectory(prefix="distributed-") as folder:
            job.run(_job(placement, timeout, Path(folder)), end)
    except DistributedError as error:
        conclude([Finding("FAIL", "join", str(error))])


def _job(placement: Placement, timeout: int, folder: Path) -> JobSpec:
    has_torch = find_spec("torch") is not None
    # Outside a cluster, the doctor simulates two hosts to check that a local run works.
    nnodes = 2 if placement.role == "local" else placement.nnodes or 1
    config = Distributed(nnodes=nnodes, join_timeout=timeout, hang_timeout=timeout + 10)
    planned = make_plan(config, replace(placement, warnings=()), os.environ, simulate=True)
    return JobSpec(
        plan=planned,
        work=checks.Examination(has_torch, timeout),
        name="doctor",
        folder=folder,
        preload=("torch",) if has_torch else (),
        share_results=True,
    )


def _findings(result: job.JobResult, placement: Placement) -> list[Finding]:
    if result.verdict is None:
        return [Finding("ok", "join", "all hosts have met"), *(Finding(**found) for found in result.results[0])]
    cause = result.verdict.cause
    if cause.kind <= Kind.CLUSTER:
        what = cause.missing or cause.headline
        advice = (
            f"Start doctor on every host within --timeout, and let them reach host 0's port {placement.master_port}."
        )
        return [Finding("FAIL", "join", f"{what}. {advice}")]
    advice = "Check the interface on that host. With GPUs, NCCL_DEBUG=INFO tells more."
    return [Finding("FAIL", "all-reduce", f"{cause.headline.splitlines()[0].rstrip('.')}. {advice}")]
