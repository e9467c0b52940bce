"""A rank's side of saving and loading. Host 0's task process decides, and each host's first rank uploads."""

import operator
import os
import shutil
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath

from ..context import Checkpoint
from ..diagnosis.faults import name_some
from ..errors import DistributedError
from ..log import logger
from ..runtime import Worker
from . import folders
from .catalog import Catalog
from .failures import explained
from .layout import Folder
from .locations import Locations
from .storage import Storage
from .transfers import UNAWAITED_ADVICE, Downloads, Upload, confirm_visible

_SAVING, _LOADED = "saving", "checkpoints"


def remove_local_files(host_folder: Path) -> None:
    """For a job that has failed. After a success its outputs may refer to a downloaded checkpoint."""
    for name in (_SAVING, _LOADED):
        shutil.rmtree(host_folder / name, ignore_errors=True)


class Checkpoints:
    """Implements ``save_checkpoint()`` and ``load_checkpoint()`` in one rank."""

    def __init__(self, storage: Storage, locations: Locations, worker: Worker) -> None:
        self._storage, self._locations, self._client, self._place = storage, locations, worker.client, worker.place
        self._saving = worker.folder / _SAVING
        self._downloads = Downloads(storage, worker.folder / _LOADED, worker.place.restart_count)
        self._pid = os.getpid()
        #: Names this rank's last load in a way that all ranks share: the count of barriers before it, which every save
        #: raises, and the count of loads since the last of those.
        self._last_load = (0, 0)
        #: The URIs of the ``Checkpoint`` objects that the user still has, by those objects' download functions.
        self._held: weakref.WeakKeyDictionary[Callable[[], Path], str] = weakref.WeakKeyDictionary()
        self._warned_of_no_files = False

    @contextmanager
    def save(self, step: int) -> Iterator[Path]:
        if not hasattr(step, "__index__") or (step := operator.index(step)) < 0:
            raise ValueError(f"save_checkpoint() takes the step as a whole number from 0, got {step!r}.")
        # The hang clock runs until all ranks are here, so that it still catches one that never comes.
        self._client.gather(f"called save_checkpoint({step})")
        source = self._saving / f"{self._place.restart_count}-{self._client.barriers_passed}"
        with self._client.busy(), self._client.together(), self._begun(step) as folder:
            with explained(f"make a folder for the checkpoint in {self._saving}"):
                source.mkdir(parents=True, exist_ok=True)
            for left_by_a_failure in set(self._saving.iterdir()) - {source} if self._place.local_rank == 0 else ():
                shutil.rmtree(left_by_a_failure, ignore_errors=True)
            yield source
            self._client.gather(f"written checkpoint {step}")
            self._store_together(folder, source)

    def load(self) -> Checkpoint | None:
        barriers, count = self._last_load
        self._last_load = (self._client.barriers_passed, count + 1 if barriers == self._client.barriers_passed else 1)
        call = "{}-{}".format(*self._last_load)
        if os.getpid() != self._pid:
            return self._load_in_forked_process(f"{call}-{os.getpid()}")
        with self._client.busy():
            if (uri := self._client.request(action="load", call=call)) is None:
                return None
            folder = Folder.at(uri)
            self._confirm_visible(folder, folder.manifest)
        if self._place.rank == 0:
            logger.info("Found the checkpoint of step %d at %s.", folder.step, folder.uri)
        download = partial(self._download, folder, call)
        self._held[download] = folder.uri
        return Checkpoint(folder.step, folder.files, download)

    def _load_in_forked_process(self, call: str) -> Checkpoint | None:
        """A DataLoader worker, for one, cannot hear the answers that its rank gets, so it reads the store itself."""
        with explained(f"look for checkpoints in {self._locations.root}"):
            roots = self._locations.find_roots(self._storage)
            folder, _ = Catalog(self._storage).newest((*roots.own, *roots.recovered))
        if folder is None:
            return None
        return Checkpoint(folder.step, folder.files, partial(self._downloads.path, folder, call))

    def _confirm_visible(self, folder: Folder, uri: str) -> None:
        host = self._place.current_host
        confirm_visible(self._storage, folder, uri, host, lambda uri: self._client.request(action="sees", uri=uri))

    def _download(self, folder: Folder, call: str) -> Path:
        with self._client.busy():
            return self._downloads.path(folder, call)

    @contextmanager
    def _begun(self, step: int) -> Iterator[Folder]:
        """Begins before the ranks write, so that a later attempt knows of the save for all of its duration.

        If that fails, no rank enters the user's block, where it might wait for the others in a collective.
        """
        decides = self._place.rank == 0
        try:
            uri = self._client.request(action="begin", step=step) if decides else None
            yield Folder.at(self._client.broadcast(f"begun checkpoint {step}", uri))
        except Exception:
            if decides:
                self._client.request(action="abandon")
            raise

    def _store_together(self, folder: Folder, source: Path) -> None:
        client, step, upload = self._client, folder.step, None
        if self._place.local_rank == 0:
            self._confirm_visible(folder, folder.origin)
            upload = Upload(source)
        listings = dict(enumerate(client.gather(f"listed checkpoint {step}", upload.files if upload else {})))
        owners = client.broadcast(f"planned checkpoint {step}", _owners(listings))
        if upload:
            upload.send(self._storage, folder, [name for name in upload.files if owners[name] == self._place.rank])
        client.gather(f"uploaded checkpoint {step}")
        if upload:
            upload.check_unchanged()
            shutil.rmtree(source, ignore_errors=True)
        held = client.gather(f"checked checkpoint {step}", list(self._held.values()))
        if self._place.rank == 0:
            files = {name: listings[rank][name] for name, rank in owners.items()}
            client.request(action="commit", uri=folder.uri, files=files, held=sorted(set().union(*held)))
            client.announce_checkpoint(step, folder.files)
            if not files and not self._warned_of_no_files:
                self._warned_of_no_files = True
                client.warn(
                    f"The checkpoint of step {step} has no files. It counts as a marker of its step, so "
                    f"load_checkpoint() will return it. {UNAWAITED_ADVICE}"
                )
        client.gather(f"stored checkpoint {step}")


def _owners(listings: dict[int, folders.Listing]) -> dict[str, int]:
    """Returns the rank that uploads each file, if the hosts' files together make a checkpoint."""
    owners, conflicts = folders.unite(listings)
    if conflicts:
        name, rank = conflicts[0]
        other = f"rank {owners[name]}" if name in owners else "another rank"
        raise DistributedError(
            f"The hosts of {other} and rank {rank} wrote different bytes under one name in a checkpoint: "
            f"{name_some(sorted({name for name, _ in conflicts}))}. Put the rank in the file's name, or write it on "
            "rank 0 alone."
        )
    if shards := _shards_without_metadata(owners):
        raise DistributedError(
            f"torch.distributed.checkpoint had not finished when the block ended, so the checkpoint does not count: "
            f"there is no .metadata file beside {name_some(shards)}. {UNAWAITED_ADVICE}"
        )
    return owners


def _shards_without_metadata(names: Collection[str]) -> list[str]:
    """torch writes its metadata last, and can wait for its peers before that with no file changing."""
    finished = {PurePosixPath(name).parent for name in names if name.endswith(".metadata")}
    return [name for name in names if name.endswith(".distcp") and PurePosixPath(name).parent not in finished]
