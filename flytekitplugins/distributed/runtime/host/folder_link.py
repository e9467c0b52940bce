"""Makes the path of rank 0's local folder valid on every host.

Each host keeps its working directory and its checkpoints' files in a folder of its own, whose path is random. Libraries
such as Lightning assume one shared disk, and send rank 0's path to all ranks. A host with a disk of its own therefore
links that path to its own folder. On a shared disk the path already exists, and nothing needs to be done.
"""

from contextlib import ExitStack, suppress
from pathlib import Path

from ..protocol.messages import Assignment


class FolderLink:
    """Links rank 0's folder to this host's, until :meth:`remove` is called."""

    def __init__(self, host: str, folder: Path) -> None:
        self._host, self._folder, self._made = host, folder, ExitStack()

    def claim(self) -> None:
        """Makes this host's folder before any rank starts, so that no host on the same disk puts a link there."""
        with suppress(OSError):  # The rank that first uses the folder reports the error.
            self._folder.mkdir(parents=True, exist_ok=True)

    def follow(self, assignment: Assignment) -> None:
        # Under an outer launcher, the ranks of a host all use the folder of the first of them.
        here = [Path(folder) for host, _, folder in assignment.hosts if host == self._host]
        of_rank_0 = Path(assignment.hosts[assignment.ranks[0][0]][2])
        # If this host cannot make the path, neither can a library, and only the jobs that need it should fail.
        with suppress(OSError):
            for parent in reversed(of_rank_0.parents):
                if not parent.exists():
                    parent.mkdir(0o700, exist_ok=True)
                    self._made.callback(parent.rmdir)
            if here:
                of_rank_0.symlink_to(self._folder if self._folder in here else here[0])
                self._made.callback(of_rank_0.unlink)

    def remove(self) -> None:
        with suppress(OSError):  # A parent folder stays if something else has been put in it.
            self._made.close()
