"""The layouts of a state in format 1, which stored none. They follow from the paths that torch keeps for its keys."""

from collections.abc import Mapping
from typing import Any

from .optimizers import MEMBERS
from .reading import Reading
from .trees import Layout, Path


def read_layouts(reading: Reading, kinds: Mapping[str, str], equal: list[str], rank_file: Any) -> dict[str, Layout]:
    """``rank_file`` has the objects of this rank, or at another world size of rank 0. ``equal`` names shared ones."""
    layouts = {name: Layout(kind, details={"counts_batches": False, "groups": []}) for name, kind in kinds.items()}
    for key, (name, *path) in reading.metadata.planner_data.items():
        layout = layouts.setdefault(name, Layout("tensor"))  # Only rank 0's names were listed.
        depth = {"module": 1, "optimizer": 2 if path[:1] in (["state"], ["param_groups"]) else 1}.get(layout.kind, 0)
        if layout.kind == "optimizer" and path[0] == "param_groups" and path[2] in MEMBERS:
            layout.details["groups"] += [{"params": []}] if path[2] == "params" else []
        else:
            _put(layout.items, (tuple(path[:depth]), *path[depth:]), key)
    for name, value in rank_file["objects"].items():
        if name in layouts:
            layouts[name].items[()], reading.values[name] = name, value
            layouts[name].details["epoch"] = rank_file["sampler_epochs"].get(name)
            reading.differing |= {name} - {*equal}
    return layouts


def _put(container: Any, path: Path, key: str) -> None:
    """A number in the path stands for a place in a list, and anything else for a key."""
    at, *rest = path
    if isinstance(at, int):
        container.extend([None] * (at + 1 - len(container)))
    else:
        container.setdefault(at, None)
    if not rest:
        container[at] = key
        return
    if container[at] is None:
        container[at] = [] if isinstance(rest[0], int) else {}
    _put(container[at], tuple(rest), key)
