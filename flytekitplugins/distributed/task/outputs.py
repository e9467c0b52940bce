"""Joins the values that all ranks have returned for one output, for ``output_rank="all"``."""

import base64
import copy
import os
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, fields, is_dataclass
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import DistributedError
from ..frameworks import portable
from ..frameworks.content import content_hash, unique_hash
from ..runtime.rank.worker import Worker
from ..storage.listings import describe, list_files
from .sdk import Values


def named_parts(value: Any) -> Mapping[Any, Any] | None:
    """Returns a dict's items or a dataclass's or pydantic model's fields by name, or ``None`` for other values.

    Flyte's own classes, such as ``FlyteFile``, count as other values.
    """
    if isinstance(value, dict):
        return value
    if isinstance(value, type) or any(
        each.__module__.split(".")[0] in ("flytekit", "flyte") for each in type(value).__mro__
    ):
        return None
    names = [each.name for each in fields(value)] if is_dataclass(value) else getattr(type(value), "model_fields", None)
    return None if names is None else {name: getattr(value, name, None) for name in names}


def with_parts(value: Any, changes: Mapping[Any, Any]) -> Any:
    """Returns a copy of a list, tuple, dict or dataclass with ``changes`` applied, or the value itself if none."""
    if not changes:
        return value
    if isinstance(value, list | tuple):
        elements = [changes.get(index, each) for index, each in enumerate(value)]
        return getattr(value, "_make", tuple if isinstance(value, tuple) else list)(elements)
    changed = copy.copy(value)
    for name, part in changes.items():
        (type(changed).__setitem__ if isinstance(value, dict) else object.__setattr__)(changed, name, part)
    return changed


def fingerprint(value: Any, content_of: Callable[[Any], Any], paths_are_files: bool = False) -> str:
    """Returns a hash that is equal for equal values on any host, whatever a dict's order or a tensor's device.

    ``content_of`` is :meth:`Values.content_of`. With ``paths_are_files``, a plain path is hashed by the content of the
    file or directory that it names.
    """

    def canonical(value: Any, paths_are_files: bool) -> Any:
        if (content := content_of(value)) is not NotImplemented:
            return content
        if paths_are_files and isinstance(value, str | Path):
            return content_at(value)
        if is_dataclass(value) and not isinstance(value, type):
            return [canonical(getattr(value, each.name, None), False) for each in fields(value)]
        if hasattr(type(value), "model_fields"):
            return canonical(dict(value), False)
        if isinstance(value, Mapping):
            pairs = ([fingerprint(key, content_of), canonical(item, paths_are_files)] for key, item in value.items())
            return sorted(fingerprint(pair, content_of) for pair in pairs)
        if isinstance(value, Set):
            return sorted(fingerprint(each, content_of) for each in value)
        return [canonical(each, paths_are_files) for each in value] if isinstance(value, list | tuple) else value

    try:
        return content_hash(canonical(value, paths_are_files))
    except Exception:
        return unique_hash()


def content_at(path: str | os.PathLike[str]) -> Any:
    if os.path.isdir(path):
        return list_files(Path(path))
    return describe(Path(path)) if os.path.isfile(path) else str(path)


def join_arrow(tables: list[Any], *, may_be_pandas: bool) -> Any:
    """Concatenates the ranks' Arrow tables.

    With ``may_be_pandas``, tables that pandas wrote are concatenated by pandas, since Arrow would ignore the index.
    """
    import pyarrow

    if may_be_pandas and find_spec("pandas") and all(table.schema.pandas_metadata for table in tables):
        return join_pandas([table.to_pandas() for table in tables])
    return pyarrow.concat_tables(_with_rows(tables), promote_options="default")


def join_pandas(frames: list[Any]) -> Any:
    import pandas

    frames = _with_rows(frames)
    # Rows are renumbered only if every frame has the default index 0, 1, 2 and so on. Other indexes identify rows.
    numbered = all(each.index.name is None and each.index.equals(pandas.RangeIndex(len(each))) for each in frames)
    return pandas.concat(frames, ignore_index=numbered)


