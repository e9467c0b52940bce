"""Copies a host's log folder to the store, from its task process."""

import itertools
import os
from pathlib import Path

from ..checkpoints.storage import Storage

_RANK_LOGS = "rank-*.log"


class LogFolder:
    """Each call of :meth:`store` uploads the files that have changed since the call before."""

    def __init__(self, folder: Path, storage: Storage, uri: str) -> None:
        self._folder, self._storage, self._uri = folder, storage, uri
        self._stored: dict[Path, tuple[int, int]] = {}
        self._destinations: dict[Path, str] = {}

    def store(self) -> None:
        files = [Path(parent, name) for parent, _, names in os.walk(self._folder) for name in names]
        failure = None
        # The ranks' output goes first, since a large trace may use up the time that a stopped host has left.
        for file in sorted(files, key=lambda each: not each.match(_RANK_LOGS)):
            try:
                self._store_if_changed(file)
            except Exception as error:
                failure = error if file.exists() else failure  # The user's code may rename a file once it is whole.
        if failure:
            raise failure

    def _store_if_changed(self, file: Path) -> None:
        status = file.stat()
        if file.is_file() and self._stored.get(file) != (version := (status.st_size, status.st_mtime_ns)):
            if file not in self._destinations:
                self._destinations[file] = self._destination(file)
            self._storage.upload(file, self._destinations[file])
            self._stored[file] = version

    def _destination(self, file: Path) -> str:
        """A restarted container keeps its host's name, and must not replace the logs of the one that died."""
        name = file.relative_to(self._folder).as_posix()
        later = (f"{self._uri}/start-{number}/{name}" for number in itertools.count(2))
        uris = itertools.chain([f"{self._uri}/{name}"], later)
        return next(uri for uri in uris if not file.match(_RANK_LOGS) or self._storage.size(uri) is None)
