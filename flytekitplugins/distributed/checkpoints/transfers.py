"""Moving a checkpoint's files between a host and the store. The task process uploads, and the ranks download."""

import shutil
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from ..concurrency import in_parallel
from ..diagnosis.faults import name_some
from ..errors import DamagedCheckpoint, DistributedError
from ..limits import LIMITS
from . import folders
from .catalog import Catalog
from .failures import explained
from .layout import Folder
from .storage import Storage

#: In a host's folder: the checkpoints that its ranks write, and those that they have downloaded. The newest of the
#: former stays after its upload, under the name of its folder in the store.
SAVING, LOADED = "saving", "checkpoints"
UNAWAITED_ADVICE = "Finish writing before the block ends; wait there for the result of dcp.async_save()."


def confirm_visible(
    storage: Storage, folder: Folder, uri: str, host: str, host_0_sees: Callable[[str], bool] = lambda uri: True
) -> None:
    """Checks that this host sees ``uri``, a file of the folder that host 0 has written or read."""
    deadline = storage.clock.now() + LIMITS.visibility
    with explained(f"read the checkpoint at {folder.uri}"):
        while storage.size(uri) is None:
            if not host_0_sees(uri):
                raise removed(folder)
            if storage.clock.now() >= deadline:
                raise DistributedError(
                    f"The hosts have no common store for checkpoints: host 0 sees {folder.uri}, but {host} does not. "
                    "Set checkpoint_dir to a URI or a shared folder that all hosts reach."
                )
            storage.clock.sleep(0.5)


class Upload:
    """The files that a host's ranks have written to ``source``, as its task process found them at the block's end."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._before = self._stamps()
        try:
            with explained(f"read the checkpoint's files in {source}"):
                self.files = folders.list_files(source)
        except DistributedError:
            self.check_unchanged()  # A file that has vanished explains the failure.
            raise

    def send(
        self, storage: Storage, folder: Folder, names: Collection[str], on_progress: Callable[[], object] = lambda: None
    ) -> None:
        """If ``on_progress`` raises, the upload ends."""

        def send_file(name: str) -> None:
            on_progress()
            storage.upload(self._source / name, f"{folder.files}/{name}", on_progress)

        try:
            with explained(f"store the checkpoint at {folder.uri}"):
                in_parallel(send_file, names)
        except DistributedError:
            self.check_unchanged()
            raise

    def check_unchanged(self) -> None:
        if differing := sorted({name for name, _ in self._before.items() ^ self._stamps().items()}):
            raise DistributedError(
                f"Files changed or appeared while the checkpoint was being stored, so it does not count: "
                f"{name_some(differing)}. {UNAWAITED_ADVICE}"
            )

    def _stamps(self) -> dict[str, tuple[int, int] | None]:
        with explained(f"read the checkpoint's files in {self._source}"):
            return {name: _stamp(self._source / name) for name in folders.names_in(self._source)}


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


class Downloads:
    """A rank's view of its host's downloaded checkpoints, which all the host's ranks share in ``cache``.

    All ranks get the same copy for the same call of ``load_checkpoint()``. A later call gets that copy only if its
    bytes are still the saved ones. A copy lasts until the ranks restart and ask for another.
    """

    def __init__(self, storage: Storage, host_folder: Path, restart: int) -> None:
        self._storage, self._cache, self._saved = storage, host_folder / LOADED, host_folder / SAVING
        self._copies, self._links = self._cache / "copies", self._cache / f"restart-{restart}"

    def path(self, folder: Folder, call: str) -> Path:
        link = self._links / call
        with explained(f"download the checkpoint at {folder.uri}"), folders.locked(self._copies):
            if not link.exists():
                self._links.mkdir(exist_ok=True)
                self._copies.mkdir(exist_ok=True)
                link.unlink(missing_ok=True)  # The user has removed the copy.
                link.symlink_to(self._checked_copy(folder))
            return link.readlink()

    def _checked_copy(self, folder: Folder) -> Path:
        files, prefix = files_of(self._storage, folder), f"{folder.name}."
        copies = list(self._copies.iterdir())
        intact = (each for each in copies if each.name.startswith(prefix) and _has_only(each, files))
        copy = next(intact, None)
        in_use = {copy, *(link.readlink() for link in self._links.iterdir())}
        old_links = [each for each in self._cache.glob("restart-*") if each != self._links]
        for old in (*old_links, *(each for each in copies if each not in in_use)):
            shutil.rmtree(old, ignore_errors=True)
        if copy is None:
            copy = Path(tempfile.mkdtemp(prefix=prefix, dir=self._copies))
            in_parallel(lambda name: fetch(self._storage, folder, name, files, copy, self._saved), files)
        return copy


def files_of(storage: Storage, folder: Folder) -> folders.Listing:
    if (manifest := Catalog(storage).manifest(folder)) is None:
        raise removed(folder)
    return manifest.files


def fetch(storage: Storage, folder: Folder, name: str, files: folders.Listing, into: Path, saved: Path | None) -> None:
    """Puts one of ``files`` into a local folder, and checks it. If this host has it in ``saved``, that copy is used."""
    (into / name).parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        if saved and folders.describe(shutil.copyfile(saved / folder.name / name, into / name)) == files[name]:
            return
    for _ in range(2):  # The first mismatch may be the transfer's fault.
        try:
            storage.download(f"{folder.files}/{name}", into / name)
        except FileNotFoundError:
            raise removed(folder) from None
        if folders.describe(into / name) == files[name]:
            return
    raise changed(folder, name)


def changed(folder: Folder, name: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"{name} in the checkpoint at {folder.uri} has changed since it was saved, so the checkpoint is set aside as "
        "damaged. The next load gets the one before it.",
        folder.uri,
        name,
    )


def _has_only(copy: Path, files: folders.Listing) -> bool:
    return folders.names_in(copy) == sorted(files) and folders.list_files(copy) == files


def removed(folder: Folder) -> DistributedError:
    return DistributedError(
        f"The checkpoint at {folder.uri} was removed while this job was using it, most likely by another run that "
        "saves there. Try again, and give each run its own checkpoint_dir.",
        retryable=True,
    )
