"""Starts a program under a guard, which kills it and all its descendants when the task process has gone."""

import asyncio
import subprocess
import sys
from collections import deque
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress

from ....diagnosis.faults import Fault, Kind
from ....limits import LIMITS
from ...protocol.messages import Start
from ..commands import command, wrapper
from .starter import HostContext, Starter


class GuardedProgram:
    """A program that runs under a guard process, so that nothing it starts outlives the task process.

    If the program exits before :meth:`end` is called, that is reported as a fault.
    """

    def __init__(self, host: HostContext, name: str, process: asyncio.subprocess.Process, is_shown: bool) -> None:
        self._host, self._name, self._process, self._is_shown = host, name, process, is_shown
        self._is_ending = False
        self._last_lines: deque[str] = deque(maxlen=30)
        self._watching = host.tasks.start(self._watch())

    @classmethod
    async def start(
        cls, host: HostContext, name: str, arguments: Sequence[str], env: Mapping[str, str], *, is_shown: bool = True
    ) -> "GuardedProgram":
        process = await asyncio.create_subprocess_exec(
            *command("guard", host.directory.path, *arguments),
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        return cls(host, name, process, is_shown)

    @property
    def is_running(self) -> bool:
        return not self._watching.done()

    @property
    def last_lines(self) -> str:
        return "\n".join(self._last_lines)

    async def end(self, timeout: float | None = 0, *, after: Awaitable[None] | None = None) -> None:
        """Waits for ``after``, then up to ``timeout`` seconds for the program to exit, and then kills it."""
        self._is_ending = True
        if after:
            await after
        await asyncio.wait([self._watching], timeout=timeout)
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            # Write a byte to ask for a normal end. If its input just closes, the guard assumes that the task process
            # died.
            self._process.stdin.write(b".")
            self._process.stdin.close()
        await asyncio.wait([self._watching], timeout=LIMITS.clean_up)

    async def _watch(self) -> None:
        output = self._process.stdout
        assert output
        while not output.at_eof():
            with suppress(ValueError):  # readline() raises for a line that is longer than its buffer.
                if line := (await output.readline()).decode(errors="replace").rstrip():
                    self._last_lines.append(line)
                    if self._is_shown and not self._is_ending:
                        self._host.show(f"[{self._name}] {line}")
        code = await self._process.wait()
        if not self._is_ending:
            summary = f"lost its {self._name}, which exited with code {code}"
            self._host.fail(Fault(kind=Kind.LAUNCHER, summary=summary, detail=self.last_lines))


class InterpreterStarter(Starter):
    """Starts the supervisor in a fresh interpreter instead of a fork server, so that each rank does its own imports."""

    _program: GuardedProgram | None = None

    @staticmethod
    def is_needed(env: Mapping[str, str]) -> bool:
        """Returns whether the fork server cannot be used.

        macOS's system libraries are not safe to fork, and neuron_parallel_compile must start the ranks itself.
        """
        return sys.platform != "linux" or bool(wrapper(env))

    async def start(self, order: Start) -> None:
        arguments = wrapper(self.host.env) + command("supervisor", *self.host.supervisor_arguments(order))
        self._program = await GuardedProgram.start(self.host, "launcher", arguments, self.host.env)

    async def end_round(self, succeeded: bool, ranks_gone: Awaitable[None]) -> None:
        if self._program:
            # neuron_parallel_compile compiles after the ranks have exited, which can take hours, so it has no timeout.
            await self._program.end(None if succeeded else 0, after=ranks_gone)
