"""A file with each rank's output, which the console's thread writes in a task process."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..log import logger

#: A file that has reached this size becomes ``rank-N.1.log``, in place of the one before it.
MOST_BYTES = 8 * 2**20


class RankLogs:
    """``folders`` has the folder of each member whose ranks get files. A restart appends to the same ones."""

    def __init__(self, folders: Mapping[int, Path] | None = None) -> None:
        self._folders = folders or {}
        self._has_warned = False

    def write(self, member: int, rank: int, lines: Sequence[str]) -> None:
        if not lines or not (folder := self._folders.get(member)):
            return
        path = folder / f"rank-{rank}.log"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if path.exists() and path.stat().st_size >= MOST_BYTES:
                path.replace(path.with_suffix(".1.log"))
            with path.open("a", encoding="utf-8") as file:
                file.write("\n".join(lines) + "\n")
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Lines are missing from %s: %s. The job goes on.", path, error.strerror)
