"""Where a job's checkpoints go, and how it finds those of the attempts and the execution before it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..concurrency import in_parallel
from ..errors import DistributedError
from ..storage.files import Storage
from .format import FORMAT

_HISTORY = "earlier.json"


@dataclass(frozen=True)
class Roots:
    """The folders that hold a job's checkpoints, as found by whichever process loads. Each list is newest first."""

    #: This execution's, beginning with the one that is written to.
    own: tuple[str, ...]
    #: Those of the executions that this one recovers. They are read and never changed.
    recovered: tuple[str, ...] = ()


@dataclass(frozen=True)
class Locations:
    """Where a job saves, as the task process tells its ranks. Without ``checkpoint_dir`` each attempt has a root."""

    root: str
    #: The previous attempt's root.
    previous: str | None = None
    #: For a first attempt that recovers an execution, the root of that execution's last attempt.
    recovered: str | None = None
    #: An older root cannot be derived from a newer one. So each attempt writes the name of its root to a pointer
    #: file, whose place the other attempts can derive.
    pointer: str | None = None
    #: Newest first.
    earlier_pointers: tuple[str, ...] = ()
    #: Where the next attempt will write its pointer.
    next_pointer: str | None = None
    #: Whether a batch job would come back to this root after a requeue.
    outlives_a_requeue: bool = False

    def find_roots(self, storage: Storage) -> Roots:
        if self.recovered:
            earlier = _history(storage, self.recovered) or Roots(())
            return Roots((self.root,), (self.recovered, *earlier.own, *earlier.recovered))
        pointers = in_parallel(lambda uri: _read(storage, uri, root=str), self.earlier_pointers)
        known = list(filter(None, [self.previous, *(pointer["root"] for pointer in pointers if pointer)]))
        earlier = next(filter(None, (_history(storage, root) for root in known)), Roots(()))
        return Roots(tuple(dict.fromkeys([self.root, *known, *earlier.own])), earlier.recovered)

    def write_pointer(self, storage: Storage) -> None:
        if self.pointer:
            storage.write(self.pointer, FORMAT.encode(root=self.root))

    def write_history(self, storage: Storage) -> None:
        """Records the earlier roots in this one, since a recovery is told only of an execution's last attempt."""
        if self.previous or self.recovered:
            roots = self.find_roots(storage)
            storage.write(f"{self.root}/{_HISTORY}", FORMAT.encode(own=roots.own[1:], recovered=roots.recovered))
            self.write_pointer(storage)


def _history(storage: Storage, root: str) -> Roots | None:
    found = _read(storage, f"{root}/{_HISTORY}", own=list, recovered=list)
    return Roots(tuple(found["own"]), tuple(found["recovered"])) if found else None


def _read(storage: Storage, uri: str, **kinds: type) -> Mapping[str, Any] | None:
    data = storage.read(uri)
    try:
        return None if data is None else FORMAT.decode(uri, data, **kinds)
    except ValueError as error:
        raise DistributedError(
            f"{uri} should say where earlier checkpoints are, but is damaged ({error}). Remove it to go on without it."
        ) from error
