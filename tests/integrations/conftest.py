import pytest

from tests.rigs.quick_ranks import use_quick_ranks


@pytest.fixture(autouse=True)
def quick_ranks(monkeypatch):
    # It loads most of what the trainers need. Each rank imports its trainer itself, which reads the rank as it loads.
    use_quick_ranks(monkeypatch, "torchmetrics")
