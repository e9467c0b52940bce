"""Keeps the files that a local run returns valid after their rank has exited.

A local run does not upload a returned file, and only notes its path. A plain task's path stays valid, because its
caller is the same process. A rank takes its working directory with it, and removes its temporary files as it exits.
"""

import os
import shutil
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from flytekit.core.data_persistence import FileAccessProvider

from . import internals
from .downloads import link

_SPARES = "spares"


def outliving_the_rank(
    host_folder: Path, first_directory: str, access: FileAccessProvider
) -> AbstractContextManager[None]:
    """For converting outputs in a rank. It makes paths absolute where needed, and hard-links the temporary ones."""
    lasting = (host_folder.parent, Path(access.raw_output_prefix))

    def secure(uri: str) -> str:
        if "://" in uri:
            return uri
        path = Path(os.path.abspath(uri))
        is_temporary = path.is_relative_to(tempfile.gettempdir()) and not host_folder.is_relative_to(path)
        if is_temporary and path.exists() and not any(map(path.is_relative_to, lasting)):
            _make_spare(path, host_folder / _SPARES)
        return uri if os.path.isabs(uri) or os.getcwd() == first_directory else str(path)

    return internals.rewriting_output_uris(secure)


def restore_vanished(host_folder: Path) -> None:
    """For the task process, once the ranks have exited. It puts back the outputs that went with them."""
    spares = [each for each in (host_folder / _SPARES).glob("*") if (each / "path").is_symlink()]
    # A directory comes before a file inside it.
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
