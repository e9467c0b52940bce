"""The hooks by which the runtime sets up torch, TensorFlow, JAX or MPI, and recognizes their errors."""

import os
import re
import socket
from collections.abc import Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto
from importlib.util import find_spec
from typing import Any, ClassVar

from ..errors import DistributedError
from ..placement import RankPlace
from .collectives import Recorder
from .devices import GpuShare, UsableGpus


class Blame(Enum):
    """Which rank is at fault for an error."""

    #: The rank that raised the error is at fault. This is assumed for every error that is not recognized.
    OWN = auto()
    #: Another rank is at fault: it did not enter a collective in time, or has closed its connection.
    PEER = auto()
    #: The ranks made mismatched calls of a collective, and the rank that noticed may not be the one at fault.
    MISMATCH = auto()


@dataclass(frozen=True)
class KnownError:
    """Describes a framework error that a rank raises, or that native code prints before it aborts the rank."""

    #: A regular expression to search for in the error's text. It ignores case, and ``.`` matches line ends.
    pattern: str
    blame: Blame
    advice: str = ""
    #: Whether a retry may succeed although the rank itself is at fault, as after a hardware failure.
    retryable: bool = False
    #: The names of the exception classes that can match. An abort in native code counts as a ``RuntimeError``.
    classes: tuple[str, ...] = ("RuntimeError",)

    def matches(self, class_names: Set[str], text: str) -> bool:
        return not class_names.isdisjoint(self.classes) and bool(re.search(self.pattern, text, re.I | re.DOTALL))


def missing(package: str, extra: str) -> DistributedError:
    return DistributedError(
        f"This task needs {package}, which is not installed. Run: pip install 'flytekitplugins-distributed[{extra}]'"
    )


class Framework:
    """Connects one rank to its peers through a framework. By default each hook does nothing.

    Among the static hooks, only :meth:`usable_gpus` may import the framework's package.

    ``addresses[rank]`` is the address and the reserved port of each rank. If an outer launcher has started the process,
    the process may already have used the framework.
    """

    #: The package that the ranks need in order to start, and the name of the pip extra that installs it.
    requires: ClassVar[tuple[str, str] | None] = None
    #: Whether one process of this framework usually drives all of a host's accelerators.
    one_rank_per_host: ClassVar[bool] = False
    #: Whether only mpirun can start the ranks.
    needs_mpirun: ClassVar[bool] = False
    #: The prefixes of the environment variables that the framework's preloaded modules read once, at import.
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

    @classmethod
    def recognise(cls, class_names: Set[str], text: str) -> KnownError | None:
        return next((error for error in cls.known_errors if error.matches(class_names, text)), None)

    @staticmethod
    def preload() -> tuple[str, ...]:
        """Returns the modules that the fork server imports before forking ranks, with the framework's package first.

        They are preloaded only if the task's module imports that package. A package that starts threads at import, as
        TensorFlow and JAX do, cannot be preloaded.
        """
        return ()

    @staticmethod
    def preload_when_idle() -> tuple[str, ...]:
        """Returns the modules that the fork server imports only once it is idle, so that restarts are faster."""
        return ()

    @staticmethod
    def binds_late() -> bool:
        """Returns whether the user's code may bind the rank's port later, so that the port has to stay reserved."""
        return False

    @staticmethod
    def usable_gpus() -> UsableGpus | None:
        """Returns the GPUs that the framework can use, or ``None`` if it is not installed. It runs in a subprocess."""
        return None

    @staticmethod
    def is_safe_to_fork() -> bool:
        """Returns whether the fork server can still fork after its imports, which it cannot once CUDA has started."""
        return True

    @staticmethod
    def reseed() -> None:
        """Reseeds the framework's random generator in a forked rank, so that ranks do not draw the same numbers."""

    @staticmethod
    def is_connected() -> bool:
        """Returns whether this process has already joined a process group, which then holds the master port."""
        return False

    @staticmethod
    def portable(value: Any) -> Any:
        return value

    @staticmethod
    def recorder(rank: int, world_size: int) -> Recorder:
        """Returns the reader of the framework's record of this rank's collectives."""
        return Recorder()

    def start(self, reserved: socket.socket) -> None:
        """Sets up the framework in a rank, before the task's module is imported.

        ``reserved`` is a socket that is bound to this rank's port. The framework may use it or close it.
        """

    def finish(self, *, is_exiting: bool) -> None:
        """Shuts the framework down in a rank, after the job has succeeded. The process ends if ``is_exiting``."""

    def abandon(self) -> None:
        """Cleans up in a rank after the job has failed. It must not wait for other ranks, which may have exited."""

    def _bypass_proxy(self) -> None:
        # gRPC would send even loopback traffic to an HTTP proxy and then hang, so the peers are added to no_proxy.
        peers = list(dict.fromkeys(address for address, _ in self.addresses))
        present = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            os.environ[name] = ",".join(filter(None, [os.environ.get(name, present), *peers]))
