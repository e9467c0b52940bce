"""torch's values as outputs: those that are sharded or need their process group, and those that the ranks compare."""

import tempfile
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import pytest
import torch
from flytekit import FlyteDirectory, current_context, task
from flytekit.extras.pytorch import PyTorchCheckpoint

from flytekitplugins.distributed import Distributed, DistributedError, get_context
from flytekitplugins.distributed.flyte1.values import FlytekitValues
from flytekitplugins.distributed.task.outputs import fingerprint

TWO = Distributed(nproc_per_node=2)


@pytest.fixture
def in_this_process(monkeypatch):
    """One rank has a real process group too, and spares each case the import of FSDP."""
    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", "1x1")


@dataclass
class Holder:
    value: Any


class Box:
    def __init__(self, value):
        self.hidden = lambda: value


def sharded_model():
    from torch.distributed.fsdp import fully_shard

    return fully_shard(torch.nn.Linear(2, 2))


def ddp():
    return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))


UNPORTABLE = {
    "model": (sharded_model, r"sharded.*torch\.distributed\.checkpoint"),
    "checkpoint": (lambda: PyTorchCheckpoint(module=sharded_model()), "sharded"),
    "state_dict": (lambda: sharded_model().state_dict(), "DTensor that is sharded"),
    "deep": (lambda: {"a": [Holder({Box(sharded_model().weight)})]}, "DTensor that is sharded"),
    "optimizer": (lambda: torch.optim.SGD(sharded_model().parameters()), "DTensor that is sharded"),
    "inner module": (lambda: torch.nn.Sequential(sharded_model()), "FSDPLinear that is sharded"),
    "nested DDP": (lambda: Holder(ddp()), r"holds a DistributedDataParallel.*\.module"),
    "group": (lambda: Box(torch.distributed.group.WORLD), "holds a ProcessGroup"),
}


@task(task_config=TWO)
def returns(what: str) -> Any:
    get_context().init_process_group()
    return UNPORTABLE[what][0]()


@pytest.mark.parametrize("what", UNPORTABLE)
def test_a_sharded_or_group_bound_value_is_refused_however_it_is_wrapped(what, in_this_process):
    with pytest.raises(DistributedError, match=UNPORTABLE[what][1]):
        returns(what=what)


@pytest.mark.soak
def test_so_is_a_model_of_which_each_rank_has_a_part():
    with pytest.raises(DistributedError, match=UNPORTABLE["model"][1]):
        returns(what="model")


@task(task_config=TWO)
def wrapped() -> torch.nn.Module:
    get_context().init_process_group()
    return ddp()


def test_the_ddp_wrapper_is_unwrapped(in_this_process, monkeypatch):
    # From torch 2.6 on, flytekit cannot load a whole module in any task without this.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert type(wrapped()) is torch.nn.Linear


@task(task_config=TWO)
def gathered() -> tuple[Any, PyTorchCheckpoint]:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    get_context().init_process_group()
    whole = {name: part.full_tensor() for name, part in sharded_model().state_dict().items()}
    optimizer = ZeroRedundancyOptimizer((model := ddp()).parameters(), torch.optim.Adam)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.consolidate_state_dict(0)
    return {"whole": whole, "ddp": model}, PyTorchCheckpoint(module=model, optimizer=optimizer)


@pytest.mark.slow
def test_a_gathered_value_is_whole_and_a_checkpoint_is_judged_by_the_state_dicts_that_are_stored():
    value, checkpoint = gathered()
    assert value["whole"]["weight"].shape == (2, 2) and type(value["ddp"]) is torch.nn.Linear
    assert len(checkpoint["optimizer_state_dict"]["state"]) == 2


@task(task_config=TWO)
def saves_to_folders_of_their_own() -> FlyteDirectory:
    from torch.distributed import checkpoint

    ctx, folder = get_context(), tempfile.mkdtemp(dir=current_context().working_directory)
    ctx.init_process_group()
    checkpoint.save({str(ctx.rank): 1}, checkpoint_id=folder)
    return FlyteDirectory(folder) if ctx.rank == 0 else None


@pytest.mark.slow
def test_a_sharded_model_whose_other_shards_cannot_be_found_is_refused():
    with pytest.raises(DistributedError, match=r"would lack a part of its model: its .metadata names __1_0.distcp"):
        saves_to_folders_of_their_own()


def seeded_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(2, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Holder(({"x", "y", str(n)}, float("nan"))),
        lambda n: [torch.full((2,), n, dtype=torch.bfloat16), torch.tensor(n)],
        lambda n: import_module("pandas").DataFrame({"a": [n]}),  # Not at the top, or every rank would import it.
        lambda n: seeded_model(n).state_dict(),
        seeded_model,
    ],
)
def test_fingerprints_follow_the_content(make):
    first, again, other = (fingerprint(make(number), FlytekitValues.content_of) for number in (1, 1, 2))
    assert first == again != other
