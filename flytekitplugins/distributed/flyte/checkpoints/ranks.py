"""How the ranks save one checkpoint together. Rank 0 names and commits it; each host's first rank uploads."""

import operator
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ...context import Checkpoint
from ...diagnosis.faults import name_some
from ...errors import DistributedError
from ...launch.job import Seat
from ...log import logger
from .. import folders
from ..downloads import fetch_once
from .store import Store, Stored, explained


class Checkpoints:
    def __init__(self, store: Store, seat: Seat) -> None:
        self._store, self._link, self._place = store, seat.link, seat.place
        self._saving, self._loaded = seat.folder / "saving", seat.folder / "checkpoints"

    @contextmanager
    def save(self, step: int) -> Iterator[Path]:
        if not hasattr(step, "__index__") or (step := operator.index(step)) < 0:
            raise ValueError(f"save_checkpoint() takes the step as a whole number from 0, got {step!r}.")
        # The hang clock runs until all ranks are here, so that it still catches one that never comes.
        self._link.gather(f"called save_checkpoint({step})")
        folder = self._saving / f"{self._place.restart_count}-{self._link.meetings}"
        with self._link.busy(), self._link.together():
            with explained(f"make a folder for the checkpoint in {self._saving}"):
                folder.mkdir(parents=True, exist_ok=True)
            for left_by_a_failure in set(self._saving.iterdir()) - {folder} if self._place.local_rank == 0 else ():
                shutil.rmtree(left_by_a_failure, ignore_errors=True)
            yield folder
            self._link.gather(f"written checkpoint {step}")
            self._store_together(step, folder)

    def _store_together(self, step: int, folder: Path) -> None:
        uploads = self._place.local_rank == 0
        with explained(f"read the checkpoint's files in {folder}"):
            own = folders.list_files(folder) if uploads else {}
        listings = dict(enumerate(self._link.gather(f"listed checkpoint {step}", own)))
        owners = self._owners(listings)
        plan = [self._store.begin(step), owners] if listings else None
        uri, owners = self._link.broadcast(f"planned checkpoint {step}", plan)
        if uploads:
            self._store.upload(uri, folder, [name for name in own if owners[name] == self._place.rank])
            shutil.rmtree(folder, ignore_errors=True)
        self._link.gather(f"uploaded checkpoint {step}")
        if listings:
            self._store.commit(Stored(uri, step, {name: listings[rank][name] for name, rank in owners.items()}))
            self._link.send("checkpointed", step=step, uri=f"{uri}/files")
        self._link.gather(f"stored checkpoint {step}")

    def load(self) -> Checkpoint | None:
        with self._link.busy():
            stored = self._store.newest()
        if stored is None:
            return None
        if self._place.rank == 0:
            logger.info("Found the checkpoint of step %d at %s.", stored.step, stored.uri)
        return Checkpoint(stored.step, f"{stored.uri}/files", partial(self._download, stored))

    def _download(self, stored: Stored) -> Path:
        with self._link.busy():
            return fetch_once(self._loaded / stored.uri.rpartition("/")[2], partial(self._store.download, stored))

    @staticmethod
    def _owners(listings: dict[int, folders.Listing]) -> dict[str, int]:
        owners, conflicts = folders.unite(listings)
        if conflicts:
            name, rank = conflicts[0]
            raise DistributedError(
                f"The hosts of rank {owners[name]} and rank {rank} wrote different bytes under one name in a "
                f"checkpoint: {name_some(sorted({name for name, _ in conflicts}))}. Put the rank in the file's name, "
                "or write it on rank 0 alone."
            )
        return owners
