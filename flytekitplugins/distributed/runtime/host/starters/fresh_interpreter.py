"""Ranks from a fresh interpreter, where the fork server cannot be used."""

import sys
from collections.abc import Awaitable, Mapping

from ...protocol.messages import Start
from ..commands import command, wrapper
from .guarded_program import GuardedProgram
from .starter import Starter


class InterpreterStarter(Starter):
    """Starts a supervisor that has imported nothing, from the task process, so that each rank imports for itself."""

    _program: GuardedProgram | None = None

    @staticmethod
    def is_needed(env: Mapping[str, str]) -> bool:
        """macOS's system libraries are not safe to fork, and neuron_parallel_compile must start the ranks itself."""
        return sys.platform != "linux" or bool(wrapper(env))

    async def start(self, order: Start) -> None:
        arguments = wrapper(self.host.env) + command("supervisor", *self.host.supervisor_arguments(order))
        self._program = await GuardedProgram.start(self.host, "launcher", arguments, self.host.env)

    async def end_round(self, succeeded: bool, ranks_gone: Awaitable[None]) -> None:
        if self._program:
            # neuron_parallel_compile does its real work after the ranks have gone, and that can take hours.
            await self._program.end(None if succeeded else 0, after=ranks_gone)
