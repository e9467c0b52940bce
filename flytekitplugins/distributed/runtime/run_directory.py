"""The private folder through which a host's supervisors and ranks find its task process."""

import os
import shutil
import tempfile
from pathlib import Path

#: A socket's path may have about 100 bytes, and mpirun splits its ssh command at spaces and colons.
_LONGEST_TEMP = 60


class RunDirectory:
    """Holds the agent's and the console's sockets, the ranks' crash traces, and the files of ssh and torchrun.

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
        """The file to which faulthandler writes that rank's stacks."""
        return self.path / f"trace-{rank}"

    def error_file(self, rank: int) -> Path:
        """The file to which torch's ``@record`` writes that rank's exception."""
        return self.path / f"error-{rank}.json"

    def write(self, name: str, text: str) -> Path:
        """Writes a file that only this user can read, and remembers it for :meth:`restore`."""
        self._files[path := self.path / name] = text
        path.touch(0o600)
        path.write_text(text)
        return path

    def restore(self) -> None:
        """Brings back the folder and its files, which a cleaner of the temporary directory may remove in a long job."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if self.path.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self.path} was removed, and another user has taken its name.")
        self.path.chmod(0o700)
        for path, text in self._files.items():
            if not path.exists():
                self.write(path.name, text)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
