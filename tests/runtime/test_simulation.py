"""Seeded jobs of up to 64 hosts, with resets, delays, faults and stop signals. `make soak` runs 10,000."""

import os
from collections import Counter

import pytest

from flytekitplugins.distributed.diagnosis.faults import Kind
from tests.runtime.simulation import RANK_INCIDENTS, Job

JOBS = int(os.environ.get("SIMULATED_JOBS", 160))
SEED = int(os.environ.get("SOAK_SEED", 0))
PARTS = 2


def check(job):
    """Returns a name for the way in which the job has ended."""
    living = [host for host in job.hosts if host.is_up]
    last = job.incidents[-1] if job.incidents else None
    mended = [each for each in job.incidents[: job.max_restarts] if each.what in RANK_INCIDENTS]
    assert job.blamed[: len(mended)] == [each.rank for each in mended]
    assert all(len(host.endings) == 1 for host in living)
    if last and last.what == "host is killed":
        assert all(host.ended_at - last.happened_at <= 15 for host in living if host.session.connection)
    if not job.hosts[0].is_up:
        assert all(isinstance(host.endings[0], str) for host in living)
        return "host 0 is lost"

    verdict = job.hosts[0].endings[0].verdict
    assert all(host.endings[0].verdict == verdict for host in living)
    assert len(job.blamed) == len(mended) + (verdict is not None)
    if verdict is None:
        ranks = [rank for _, rank in job.ranks[len(mended)].values()]
        assert len(ranks) == job.world_size and all(rank.has_returned and rank.step == job.steps for rank in ranks)
        assert job.hosts[0].endings[0].results == {number: number + 1 for number in range(job.world_size)}
        assert mended == job.incidents or last.what == "host is signalled"
        return "success"

    cause = verdict.cause
    if last.what in RANK_INCIDENTS:
        assert last not in mended or len(job.incidents) > job.max_restarts
        assert (cause.kind, cause.rank) == (RANK_INCIDENTS[last.what], last.rank)
    elif last.what == "host never comes":
        assert cause.summary.startswith(f"h{last.host} did not join")
    else:
        kind = Kind.STOPPED if last.what == "host is signalled" else Kind.CLUSTER
        assert (cause.kind, cause.host) == (kind, f"h{last.host}")
    return last.what


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("part", range(PARTS))
def test_each_job_ends_with_one_verdict_and_the_true_cause(part):
    endings, resets = Counter(), 0
    for number in range(part, JOBS, PARTS):
        job = Job(f"{SEED}-{number}")
        try:
            endings[check(job.run())] += 1
        except Exception as error:
            raise AssertionError(f"Job {SEED}-{number}: {len(job.hosts)} hosts, {job.incidents}") from error
        resets += job.resets
    print(dict(endings), f"{resets} resets")
    assert len(endings) == 9 and resets > JOBS
