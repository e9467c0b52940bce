"""The private temporary folder with the Unix sockets through which a host's ranks reach their task process."""

import os
import shutil
import tempfile
from pathlib import Path

#: The longest usable path of the temporary directory, since a Unix socket's path may have only about 100 bytes. The
#: path must also be free of spaces and colons, at which mpirun splits its ssh command.
_LONGEST_TEMP = 60


class RunDirectory:
    """A temporary folder for a host's Unix sockets, its ranks' crash traces, and the files of ssh and torchrun.

    The agent makes and removes it. If the task process is killed, a supervisor or a guard removes it.
    """

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.agent, self.console = str(self.path / "agent"), str(self.path / "console")
        self._files: dict[Path, str] = {}

    @classmethod
    def create(cls) -> "RunDirectory":
        temp = tempfile.gettempdir()
        is_usable = len(os.fsencode(temp)) <= _LONGEST_TEMP and not set(temp) & set(" :%")
        return cls(tempfile.mkdtemp(prefix="distributed-", dir=temp if is_usable else "/tmp"))

    def trace(self, rank: int) -> Path:
        """Returns the file to which faulthandler writes the rank's stacks."""
        return self.path / f"trace-{rank}"

    def error_file(self, rank: int) -> Path:
        """Returns the file to which torch's ``@record`` writes the rank's exception."""
        return self.path / f"error-{rank}.json"

    def write(self, name: str, text: str) -> Path:
        """Writes a file that only this user can read, and remembers it for :meth:`restore`."""
        self._files[path := self.path / name] = text
        path.touch(0o600)
        path.write_text(text)
        return path

    def restore(self) -> None:
        """Recreates the folder and its files, in case a cleaner of the temporary directory has removed them."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if self.path.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self.path} was removed, and another user has taken its name.")
        self.path.chmod(0o700)
        for path, text in self._files.items():
            if not path.exists():
                self.write(path.name, text)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
