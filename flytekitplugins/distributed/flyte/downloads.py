"""Downloads that the ranks of a host share."""

import asyncio
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flytekit.core.data_persistence import FileAccessProvider


def fetch_once(target: Path, download: Callable[[Path], object]) -> Path:
    """Have one process call ``download`` while the others wait. ``target`` appears whole or not at all."""
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            partial = Path(f"{target}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            download(partial / "data")
            (partial / "data").rename(target)
            partial.rmdir()
    return target


class SharedInputs(FileAccessProvider):
    """Downloads each remote input once per host, and gives every rank a hard link to it.

    A download is an input's if it goes under ``inputs``. Any other is left alone, since the remote file may change.
    """

    def __init__(self, *, inputs: Path, cache: Path, **settings: Any) -> None:
        super().__init__(**settings)
        self._inputs, self._cache = inputs, cache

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
        if shared.is_dir():
            shutil.copytree(shared, local_path, copy_function=_link, dirs_exist_ok=True)
        else:
            Path(local_path).parent.mkdir(parents=True, exist_ok=True)
            _link(str(shared), local_path)

    async def async_get_data(
        self, remote_path: str, local_path: str, is_multipart: bool = False, **kwargs: Any
    ) -> None:
        if self._is_input(remote_path, local_path):
            await asyncio.to_thread(self.get_data, remote_path, local_path, is_multipart, **kwargs)
        else:
            await super().async_get_data(remote_path, local_path, is_multipart, **kwargs)

    def _is_input(self, remote_path: str, local_path: str) -> bool:
        return self.is_remote(remote_path) and Path(local_path).is_relative_to(self._inputs)


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        pass  # A DataLoader worker of this rank was first.
    except OSError:
        shutil.copyfile(source, target)
