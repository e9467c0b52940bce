"""From what the ranks returned to the value that is the task's. Every rank comes here once all have returned."""

from typing import Any

from ..errors import DistributedError
from ..runtime.job import Worker
from .directories import unite_directories
from .merging import Part
from .output_types import Values

#: Stands for the return value of a rank that has raised ``IgnoreOutputs``.
IGNORED = object()


class Outputs:
    """One rank's return value, split into the task's outputs."""

    def __init__(self, sdk: Values, value: Any, worker: Worker) -> None:
        self._sdk, self._worker, self._types, self._is_tuple = sdk, worker, sdk.kinds, sdk.is_tuple(value)
        parts = () if value is IGNORED else value if self._is_tuple else [value]
        is_whole = isinstance(parts, tuple | list) and len(parts) == len(self._types)
        self._values = dict(zip(self._types, parts, strict=True)) if is_whole else {}
        self._value = value

    def of_one_rank(self, root: int) -> Any:
        """Returns the task's value on rank ``root``."""
        return self._as_returned(unite_directories(self._values, root, self._sdk, self._worker))

    def of_all_ranks(self) -> tuple[int, Any]:
        """Returns a rank, and on that rank the task's value, with the parts of all ranks."""
        root = self._lowest_rank_with_a_value()
        values, merged = unite_directories(self._values, None, self._sdk, self._worker), {}
        for name, kind in self._types.items():
            part = Part(name, values.get(name), root, self._worker, self._sdk)
            join = Part.join_lists if kind.is_list else self._sdk.join_frames if kind.is_frame else Part.join_by_key
            merged[name] = join(part)
        return root, self._as_returned(merged)

    def _as_returned(self, values: dict[str, Any]) -> Any:
        if not self._values:  # The SDK says what is wrong with it, if anything is.
            return self._value
        return tuple(values.values()) if self._is_tuple else next(iter(values.values()))

    def _lowest_rank_with_a_value(self) -> int:
        """``None`` is a value only where it is the one output's, and that output is optional."""
        client, kinds = self._worker.client, list(self._types.values())
        is_optional = len(kinds) == 1 and kinds[0].is_optional
        has_value = self._value is not IGNORED and (self._value is not None or is_optional)
        if has_value and kinds and not self._values:
            length = f" of length {len(self._value)}" if isinstance(self._value, tuple | list) else ""
            raise DistributedError(
                f"{self._sdk.task_name} has {len(kinds)} outputs, but this rank returned a "
                f"{type(self._value).__name__}{length}. Return a tuple with a value or None for each."
            )
        ranks = client.gather("told whether it has a value", has_value)
        root: int = client.broadcast("chosen the output rank", ranks.index(True) if True in ranks else 0)
        return root
