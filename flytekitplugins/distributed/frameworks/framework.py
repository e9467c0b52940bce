import os
import socket
from collections.abc import Sequence
from importlib.util import find_spec
from typing import ClassVar

from ..clusters.accelerators import visible_gpus
from ..errors import DistributedError
from ..placement import Placement


def missing(package: str, extra: str) -> DistributedError:
    return DistributedError(
        f"This task needs {package}, which is not installed. Run: pip install 'flytekitplugins-distributed[{extra}]'"
    )


class Framework:
    """One rank's wiring. ``addresses[rank]`` is the address and the reserved port of each rank."""

    #: The package without which no rank can start, and the extra that brings it.
    requires: ClassVar[tuple[str, str] | None] = None
    #: Whether one process usually drives all of a host's accelerators.
    one_rank_per_host: ClassVar[bool] = False

    def __init__(self, place: Placement, addresses: Sequence[tuple[str, int]], *, in_place: bool) -> None:
        self.place = place
        self.addresses = addresses
        self.in_place = in_place

    @classmethod
    def check_installed(cls) -> None:
        if cls.requires and find_spec(cls.requires[0]) is None:
            raise missing(*cls.requires)

    def start(self, reserved: socket.socket) -> None:
        """Runs before the task's module is imported. ``reserved`` is bound to this rank's port and may be taken."""

    def finish(self) -> None:
        """Runs after the job has succeeded."""

    def _bypass_proxy(self) -> None:
        # gRPC sends even loopback traffic to a proxy, and then waits for ever.
        peers = list(dict.fromkeys(address for address, _ in self.addresses))
        present = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
        for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
            os.environ[name] = ",".join(filter(None, [os.environ.get(name, present), *peers]))

    def _take_share_of_gpus(self) -> None:
        # A process that sees a GPU claims most of its memory, so ranks on one host must not see each other's.
        ranks, gpus = self.place.local_world_size or 1, visible_gpus(os.environ)
        if 1 < ranks <= len(gpus):
            share = len(gpus) // ranks
            first = (self.place.local_rank or 0) * share
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first : first + share])
