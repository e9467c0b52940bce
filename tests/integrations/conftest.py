import pytest

from tests.rigs.quick_ranks import use_quick_ranks


@pytest.fixture(autouse=True)
def quick_ranks(monkeypatch, request):
    # The ranks of the examples import their trainers themselves, as users' ranks do.
    use_quick_ranks(monkeypatch, "torchmetrics", *getattr(request.module, "PRELOAD", ()))