def _with_rows(frames: list[Any]) -> list[Any]:
    """Drops the empty data frames, whose guessed column types would change those of the concatenated frame.

    If all frames are empty, the one with the most columns is kept.
    """
    return [frame for frame in frames if len(frame)] or [max(frames, key=lambda frame: frame.shape[1])]


@dataclass(frozen=True)
class Part:
    """This rank's share of one task output. All ranks call the same join method, and rank ``root`` gets the result."""

    name: str
    #: What this rank returned for the output, or ``None`` if it contributes nothing.
    value: Any
    root: int
    worker: Worker
    sdk: Values

    def join_lists(self) -> list[Any] | None:
        if not (parts := self.gather_literals(self.value)):
            return None
        return [item for part in parts for item in self.sdk.decode(self.name, part)]

    def join_by_key(self) -> Any:
        """Merges the ranks' dicts by key and dataclasses by field. Raises if ranks differ in any other value."""
        client = self.worker.client
        by_rank = client.gather(
            f"compared {self.name}", dict(self._describe(portable(self.value), self.name)), root=self.root
        )
        owners: dict[str, int] = {}
        for rank, described in enumerate(by_rank):
            for place, digest in described.items():
                if by_rank[owner := owners.setdefault(place, rank)][place] != digest:
                    raise DistributedError(
                        f'With output_rank="all", ranks {owner} and {rank} returned different values for {place}, and '
                        "one of them would be lost. Lists, data frames, directories and dicts with different keys are "
                        "joined. Return one of those, or return None on all ranks but one."
                    )
        needed = client.broadcast(f"chosen the parts of {self.name}", sorted({*owners.values()}), root=self.root)
        if needed in ([], [self.root]):
            return self.value
        parts = self.gather_literals(self.value if self.worker.place.rank in needed else None)
        return reduce(_joined, (self.sdk.decode(self.name, each) for each in parts), None)

    def gather_literals(self, value: Any) -> list[bytes]:
        """Gathers the ranks' serialised values on rank ``root``, in rank order, leaving out those that are ``None``."""
        own = None if value is None else base64.b64encode(self.sdk.encode(self.name, portable(value))).decode()
        parts = self.worker.client.gather(f"converted {self.name}", own, root=self.root)
        return [base64.b64decode(part) for part in parts if part is not None]

    def _describe(self, value: Any, place: str) -> Iterator[tuple[str, str]]:
        """Yields each nested position in the value, with a fingerprint that must match for two ranks to be merged."""
        if (parts := named_parts(value)) is not None:
            yield place, "dict" if isinstance(value, dict) else type(value).__qualname__
            # A pydantic model's extra (undeclared) fields are not merged across ranks, so all ranks must return the
            # same values for them.
            if (extra := getattr(value, "model_extra", None)) is not None:
                yield f"the extra fields of {place}", fingerprint(extra, self.sdk.content_of)
            for key, part in parts.items():
                if part is None and isinstance(value, dict):
                    # The merged dict must have the key even if its value is None.
                    yield f"{place}[{key!r}] is None", ""
                yield from self._describe(part, f"{place}[{key!r}]")
        elif value is not None:
            yield place, fingerprint(value, self.sdk.content_of, self.sdk.kinds[self.name].holds_files)


def _joined(first: Any, second: Any) -> Any:
    if (own := named_parts(first)) is None or (other := named_parts(second)) is None:
        return second if first is None else first
    # The merged dict is updated in place, since copying it once per rank would take quadratic time. This is safe
    # because it is a copy, not the user's own dict.
    if isinstance(first, dict):
        first.update({key: _joined(own.get(key), part) for key, part in other.items()})
        return first
    return with_parts(first, {key: _joined(own[key], part) for key, part in other.items()})
