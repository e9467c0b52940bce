"""Starts ranks from a fork server, which is kept for restarts and for later calls of a task."""

import asyncio
import atexit
import os
import re
import socket
import subprocess
import sys
import threading
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ....diagnosis.faults import Fault, Kind
from ....frameworks import FRAMEWORKS
from ...protocol.framing import BlockingChannel, Closed
from ...protocol.messages import Fork, Start
from ..commands import command
from .starter import HostContext, Starter

#: Prefixes of the environment variables that Python, flytekit, a framework or their libraries read only at import.
_READ_AT_IMPORT = (
    *("PYTHON", "LD_", "MALLOC_", "LANG", "LC_", "TZ", "TMPDIR", "HOME", "VIRTUAL_ENV"),
    *("FLYTE_", "_F_", "FSSPEC_", "GRPC_"),
    *(prefix for framework in FRAMEWORKS.values() for prefix in framework.read_at_import),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NUMEXPR_", "NPY_"),
)
#: Environment variables that may change without requiring a new fork server. Libraries set them on import.
_NOT_READ = ("FLYTE_DISTRIBUTED_", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "TORCHINDUCTOR_CACHE_DIR")
#: Variables for the fork server only, which keep it safe to fork. Without them pyarrow starts a thread, and an import
#: that asks torch for a GPU initialises CUDA.
_STAYING_QUIET = {"JE_ARROW_MALLOC_CONF": "background_thread:false", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


@dataclass(frozen=True)
class _Server:
    """A handle on a fork server. ``owner`` is the pid that started it, so that a forked child does not kill it."""

    process: "subprocess.Popen[bytes]"
    requests: BlockingChannel
    owner: int

    def close(self) -> None:
        # Supervisors keep running without their fork server, so closing it harms no running job.
        self.requests.close()
        if self.owner == os.getpid():
            self.process.kill()
            self.process.wait()


_servers: dict[object, _Server] = {}
_lock = threading.Lock()
#: How many fork servers are kept. Four cover jobs with and without a preloaded framework, each with and without
#: OMP_NUM_THREADS=1.
_MOST_SERVERS = 4


def _inherited_state() -> object:
    """Returns the umask, user, CPU affinity, limits, cgroup and niceness that a new process would inherit.

    A fork server keeps the values that it started with, so it can be reused only while they are unchanged.
    """
    status = Path("/proc/thread-self/status").read_text(errors="replace")
    return (
        *re.findall(r"^(?:Umask|Uid|Gid|Groups|Cpus_allowed|Mems_allowed):.*", status, re.MULTILINE),
        *(Path("/proc/self", name).read_bytes() for name in ("limits", "cgroup")),
        os.nice(0),
    )


def _server_for(modules: tuple[str, ...], env: Mapping[str, str]) -> _Server:
    """Returns a fork server that has imported ``modules`` under ``env``, reusing one if possible. Hold ``_lock``."""
    read = {name: env[name] for name in env if name.startswith(_READ_AT_IMPORT) and not name.startswith(_NOT_READ)}
    settings = (os.getpid(), modules, frozenset(read.items()), _inherited_state())
    server = _servers.pop(settings, None)
    if server is None or server.process.poll() is not None:
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)  # The user's code may have set a default socket timeout.
            process = subprocess.Popen(
                command("fork_server", theirs.fileno(), *modules),
                env={**_STAYING_QUIET, **env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if sys.__stderr__ else subprocess.DEVNULL,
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


class ForkServerStarter(Starter):
    """Starts a host's ranks by asking a fork server for one supervisor per round."""

    _forking: "asyncio.Task[None] | None" = None

    def __init__(self, host: HostContext) -> None:
        super().__init__(host)
        with _lock:
            _server_for(host.job.preload, host.env)  # Start the fork server now, to import while the hosts join.

    async def start(self, order: Start) -> None:
        arguments = self.host.supervisor_arguments(order)
        request = Fork(arguments, command("supervisor", *arguments), dict(self.host.env))
        self._forking = self.host.tasks.start(self._fork(request))

    async def end_round(self, succeeded: bool, ranks_gone: Awaitable[None]) -> None:
        if self._forking:
            self._forking.cancel()

    async def _fork(self, request: Fork) -> None:
        # A fork server that was killed a moment ago still looks alive, so the request is retried once with a new one.
        for _ in range(2):
            # A fork server does not read while it imports, so sending a large environment may block.
            server = await asyncio.to_thread(self._send, request)
            while self.host.is_waiting() and (code := server.process.poll()) is None:
                await asyncio.sleep(0.1)
            if not self.host.is_waiting():
                return
        summary = f"lost its fork server, which imports the framework for the ranks (exit status {code})"
        self.host.fail(Fault(kind=Kind.LAUNCHER, summary=summary))

    def _send(self, request: Fork) -> _Server:
        with _lock:
            server = _server_for(self.host.job.preload, self.host.env)
            with suppress(Closed):
                server.requests.send(request)
            return server
