"""The order in which DDP sums its gradients, which a resumed run needs in order to equal an undisturbed one.

DDP takes its first step with one grouping of the gradients, and then regroups them in the order in which they became
ready. On more than two ranks the grouping decides how the sums are rounded. A resumed run would take one more step with
the first grouping, so it is first shown the order. That needs private names of DDP, which are all in this file.
"""

import re
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


def orders_in(module: torch.nn.Module) -> list[list[int]]:
    """Returns the order of each DDP wrapper in the module. It is empty where there is none to be restored."""
    return [_order_of(each) if _regroups(each) else [] for each in _wrappers(module)]


def show_orders(module: torch.nn.Module, orders: list[list[int]]) -> None:
    """All ranks call it, since it takes one all-reduce of zeros."""
    for ddp, order in zip(_wrappers(module), orders, strict=False):
        if order and _regroups(ddp) and not _order_of(ddp):
            has_sparse_gradients = any(getattr(each, "sparse", False) is True for each in ddp.modules())
            count = ddp._get_ddp_logging_data()["num_parameter_tensors"]
            if sorted(order) == list(range(count)) and not has_sparse_gradients:
                _show(ddp.reducer, order, list(ddp.parameters()))


def _wrappers(module: torch.nn.Module) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, DistributedDataParallel)]


def _regroups(ddp: Any) -> bool:
    """A communication hook may have state, which an extra all-reduce would change, so such a model is left alone."""
    is_usual = not (ddp.find_unused_parameters or ddp.static_graph or getattr(ddp, "_comm_hooks", True))
    has_reducer = hasattr(getattr(ddp, "reducer", None), "_autograd_hook") and not getattr(
        ddp, "_use_python_reducer", 0
    )
    return is_usual and has_reducer and ddp.process_group.size() > 2


def _order_of(ddp: Any) -> list[int]:
    if "rebuilt_per_bucket_param_indices" not in ddp._get_ddp_logging_data():
        ddp.logger.set_runtime_stats_and_log()  # DDP itself would do that only as the next step begins.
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
    # The reducer finishes only at the end of a backward pass. This one reaches no parameter, so none of their hooks.
    stand_in = torch.zeros((), device=parameters[0].device, requires_grad=True)
    stand_in.register_hook(mark_ready)
    stand_in.backward()
    for each, gradient in zip(parameters, gradients, strict=True):
        each.grad = gradient
