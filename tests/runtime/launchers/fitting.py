"""Fit y = 3x. The weight is the same for any number of ranks that divides the batch, if their gradients meet."""

import torch

# A group outlives its task, as it does when a DDP model is still referred to. The next task must start all the same.
GROUPS = []


def fit(ctx):
    ctx.init_process_group()
    GROUPS.append(torch.distributed.group.WORLD)
    x = torch.arange(12, dtype=torch.float64)[ctx.rank :: ctx.world_size]
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(((weight * x - 3 * x) ** 2).mean(), weight)
        torch.distributed.all_reduce(gradient)
        weight.data -= 0.005 * gradient / ctx.world_size
    return weight.item()
