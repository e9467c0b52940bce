"""Reads ``save_state()`` checkpoints in format 1, which has no layouts, by rebuilding them from torch's key paths."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from .entries import StateEntry
from .optimizers import MEMBERS
from .reading import Reading
from .trees import Layout, Leaves, Path, keys_in


def read_layouts(
    reading: Reading, index: Mapping[str, Any], rank_file: Any, entries: Sequence[StateEntry]
) -> dict[str, Layout]:
    """Returns the layout of each entry in a format 1 checkpoint, by name.

    ``rank_file`` is the content of this rank's rank-N.pt, or of rank 0's at another world size.
    """
    kinds = index["kinds"]
    layouts = {name: Layout(kind, details={"counts_batches": False, "groups": []}) for name, kind in kinds.items()}
    for key, (name, *path) in reading.metadata.planner_data.items():
        # In checkpoint format 1, state.json lists only rank 0's entries. Any other entry is treated as a tensor.
        layout = layouts.setdefault(name, Layout("tensor"))
        depth = {"module": 1, "optimizer": 2 if path[:1] in (["state"], ["param_groups"]) else 1}.get(layout.kind, 0)
        if layout.kind == "optimizer" and path[0] == "param_groups" and path[2] in MEMBERS:
            layout.details["groups"] += [{"params": []}] if path[2] == "params" else []
        else:
            _put(layout.items, (tuple(path[:depth]), *path[depth:]), key)
    for name, value in rank_file["objects"].items():
        if name in layouts:
            layouts[name].items[()], reading.values[name] = name, value
            layouts[name].details["epoch"] = rank_file["sampler_epochs"].get(name)
            reading.differing |= {name} - {*index["equal"]}
    for entry in (each for each in entries if each.kind == kinds.get(each.name) == "module"):
        stored = layouts[entry.name].items
        stored.update(_with_containers_of(entry.collect(Leaves()).items, stored))
    return layouts


def _with_containers_of(present: Any, stored: Any) -> Any:
    """Completes a stored tree with the empty containers, dict types and key types of the module's current state.

    Format 1 recorded none of the three.
    """
    if isinstance(present, list) and isinstance(stored, list):
        return [*map(_with_containers_of, present, stored), *stored[len(present) :]]
    if not (isinstance(present, dict) and isinstance(stored, dict)):
        return present if stored is None else stored
    merged, keys = copy.copy(present), {str(key): key for key in present}
    merged.clear()
    for key, part in {**{key: None for key in present if not keys_in(present[key])}, **stored}.items():
        own = keys.get(key, key)
        merged[own] = _with_containers_of(present.get(own), part)
    return merged


def _put(container: Any, path: Path, key: str) -> None:
    """Puts ``key`` into nested containers at ``path``, creating a list for an int and a dict for any other index."""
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
