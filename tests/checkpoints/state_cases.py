"""States that have to come back exactly. Each case returns new objects and a function for one step."""

import copy
from collections import OrderedDict, defaultdict

import torch
import torch.distributed as dist
from flytekit import task
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from flytekitplugins.distributed import Distributed, get_context

WIDTH = 6


def snapshot(value):
    """Plain values that are equal only if all types and bits are."""
    if isinstance(value, torch.Tensor):
        part = (value.to_local() if isinstance(value, DTensor) else value).detach()
        data = torch.cat([part.to_dense().flatten(), part.to_dense().new_zeros(2)]).view(torch.uint8).tolist()
        return getattr(value, "placements", None), value.dtype, value.layout, tuple(value.shape), data
    if isinstance(value, dict):
        return type(value), {(type(key), key): snapshot(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value), list(map(snapshot, value))
    if isinstance(value, optim.Optimizer):
        local = getattr(value, "optim", value)
        return snapshot([local.state_dict(), [group["params"] for group in value.param_groups]])
    if isinstance(value, nn.Module):
        metrics = [each for each in value.modules() if hasattr(each, "update_count")]
        totals = [(each.metric_state, each.update_count, each.update_count and each.compute()) for each in metrics]
        return snapshot([value.state_dict(), totals])
    return snapshot(value.state_dict()) if hasattr(value, "state_dict") else (type(value), value)


def on_ranks(ranks, function, root=None, **inputs):
    config = Distributed(nnodes=ranks, checkpoint_dir=root, inputs_may_change=True, output_rank="all")
    return task(function, task_config=config)(**inputs)


def resumes_exactly(build, saved_at):
    ctx, endings = get_context(), []
    for seed in (1, 2):
        torch.manual_seed(seed)
        state, step = build()
        if seed == 1:
            for number in range(1, saved_at + 1):
                step(number)
            ctx.save_state(saved_at, state)
        else:
            assert ctx.load_state(state) == saved_at
        for number in range(saved_at + 1, 7):
            step(number)
        endings.append(snapshot(state))
    return endings[0] == endings[1]


def network(last=WIDTH):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, last))


def replicated(module=None):
    return DistributedDataParallel(module or network())


def of_this_rank(build=network):
    torch.manual_seed(torch.initial_seed() + 1000 * (dist.get_rank() + 1))
    return build()


def stage():
    return of_this_rank(lambda: nn.Sequential(OrderedDict({f"stage{dist.get_rank()}": nn.Linear(WIDTH, WIDTH)})))


