"""``save_state()`` and ``load_state()`` when training diverges, a byte is wrong, or one rank fails or stays away."""

import itertools
import math
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from flytekit import task
from torch import nn

from flytekitplugins.distributed import Distributed, DistributedError, HangError, Keep, RankError, get_context
from flytekitplugins.distributed.storage.files import Storage
from flytekitplugins.distributed.testing import fake_context
from tests.checkpoints.jobs import steps_in
from tests.checkpoints.state_cases import Holder

PAIR = {"nnodes": 2, "nproc_per_node": 1}


def stored_steps():
    return [each.step for each in get_context().list_checkpoints()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.cfloat])
def test_nan_in_a_trainable_parameter_is_refused_with_its_name_and_the_last_good_step(dtype):
    model, outside = nn.Sequential(nn.Linear(2, 2, dtype=dtype)), torch.zeros(2, requires_grad=True)
    model.register_buffer("unset", torch.tensor(math.nan))
    model[0].bias.data[:] = torch.tensor([math.inf, -math.inf])
    state = {"model": model, "optimizer": torch.optim.SGD([outside]), "best": torch.tensor(math.nan)}
    with fake_context() as ctx:
        ctx.save_state(20, state)
        for parameter, name in ((outside, "optimizer.parameters.#0"), (model[0].weight, "model.0.weight")):
            parameter.data[1] = math.nan
            with pytest.raises(DistributedError, match=rf"NaN in {name}\b.*last good state is step 20's") as raised:
                ctx.save_state(30, state)
            assert not raised.value.retryable
        assert stored_steps() == [20]


def test_nan_on_one_rank_or_in_a_replica_that_another_rank_writes_is_refused_on_all():
    @task(task_config=Distributed(**PAIR))
    def train() -> int:
        ctx = get_context()
        ctx.init_process_group()
        for spoilt, ranks in itertools.product(range(2), [(0,), (1,), (0, 1)]):
            model = nn.ParameterList([torch.ones(3), torch.ones(3)])
            model[spoilt].data[0] = math.nan if ctx.rank in ranks else 1
            with pytest.raises(DistributedError, match=f"NaN in model.{spoilt}"):
                ctx.save_state(1, {"model": model})
        return len(ctx.list_checkpoints())

    assert train() == 0


@pytest.mark.parametrize("told", ["report", "metrics", "metrics, and then none"])
def test_the_last_checkpoint_from_before_the_metrics_turned_to_nan_stays(told, capsys):
    def save(step, loss):
        metrics = {"loss": loss} if told == "metrics" or (told != "report" and step < 40) else None
        if told == "report":
            ctx.report(step, loss=loss)
        with ctx.save_checkpoint(step, metrics=metrics) as folder:
            (folder / "weights").write_text(str(loss))

    with fake_context() as ctx:
        for step in range(10, 70, 10):
            save(step, math.nan if step > 25 else 1.0)
        assert stored_steps() == [20, 50, 60]
        assert "loss has turned to NaN" in (log := capsys.readouterr().err) and "of step 20, is kept" in log
        for step in (21, 22):
            save(step, 1.0)
        assert stored_steps() == [21, 22]


def test_it_also_stays_if_only_another_rank_saw_nan_and_after_a_restart(root):
    @task(task_config=Distributed(**PAIR, checkpoint_dir=root, max_restarts=1))
    def train() -> None:
        ctx = get_context()
        first = checkpoint.step + 1 if (checkpoint := ctx.load_checkpoint()) else 1
        del checkpoint
        for step in range(first, first + 4):
            if ctx.rank == 1 and not ctx.restart_count:
                ctx.report(step, loss=math.nan if step > 1 else 1.0)
            with ctx.save_checkpoint(step) as folder:
                (folder / "weights").touch()
        assert ctx.restart_count, "This line plays a failure."

    train()
    assert steps_in(root) == [1, 7, 8]


def spoil(file, at=None):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 0x10
    file.write_bytes(data)


@pytest.mark.slow
def test_any_wrong_byte_in_a_state_is_harmless_or_gives_the_state_before_it():
    generator, state = random.Random(0), {"weights": torch.zeros(200)}
    with fake_context(keep_checkpoints=Keep(last=100)) as ctx:
        steps = []
        for _ in range(20):
            for step in (1, 2):
                ctx.save_state(step, {"weights": torch.full([200], float(step))})
            newest = Path(ctx.load_checkpoint().uri)
            shutil.rmtree(ctx.log_dir.parents[1] / "localhost" / "saving", ignore_errors=True)  # The host's own copy.
            file = generator.choice([*sorted(newest.iterdir()), *newest.glob("*.distcp")])
            spoil(file, generator.randrange(file.stat().st_size))
            steps.append(ctx.load_state(state))
            assert state["weights"].tolist() == [steps[-1]] * 200
        assert steps.count(1) > 15


