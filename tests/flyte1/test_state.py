"""Flyte's context and features, as a rank and its caller see them."""

import asyncio
import functools
import os
import re
import sys
import uuid
from pathlib import Path
from typing import Annotated

import pytest
from flytekit import Deck, FlyteContextManager, Secret, current_context, task
from flytekit.core.artifact import Artifact
from flytekit.core.context_manager import ExecutionState
from flytekit.models.literals import LiteralMap

from flytekitplugins.distributed import Distributed, DistributedError


def context():
    return current_context().distributed_training_context


def identity():
    params, state = current_context(), FlyteContextManager.current_context().execution_state
    return f"{params.execution_id} {params.task_id} {params.execution_date} {state.is_local_execution()}"


@task
def plain_identity() -> str:
    return identity()


@task(
    task_config=Distributed(nnodes=2, nproc_per_node=2, output_rank="all"),
    secret_requests=[Secret(group="hub", key="token")],
)
def surroundings() -> tuple[list[str], list[str], list[str], list[str]]:
    params, access = current_context(), FlyteContextManager.current_context().file_access
    return [identity()], [params.secrets.get("hub", "token")], [params.working_directory], [access.get_random_string()]


def test_ranks_have_the_tasks_ids_secrets_a_folder_per_host_and_their_own_random_names(monkeypatch):
    monkeypatch.setenv("_FSEC_HUB_TOKEN", "hush")
    identities, secrets, folders, names = surroundings()
    assert identities == [plain_identity()] * 4
    assert secrets == ["hush"] * 4
    assert folders[0] == folders[1] != folders[2] == folders[3]
    assert len(set(names)) == 4


class Card:
    def serialize_to_string(self, ctx, variable_name):
        return "card", f"the card of {variable_name}"


MODEL = Artifact(name="model", partition_keys=["region"])


@task(task_config=Distributed(nproc_per_node=2), enable_deck=True)
def shows() -> Annotated[str, MODEL]:
    Deck("Everyone", f"<p>from rank {context().rank}</p>")
    if context().rank == 1:
        Deck("Only one", "<p>just me</p>")
        Deck.publish()
    return MODEL.create_from("weights", Card(), region="north")


def test_decks_and_cards_reach_the_outputs_once(capsys):
    ctx = FlyteContextManager.current_context()
    local = ctx.execution_state.with_params(mode=ExecutionState.Mode.LOCAL_TASK_EXECUTION)
    with FlyteContextManager.with_context(ctx.with_execution_state(local)) as ctx:
        outputs = shows.dispatch_execute(ctx, LiteralMap({}))

    assert outputs.literals["o0"].metadata["card"] == "the card of o0"
    page = Path(re.search(r"file://(\S+)", capsys.readouterr().err)[1]).read_text()
    assert page.count("<p>from rank 0</p>") == page.count("<p>just me</p>") == 1
    assert "<p>from rank 1</p>" not in page
    assert re.findall(r">(Source Code|Output)</li>", page) == ["Source Code", "Output"]


@task(task_config=Distributed(nproc_per_node=2), cache=True, cache_version="1")
def cached(key: str) -> str:
    return uuid.uuid4().hex


def test_a_cached_task_runs_once(monkeypatch, tmp_path):
    monkeypatch.setattr("flytekit.core.local_cache.CACHE_LOCATION", str(tmp_path))
    monkeypatch.setattr("flytekit.core.local_cache.LocalTaskCache._initialized", False)
    assert cached(key="a") == cached(key="a") != cached(key="b")


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@doubled
@task(task_config=Distributed(nproc_per_node=2))
@doubled
def stacked() -> int:
    return context().world_size


def test_decorators_below_run_in_the_rank_and_those_above_in_the_caller():
    assert stacked() == 8


@task(task_config=Distributed(nproc_per_node=2))
async def awaits() -> int:
    await asyncio.sleep(0)
    return context().world_size


@pytest.mark.parametrize(("shape", "ranks"), [("", 2), ("1x1", 1)])
def test_an_async_task(shape, ranks, monkeypatch):
    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", shape)
    assert asyncio.run(awaits()) == ranks


@task(task_config=Distributed(nproc_per_node=2))
def nests() -> str:
    return shows()


def test_a_rank_cannot_start_ranks():
    with pytest.raises(DistributedError, match=r"shows\.task_function"):
        nests()


@task(task_config=Distributed(nnodes=2, nproc_per_node=4, output_rank=5))
def debugged(fail: bool) -> int:
    context().init_process_group()
    with context().save_checkpoint(1) as folder:
        (folder / "state").write_text("saved")
    assert (context().load_checkpoint().path / "state").read_text() == "saved"
    if fail:
        raise LookupError(context())
    return os.getpid()


def test_one_by_one_runs_in_the_calling_process_and_leaves_it_as_it_was(monkeypatch):
    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", "1x1")
    before = dict(os.environ)
    with pytest.raises(LookupError) as raised:
        debugged(fail=True)
    assert raised.value.args[0].world_size == 1
    assert debugged(fail=False) == os.getpid()
    assert dict(os.environ) == before
    assert not sys.modules["torch"].distributed.is_initialized()
