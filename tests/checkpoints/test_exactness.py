"""Whatever ``save_state()`` accepts comes back exactly on each rank, and what the ranks share is stored once."""

import json
import os
import random
import shutil
import traceback
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from flytekitplugins.distributed import DistributedError, get_context
from flytekitplugins.distributed.frameworks.content import condense, content_hash, tensor_hash
from tests.checkpoints import state_cases as cases
from tests.checkpoints.state_cases import CASES, Holder, on_ranks, resumes_exactly, snapshot

#: `make soak` sets more.
STATES, FIRST_STATE = int(os.environ.get("RANDOM_STATES", 8)), int(os.environ.get("SOAK_SEED", 0))


def inexact_cases(names: list[str]) -> list[str]:
    get_context().init_process_group()
    inexact = []
    for name in names:
        print(name)
        # After its first step DDP has seen the order of the gradients, and has not regrouped them yet.
        if not all(resumes_exactly(CASES[name], saved_at) for saved_at in ((3, 1) if name == "DDP" else (3,))):
            inexact.append(name)
    return inexact


COMMON = ["DDP", "batch norm and dropout", "stages", "ZeRO with a scheduler", "FSDP2 with tied weights"]
#: On two ranks the order of a sum cannot change its bits, and a mesh has no second dimension.
NEED_FOUR_RANKS = [
    "DDP",
    "a step before the load",
    "FSDP2 over tensor parallelism",
    "hybrid sharding",
    "FSDP2 in each stage",
]


@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        pytest.param(2, COMMON, id="common"),
        pytest.param(2, sorted(CASES.keys() - {*COMMON, *NEED_FOUR_RANKS}), id="rare", marks=pytest.mark.slow),
        pytest.param(4, NEED_FOUR_RANKS, id="four ranks", marks=pytest.mark.slow),
        pytest.param(2, list(CASES), id="all on two ranks", marks=pytest.mark.soak),
        pytest.param(4, list(CASES), id="all on four ranks", marks=pytest.mark.soak),
    ],
)
def test_a_resumed_run_equals_an_undisturbed_one(ranks, names):
    assert on_ranks(ranks, inexact_cases, names=names) == []