def saver(root, **config):
    @task(task_config=Distributed(**PAIR, checkpoint_dir=root, inputs_may_change=True, output_rank="all", **config))
    def train(how: str) -> list[int]:
        ctx = get_context()
        ctx.init_process_group()
        state = {"own": torch.zeros(1000)}
        if how == "save":
            for step in (1, 2):
                ctx.save_state(step, {"own": torch.full([1000], step + ctx.rank / 10)}, metrics={"loss": -step})
            return []
        if how == "path":
            checkpoint = ctx.load_checkpoint()
            assert ctx.rank == 0 or (checkpoint.path / "state.json").exists()
            torch.distributed.barrier()
            return [checkpoint.step]
        step = ctx.load_state(state, {"state": "latest", "best": "best", "step": 2}[how])
        assert state["own"][0] == step + ctx.rank / 10
        return [step]

    return train


@pytest.mark.parametrize("how", ["state", pytest.param("path", marks=pytest.mark.slow)])
def test_a_wrong_byte_that_one_rank_finds_sends_all_to_the_checkpoint_before_with_no_restart_spent(how, root, capsys):
    train = saver(root, keep_checkpoints=Keep(best="loss", mode="min"))
    train(how="save")
    spoil(next(root.glob("*-step-2-*/files/__1_0.distcp")))
    assert train(how=how) == [1, 1]
    assert "Setting aside the damaged checkpoint" in capsys.readouterr().err
    assert train(how="path") == [1, 1]
    assert "Restarting" not in capsys.readouterr().err, "a later job did not know of the damage"
    for which, named in (("best", "best checkpoint"), ("step", "checkpoint of step 2")):
        with pytest.raises(DistributedError, match=f"The {named}, at .* is damaged"):
            train(how=which)


def test_a_rank_that_is_slow_to_ask_gets_the_same_checkpoint_as_the_one_that_has_found_the_wrong_byte(root):
    @task(task_config=Distributed(nproc_per_node=2, checkpoint_dir=root, inputs_may_change=True))
    def train(saves: bool) -> int:
        ctx, model = get_context(), nn.Linear(2, 2)
        ctx.init_process_group()
        for step in (1, 2) if saves else ():
            ctx.save_state(step, {"losses": Holder([ctx.rank] * 50 * step), "model": model})
        model.register_state_dict_pre_hook(lambda *_: time.sleep(0.5 * ctx.rank))
        return 0 if saves else ctx.load_state({"losses": Holder([]), "model": model})

    train(saves=True)
    spoil(next(root.glob("*-step-2-*/files/rank-0.pt")))
    assert [train(saves=False) for _ in range(2)] == [1, 1]


def test_an_optimizer_for_fewer_parameters_than_the_run_has_trained_is_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with fake_context() as ctx:
        ctx.save_state(1, {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0.5)})
        state = {"model": model, "optimizer": torch.optim.Adam(model[1].parameters())}
        with pytest.raises(DistributedError, match=r"'optimizer' trains more parameters, such as 0.bias"):
            ctx.load_state(state)
        assert ctx.load_state(state, strict=False) == 1 and state["optimizer"].param_groups[0]["lr"] == 0.5


def test_without_strict_a_layer_of_another_width_keeps_its_own_buffers_and_slots():
    def trained(state):
        state["model"](torch.randn(4, 2)).square().sum().backward()
        state["optimizer"].step()
        return state

    def build(width):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, width), nn.BatchNorm1d(width))
        return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}

    with fake_context() as ctx:
        ctx.save_state(1, trained(build(3)))
        ctx.load_state(wider := build(5), strict=False)
        assert [each["step"] for each in trained(wider)["optimizer"].state_dict()["state"].values()] == [
            2,
            2,
            1,
            1,
            1,
            1,
        ]


def test_a_rank_that_cannot_restart_is_told_that_a_retry_resumes_from_the_one_before(root, monkeypatch, capsys):
    @task(task_config=Distributed(checkpoint_dir=root))
    def train() -> int:
        ctx = get_context()
        if checkpoint := ctx.load_checkpoint():
            return int((checkpoint.path / "step").read_text())
        for step in (1, 2):
            with ctx.save_checkpoint(step) as folder:
                (folder / "step").write_text(str(step))
        return 0

    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", "1x1")
    train()
    spoil(next(root.glob("*-step-2-*/files/step")))
    with pytest.raises(DistributedError, match="has changed since it was saved") as raised:
        train()
    assert raised.value.retryable and "would resume from the checkpoint of step 1" in capsys.readouterr().err
    assert train() == 1


def test_a_wrong_byte_is_not_exported():
    with fake_context() as ctx:
        for step in (1, 2, 3):
            with ctx.save_checkpoint(step) as folder:
                (folder / "step").write_text(str(step))
        spoil(Path(ctx.load_checkpoint().uri, "step"))
        with pytest.raises(DistributedError, match="has changed since it was saved"):
            ctx.load_checkpoint().export()
        assert Path(ctx.load_checkpoint().export(), "step").read_text() == "2"


