import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed import DistributedError
from flytekitplugins.distributed.launch import wire
from flytekitplugins.distributed.launch.reports import Reports

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


def deliver(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        return wire.BlockingChannel(ours).receive()


@settings(derandomize=True, deadline=None)
@given(VALUES)
def test_a_message_arrives_as_it_was_sent(value):
    assert deliver(wire.encode("note", value=value)) == {"type": "note", "value": value}


@settings(derandomize=True, deadline=None)
@given(st.binary() | st.sampled_from([b"[]", b"{}", b'{"type": 1}', b"[" * 50_000]), st.booleans())
def test_anything_else_only_closes_the_channel(body, framed):
    with pytest.raises(wire.Closed):
        deliver(len(body).to_bytes(4, "big") + body if framed else body)


def test_a_result_over_the_limit_says_what_to_return(monkeypatch):
    monkeypatch.setattr(wire, "LIMIT", 100)
    with pytest.raises(DistributedError, match="FlyteFile"):
        wire.encode("done", result="x" * 100)


def test_a_batch_of_reports_is_small_even_and_keeps_rare_metrics():
    reports = Reports()
    for step in range(100_000):
        reports.add(step, {"accuracy": 0.9} if step == 123 else {"loss": 1.0})
    batch = reports.take()
    steps = [step for step, metrics in batch["samples"] if "loss" in metrics]
    assert (batch["calls"], steps[0], steps[-1]) == (100_000, 0, 99_999)
    assert 16 <= len(steps) <= 33 and 40_000 < steps[len(steps) // 2] < 60_000
    assert (123, {"accuracy": 0.9}) in batch["samples"]
    assert reports.take() is None
