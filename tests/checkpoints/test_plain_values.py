"""Numbers, strings, ``None``, dicts, lists and dataclasses in a state."""

import math
import os
import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from flytekitplugins.distributed import DistributedError, get_context
from flytekitplugins.distributed.testing import fake_context
from tests.checkpoints.state_cases import on_ranks, snapshot


@dataclass
class Progress:
    epoch: int = 0
    losses: list = field(default_factory=list)


@pytest.fixture
def ctx():
    with fake_context() as context:
        yield context


def restored(ctx, saved, into, **options):
    ctx.save_state(1, saved)
    assert ctx.load_state(into, **options) == 1
    return into


def test_containers_are_restored_in_place_and_the_rest_is_replaced(ctx):
    @dataclass(frozen=True, slots=True)
    class Local:
        name: str
        inner: Progress

    def build(number):
        counts = defaultdict(lambda: 0, {number: number})
        nested = {"log": [number], "mean": torch.tensor(float(number)), "seen": {number}}
        return {
            "counts": counts,
            "nested": nested,
            "record": Local(str(number), Progress(number)),
            "list": [number] * number,
        }

    state = {**build(1), "best": math.inf, "name": "", "none": 0, "later": None, "votes": Counter(a=1)}
    held = [*state.values()][:4], state["nested"]["log"], state["nested"]["mean"], state["record"].inner
    saved = {**build(2), "best": numpy.float32(0.5), "name": "é", "none": None, "later": [1], "votes": Counter(b=2)}
    assert restored(ctx, saved, state) == saved
    assert held == ([*saved.values()][:4], [2], 2, Progress(2)) and state["counts"]["new"] == 0


def random_value(draw, depth=0):
    makers = [
        lambda: draw.choice([None, True, "", "text", 2**70, -0.0, math.inf, 1j, b"", (1, [2]), numpy.bool_(1)]),
        lambda: torch.full([draw.randint(1, 2)] * draw.randint(0, 2), draw.random()),
        lambda: [random_value(draw, depth + 1) for _ in range(draw.randint(0, 3))],
        lambda: [random_value(draw, depth + 1)] * 2,
        lambda: {
            draw.choice([0, "0", "a.b", (1, 2)]): random_value(draw, depth + 1) for _ in range(draw.randint(0, 3))
        },
    ]
    return draw.choice(makers[: 2 if depth > 2 else None])()


def test_any_value_comes_back_exactly_into_any_other(ctx):
    draw = random.Random(int(os.environ.get("SOAK_SEED", 0)))
    for _ in range(6):
        saved, state = ({str(name): random_value(draw) for name in range(40)} for _ in range(2))
        expected = snapshot(saved)
        assert snapshot(restored(ctx, saved, state)) == expected


def test_a_models_own_tensors_are_restored_through_its_state_dict_and_never_overwritten_by_a_copy(ctx):
    trained, best, model = (nn.Linear(2, 2) for _ in range(3))
    state = restored(ctx, {"model": trained, "best": best.state_dict()}, {"model": model, "best": model.state_dict()})
    assert snapshot([model, state["best"]]) == snapshot([trained, best.state_dict()])
    restored(ctx, {"weights": best.state_dict()}, {"weights": model.state_dict()})
    assert snapshot(model) == snapshot(best)


def test_a_field_that_was_added_is_refused_unless_the_load_is_not_strict(ctx):
    @dataclass
    class Longer(Progress):
        tokens: int = 7

    with pytest.raises(DistributedError, match=r"it has no progress\.tokens\. Pass strict=False"):
        restored(ctx, {"progress": Progress(3)}, {"progress": Longer()})
    assert restored(ctx, {"progress": Progress(3)}, {"progress": Longer()}, strict=False) == {"progress": Longer(3)}


def test_an_object_that_stands_in_two_places_stays_one_only_if_it_was_one_at_the_save(ctx):
    saved, both = {"best": [1], "last": [2]}, []
    assert restored(ctx, saved, {"best": both, "last": both}) == saved
    logs = restored(ctx, {"logs": [shared := [1], shared, [1]]}, {"logs": [own := []] * 3})["logs"]
    assert logs == [[1]] * 3 and [each is own for each in logs] == [True, True, False]


def test_none_gives_way_to_a_dataclass(ctx):
    assert restored(ctx, {"best": Progress(3, [1])}, {"best": None}) == {"best": Progress(3, [1])}


@pytest.mark.parametrize("is_nested", [False, True])
def test_other_containers_and_generators_are_restored_in_place(ctx, is_nested):
    def build(seed):
        generators = [random.Random(seed), numpy.random.default_rng(seed), numpy.random.RandomState(seed)]
        return [{seed}, deque([seed], 3), numpy.full(2, seed), *generators]

    def state_of(values):
        return {"all": {"of": tuple(values)}} if is_nested else dict(zip("abcdef", values, strict=True))

    restored(ctx, state_of(saved := build(1)), state_of(own := build(2)))
    assert (own[0], own[1], own[2].tolist()) == ({1}, deque([1]), [1, 1])
    assert [each.random() for each in own[3:]] == [each.random() for each in saved[3:]]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"nets": {"critic": [nn.Linear(1, 1)]}}, r"state\['nets'\] holds a Linear.*a name of its own"),
        ({"progress": Progress(losses=[torch.Generator()])}, "holds a Generator"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)]).state_dict()}, "not its state_dict"),
        ({"rate": torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1).state_dict()}, "is a copy"),
        ({"scaler": torch.amp.GradScaler("cpu").state_dict()}, "is a copy"),
        ({"helper": SimpleNamespace()}, "is a SimpleNamespace, which cannot be restored in place"),
        ({"helpers": [SimpleNamespace(model=nn.Linear(1, 1))]}, "holds a Linear"),
        ({"weights": [nn.Parameter(torch.ones(1))]}, "holds a Parameter"),
        ({"loaders": {"train": DataLoader([1])}}, "holds a DataLoader"),
        (MappingProxyType({"count": 1}), "state has to be a dict"),
    ],
)
def test_what_would_not_be_restored_is_refused(ctx, state, message):
    with pytest.raises(TypeError, match=message):
        ctx.save_state(1, state)


def counts(names: list[str]) -> list[str]:
    ctx = get_context()
    ctx.init_process_group()
    state = dict.fromkeys(names)
    if ctx.load_state(state) is None:
        ctx.save_state(1, {"own": {"samples": ctx.rank}, "shared": 5})
    return [str(state)]


def test_each_rank_gets_its_own_and_another_world_size_only_what_was_equal(tmp_path):
    on_ranks(2, counts, tmp_path, names=["own"])
    assert on_ranks(2, counts, tmp_path, names=["own"]) == [str({"own": {"samples": rank}}) for rank in (0, 1)]
    assert on_ranks(1, counts, tmp_path, names=["shared"]) == ["{'shared': 5}"]
    with pytest.raises(DistributedError, match="own differed between the ranks"):
        on_ranks(1, counts, tmp_path, names=["own"])
