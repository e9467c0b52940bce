"""``output_rank="all"``: one value from the parts that all ranks have returned for an output."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ..errors import DistributedError
from ..frameworks import portable
from ..runtime.job import Worker
from .fingerprints import fingerprint
from .nested import named_parts, with_parts
from .output_types import Values


@dataclass(frozen=True)
class Part:
    """This rank's value for one output. Every rank calls the same method, and ``root`` gets the whole."""

    name: str
    #: ``None`` if this rank has no part.
    value: Any
    root: int
    worker: Worker
    sdk: Values

    def join_lists(self) -> list[Any] | None:
        if not (parts := self.gather_literals(self.value)):
            return None
        return [item for part in parts for item in self.sdk.decode(self.name, part)]

    def join_by_key(self) -> Any:
        """Joins dicts by key and dataclasses by field. Anywhere else, all values that the ranks have must agree."""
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
        """``root`` gets those of the ranks whose value is not ``None``, in their order."""
        own = None if value is None else base64.b64encode(self.sdk.encode(self.name, portable(value))).decode()
        parts = self.worker.client.gather(f"converted {self.name}", own, root=self.root)
        return [base64.b64decode(part) for part in parts if part is not None]

    def _describe(self, value: Any, place: str) -> Iterator[tuple[str, str]]:
        """Yields each place in the value, with a text that is equal for values that can be joined."""
        if (parts := named_parts(value)) is not None:
            yield place, "dict" if isinstance(value, dict) else type(value).__qualname__
            if (extra := getattr(value, "model_extra", None)) is not None:  # Only declared fields are joined.
                yield f"the extra fields of {place}", fingerprint(extra, self.sdk.content_of)
            for key, part in parts.items():
                if part is None and isinstance(value, dict):
                    yield f"{place}[{key!r}] is None", ""  # The key has to reach the whole, with or without a value.
                yield from self._describe(part, f"{place}[{key!r}]")
        elif value is not None:
            yield place, fingerprint(value, self.sdk.content_of, self.sdk.kinds[self.name].holds_files)


def _joined(first: Any, second: Any) -> Any:
    if (own := named_parts(first)) is None or (other := named_parts(second)) is None:
        return second if first is None else first
    if isinstance(first, dict):  # It is a decoded copy, and copying it again for each rank would take quadratic time.
        first.update({key: _joined(own.get(key), part) for key, part in other.items()})
        return first
    return with_parts(first, {key: _joined(own[key], part) for key, part in other.items()})
