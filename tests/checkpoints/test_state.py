"""``save_state()`` and ``load_state()`` with real ranks and real torch objects."""

import json
import os
import random
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from flytekit import task
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from flytekitplugins.distributed import Distributed, DistributedError, get_context
from tests.rigs.commands import python

#: Written by ``save_state()`` on one rank. It must open in every later release.
SAMPLE = Path(__file__).with_name("format-1-with-state")
SAMPLES, BATCH, EPOCHS = 24, 2, 3

pytestmark = pytest.mark.slow


def network(width=16):
    return nn.Sequential(nn.Linear(4, width), nn.Dropout(0.3), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 1))


def build(kind, width=16):
    ctx = get_context()
    ctx.init_process_group()
    torch.manual_seed(0)
    model = network(width)
    if kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (ctx.world_size,)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(ctx.rank)
    random.seed(ctx.rank)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sampler = DistributedSampler(range(SAMPLES), shuffle=True)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "loader": StatefulDataLoader(range(SAMPLES), batch_size=BATCH, sampler=sampler),
        "epoch": torch.tensor(0),
    }


def learn(state, batch):
    inputs = torch.sin(batch[:, None] * torch.arange(4.0)) + random.random()
    state["optimizer"].zero_grad()
    (state["model"](inputs) - inputs.sum(dim=1, keepdim=True)).square().mean().backward()
    state["optimizer"].step()
    state["scheduler"].step()


def whole(state):
    """The weights and Adam's state as lists, whichever way they are sharded."""
    weights = get_model_state_dict(state["model"], options=StateDictOptions(full_state_dict=True))
    slots = [value for each in state["optimizer"].state.values() for _, value in sorted(each.items())]
    full = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in slots]
    return json.dumps([{name: each.tolist() for name, each in weights.items()}, [each.tolist() for each in full]])


def trainer(root, kind, log):
    @task(
        task_config=Distributed(nnodes=2, nproc_per_node=1, checkpoint_dir=root, max_restarts=1, inputs_may_change=True)
    )
    def train(crash_at: int, stop_at: int) -> str:
        ctx, state = get_context(), build(kind)
        step = ctx.load_state(state) or 0
        while state["epoch"] < EPOCHS:
            state["loader"].sampler.set_epoch(int(state["epoch"]))
            for batch in state["loader"]:
                learn(state, batch)
                step += 1
                with open(log, "a") as file:
                    file.write(json.dumps([step, ctx.rank, batch.tolist()]) + "\n")
                if step == crash_at and ctx.rank == 1 and ctx.restart_count == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                if step == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)
                    time.sleep(0.5)
                if ctx.should_stop():
                    ctx.save_state(step, state)
                    return ""
                if step % 3 == 0:
                    ctx.save_state(step, state, background=True)
            state["epoch"] += 1
        return whole(state)

    return train


def batches_in(log):
    """A step that is done again after a crash counts once, and only if it has the same samples again."""
    return {(step, rank, *batch) for step, rank, batch in map(json.loads, log.read_text().splitlines())}


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=pytest.mark.soak)])
def test_a_crash_and_a_preemption_change_no_bit_and_each_sample_is_seen_once_an_epoch(kind, tmp_path, capsys):
    undisturbed = trainer(tmp_path / "a", kind, tmp_path / "a.log")(crash_at=-1, stop_at=-1)

    # The restart resumes at the end of the first epoch, and the second call in the middle of the next.
    train = trainer(tmp_path / "b", kind, tmp_path / "b.log")
    with pytest.raises(DistributedError, match="SIGTERM"):
        train(crash_at=8, stop_at=10)
    assert train(crash_at=-1, stop_at=-1) == undisturbed

    log = capsys.readouterr().err
    assert "checkpoint of step 6 " in log and "checkpoint of step 10 " in log
    assert (seen := batches_in(tmp_path / "b.log")) == batches_in(tmp_path / "a.log")
    assert Counter(sample for _, _, *batch in seen for sample in batch) == dict.fromkeys(range(SAMPLES), EPOCHS)


ALONE = """
    import json, sys, torch
    import torch.distributed.checkpoint as dcp
    from torch import nn

    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 1))
    dcp.load({"model": model.state_dict()}, checkpoint_id=URI, no_dist=True)
    assert "flytekitplugins.distributed" not in sys.modules
    print(json.dumps({name: each.tolist() for name, each in model.state_dict().items()}))
"""


