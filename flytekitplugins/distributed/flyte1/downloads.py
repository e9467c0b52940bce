"""Downloads that the ranks of a host share."""

import asyncio
import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from flytekit.core.data_persistence import FileAccessProvider

from ..checkpoints.folders import locked
from . import internals


def fetch_once(target: Path, download: Callable[[Path], object]) -> Path:
    """Have one process call ``download`` while the others wait. ``target`` appears whole or not at all."""
    if target.exists():
        return target
    with locked(target):
        if not target.exists():
            partial = Path(f"{target}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            download(partial / "data")
            (partial / "data").rename(target)
            partial.rmdir()
    return target


class SharedInputs(FileAccessProvider):
    """A rank's file access. It downloads each remote input once per host, and hard-links it to its local path.

    A download is an input's if it goes under ``inputs``. Any other is left alone, since the remote file may change.
    """

    def __init__(self, *, inputs: Path, cache: Path, **settings: Any) -> None:
        super().__init__(**settings)
        self._inputs, self._cache = inputs, cache

    def sharing_paths(self) -> AbstractContextManager[None]:
        """Gives each remote file or directory that is converted in the block the same local path in every rank."""
        seen: Counter[str] = Counter()

        def place(uri: str) -> Path:
            seen[uri] += 1  # Two inputs with one URI still have a path each, as in a plain task.
            return self._inputs / hashlib.sha256(f"{seen[uri]}:{uri}".encode()).hexdigest()[:32]

        return internals.placing_inputs(place)

    def get_data(self, remote_path: str, local_path: str, is_multipart: bool = False, **kwargs: Any) -> None:
        fetch = super().get_data
        if not self._is_input(remote_path, local_path):
            fetch(remote_path, local_path, is_multipart, **kwargs)
            return

        def download(path: Path) -> None:
            if is_multipart:
                path.mkdir()
            fetch(remote_path, str(path), is_multipart, **kwargs)

        name = hashlib.sha256(f"{is_multipart}:{remote_path}".encode()).hexdigest()
        shared = fetch_once(self._cache / name, download)
        with locked(shared):
            if shared.is_dir():
                shutil.copytree(shared, local_path, copy_function=link, dirs_exist_ok=True)
            else:
                Path(local_path).parent.mkdir(parents=True, exist_ok=True)
                link(str(shared), local_path)

    async def async_get_data(
        self, remote_path: str, local_path: str, is_multipart: bool = False, **kwargs: Any
    ) -> None:
        if self._is_input(remote_path, local_path):
            await asyncio.to_thread(self.get_data, remote_path, local_path, is_multipart, **kwargs)
        else:
            await super().async_get_data(remote_path, local_path, is_multipart, **kwargs)

    def _is_input(self, remote_path: str, local_path: str) -> bool:
        return self.is_remote(remote_path) and Path(local_path).is_relative_to(self._inputs)


def link(source: str, target: str) -> None:
    """A hard link where the file system has them, and otherwise a copy."""
    try:
        os.link(source, target)
    except FileExistsError:
        pass  # Another rank or a DataLoader worker was first.
    except OSError:
        if not os.path.exists(target):
            shutil.copyfile(source, target)
