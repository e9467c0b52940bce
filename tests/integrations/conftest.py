from importlib.util import find_spec

import pytest

from tests.rigs.quick_ranks import use_quick_ranks


@pytest.fixture(autouse=True)
def quick_ranks(monkeypatch, request):
    # The ranks of the examples import their trainers themselves, as users' ranks do.
    modules = ["torchmetrics", *getattr(request.module, "PRELOAD", ())]
    use_quick_ranks(monkeypatch, *(each for each in modules if find_spec(each.partition(".")[0])))
