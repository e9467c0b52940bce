"""``save_state()`` and ``load_state()`` in a rank: what all ranks do together around torch's reading and writing."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..frameworks.torch_state import per_rank, sharded
from ..frameworks.torch_state.parts import Parts
from ..runtime import Worker
from . import layout
from .failures import explained
from .layout import Folder
from .partial_copy import PartialCopy
from .storage import Storage
from .transfers import LOADED, SAVING

_INDEX = "state.json"


@dataclass(frozen=True)
class _Index:
    """What a saved state holds. Rank 0 writes it among the checkpoint's files, and every rank reads it."""

    world_size: int
    #: "module", "optimizer", "tensor" or "object", by name.
    kinds: dict[str, str]
    #: The objects whose state was equal on all ranks, and so can be restored at another world size.
    equal: list[str]


def save(state: Mapping[str, Any], saving: AbstractContextManager[Path], worker: Worker) -> None:
    rank, world_size = worker.place.rank or 0, worker.place.world_size or 1
    parts = Parts.of(state, world_size)
    with saving as folder:
        try:
            sharded.write(parts, folder, rank)
            hashes = worker.client.gather("written its state", per_rank.write(parts.per_rank, folder / _own_file(rank)))
            if rank == 0:
                equal = [name for name, own in hashes[0].items() if all(each.get(name) == own for each in hashes)]
                (folder / _INDEX).write_bytes(layout.encode(**asdict(_Index(world_size, parts.kinds, equal))))
        except OSError:
            with explained(f"write the state to {folder}"):
                raise


def load(state: Mapping[str, Any], find: Callable[[], Folder | None], storage: Storage, worker: Worker) -> int | None:
    client, place = worker.client, worker.place
    parts = Parts.of(state, place.world_size or 1)
    client.gather("called load_state()")
    path = worker.folder / LOADED / f"parts-{place.restart_count}-{client.barriers_passed}"
    for left_by_a_failure in set(path.parent.glob("parts-*")) - {path} if place.local_rank == 0 else ():
        shutil.rmtree(left_by_a_failure, ignore_errors=True)
    with client.busy(), client.together():
        folder = find()
        unused = (
            _restore(parts, PartialCopy(storage, folder, path, worker.folder / SAVING), folder, worker)
            if folder
            else []
        )
        # The stages of a pipeline each use a part of a module's keys.
        unused_by_rank = client.gather(f"loaded the state of step {folder and folder.step}", unused)
        if unused_by_rank and (surplus := set(unused).intersection(*unused_by_rank)):
            raise DistributedError(
                f"The checkpoint has {name_some(sorted(surplus))}, which the model lacks. {sharded.ANOTHER_MODEL}"
            )
        client.gather("checked the loaded state")
    if place.local_rank == 0:
        shutil.rmtree(path, ignore_errors=True)
    return folder.step if folder else None


def _restore(parts: Parts, copy: PartialCopy, folder: Folder, worker: Worker) -> list[str]:
    index, rank, world_size = _read_index(copy, folder), worker.place.rank or 0, worker.place.world_size
    if absent := [f"{kind} {name!r}" for name, kind in parts.kinds.items() if index.kinds.get(name) != kind]:
        held = name_some([f"{kind} {name!r}" for name, kind in index.kinds.items()], 8)
        raise DistributedError(
            f"The checkpoint at {folder.uri} has no {name_some(absent)}, but only {held}. Leave the others out of "
            "state, or set another checkpoint_dir to start afresh."
        )
    copy.whole(sharded.METADATA)
    unused = sharded.read(parts, copy.path, partial(copy.parts, is_intact=sharded.is_intact))
    if index.world_size == world_size:
        per_rank.read(parts.per_rank, copy.whole(_own_file(rank)), with_random=True)
        return unused
    if equal := {name: each for name, each in parts.per_rank.items() if name in index.equal}:
        per_rank.read(equal, copy.whole(_own_file(0)), with_random=False)
    if rank == 0:
        rest = [*(repr(name) for name in parts.per_rank if name not in equal), "the random generators"]
        worker.client.warn(
            f"The state of step {folder.step} was saved by {index.world_size} rank(s) and is loaded by {world_size}. "
            f"What belonged to each rank was not restored: {', '.join(rest)}."
        )
    return unused


def _read_index(copy: PartialCopy, folder: Folder) -> _Index:
    try:
        if _INDEX in copy.files:
            data = copy.whole(_INDEX).read_bytes()
            return _Index(**layout.decode(f"{folder.files}/{_INDEX}", data, world_size=int, kinds=dict, equal=list))
    except ValueError:
        pass  # The name may be that of a file of the user's own.
    raise DistributedError(
        f"The checkpoint at {folder.uri} was not saved by save_state(). Read its files from load_checkpoint().path."
    )


def _own_file(rank: int) -> str:
    return f"rank-{rank}.pt"
