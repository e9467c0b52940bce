import pytest

from flytekitplugins.distributed.adapter.ending import ForCaller


@pytest.fixture
def verdicts(monkeypatch):
    """Those of the local runs that the test makes."""
    seen, finish = [], ForCaller.finish

    def spy(self, result, rank):
        seen.append(result.verdict)
        return finish(self, result, rank)

    monkeypatch.setattr(ForCaller, "finish", spy)
    return seen
