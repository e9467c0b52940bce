"""A case of ``tests/checkpoints/test_exactness.py`` that is here to share the trainers' slow imports."""

import pytest

from flytekitplugins.distributed import get_context
from tests.checkpoints.state_cases import metrics, on_ranks, resumes_exactly


def metrics_resume_exactly() -> list[bool]:
    get_context().init_process_group()
    return [resumes_exactly(metrics, saved_at=3)]


@pytest.mark.slow
def test_each_ranks_metrics_come_back_with_their_totals():
    assert on_ranks(2, metrics_resume_exactly) == [True, True]
