"""Shares downloaded inputs among a host's ranks, and keeps a rank's output files valid after it exits.

A local run does not upload a returned file, but only records its path. A rank may change its working directory, and
removes its temporary files as it exits. Its output paths are therefore made absolute, and temporary files are
hard-linked so that they can be restored.
"""

import asyncio
import hashlib
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from flytekit.core.data_persistence import FileAccessProvider

from ..storage.listings import locked
from . import private_api

_SPARES = "spares"


class SharedInputs(FileAccessProvider):
    """A flytekit file access that downloads each remote input once per host, and hard-links it to its local path.

    Only downloads into the ``inputs`` folder are shared. Others are not cached, since the remote file may change.
    """

    def __init__(self, *, inputs: Path, cache: Path, **settings: Any) -> None:
        super().__init__(**settings)
        self._inputs, self._cache = inputs, cache

    def sharing_paths(self) -> AbstractContextManager[None]:
        """Gives each remote file or directory that is converted in the block the same local path in every rank."""
        seen: Counter[str] = Counter()

        def place(uri: str) -> Path:
            seen[uri] += 1  # Two inputs with the same URI get separate local paths, as in a plain task.
            return self._inputs / hashlib.sha256(f"{seen[uri]}:{uri}".encode()).hexdigest()[:32]

        return private_api.placing_inputs(place)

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
        shared = _fetch_once(self._cache / name, download)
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


def _fetch_once(target: Path, download: Callable[[Path], object]) -> Path:
    """Creates ``target`` atomically with ``download``, which one process calls while the others wait."""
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


def link(source: str, target: str) -> None:
    """Hard-links ``source`` to ``target``, or copies it if the file system cannot link."""
    try:
        os.link(source, target)
    except FileExistsError:
        pass  # Another rank or a DataLoader worker has already linked the file.
    except OSError:
        if not os.path.exists(target):
            shutil.copyfile(source, target)


def outliving_the_rank(
    host_folder: Path, first_directory: str, access: FileAccessProvider
) -> AbstractContextManager[None]:
    """Returns a context manager in which converted output files stay valid after the rank exits.

    It makes relative paths absolute if the rank has changed directory, and keeps hard links to temporary files.
    """
    lasting = (host_folder.parent, Path(access.raw_output_prefix))

    def secure(uri: str) -> str:
        if "://" in uri:
            return uri
        path = Path(os.path.abspath(uri))
        is_temporary = path.is_relative_to(tempfile.gettempdir()) and not host_folder.is_relative_to(path)
        if is_temporary and path.exists() and not any(map(path.is_relative_to, lasting)):
            _make_spare(path, host_folder / _SPARES)
        return uri if os.path.isabs(uri) or os.getcwd() == first_directory else str(path)

    return private_api.rewriting_output_uris(secure)


def restore_vanished(host_folder: Path) -> None:
    """Restores, from their hard links, the temporary output files that the ranks deleted when they exited."""
    spares = [each for each in (host_folder / _SPARES).glob("*") if (each / "path").is_symlink()]
    # Sorting by path restores a directory before any file inside it.
    for path, spare in sorted(((each / "path").readlink(), each) for each in spares):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(spare / "data", path)
    shutil.rmtree(host_folder / _SPARES, ignore_errors=True)


def _make_spare(path: Path, spares: Path) -> None:
    spares.mkdir(exist_ok=True)
    spare = Path(tempfile.mkdtemp(dir=spares))
    if path.is_dir():
        shutil.copytree(path, spare / "data", symlinks=True, copy_function=link)
    else:
        link(str(path), str(spare / "data"))
    (spare / "path").symlink_to(path)
