"""Each private name of flytekit that the plugin uses still means what it did."""

import sys

from flytekit import FlyteContextManager, current_context, task
from flytekit.core.checkpointer import SyncCheckpoint
from flytekit.core.data_persistence import FileAccessProvider
from flytekit.core.legacy_map_task import MapTaskResolver
from flytekit.deck import DeckField

from flytekitplugins.distributed.flyte1 import private_api
from flytekitplugins.distributed.flyte1.context import with_params


@task(enable_deck=True, deck_fields=(DeckField.OUTPUT,))
def pair() -> tuple[int, str]:
    return 1, "shown in the deck"


def test_outputs_become_literals_and_decks():
    builder = current_context().builder()
    builder.decks = []
    with with_params(builder.build(), FlyteContextManager.current_context()) as ctx:
        literals, values = private_api.to_literals(pair, pair.task_function(), ctx)
        private_api.add_standard_decks(pair, {}, values, ctx)
    assert literals.literals["o0"].scalar.primitive.integer == 1
    assert "shown in the deck" in builder.decks[0].html


def test_checkpoint_paths_and_execution_metadata_are_read(tmp_path):
    builder = current_context().builder()
    builder.checkpoint = SyncCheckpoint("s3://new", "s3://old")
    assert private_api.checkpoint_paths(builder.build()) == ("s3://new", "s3://old")
    access = FileAccessProvider(tmp_path, str(tmp_path), execution_metadata={"a": "b"})
    assert private_api.execution_metadata(access) == {"a": "b"}


def test_the_legacy_map_task_appends_its_index_to_the_output_prefix(monkeypatch):
    builder = current_context().builder()
    builder.output_metadata_prefix = "s3://out/"
    assert private_api.output_prefix(builder.build()) == "s3://out"
    monkeypatch.setattr(sys, "argv", ["pyflyte-map-execute", "--resolver", MapTaskResolver().name()])
    monkeypatch.setenv("BATCH_JOB_ARRAY_INDEX_VAR_NAME", "INDEX")
    monkeypatch.setenv("INDEX", "3")
    assert private_api.output_prefix(builder.build()) == "s3://out/3"
