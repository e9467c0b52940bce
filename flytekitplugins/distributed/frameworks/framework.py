"""What the runtime asks of a framework. Each hook does nothing unless a framework overrides it."""

import os
import socket
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, ClassVar

from ..errors import DistributedError
from ..placement import RankPlace
from .collectives import Recorder
from .devices import GpuShare, UsableGpus
from .known_errors import KnownError


def missing(package: str, extra: str) -> DistributedError:
    return DistributedError(
        f"This task needs {package}, which is not installed. Run: pip install 'flytekitplugins-distributed[{extra}]'"
    )


class Framework:
    """An instance connects one rank to its peers, in the rank's process.

    Of the class's hooks, only :meth:`usable_gpus` imports the package.
    ``addresses[rank]`` is the address and the reserved port of each rank. If an outer launcher has started
    the process, it may already have used the framework.
    """

    #: The package without which no rank can start, and the extra that brings it.
    requires: ClassVar[tuple[str, str] | None] = None
    #: Whether one process usually drives all of a host's accelerators.
    one_rank_per_host: ClassVar[bool] = False
    #: Whether only mpirun can start the ranks.
    needs_mpirun: ClassVar[bool] = False
    #: The beginnings of the names of the variables that the preloaded modules read once, as they load.
    read_at_import: ClassVar[tuple[str, ...]] = ()
    known_errors: ClassVar[tuple[KnownError, ...]] = ()

    def __init__(self, place: RankPlace, addresses: Sequence[tuple[str, int]], gpus: GpuShare) -> None:
        self.place = place
        self.addresses = addresses
        self.gpus = gpus

    @classmethod
    def check_installed(cls) -> None:
        if cls.requires and find_spec(cls.requires[0]) is None:
            raise missing(*cls.requires)

    @staticmethod
    def preload() -> tuple[str, ...]:
        """The modules for the fork server to import, if the task's module imports the first of them.

        A package that starts threads as it loads, as TensorFlow and JAX do, cannot be preloaded.
        """
        return ()

    @staticmethod
    def preload_when_idle() -> tuple[str, ...]:
        """Asked in the fork server: modules that restarted ranks probably need, but no short job should wait for."""
        return ()

    @staticmethod
    def binds_late() -> bool:
        """Whether the user's code may start the framework's server on a rank's port, so that it has to be held."""
        return False

    @staticmethod
    def usable_gpus() -> UsableGpus | None:
        """Asked in a process that does nothing else. ``None`` means that the package is not installed."""
        return None

    @staticmethod
    def is_safe_to_fork() -> bool:
        """Asked in the fork server, after its imports."""
        return True

    @staticmethod
    def reseed() -> None:
        """Called in a forked rank, which would otherwise draw the same random numbers as its siblings."""

    @staticmethod
    def is_connected() -> bool:
        """Whether this process has already joined a group of its own, which holds the master port."""
        return False

    @staticmethod
    def portable(value: Any) -> Any:
        return value

    @staticmethod
    def recorder(rank: int, world_size: int) -> Recorder:
        """The reader of a rank's collectives."""
        return Recorder()

    def start(self, reserved: socket.socket) -> None:
        """Runs before the task's module is imported. ``reserved`` is bound to this rank's port and may be taken."""

    def finish(self) -> None:
        """Runs after the job has succeeded."""

    def abandon(self) -> None:
        """Runs after the job has failed, when the other ranks may have gone."""

    def _bypass_proxy(self) -> None:
        # gRPC sends even loopback traffic to a proxy, and then waits for ever.
        peers = list(dict.fromkeys(address for address, _ in self.addresses))
        present = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            os.environ[name] = ",".join(filter(None, [os.environ.get(name, present), *peers]))
