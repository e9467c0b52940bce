"""The rules for an output prefix over all their inputs, and the reading of a prefix."""

import itertools
import sys

import pytest
from flyteidl.core.literals_pb2 import LiteralMap
from flytekit import FlyteContextManager, current_context
from flytekit.core.legacy_map_task import MapTaskResolver

from flytekitplugins.distributed.flyte1.context import with_params
from flytekitplugins.distributed.flyte1.task_process import FlytekitPrefix
from flytekitplugins.distributed.task.output_prefix import Arriving, Gathered, Leaving, Step, Stored, next_step

BOTH = (False, True)
SITUATIONS = [*map(Arriving, BOTH), *map(Gathered, BOTH), *itertools.starmap(Leaving, itertools.product(BOTH, BOTH))]
CASES = [(situation, Stored(*stored)) for situation in SITUATIONS for stored in itertools.product(BOTH, BOTH)]


def cases_of(*steps):
    found = [(situation, stored) for situation, stored in CASES if next_step(situation, stored) in steps]
    assert found
    return found


def test_no_host_ends_the_job_over_an_empty_prefix():
    assert all(stored != Stored() for _, stored in cases_of(Step.END_JOB))


def test_nothing_is_written_or_started_over_a_result_or_an_error():
    assert all(stored == Stored() for _, stored in cases_of(Step.STORE, Step.ADOPT, Step.START))


def test_only_a_job_that_every_host_has_joined_removes_anything():
    assert {situation for situation, _ in cases_of(Step.CLEAR_AND_START)} == {Gathered(everyone=True)}


def test_a_host_that_the_job_can_do_without_never_ends_it():
    spared = [case for case in CASES if isinstance(case[0], Leaving) and case[0].job_may_go_on]
    assert spared == cases_of(Step.STEP_ASIDE)


def test_a_new_pod_joins_beside_an_error_since_a_suspension_may_have_left_it():
    assert {next_step(Arriving(earlier), Stored(result, error=True)) for earlier in BOTH for result in BOTH} == {
        Step.JOIN
    }


@pytest.mark.parametrize("result", BOTH)
def test_an_older_runs_error_may_be_superseded_and_a_result_never(result):
    step = next_step(Leaving(job_may_go_on=False, has_turn=True, supersedes_error=True), Stored(result, error=True))
    assert step is (Step.END_JOB if result else Step.STORE)


def prefix_of(uri, attempt, monkeypatch):
    monkeypatch.setenv("FLYTE_ATTEMPT_NUMBER", str(attempt))
    builder = current_context().builder()
    builder.output_metadata_prefix = str(uri)
    with with_params(builder.build(), FlyteContextManager.current_context()) as ctx:
        return FlytekitPrefix.of(ctx)


def test_earlier_attempts_are_known_only_where_the_prefix_ends_in_the_attempts_number(monkeypatch):
    assert [each.uri for each in prefix_of("s3://b/n0/2", 2, monkeypatch).earlier()] == ["s3://b/n0/1", "s3://b/n0/0"]
    assert prefix_of("s3://b/n0/7", 2, monkeypatch).earlier() == []

    monkeypatch.setattr(sys, "argv", ["pyflyte-map-execute", "--resolver", MapTaskResolver().name()])
    monkeypatch.setenv("BATCH_JOB_ARRAY_INDEX_VAR_NAME", "INDEX")
    monkeypatch.setenv("INDEX", "2")
    element = prefix_of("s3://b/n0/2", 2, monkeypatch)
    assert (element.uri, element.earlier()) == ("s3://b/n0/2/2", [])


@pytest.mark.parametrize("lacking", ["nothing", "the offloaded value", "its end"])
def test_only_a_whole_result_is_adopted_and_its_deck_with_it(lacking, tmp_path, monkeypatch):
    (first := tmp_path / "0").mkdir()
    outputs = LiteralMap(literals={"o0": {"offloaded_metadata": {"uri": str(first / "o0.pb")}}}).SerializeToString()
    (first / "outputs.pb").write_bytes(outputs[:-3] if lacking == "its end" else outputs)
    (first / "deck.html").write_text("the curves")
    if lacking != "the offloaded value":
        (first / "o0.pb").write_bytes(b"large")
    retry = prefix_of(tmp_path / "1", 1, monkeypatch)
    [earlier] = retry.earlier()

    assert earlier.whole_result() == (outputs if lacking == "nothing" else None)
    if lacking == "nothing":
        retry.adopt(earlier, outputs)
        assert retry.look() == Stored(result=True)
        assert (tmp_path / "1" / "deck.html").read_text() == "the curves"
