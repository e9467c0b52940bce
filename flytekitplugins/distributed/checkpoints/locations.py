"""Says where a job saves its checkpoints, and finds the checkpoints of earlier attempts and recovered executions."""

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
    """The root folders in which a job looks for checkpoints. Each list is newest first."""

    #: The checkpoint roots of this execution's attempts. The first is the root that this attempt saves to.
    own: tuple[str, ...]
    #: The checkpoint roots of the failed executions that this execution recovers. They are only read.
    recovered: tuple[str, ...] = ()


@dataclass(frozen=True)
class Locations:
    """The root folder that a job saves checkpoints to, and the links to other attempts' roots.

    Without ``checkpoint_dir``, each Flyte attempt has a root of its own.
    """

    root: str
    #: The previous attempt's checkpoint root.
    previous: str | None = None
    #: In the first attempt of a recovered execution, the checkpoint root of the failed execution's last attempt.
    recovered: str | None = None
    #: The file to which this attempt writes the URI of its checkpoint root. An attempt cannot derive another attempt's
    #: root, but it can derive where that attempt's pointer file is.
    pointer: str | None = None
    #: The pointer files that name the earlier attempts' checkpoint roots, newest first.
    earlier_pointers: tuple[str, ...] = ()
    #: The pointer file that the next attempt will write. If the file exists, a retry has started.
    next_pointer: str | None = None
    #: Whether a batch job that is requeued, as by Slurm, would use this checkpoint root again.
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
        """Writes the list of earlier checkpoint roots into this attempt's root.

        Flyte gives a recovered execution only the last attempt's root, so that root has to lead to the others.
        """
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
