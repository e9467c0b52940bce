"""A load fills the tensors that an optimizer has, since a GPU may have no room for a second copy."""

import pytest
import torch
from torch import optim
from torch.utils._python_dispatch import TorchDispatchMode

from flytekitplugins.distributed import get_context
from flytekitplugins.distributed.checkpoints.torch_state.trees import address_of, walk
from tests.checkpoints import state_cases as cases
from tests.checkpoints.state_cases import on_ranks, resumes_exactly, snapshot


def tensors_of(optimizer):
    local = getattr(optimizer, "optim", optimizer)
    everything = walk([list(local.state.values()), optimizer.param_groups])
    return [each for each in everything if isinstance(each, torch.Tensor)]


class Casts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._to_copy.default and args[0].dim() > 0
        return func(*args, **(kwargs or {}))


STEPPED = {
    "Adam": lambda: cases.training(cases.replicated()),
    "fused": cases.with_optimizer(lambda model: optim.AdamW(model.parameters(), torch.tensor(0.02), fused=True)),
    "FSDP2": lambda: cases.training(cases.sharded()),
    "ZeRO": cases.with_optimizer(cases.zero),
    "Adafactor": cases.CASES["Adafactor"],
    "slots of any type": cases.CASES["slots of any type"],
}


def moved_by_a_load() -> list[str]:
    (ctx := get_context()).init_process_group()
    moved = []
    for name, build in STEPPED.items():
        state, step = build()
        step(1)
        ctx.save_state(1, state)
        saved = snapshot(state)
        step(2)
        before = tensors_of(state["optimizer0"])  # They stay alive, so that no new tensor can get their addresses.
        with Casts() as casts:
            ctx.load_state(state)
        assert snapshot(state) == saved, name
        if casts.count or set(map(address_of, before)) != set(map(address_of, tensors_of(state["optimizer0"]))):
            moved.append(name)
    return moved


def test_an_optimizer_that_has_stepped_keeps_its_tensors():
    assert on_ranks(2, moved_by_a_load) == []


def with_a_rate(change, *, is_default=True):
    """Two groups share a tensor as their rate, which ``change`` gets before each step."""

    def build():
        model, rate = cases.network(), torch.tensor(0.05)
        groups = [{"params": model[index].parameters(), **({} if is_default else {"lr": rate})} for index in (0, 2)]
        optimizer = optim.Adam(groups, **({"lr": rate} if is_default else {}))
        return cases.training(model, optimizer, shared=True, before=lambda step: change(optimizer, rate, step))

    return build


def replace_rates(optimizer, rate, step):
    for index, group in enumerate(optimizer.param_groups):
        group["lr"] = rate / (step + index)


class Aliasing(optim.Optimizer):
    """After its first step, its slots share memory with each other and with the parameter."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            slots, zeros = self.state[parameter], torch.zeros_like(parameter)
            if slots:
                slots.update(
                    {name: each + number + parameter.grad for number, (name, each) in enumerate(slots.items())}
                )
                parameter -= 0.01 * sum(slots.values())
            else:
                slots.update(a=zeros, b=zeros, itself=parameter.detach(), wide=torch.zeros(1).expand_as(parameter))


def aliased():
    state, step = cases.training(model := cases.network(), Aliasing(model.parameters(), {}), shared=True)
    step(50)
    return state, step


RISKY = {
    "a rate that is filled": with_a_rate(lambda _, rate, step: rate.fill_(0.1 / step)),
    "a group's own rate that is filled": with_a_rate(lambda _, rate, step: rate.mul_(0.9), is_default=False),
    "a rate that is filled only later": with_a_rate(
        lambda _, rate, step: step > 4 and rate.mul_(0.5), is_default=False
    ),
    "a rate from which others are computed": with_a_rate(replace_rates),
    "slots that share memory": aliased,
}


def is_exact(name: str) -> list[bool]:
    get_context().init_process_group()
    return [resumes_exactly(RISKY[name], 3)]


@pytest.mark.parametrize("name", RISKY)
def test_tensors_that_the_program_holds_too_have_the_right_values(name):
    assert on_ranks(1, is_exact, name=name) == [True]


def devices_of_the_rate() -> list[str]:
    ctx, model = get_context(), cases.network()
    ctx.save_state(1, {"model": model, "optimizer": optim.Adam(model.parameters(), torch.tensor(0.1))})
    optimizer = optim.Adam(model.parameters())
    optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")  # The only other device that is always there.
    ctx.load_state({"model": model, "optimizer": optimizer})
    return [optimizer.param_groups[0]["lr"].device.type]


def test_a_rate_stays_on_its_device_wherever_it_was_saved():
    assert on_ranks(1, devices_of_the_rate) == ["meta"]