class RandomState:
    """Draws a state whose structure follows from ``seed``. Its values follow from ``variant`` too."""

    def __init__(self, seed, variant):
        self.structure, self.variant, self.rank = random.Random(seed), variant, get_context().rank

    def state(self):
        state = {}
        for number in range(self.structure.randint(1, 4)):
            self.structure.choice([self.add_model, self.add_model, self.add_tensor, self.add_object])(
                state, str(number)
            )
        return state

    def owner(self):
        """A number that is the same on all ranks, on some, or on none."""
        return self.structure.choice([0, 0, self.rank, self.rank // 2, self.rank % 2])

    def generator(self):
        return random.Random(f"{self.structure.random()} {self.owner()} {self.variant}")

    def tensor(self, generator, shape=None):
        shape = [generator.randrange(4) for _ in range(generator.randrange(3))] if shape is None else shape
        dtype = generator.choice([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.cfloat])
        values = torch.randn(shape, generator=torch.Generator().manual_seed(generator.getrandbits(32)))
        return (values * 3).to(dtype)

    def nested(self, generator, depth=0):
        def several():
            return [self.nested(generator, depth + 1) for _ in range(generator.randrange(3))]

        choices = [
            lambda: self.tensor(generator),
            lambda: self.tensor(generator, [2, 2]).to_sparse(),
            lambda: generator.choice([None, 0, 1.5, True, "text", b"bytes", {1, 2}]),
            several,
            lambda: tuple(several()),
            lambda: dict(zip(generator.sample([0, "0", 1, "a", "a.0", (1, 2), None], 3), several(), strict=False)),
        ]
        return generator.choice(choices[: 3 if depth == 3 else None])()

    def add_tensor(self, state, name):
        state[f"{name}-{self.owner()}"] = self.tensor(self.generator())

    def add_object(self, state, name):
        state[name] = Holder(self.nested(self.generator()))

    def add_model(self, state, name):
        layers = [cases.Remembering(self.nested(self.generator())) for _ in range(self.structure.randint(1, 2))]
        for layer in layers:
            layer.register_buffer("seen", self.tensor(self.generator(), [self.owner() + 1]).real.float())
            torch.manual_seed(self.generator().getrandbits(32))
            layer.reset_parameters()
        model = nn.ModuleDict({f"layer{index}of{self.owner()}": each for index, each in enumerate(layers)})
        parameters = list(model.parameters())
        if self.structure.random() < 0.3:  # One that is in no module.
            parameters.append(torch.full([2], self.generator().random(), requires_grad=True))
        kind = self.structure.choice([torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adafactor])
        optimizer = kind(parameters, lr=self.generator().random())
        for parameter in parameters:
            gradient = self.generator().random()
            parameter.grad = torch.full_like(parameter, gradient) if gradient < 0.8 else None
        optimizer.step()
        state |= {name: model, f"{name}'s optimizer": optimizer}


def inexact_seeds() -> list[str]:
    ctx, inexact = get_context(), []
    ctx.init_process_group()
    for seed in range(FIRST_STATE, FIRST_STATE + STATES):
        saved, other = (RandomState(seed, variant).state() for variant in ("saved", "other"))
        before = snapshot(saved)
        try:
            ctx.save_state(seed, saved)
            ctx.load_state(other)
        except Exception:
            inexact.append(f"{seed}: {traceback.format_exc()}")
        if not before == snapshot(saved) == snapshot(other):
            inexact.append(str(seed))
    return inexact


@pytest.mark.timeout(400 + 2 * STATES)
def test_each_rank_gets_its_own_part_of_a_random_state_back_bit_for_bit():
    assert on_ranks(3, inexact_seeds) == []


def stored_size() -> int:
    ctx = get_context()
    ctx.init_process_group()
    torch.manual_seed(0)
    shared, own = nn.Linear(512, 512), torch.full([512, 512], float(ctx.rank // 2))
    ctx.save_state(1, {"model": shared, "average": Holder(shared.weight * 2), "of each pair": own})
    return sum(file.stat().st_size for file in ctx.load_checkpoint().path.iterdir())


def test_each_value_is_stored_once_however_many_ranks_have_it():
    assert 4 * 2**20 < on_ranks(4, stored_size) < 4.2 * 2**20


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8])
def test_any_small_change_of_a_large_tensor_changes_its_hash_and_what_a_gpu_would_condense_it_to(dtype):
    def hashes(tensor):
        return tensor_hash(tensor), tensor_hash(condense(tensor.view(torch.uint8)))

    generator, row = random.Random(0), 8191 * 8 // dtype.itemsize
    tensor = torch.arange(4 * row + 5).remainder(113).add(1).to(dtype)
    changes = [-tensor, tensor.flip(0), tensor.roll(1), tensor.roll(row)]
    for distance in (1, 8, row, 2 * row, generator.randrange(row)):
        at, changed = generator.randrange(row), tensor.clone()
        changed[[at, at + distance]] = tensor[[at + distance, at]]
        changes += [] if torch.equal(changed, tensor) else [changed]
    for at in (0, generator.randrange(len(tensor)), -1):
        changes.append(changed := tensor.clone())
        changed.view(torch.uint8)[at] ^= 1
    assert hashes(torch.cat([tensor[:1], tensor])[1:]) == hashes(tensor)
    assert all(new != old for changed in changes for new, old in zip(hashes(changed), hashes(tensor), strict=True))


def test_equal_values_have_one_hash_however_they_are_laid_out():
    matrix = torch.arange(6.0).reshape(2, 3)
    assert content_hash([matrix.T.contiguous().T, {8, 0}]) == content_hash([matrix, {0, 8}])
    assert (
        content_hash(matrix.to_sparse()) == content_hash(matrix.to_sparse()) != content_hash((matrix + 1).to_sparse())
    )


def mixed_state(seed):
    """A trunk and an optimizer that all ranks share, beside a buffer, a generator and an expert of each rank's own."""
    rank = get_context().rank
    torch.manual_seed(seed)
    model = nn.ModuleDict({"trunk": nn.Linear(2, 2), "expert": nn.Linear(2, 2, bias=False)})
    model.register_buffer("mean", torch.tensor(seed + rank))
    nn.init.constant_(model["expert"].weight, seed + rank)
    optimizer = cases.zero(model["trunk"])
    for each in model["trunk"].parameters():
        each.grad = torch.full_like(each, seed)
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "generator": torch.Generator().manual_seed(seed + rank)}


def saves_mixed_state() -> None:
    ctx = get_context()
    ctx.init_process_group()
    stages = nn.ModuleDict({f"stage{ctx.rank}": nn.Embedding.from_pretrained(torch.full([1, 1], float(ctx.rank)))})
    ctx.save_state(7, mixed_state(10) | {"stages": stages, f"own {ctx.rank}": torch.tensor(ctx.rank)})


def loads_mixed_state() -> None:
    ctx = get_context()
    ctx.init_process_group()
    state, saved = mixed_state(20), mixed_state(10)
    untouched = snapshot(state["model"])
    with pytest.raises(DistributedError, match=r"by 3 rank.* by 2, .*model.expert.weight differed.*strict=False"):
        ctx.load_state(state)
    assert snapshot(state["model"]) == untouched
    with pytest.raises(DistributedError, match="no rank would get 'own 2'"):
        ctx.load_state({f"own {ctx.rank}": torch.tensor(0)})

    assert ctx.load_state(state | {"added": (added := torch.tensor(5))}, strict=False) == 7
    assert snapshot([state["model"]["trunk"], state["optimizer"]]) == snapshot(
        [saved["model"]["trunk"], saved["optimizer"]]
    )
    own = state["model"]["expert"].weight[0, 0], state["generator"].initial_seed()
    assert (state["model"].mean, added, *own) == (10, 5, 20 + ctx.rank, 20 + ctx.rank)

    # The pipeline is cut elsewhere now.
    stages = nn.ModuleDict({f"stage{number}": nn.Embedding(1, 1) for number in [[0, 1], [2]][ctx.rank]})
    ctx.load_state({"stages": stages, "generator": state["generator"]})
    assert all(name == f"stage{each.weight.item():.0f}" for name, each in stages.items())


def test_at_another_world_size_what_differed_is_refused_and_strict_false_restores_the_rest(root, capsys):
    on_ranks(3, saves_mixed_state, root)
    on_ranks(2, loads_mixed_state, root)
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "was restored in part" in line]
    assert "model.expert.weight differed" in warning and "no tensor 'added'" in warning


