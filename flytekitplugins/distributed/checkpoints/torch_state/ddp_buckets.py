"""Saves and restores the order of DDP's gradient buckets, so that a resumed run equals an uninterrupted run.

DDP takes its first step with an initial bucketing, and then rebuilds its buckets in the order in which the gradients
became ready. On more than two ranks, the bucketing affects the rounding of the all-reduce. A resumed run would take one
more step with the initial bucketing, so the saved order is replayed to DDP first. That needs private names of DDP,
which are all in this file.
"""

import re
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def orders_in(module: torch.nn.Module) -> list[list[int]]:
    """Returns each DDP wrapper's parameter indices in the order that their gradients come, or [] if that is fixed."""
    return [_order_of(each) if _regroups(each) else [] for each in _wrappers(module)]


def show_orders(module: torch.nn.Module, orders: list[list[int]]) -> None:
    """Replays saved gradient orders to the module's DDP wrappers.

    All ranks must call it, since it all-reduces zeros.
    """
    for ddp, order in zip(_wrappers(module), orders, strict=False):
        if order and _regroups(ddp) and not _order_of(ddp):
            has_sparse_gradients = any(getattr(each, "sparse", False) is True for each in ddp.modules())
            count = ddp._get_ddp_logging_data()["num_parameter_tensors"]
            if sorted(order) == list(range(count)) and not has_sparse_gradients:
                _show(ddp.reducer, order, list(ddp.parameters()))


def _wrappers(module: torch.nn.Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, DistributedDataParallel)]


def _regroups(ddp: Any) -> bool:
    """Returns whether a DDP wrapper's bucket order affects its results and can safely be replayed.

    A model with a communication hook is left alone, because the replay's all-reduce could change the hook's state.
    """
    is_usual = not (ddp.find_unused_parameters or ddp.static_graph or getattr(ddp, "_comm_hooks", True))
    has_reducer = hasattr(getattr(ddp, "reducer", None), "_autograd_hook") and not getattr(
        ddp, "_use_python_reducer", 0
    )
    return is_usual and has_reducer and ddp.process_group.size() > 2


def _order_of(ddp: Any) -> list[int]:
    if "rebuilt_per_bucket_param_indices" not in ddp._get_ddp_logging_data():
        # DDP itself would log its bucket order only at the start of the next step.
        ddp.logger.set_runtime_stats_and_log()
    logged = ddp._get_ddp_logging_data()
    text = logged.get("rebuilt_per_bucket_param_indices") or logged.get("prev_iteration_grad_ready_order_indices", "")
    return [int(each) for each in re.findall(r"[0-9]+", text)]


def _show(reducer: Any, order: list[int], parameters: list[torch.Tensor]) -> None:
    def mark_ready(gradient: torch.Tensor) -> None:
        for index in order:
            reducer._autograd_hook(index)

    gradients = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    reducer.prepare_for_forward()
    reducer.prepare_for_backward([])
    # DDP's reducer finishes only at the end of a backward pass. This dummy pass reaches no parameter, so it runs no
    # parameter's hooks.
    stand_in = torch.zeros((), device=parameters[0].device, requires_grad=True)
    stand_in.register_hook(mark_ready)
    stand_in.backward()
    for each, gradient in zip(parameters, gradients, strict=True):
        each.grad = gradient
