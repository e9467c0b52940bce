"""The verdicts of local jobs, which say more than the exception that their caller gets."""

import pytest

from flytekitplugins.distributed.job import JobResult


@pytest.fixture
def verdicts(monkeypatch):
    """Those of the local runs that the test makes."""
    seen, close = [], JobResult.close

    def spy(result):
        seen.append(result.verdict)
        close(result)

    monkeypatch.setattr(JobResult, "close", spy)
    return seen
