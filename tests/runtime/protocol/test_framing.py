import json
import math
import socket
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed import DistributedError, Keep
from flytekitplugins.distributed.checkpoints import requests
from flytekitplugins.distributed.checkpoints.catalog import Entry, State
from flytekitplugins.distributed.checkpoints.format import Folder, Labels
from flytekitplugins.distributed.checkpoints.requests import Query
from flytekitplugins.distributed.diagnosis.faults import Fault, Kind
from flytekitplugins.distributed.monitor.timeline import Progress
from flytekitplugins.distributed.runtime.protocol import framing
from flytekitplugins.distributed.runtime.protocol import messages as m
from flytekitplugins.distributed.runtime.rank.progress import Reports

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters(categories=["L", "Cc"])),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


def deliver(data, expected):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data)
    return framing.BlockingChannel(ours.detach()).receive(expected)


def framed(body):
    return len(body).to_bytes(4, "big") + body


def round_trip(event):
    return deliver(framed(framing.encode(m.FromRank(0, 1, event))), m.ToCoordinator).event


@settings(derandomize=True, deadline=None)
@given(VALUES)
def test_a_message_arrives_as_it_was_sent(value):
    assert round_trip(m.Done(value)) == m.Done(value)


def test_what_strict_json_lacks_arrives_too():
    failed = m.Failed(Fault(kind=Kind.RAISED, summary="cannot open \udcff"))
    assert round_trip(failed) == failed and round_trip(failed).fault.kind is Kind.RAISED
    [(_, metrics)] = round_trip(m.Reported(Progress(1, None, [(1, {"a": math.nan, "b": math.inf})]))).progress.samples
    assert math.isnan(metrics["a"]) and metrics["b"] == math.inf


@settings(derandomize=True, deadline=None)
@given(st.binary() | st.sampled_from([b"[]", b"{}", b"1", b'"type"', b'{"type": 1}', b"[" * 50_000]), st.booleans())
def test_anything_else_only_closes_the_channel(body, is_framed):
    with pytest.raises(framing.Closed):
        deliver(framed(body) if is_framed else body, m.Kill)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(typing.get_args(m.RankEvent) + typing.get_args(m.RankOrder)), st.data())
def test_fields_of_any_kind_give_a_message_of_the_expected_class_or_close_the_channel(kind, data):
    fields = {name: data.draw(VALUES) for name in kind.__struct_fields__}
    try:
        message = framing.decode(json.dumps({"type": kind.__name__, **fields}).encode(), m.RankEvent)
    except framing.Closed:
        return
    assert type(message) is kind and isinstance(message, m.RankEvent)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"type": "Ready", "port": "80", "world_size": 2}, "port"),
        ({"type": "Ready", "port": 80, "world_size": -2}, "world_size"),
        ({"type": "Ready", "port": 80}, "world_size"),
        ({"type": "Failed", "fault": {"kind": 99, "summary": ""}}, "fault.kind"),
        ({"type": "Stop"}, "Stop"),
    ],
)
def test_a_wrong_field_or_direction_is_named(fields, named):
    with pytest.raises(framing.Closed, match=named):
        framing.decode(json.dumps(fields).encode(), m.RankEvent)


def test_a_result_over_the_limit_says_what_to_return(monkeypatch):
    monkeypatch.setattr(framing, "LIMIT", 100)
    with pytest.raises(DistributedError, match="FlyteFile"):
        framing.encode(m.Done("x" * 100))


def test_a_batch_of_reports_is_small_even_and_keeps_rare_metrics():
    reports = Reports()
    for step in range(100_000):
        reports.add(step, {"accuracy": 0.9} if step == 123 else {"loss": 1.0})
    batch = reports.take()
    steps = [step for step, metrics in batch.samples if "loss" in metrics]
    assert (batch.calls, steps[0], steps[-1]) == (100_000, 0, 99_999)
    assert 16 <= len(steps) <= 33 and 40_000 < steps[len(steps) // 2] < 60_000
    assert (123, {"accuracy": 0.9}) in batch.samples
    assert reports.take() is None


def test_a_checkpoint_request_and_its_answer_keep_their_types():
    labels = Labels({"loss": math.inf}, "best", ["earlier"], ["accuracy"])
    submit = m.ServiceRequest(1, requests.SubmitSave(labels, ["/a/\udcff"], background=True))
    assert round_trip(submit) == submit
    entry = Entry(Folder.at("/a/\udcff/000001000001-step-3-0123abcd"), State.WHOLE, labels, 5, Keep(every=5))
    listing = {"\udcff": {"size": 1, "sha256": "0"}}
    for request, answer in [
        (requests.FindCheckpoints(Query(), "call"), [entry]),
        (requests.ListFiles(1), (listing, ["shard"])),
    ]:
        assert request.read_answer(framing.decode(framing.encode(m.Reply(1, answer)), m.ToCoordinator).value) == answer


def test_a_users_subclass_of_str_arrives_as_a_plain_one():
    class Name(str):
        pass

    run = m.Run("id", None, Keep(best=Name("loss"), mode=Name("min")))
    assert framing.decode(framing.encode(m.Assignment(run, [], [])), m.Assignment).run == run
    submit = m.ServiceRequest(1, requests.SubmitSave(Labels({Name("loss"): 1.0}, Name("tag"), [], []), [], False))
    assert round_trip(submit) == submit