def mesh(*names, first=None):
    size = dist.get_world_size()
    return init_device_mesh("cpu", (first, size // first) if names else (size,), mesh_dim_names=names or None)


def batch(step, *, shared=False):
    return torch.randn(
        5, WIDTH, generator=torch.Generator().manual_seed(step + (0 if shared else 97 * dist.get_rank()))
    )


def training(model, *optimizers, shared=False, before=None, after=None, **others):
    optimizers = optimizers or [optim.Adam(model.parameters(), lr=0.02)]

    def step(number):
        if before:
            before(number)
        model.zero_grad()
        dtype = next(model.parameters()).dtype
        model(batch(number, shared=shared).to(dtype)).float().pow(2).mean().backward()
        for each in optimizers:
            each.step()
        if after:
            after(number)

    return {"model": model, **{f"optimizer{index}": each for index, each in enumerate(optimizers)}, **others}, step


def with_optimizer(make, build=replicated):
    return lambda: training(model := build(), make(model))


class Remembering(nn.Linear):
    def __init__(self, memory):
        super().__init__(WIDTH, WIDTH)
        self.memory = memory

    def get_extra_state(self):
        return copy.deepcopy(self.memory)

    def set_extra_state(self, state):
        self.memory = state


def remembering(first, update):
    def build():
        model = Remembering(copy.deepcopy(first))
        return training(model, shared=True, after=lambda step: setattr(model, "memory", update(model.memory, step)))

    return build


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Preconditioned(optim.Optimizer):
    """Its slots have integer keys, a string, and types other than the parameter's."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            slots = self.state[parameter]
            slots.setdefault("phase", "warm-up")
            slots["seen"] = slots.get("seen", torch.tensor(2**40)) + 1
            slots["precise"] = slots.get("precise", 0) + parameter.grad.double() / 3
            by_axis = slots.setdefault("by_axis", {})
            for axis in range(parameter.dim()):
                by_axis[axis] = by_axis.get(axis, 0) + parameter.grad.abs().sum(axis)
            parameter -= 0.01 * slots["precise"] / (1 + sum(each.mean() for each in by_axis.values()))


def tied(model):
    model[2].weight = model[0].weight
    return model


def unfrozen_later():
    model = network()
    return training(model, shared=True, before=lambda step: model[0].requires_grad_(step > 4))


def group_added_later():
    model = nn.Sequential(network(), nn.Linear(WIDTH, 2))
    optimizer = optim.AdamW(model[0].named_parameters())

    def unfreeze(step):
        if step == 2:
            optimizer.add_param_group({"params": model[1].named_parameters(), "lr": 0.3})

    state, step = training(model, optimizer, shared=True, before=unfreeze)
    return {"body": model[0], "head": model[1], "optimizer": state["optimizer0"]}, step


def quasi_newton():
    model = network()
    optimizer = optim.LBFGS(model.parameters(), lr=0.05, max_iter=4)

    def loss(number):
        model.zero_grad()
        (value := model(batch(number, shared=True)).pow(2).mean()).backward()
        return value

    return {"model": model, "optimizer": optimizer}, lambda number: optimizer.step(lambda: loss(number))


def scheduled(make=lambda model: optim.Adam(model.parameters(), lr=torch.tensor(0.02))):
    optimizer = make(model := replicated())
    scheduler = optim.lr_scheduler.MultiStepLR(optimizer, [3, 5], 0.5)
    return training(model, optimizer, after=lambda _: scheduler.step(), scheduler=scheduler)


def zero(model):
    return ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=0.02)


def zero_consolidated():
    optimizer = zero(model := replicated())
    return training(model, optimizer, after=lambda _: optimizer.consolidate_state_dict())


def zero_by_its_local_optimizer():
    state, step = with_optimizer(zero)()
    return {**state, "optimizer0": state["optimizer0"].optim}, step


def stepped_before_the_load():
    state, step = training(replicated())
    step(50)
    return state, step


def strided():
    model = network()
    model[0].weight = nn.Parameter(torch.randn(WIDTH, 3 * WIDTH)[:, ::3])
    model[2].weight = nn.Parameter(torch.randn(WIDTH, WIDTH).T)
    return training(model, shared=True)


def own_tensors():
    state = {"count": torch.tensor(0), "seat": torch.zeros(dist.get_world_size()), "history": torch.zeros(0)}

    def step(number):
        state["count"] += dist.get_rank() + 1
        state["seat"][dist.get_rank()] += 1
        state["history"] = torch.cat([state["history"], batch(number)[0].double()])

    return state, step


def own_names():
    model = of_this_rank()
    state, step = training(model, optim.Adam(model.parameters(), lr=0.1 / (dist.get_rank() + 1)))
    return {f"{name} of {dist.get_rank()}": each for name, each in state.items()}, step


def own_groups(model):
    weight, bias = model.parameters()
    return optim.AdamW([{"params": [weight]}, *([{"params": [bias], "lr": 0.5}] if dist.get_rank() else [])])


def experts_beside_ddp():
    model = network()
    model[2] = of_this_rank(lambda: nn.Linear(WIDTH, WIDTH))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
    return training(replicated(model))


def sparse(make):
    def build():
        optimizer = make((model := nn.Embedding(12, WIDTH, sparse=True)).parameters())

        def step(number):
            model.zero_grad()
            model(torch.tensor([number, 0])).pow(2).sum().backward()
            optimizer.step()

        return {"model": model, "optimizer": optimizer}, step

    return build


def changing_buffers():
    model = network()
    model.register_buffer("edges", torch.eye(WIDTH).to_sparse())
    model.register_buffer("cache", None)
    model.register_buffer("queue", torch.zeros(0))
    model.register_buffer("promoted", torch.tensor(2.0**24))
    model.register_buffer("dropped", torch.zeros(1))

    def change(step):
        model.edges = (model.edges.to_dense() + (batch(step).T @ batch(step) > 2)).to_sparse()
        model.cache = batch(step) + (0 if model.cache is None else model.cache)
        model.promoted = model.promoted.double() + 1
        model.dropped = None if step == 2 else model.dropped
        model.queue = torch.cat([model.queue, batch(step)[0]])
        model[0].register_buffer("late", getattr(model[0], "late", torch.zeros(1)) + 1)

    return training(model, shared=True, after=change)


def observed():
    observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
    return training(nn.Sequential(network(), observer), shared=True)


def normalised():
    wrap = nn.utils.parametrizations
    return training(
        replicated(nn.Sequential(*(each(nn.Linear(WIDTH, WIDTH)) for each in (wrap.spectral_norm, wrap.weight_norm))))
    )


def averaged():
    average = optim.swa_utils.AveragedModel((model := replicated()).module)
    return training(model, after=lambda _: average.update_parameters(model.module), average=average)


def master_weights():
    model = replicated(network().bfloat16())
    masters = [each.detach().float().requires_grad_() for each in model.parameters()]
    optimizer = optim.Adam(masters, lr=0.02)

    def step(number):
        model.zero_grad()
        model(batch(number).bfloat16()).float().pow(2).mean().backward()
        for master, each in zip(masters, model.parameters(), strict=True):
            master.grad = each.grad.float()
        optimizer.step()
        for master, each in zip(masters, model.parameters(), strict=True):
            each.data.copy_(master)

    return {"model": model, "optimizer": optimizer}, step


def metrics():
    import torchmetrics

    alone = {"sync_on_compute": False}
    mean, history = torchmetrics.MeanMetric(**alone), torchmetrics.CatMetric(**alone)
    running = torchmetrics.wrappers.Running(torchmetrics.SumMetric(**alone), window=4)
    extremes = torchmetrics.wrappers.MinMaxMetric(torchmetrics.MeanMetric(**alone), **alone)
    several = torchmetrics.MetricCollection(
        {"mse": torchmetrics.MeanSquaredError(**alone), "rmse": torchmetrics.MeanSquaredError(False, **alone)}
    )

    def step(number):
        for metric in (mean, running):
            metric.update(batch(number))
        history.update(batch(number)[0])
        several.update(batch(number), batch(0))
        extremes.update(torch.tensor(10.0 - number))
        extremes.compute()

    inner = nn.ModuleDict({"history": history, "running": running, "extremes": extremes})
    return {"mean": mean, "several": several, "inside a module": inner}, step


def namesakes():
    model, other = nn.Linear(WIDTH, WIDTH), torch.ones(WIDTH, requires_grad=True)
    model.register_forward_hook(lambda _, __, output: output * other)
    optimizer = optim.Adam([*model.parameters(), other])
    return training(model, optimizer, shared=True, before=lambda _: optimizer.zero_grad(), bias=other)


def sharded(model=None, over=None):
    return fully_shard(model or network(), mesh=over or mesh())


def evaluated():
    """After an evaluation, FSDP2 leaves whole parameters in the module, which are not the optimizer's."""
    state, step = training(model := sharded(), after=torch.no_grad()(lambda _: model(batch(0))))
    with torch.no_grad():
        model(batch(0))
    return state, step


def tensor_parallel(over=None):
    model = nn.Sequential(nn.Linear(WIDTH, 8), nn.GELU(), nn.Linear(8, WIDTH))
    return parallelize_module(model, over or mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})


def two_dimensions():
    both = mesh("data", "tensor", first=dist.get_world_size() // 2)
    return training(sharded(tensor_parallel(both["tensor"]), both["data"]), shared=True)


def sharded_stages():
    both = mesh("stage", "data", first=2)
    torch.manual_seed(torch.initial_seed() + both["stage"].get_local_rank())
    return training(sharded(over=both["data"]))


def shards_in_an_object():
    """An average that is made at the first step, and tensors whose copies are not what their placements say."""
    model, average, odd = sharded(), Holder(None), Holder(None)

    def update(step):
        weight = model[0].weight.detach()
        average.value = {0: weight.clone() if average.value is None else (average.value[0] + weight) / 2}
        odd.value = [DTensor.from_local(batch(step), weight.device_mesh, [each]) for each in (Partial(), Replicate())]

    return training(model, after=update, average=average, odd=odd)


def matrices_and_vectors(model):
    matrices, vectors = ([each for each in model.parameters() if each.dim() == size] for size in (2, 1))
    return training(model, optim.Muon(matrices), optim.AdamW(vectors))


def one_optimizer_each():
    kinds, model = (optim.NAdam, optim.ASGD, optim.Rprop, optim.Adagrad), replicated()
    return training(model, *(kind([each]) for kind, each in zip(kinds, model.parameters(), strict=True)))


CASES = {
    "DDP": lambda: training(replicated()),
    "tied weights": lambda: training(replicated(tied(network()))),
    "a frozen layer": lambda: training(replicated(nn.Sequential(network().requires_grad_(False), network()))),
    "a layer that is unfrozen later": unfrozen_later,
    "Muon beside AdamW": lambda: matrices_and_vectors(replicated()),
    "Adafactor": with_optimizer(lambda model: optim.Adafactor(model.parameters())),
    "four more optimizers": one_optimizer_each,
    "LBFGS": quasi_newton,
    "bfloat16": lambda: training(replicated(network().bfloat16())),
    "a scheduler and a tensor as the rate": scheduled,
    "named parameters": with_optimizer(lambda model: optim.Adam(model.named_parameters())),
    "batch norm and dropout": lambda: training(
        replicated(nn.Sequential(network(), nn.BatchNorm1d(WIDTH), nn.Dropout()))
    ),
    "strided parameters": strided,
    "a group that is added later": group_added_later,
    "a step before the load": stepped_before_the_load,
    "a module of each rank's own": lambda: training(of_this_rank()),
    "a shape of each rank's own": lambda: training(network(WIDTH + dist.get_rank())),
    "tensors of each rank's own": own_tensors,
    "names of each rank's own": own_names,
    "stages": lambda: training(stage()),
    "a rate for each stage": with_optimizer(
        lambda model: optim.Adam(model.parameters(), 0.1 ** dist.get_rank()), stage
    ),
    "groups for each stage": with_optimizer(own_groups, stage),
    "experts beside DDP": experts_beside_ddp,
    "ZeRO with a scheduler": lambda: scheduled(zero),
    "ZeRO, consolidated": zero_consolidated,
    "ZeRO's local optimizer": zero_by_its_local_optimizer,
    "sparse momentum": sparse(lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.8)),
    "SparseAdam": sparse(optim.SparseAdam),
    "buffers that are sparse, grow or appear": changing_buffers,
    "extra state with integer keys": remembering(
        {0: 0, "0": torch.zeros(2)}, lambda old, n: {0: old[0] + n, "0": old["0"] + n}
    ),
    "extra state that gains keys": remembering(
        defaultdict(int), lambda old, n: defaultdict(int, {**old, (n, "a"): {}})
    ),
    "extra state that starts as None": remembering(None, lambda old, n: (batch(n), old)),
    "extra state that is a list": remembering([], lambda old, n: [*old, n]),
    "an observer": observed,
    "a lazy module": lambda: training(nn.LazyLinear(3), shared=True),
    "parametrizations": normalised,
    "an average of the weights": averaged,
    "slots of any type": with_optimizer(lambda model: Preconditioned(model.parameters())),
    "master weights": master_weights,
    "a tensor and a parameter of one name": namesakes,
    "FSDP2 with tied weights": lambda: training(sharded(tied(network()))),
    "FSDP2 with empty shards": lambda: training(sharded(network(1))),
    "FSDP2 with Muon": lambda: matrices_and_vectors(sharded()),
    "FSDP2 after an evaluation": evaluated,
    "tensor parallelism": lambda: training(tensor_parallel(), shared=True),
    "FSDP2 over tensor parallelism": two_dimensions,
    "hybrid sharding": lambda: training(sharded(over=mesh("copy", "shard", first=dist.get_world_size() // 2))),
    "FSDP2 in each stage": sharded_stages,
    "shards in an object": shards_in_an_object,
}
