"""From what the ranks returned to the value that is the task's. Every rank comes here once all have returned."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from ..checkpoints import folders
from ..diagnosis.faults import name_ranks, name_some
from ..runtime import Worker
from .fingerprints import fingerprint
from .merging import Part
from .output_types import Values

#: Stands for the return value of a rank that has raised ``IgnoreOutputs``.
IGNORED = object()


class Outputs:
    """One rank's return value, split into the task's outputs."""

    def __init__(self, sdk: Values, value: Any, worker: Worker) -> None:
        self._sdk, self._worker, self._types, self._is_tuple = sdk, worker, sdk.kinds, sdk.is_tuple(value)
        parts = () if value is IGNORED else value if self._is_tuple else [value]
        self._values = dict(zip(self._types, parts, strict=False)) if isinstance(parts, tuple | list) else {}
        self._value = value

    def of_one_rank(self, root: int) -> Any:
        """Returns the task's value on rank ``root``."""
        for name in self._types:
            self._warn_of_files_left_behind(name, root)
        return self._value

    def of_all_ranks(self) -> tuple[int, Any]:
        """Returns a rank, and on that rank the task's value, with all ranks' lists, frames and directories."""
        root = self._lowest_rank_with_a_value()
        merged: dict[str, Any] = {}
        for name, kind in self._types.items():
            part = Part(name, self._values.get(name), root, self._worker, self._sdk)
            if kind.is_list:
                merged[name] = part.join_lists()
            elif kind.is_frame:
                merged[name] = self._sdk.join_frames(part)
            elif kind.is_directory and (united := part.unite_directories()) is not None:
                merged[name] = united
            else:
                source = self._choose_one_value(name, root)
                self._warn_of_files_left_behind(name, source)
                if source != root:
                    merged[name] = part.take_from(source)
        if not merged or len(self._values) != len(self._types):
            return root, self._value
        values = tuple({**self._values, **merged}.values())
        return root, values if self._is_tuple else values[0]

    def _lowest_rank_with_a_value(self) -> int:
        """``None`` is a value only where it is the one output's, and that output is optional."""
        client, kinds = self._worker.client, list(self._types.values())
        is_optional = len(kinds) == 1 and kinds[0].is_optional
        has_value = self._value is not IGNORED and (self._value is not None or is_optional)
        if has_value and kinds and len(self._values) != len(kinds):
            client.warn(
                f"{self._sdk.task_name} has {len(kinds)} outputs, but rank {self._worker.place.rank} returned a "
                f"{type(self._value).__name__} with values for {len(self._values)}. Return a tuple with a value or "
                "None for each."
            )
        ranks = client.gather("told whether it has a value", has_value)
        root: int = client.broadcast("chosen the output rank", ranks.index(True) if True in ranks else 0)
        return root

    def _choose_one_value(self, name: str, root: int) -> int:
        """Returns the rank whose value is kept for an output that cannot be merged, and warns of those that differ."""
        value = self._values.get(name)
        own = None if value is None else fingerprint(value, self._sdk.content_of, self._types[name].holds_files)
        prints = self._worker.client.gather(f"compared {name}", own, root=root)
        source = root
        if own is None and not self._types[name].is_optional:
            source = next((rank for rank, other in enumerate(prints) if other), root)
        if differing := [rank for rank, other in enumerate(prints) if other not in (None, prints[source])]:
            self._worker.client.warn(
                f"Output {name} is rank {source}'s, and the different value of {name_ranks(differing)} is dropped: "
                'output_rank="all" joins only lists, data frames and local directories. Return a list to keep every '
                "rank's value, or return None on the other ranks."
            )
        return int(self._worker.client.broadcast(f"chosen a value for {name}", source, root=root))

    def _warn_of_files_left_behind(self, name: str, root: int) -> None:
        if len(self._worker.place.hosts) == 1 or not self._types[name].holds_directories:
            return
        host = self._worker.place.current_host
        own = [file for folder in self._folders_in(self._values.get(name)) for file in folders.names_in(folder)]
        gathered = self._worker.client.gather(f"listed {name}", [host, own], root=root)
        if lacking := sorted({file for other, files in gathered if other != host for file in files} - set(own)):
            self._worker.client.warn(
                f"Output {name} is the one on {host}, and lacks files that other hosts returned: {name_some(lacking)}. "
                'Set output_rank="all" to keep them, with the directory as an output of its own.'
            )

    def _folders_in(self, value: Any, *, nested: bool = False) -> Iterator[Path]:
        """The local directories that a value is or holds. Inside another value, a plain string is no directory."""
        if self._sdk.is_directory(value) or (isinstance(value, str | Path) and not nested):
            yield from filter(None, [self._sdk.local_folder(value)])
        elif isinstance(value, list | dict) or is_dataclass(value):
            parts = value if isinstance(value, list) else value.values() if isinstance(value, dict) else _fields(value)
            for part in parts:
                yield from self._folders_in(part, nested=True)


def _fields(value: Any) -> list[Any]:
    return [getattr(value, each.name, None) for each in fields(value)]