def test_a_stored_state_of_format_1_keeps_its_containers_and_says_that_it_has_no_master_weights(root):
    def loads() -> None:
        ctx, master = get_context(), torch.zeros(1, requires_grad=True)
        layers = nn.ModuleList(map(cases.Remembering, [{}, {"cache": {}, "n": 0}, Counter(a=0), {7: 0}]))
        assert ctx.load_state({"model": layers}) == 1
        saved = [{}, {"cache": {}, "n": 1}, Counter(a=1), {7: 1}]
        assert snapshot([each.memory for each in layers]) == snapshot(saved)
        state = {"model": layers, "optimizer": torch.optim.SGD([master])}
        with pytest.raises(DistributedError, match=r"no value for optimizer's parameter #0.*strict=False"):
            ctx.load_state(state)
        assert ctx.load_state(state, strict=False) == 1 and state["optimizer"].param_groups[0]["lr"] == 0.5

    shutil.copytree(Path(__file__).with_name("format-1-with-extra-state"), root)
    on_ranks(1, loads, root)


def sample_state():
    """What the stored samples hold, after two steps on two ranks."""
    ctx = get_context()
    ctx.init_process_group()
    layers = cases.Remembering({"calls": 0, "sums": [torch.zeros(2)]}), nn.BatchNorm1d(cases.WIDTH)
    state, step = cases.training(cases.sharded(nn.Sequential(*layers)), shared=True)
    sampler = DistributedSampler(range(16))
    state |= {
        "scheduler": torch.optim.lr_scheduler.StepLR(state["optimizer0"], 1, 0.5),
        "loader": StatefulDataLoader(range(16), batch_size=2, sampler=sampler),
        "epoch": torch.tensor(0),
    }
    return state, step


def sample_summary(state):
    weights, slots = state["model"][0].weight.full_tensor(), state["optimizer0"].state[state["model"][0].weight]
    memory = state["model"][0].memory
    tensors = weights, slots["exp_avg"].full_tensor(), slots["step"], state["model"][1].running_mean, memory["sums"][0]
    rates = state["optimizer0"].param_groups[0]["lr"], state["scheduler"].last_epoch
    return [[each.tolist() for each in tensors], memory["calls"], *rates, state["epoch"].item()]


def loads_a_sample(with_loader: bool) -> list[str]:
    state, _ = sample_state()
    loader = state["loader"] if with_loader else state.pop("loader")
    assert get_context().load_state(state) == 2
    return [json.dumps([sample_summary(state), [each.tolist() for each in loader]])]


@pytest.mark.parametrize("name", ["format-1-of-two-ranks", "state-format-2"])
def test_a_stored_state_of_two_ranks_keeps_opening_at_its_own_size_and_at_another(name, root):
    shutil.copytree(Path(__file__).with_name(name), root)
    expected = json.loads((root / "expected.json").read_text())
    assert list(map(json.loads, on_ranks(2, loads_a_sample, root, with_loader=True))) == expected
    assert json.loads(on_ranks(1, loads_a_sample, root, with_loader=False)[0])[0] == expected[0][0]
    with pytest.raises(DistributedError, match="loader counts the batches"):
        on_ranks(1, loads_a_sample, root, with_loader=True)
