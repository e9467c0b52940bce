import asyncio
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ....diagnosis.faults import Fault, Kind
from ....errors import ClusterError
from ....limits import LIMITS
from ...background import WatchedTasks
from ...job import Job
from ...plan import Member
from ...protocol.messages import Invitation, MpiAccess, Start
from ...run_directory import RunDirectory, command


@dataclass(frozen=True)
class HostContext:
    """What a starter works with."""

    job: Job
    member: Member
    directory: RunDirectory
    env: Mapping[str, str]
    #: Shows a line of a launcher's own output.
    show: Callable[[str], None]
    fail: Callable[[Fault], None]
    #: Whether no supervisor of the current attempt has connected yet.
    is_waiting: Callable[[], bool]
    tasks: WatchedTasks


class Starter:
    def __init__(self, host: HostContext) -> None:
        self.host = host

    def invite(self) -> Invitation:
        """Called on host 0 before any host joins. Returns what the other hosts need for :meth:`prepare`."""
        return Invitation()

    async def prepare(self, invitation: Invitation, host_0: str, own: str) -> MpiAccess | None:
        """Called before this host joins, with host 0's address and its own."""
        return None

    async def start(self, order: Start) -> None:
        """Start one attempt's supervisors, which connect to the agent."""
        raise NotImplementedError

    async def end_attempt(self, succeeded: bool) -> None:
        """The attempt's supervisors have gone."""

    async def close(self) -> None:
        """The job is over."""


def find_program(name: str, advice: str) -> str:
    """Beside the interpreter first, where pip puts programs even if the environment was never activated."""
    for path in (str(Path(sys.executable).parent), None, "/usr/sbin"):
        if found := shutil.which(name, path=path):
            return found
    raise ClusterError(f"The program {name} was not found. {advice}")


def wrapper(env: Mapping[str, str]) -> list[str]:
    """What goes in front of the launch."""
    if env.get("RUN_NEURON_PARALLEL_COMPILE") != "1":
        return []
    return [find_program("neuron_parallel_compile", "Install torch-neuronx, or unset RUN_NEURON_PARALLEL_COMPILE.")]


class GuardedProgram:
    """A program under a guard, so that nothing it starts outlives the task process. It must not end by itself."""

    def __init__(
        self, host: HostContext, name: str, arguments: Sequence[str], env: Mapping[str, str], *, shown: bool = True
    ) -> None:
        self._site, self._name, self._shown, self._ending = host, name, shown, False
        self._last_lines: deque[str] = deque(maxlen=30)
        self._process = subprocess.Popen(
            command("guard", *arguments),
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._watching = host.tasks.start(self._watch())

    @property
    def is_running(self) -> bool:
        return not self._watching.done()

    @property
    def last_lines(self) -> str:
        return "\n".join(self._last_lines)

    async def end(self, patience: float | None = 0) -> None:
        """Give it ``patience`` seconds to end, and kill it."""
        self._ending = True
        await asyncio.wait([self._watching], timeout=patience)
        assert self._process.stdin
        self._process.stdin.close()
        await asyncio.wait([self._watching], timeout=LIMITS.clean_up)

    async def _watch(self) -> None:
        output = asyncio.StreamReader()
        loop = asyncio.get_running_loop()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(output), self._process.stdout)
        while not output.at_eof():
            with suppress(ValueError):  # A line too long to hold.
                if line := (await output.readline()).decode(errors="replace").rstrip():
                    self._last_lines.append(line)
                    if self._shown and not self._ending:
                        self._site.show(f"[{self._name}] {line}")
        while (code := self._process.poll()) is None:
            await asyncio.sleep(0.005)
        if not self._ending:
            summary = f"lost its {self._name}, which exited with code {code}"
            self._site.fail(Fault(kind=Kind.LAUNCHER, summary=summary, detail=self.last_lines))
