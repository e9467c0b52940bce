"""Reads, merges and restores the running totals of torchmetrics' metrics, which a module's state dict leaves out."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch


def is_metric(module: object) -> bool:
    return hasattr(type(module), "metric_state") and hasattr(type(module), "update_count")


def totals_of(metric: Any) -> dict[str, Any]:
    """Returns a metric's state, plus the extra counters and tensors of wrappers such as ``Running``."""
    others = {
        name: each
        for name, each in vars(metric).items()
        if (isinstance(each, torch.Tensor) or (type(each) is int and name[0] == "_"))
        and name not in ("_computed", "_forward_cache")
    }
    return {**others, **metric.metric_state}


def set_totals(metric: Any, shares: Sequence[Mapping[str, Any]]) -> None:
    """Gives a metric the totals of one rank, or those of several ranks merged as the metric would when it syncs."""
    metric.reset()  # reset() drops any result that the metric has cached.
    for name in shares[0] if shares else ():
        values, reduce = [each[name] for each in shares], metric._reductions.get(name)
        if isinstance(values[0], list):
            total: Any = [each for value in values for each in value]
        else:
            total = reduce(torch.stack(values)) if reduce and len(values) > 1 else values[0]
        setattr(metric, name, total)
