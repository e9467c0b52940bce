"""Ranks from the fork server, which is kept for restarts and later calls."""

import asyncio
import atexit
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from ....diagnosis.faults import Fault, Kind
from ...protocol.framing import BlockingChannel, Closed
from ...protocol.messages import Fork, Start
from ...run_directory import command
from .starter import GuardedProgram, HostContext, Starter, wrapper

#: Variables that the interpreter, flytekit, torch or the libraries under them read once, as they load.
_READ_AT_IMPORT = (
    *("PYTHON", "LD_", "MALLOC_", "LANG", "LC_", "TZ", "TMPDIR", "HOME", "VIRTUAL_ENV"),
    *("FLYTE_", "_F_", "FSSPEC_", "GRPC_"),
    *("TORCH", "PYTORCH", "ATEN_", "C10_", "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NUMEXPR_", "NPY_"),
)
#: These are set by importing a library in the task process, and say nothing of what the user wants.
_NOT_READ = ("FLYTE_DISTRIBUTED_", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "TORCHINDUCTOR_CACHE_DIR")
#: For the server alone. Otherwise pyarrow starts a thread, and an import that asks torch for a GPU starts CUDA.
_STAYING_QUIET = {"JE_ARROW_MALLOC_CONF": "background_thread:false", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


@dataclass(frozen=True)
class _Server:
    process: "subprocess.Popen[bytes]"
    requests: BlockingChannel
    owner: int

    def close(self) -> None:
        # Supervisors do not need their server, so this harms no running job.
        self.requests.close()
        if self.owner == os.getpid():
            self.process.kill()
            self.process.wait()


_servers: dict[object, _Server] = {}
_lock = threading.Lock()
#: With and without torch, and with one thread or many.
_MOST_SERVERS = 4


def _server_for(modules: tuple[str, ...], env: Mapping[str, str]) -> _Server:
    """A server that has imported ``modules`` as a process with ``env`` would. Call it with the lock held."""
    read = {name: env[name] for name in env if name.startswith(_READ_AT_IMPORT) and not name.startswith(_NOT_READ)}
    settings = (os.getpid(), modules, frozenset(read.items()))
    server = _servers.pop(settings, None)
    if server is None or server.process.poll() is not None:
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)  # Whatever default timeout the user's code has set.
            process = subprocess.Popen(
                command("fork_server", theirs.fileno(), *modules),
                env={**_STAYING_QUIET, **env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        ours.setblocking(True)
        server = _Server(process, BlockingChannel(ours.detach()), os.getpid())
    _servers[settings] = server
    if len(_servers) > _MOST_SERVERS:
        _servers.pop(next(iter(_servers))).close()
    return server


@atexit.register
def _close_servers() -> None:
    while _servers:
        _servers.popitem()[1].close()


def _arguments(host: HostContext, order: Start) -> list[str]:
    numbers = order.restart, order.first_rank, host.member.ranks, order.world_size
    return [str(host.directory.path), "agent", *map(str, numbers)]


class ForkServerStarter(Starter):
    _watching: "asyncio.Task[None] | None" = None

    def __init__(self, host: HostContext) -> None:
        super().__init__(host)
        with _lock:
            _server_for(host.job.preload, host.env)  # It imports while the hosts are joining.

    async def start(self, order: Start) -> None:
        arguments = _arguments(self.host, order)
        request = Fork(arguments, command("supervisor", *arguments), dict(self.host.env))

        def ask() -> _Server:
            with _lock:
                server = _server_for(self.host.job.preload, self.host.env)
                with suppress(Closed):
                    server.requests.send(request)
                return server

        # A server that is still importing does not read, so a large environment may have to wait.
        self._watching = self.host.tasks.start(self._watch(await asyncio.to_thread(ask)))

    async def end_attempt(self, succeeded: bool) -> None:
        if self._watching:
            self._watching.cancel()

    async def _watch(self, server: _Server) -> None:
        while (code := server.process.poll()) is None:
            await asyncio.sleep(0.5)
        if self.host.is_waiting():
            summary = f"lost the process that imports {', '.join(self.host.job.preload)} (exit status {code})"
            self.host.fail(Fault(kind=Kind.LAUNCHER, summary=summary))


class InterpreterStarter(Starter):
    """Each rank imports for itself: on macOS, whose system libraries are not safe to fork, and under a wrapper."""

    _launcher: GuardedProgram | None = None

    @staticmethod
    def is_needed(env: Mapping[str, str]) -> bool:
        return sys.platform != "linux" or bool(wrapper(env))

    async def start(self, order: Start) -> None:
        arguments = wrapper(self.host.env) + command("supervisor", *_arguments(self.host, order))
        self._launcher = GuardedProgram(self.host, "launcher", arguments, self.host.env)

    async def end_attempt(self, succeeded: bool) -> None:
        if self._launcher:
            # neuron_parallel_compile does its real work after the ranks have gone.
            await self._launcher.end(None if succeeded else 0)