def test_the_state_of_four_ranks_loads_on_two_on_three_and_with_torch_alone(root, tmp_path, capsys):
    def resumes(kind: str) -> tuple[str, float]:
        ctx, state = get_context(), build(kind)
        if ctx.load_state(state, strict=False) is None:
            for batch in state["loader"]:
                learn(state, batch)
            ctx.save_state(3, state)
        return whole(state), state["scheduler"].get_last_lr()[0]

    def on(ranks, kind):
        return task(
            resumes, task_config=Distributed(nproc_per_node=ranks, checkpoint_dir=root, inputs_may_change=["kind"])
        )(kind=kind)

    saved = on(4, "fsdp")
    assert saved[1] == pytest.approx(0.01 * 0.9**3)
    assert on(2, "ddp") == on(3, "fsdp") == saved
    assert (
        capsys.readouterr().err.count(
            "was restored in part: loader counts the batches of each rank's share of the data."
        )
        == 2
    )
    [files] = root.glob("*/files")
    printed = python(tmp_path / "alone.py", ALONE.replace("URI", repr(str(files))))
    assert json.loads(printed.splitlines()[-1]) == json.loads(saved[0])[0]


def test_each_host_fetches_only_its_own_part_and_after_a_restart_next_to_nothing(bucket):
    @task(task_config=Distributed(nnodes=2, checkpoint_dir=f"{bucket.prefix}/run", max_restarts=1))
    def train() -> str:
        ctx, state = get_context(), build("fsdp", width=1024)
        if ctx.load_state(state) is None:
            learn(state, torch.arange(2))
            ctx.save_state(1, state, background=True)
            os._exit(1)
        return str(state["model"][3].weight.full_tensor().sum().item())

    def fetched():
        return sum(size for uri, size in bucket.downloads if "/files/" in uri)

    size = 3 * 4 * 1024**2
    restarted = train()
    assert (after_restart := fetched()) < 0.05 * size
    assert train() == restarted
    assert size < fetched() - after_restart < 1.2 * size


def test_what_cannot_be_saved_or_does_not_fit_is_explained(root):
    @task(task_config=Distributed(checkpoint_dir=root))
    def misuses() -> int:
        ctx, model = get_context(), network()
        refusals = {"StatefulDataLoader": DataLoader([1]), "cannot be restored in place": object()}
        for advice, value in refusals.items():
            with pytest.raises(TypeError, match=advice):
                ctx.save_state(1, {"model": model, "other": value})
        ctx.save_state(1, {"model": model})
        for state, message in (
            ({"model": network(8)}, r"model.0.weight has the shape \[8, 4\], and \[16, 4\] in the checkpoint"),
            ({"model": model[:1]}, "has model.3.bias, .* which the model lacks"),
            ({"net": model}, "has no module 'net'. It has module 'model'"),
        ):
            with pytest.raises(DistributedError, match=message):
                ctx.load_state(state)
        with ctx.save_checkpoint(2) as folder:
            (folder / "state.json").write_text("{}")
        with pytest.raises(DistributedError, match="was not saved by save_state"):
            ctx.load_state({"model": model})
        return ctx.load_state({"model": torch.compile(model)}, 1)

    assert misuses() == 1


def sample_state():
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}


def test_a_stored_state_keeps_opening_and_a_changed_byte_is_noticed(root):
    @task(task_config=Distributed(checkpoint_dir=shutil.copytree(SAMPLE, root)))
    def loads() -> str:
        step = get_context().load_state(state := sample_state())
        [slots] = state["optimizer"].state.values()
        restored = state["model"].weight.tolist(), slots["momentum_buffer"].tolist(), state["scheduler"].last_epoch
        return str([step, *restored, random.randrange(1000)])

    assert loads() == str([1, [[2.0, 1.0]], [[1.0, 2.0]], 1, random.Random(0).randrange(1000)])

    [file] = root.glob("*/files/*.distcp")
    weights, changed = (torch.tensor(each).numpy().tobytes() for each in ([2.0, 1.0], [2.0, 7.0]))
    file.write_bytes(file.read_bytes().replace(weights, changed))
    with pytest.raises(DistributedError, match="Every checkpoint is damaged"):
        loads()