@task(task_config=Distributed(**PAIR, output_rank="all"))
def fails_once_in_each_way(on: int) -> list[list[str]]:
    ctx, caught, way = get_context(), [], None
    ctx.init_process_group()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    model = nn.Sequential(*(nn.Linear(200, 200) for _ in range(2)))

    def hook(*_):
        if way == "state_dict":
            raise MemoryError("passing")

    model.register_state_dict_pre_hook(hook)
    for number, each in enumerate(["disk", "state_dict", "step", "entry", "load"]):
        way = each if ctx.rank == on else None
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000 if way == "disk" else -1, -1))
        try:
            if each == "load":
                ctx.load_state({"model": model, **({"absent": torch.ones(1)} if way else {})})
            else:
                ctx.save_state(-1 if way == "step" else number, {"model": object() if way == "entry" else model})
        except Exception as error:
            caught.append(type(error).__name__)
        way = None
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        torch.distributed.all_reduce(torch.ones(1))
        ctx.save_state(100 + number, {"model": model})
        assert ctx.load_state({"model": model}) == 100 + number
    return [caught]


@pytest.mark.parametrize("on", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_call_that_fails_on_one_rank_raises_on_all_and_the_next_one_works(on):
    caught = fails_once_in_each_way(on=on)
    assert caught[on][1:] == ["MemoryError", "ValueError", "TypeError", "DistributedError"]
    assert caught[1 - on] == ["PeerError"] * 5


@task(task_config=Distributed(nnodes=3))
def calls_alone(call: str, on: int, peers: str) -> None:
    ctx, state = get_context(), {"weights": torch.ones(1)}
    ctx.init_process_group()
    if ctx.rank == on:
        ctx.save_state(5, state) if call == "save_state(5)" else ctx.load_state(state)
    elif peers == "train":
        torch.distributed.all_reduce(torch.ones(1))
    else:
        time.sleep(0.5 * ctx.rank)


@pytest.mark.parametrize(
    ("call", "on", "peers"),
    [("save_state(5)", 0, "return"), ("load_state()", 2, "return"), ("load_state()", 0, "train")],
)
def test_a_call_on_one_rank_alone_is_named_with_that_rank(call, on, peers, time_limits):
    time_limits(standstill=0.3)
    with pytest.raises(HangError if peers == "train" else RankError) as raised:
        calls_alone(call=call, on=on, peers=peers)
    headline, advice = str(raised.value).splitlines()[:2]
    assert headline.startswith(f"rank {on} on ") and f"has called {call}, but rank" in headline
    assert "Every rank must make that call" in advice and "save_checkpoint" not in headline + advice


def test_the_hang_clock_pauses_for_all_of_a_load():
    @task(task_config=Distributed(hang_timeout=1))
    def train() -> int:
        class Slow:
            def state_dict(self):
                return {}

            def load_state_dict(self, state):
                time.sleep(2.5)

        ctx = get_context()
        ctx.save_state(1, {"slow": Slow()})
        ctx.report(1)
        return ctx.load_state({"slow": Slow()})

    assert train() == 1


def test_a_store_that_cannot_take_its_arguments_is_not_tried_again(tmp_path):
    class Refusing:
        def read(self, uri):
            calls.append(1)
            raise TypeError("unexpected keyword argument")

    calls = []
    with pytest.raises(TypeError):
        Storage(lambda uri: Refusing()).read(str(tmp_path))
    assert calls == [1]


@pytest.mark.slow
def test_an_elastic_job_hears_at_once_what_it_could_not_load_after_losing_a_host():
    from torchdata.stateful_dataloader import StatefulDataLoader

    @task(task_config=Distributed(nnodes="2:3", max_restarts=1))
    def train() -> int:
        ctx = get_context()
        ctx.init_process_group()
        loading, own = {"loader": StatefulDataLoader(range(4))}, {"count": torch.tensor(ctx.rank)}
        with pytest.raises(DistributedError, match=r"elastic, but 'loader' .*strict=False"):
            ctx.load_state(loading)
        ctx.save_state(1, {"norm": nn.BatchNorm1d(1).apply(lambda each: each.running_mean.fill_(ctx.rank))})
        with pytest.raises(DistributedError, match=r"elastic, but 'count' .*strict=False"):
            ctx.save_state(2, own)
        with pytest.raises(DistributedError, match=r"elastic, but 'stage 1'"):
            ctx.save_state(2, {f"stage {ctx.rank}": torch.tensor(0), "count": torch.tensor(0)})
        assert ctx.load_state(own, strict=False) == 2
        ctx.save_state(3, loading | own)
        listening = [
            each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN" and each.pid in family()
        ]
        assert set(listening) == {"127.0.0.1"}, "torchrun's store listens on other addresses"
        return ctx.restart_count

    caller = psutil.Process().pid

    def family():
        return [each.pid for each in psutil.Process(caller).children(recursive=True)]

    assert train() == 0
