"""Names the local folders in which a host keeps checkpoints, and explains a write there that has filled the disk."""

import re
import shutil
import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import DistributedError
from ..monitor.figures import byte_size

#: The names of two local folders on each host: for the checkpoints that its ranks write, and for those that they
#: download. After its upload, the newest checkpoint stays in the first as a cache, under the name it has in the store.
SAVING, LOADED = "saving", "checkpoints"
PARTS = "parts"

#: The last two are all that ``torch.save`` says of a full disk.
_FULL = re.compile("No space left on device|Disk quota exceeded|unexpected pos \\d|file write failed")
_AMPLE = 2**28


def partial_copies(host_folder: Path) -> set[Path]:
    """Returns the folders into which ``load_state()`` has downloaded. One stays behind if its load has failed."""
    return {*(host_folder / LOADED).glob(f"{PARTS}-*")}


@contextmanager
def explaining_a_full_disk(doing: str, folder: Path, needed: Callable[[], int] = lambda: 0) -> Iterator[None]:
    """Replaces the error of a block that has run out of space in ``folder``. ``needed`` gives its bytes, if known."""
    try:
        yield
    except DistributedError:
        raise
    except Exception as error:
        if not (folder.is_dir() and _FULL.search("".join(traceback.format_exception(error, limit=0)))):
            raise
        if (free := shutil.disk_usage(folder).free) > max(needed(), _AMPLE):
            raise  # The block has filled another disk, or a quota.
        room = free + bytes_on_disk(folder)
        amount = f"about {byte_size(needed())}" if needed() else "more"
        raise DistributedError(
            f"The disk of {socket.gethostname()} is full, so it could not {doing}: {folder} has room for "
            f"{byte_size(room)}, and that needs {amount}. A host may hold two checkpoints that it is saving, and two "
            "that it has downloaded. Set TMPDIR to a folder on a larger disk. In a pod, raise "
            "Resources(ephemeral_storage=...), or mount a volume and point TMPDIR at it. Earlier checkpoints are "
            "untouched."
        ) from error


def bytes_on_disk(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(OSError):  # Another rank may be removing its unfinished file.
            total += file.stat().st_blocks * 512
    return total
