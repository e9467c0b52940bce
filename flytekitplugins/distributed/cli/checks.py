"""The checks of ``flyte-distributed doctor``. Each check returns findings, and a failed one says what to fix."""

import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import timedelta
from multiprocessing.pool import ThreadPool
from typing import Literal

from ..clusters import network
from ..clusters.network import bind, is_loopback
from ..diagnosis.faults import name_some
from ..frameworks.torch import device, init_process_group
from ..placement import Placement, RankPlace, host_port
from ..runtime.rank.worker import Worker

_LOOKUP_SECONDS = 5
_CONNECT_SECONDS = 5


@dataclass(frozen=True)
class Finding:
    """One line of the report that ``flyte-distributed doctor`` prints."""

    status: Literal["ok", "warn", "skip", "FAIL"]
    check: str
    text: str


def names(placement: Placement) -> Iterator[Finding]:
    """Checks that the names of the master and the other hosts resolve on this host."""
    master = placement.master_addr
    wanted = [] if placement.nnodes == 1 else list(dict.fromkeys(filter(None, (master, *placement.hosts))))
    found = _resolve(wanted)
    # Only the master's name must resolve, since a task connects to the other hosts by address.
    if master in wanted and master not in found and placement.rank != 0:
        yield Finding("FAIL", "names", f"{master} does not resolve here. Fix DNS, or set MASTER_ADDR to its address.")
    elif unknown := [name for name in wanted if name not in found]:
        text = f"No address for {name_some(unknown)}. Tasks can do without; code that dials those names cannot."
        yield Finding("warn", "names", text)
    elif master in found and is_loopback(found[master]) and placement.node_rank and placement.role == "host":
        text = f"Host 0, {master}, is {found[master]} here, which is this machine. Check MASTER_ADDR and /etc/hosts."
        yield Finding("warn", "names", text)
    else:
        listed = name_some([name if name == address else f"{name} is {address}" for name, address in found.items()], 4)
        yield Finding("ok", "names", listed or "none is needed")


def _resolve(wanted: list[str]) -> dict[str, str]:
    # DNS look-ups run on threads, since they take no timeout. Unlike an executor's, a ThreadPool's do not block exit.
    with ThreadPool(16) as pool:
        pending = {name: pool.apply_async(socket.getaddrinfo, (name, None)) for name in wanted}
        deadline = time.monotonic() + _LOOKUP_SECONDS
        for lookup in pending.values():
            lookup.wait(max(0, deadline - time.monotonic()))
        return {name: str(done.get()[0][4][0]) for name, done in pending.items() if done.ready() and done.successful()}


def interfaces(placement: Placement, env: Mapping[str, str], present: list[str]) -> Iterator[Finding]:
    """Checks the network interfaces that gloo and NCCL are set to use. ``present`` lists this host's interfaces."""
    choices = f"This host has {', '.join(present)}."
    added = network.defaults(placement, env)
    if (named := placement.network_interface_name) and named not in present:
        yield Finding("warn", "interface", f"{placement.platform} names {named}, which does not exist. {choices}")
    settings = {name: env.get(name) or added.get(name) for name in sorted(network.INTERFACE_VARIABLES)}
    for name, value in settings.items():
        if not value:
            continue
        chosen = _selected(name, value, present)
        if not chosen:
            yield Finding("FAIL", "interface", f"{name}={value} selects no interface. {choices} Correct or unset it.")
        elif placement.nnodes != 1 and set(chosen) <= {"lo", "lo0"}:
            text = f"{name}={value} is loopback, which other hosts cannot reach. {choices} Correct or unset it."
            yield Finding("FAIL", "interface", text)
        else:
            yield Finding("ok", "interface", f"{name}={value}")
    if not any(settings.values()):
        yield Finding("ok", "interface", "none is pinned; ranks use the one on which they reach host 0")


def _selected(variable: str, value: str, present: list[str]) -> list[str]:
    if variable == "GLOO_SOCKET_IFNAME":  # gloo takes exact interface names, all of which must exist.
        return value.split(",") if set(value.split(",")) <= set(present) else []
    # NCCL takes prefixes of interface names. A leading "=" asks for exact names, and a leading "^" excludes them.
    patterns, exact = tuple(value.lstrip("^=").split(",")), "=" in value[:2]
    return [name for name in present if (name in patterns if exact else name.startswith(patterns)) != (value[0] == "^")]


@dataclass(frozen=True)
class Examination:
    """Runs the doctor's checks that need all ranks: the ports and an all-reduce. Rank 0 returns the findings."""

    has_torch: bool
    timeout: float

    def __call__(self, worker: Worker) -> list[dict[str, str]] | None:
        worker.client.report(None, {})  # The first progress report starts the hang timeout.
        findings = [_ports(worker)]
        if findings[0].status == "FAIL":
            findings.append(Finding("skip", "all-reduce", "it needs the ports"))
        elif not self.has_torch:
            findings.append(Finding("skip", "all-reduce", "pip install 'flytekitplugins-distributed[torch]' to run it"))
        else:
            findings.append(self._all_reduce(worker))
        return [asdict(finding) for finding in findings] if worker.place.rank == 0 else None

    def _all_reduce(self, worker: Worker) -> Finding:
        import torch

        rank, ranks = worker.place.rank, worker.place.world_size
        worker.client.report(None, {})
        limit = {"timeout": timedelta(seconds=self.timeout)}
        init_process_group(None, worker.gpus, limit)
        total = torch.tensor([rank + 1], device=device(worker.gpus))
        torch.distributed.all_reduce(total)
        if (got := total.item()) != (expected := ranks * (ranks + 1) // 2):
            raise ArithmeticError(f"the sum is {got}, not {expected}")
        return Finding("ok", "all-reduce", f"{ranks} rank(s) over {torch.distributed.get_backend()}")


def _ports(worker: Worker) -> Finding:
    """Checks that each rank can connect to the next rank on an ephemeral port, as gloo and NCCL will need to."""
    place, client = worker.place, worker.client
    rank, master = place.rank, place.master_addr
    # On host 0, the master's name may resolve to a loopback address, which other hosts cannot use. So ranks there give
    # their peers that name instead of an IP address.
    address = _own_address(place) if place.node_rank else master
    with bind([0], loopback=is_loopback(master), purpose="the check of the ports") as listener:
        listener.listen()
        door = [place.current_host, address, listener.getsockname()[1]]
        doors = client.broadcast("asked for the ports", client.gather("opened a port", door))
        host, address, port = doors[(rank + 1) % len(doors)]
        problem = None
        try:
            socket.create_connection((address, port), _CONNECT_SECONDS).close()
        except OSError as error:
            problem = f"{place.current_host} to {host} at {host_port(address, port)} ({error.strerror or 'no answer'})"
        problems = client.broadcast(
            "asked for the result", list(filter(None, client.gather("dialled a port", problem)))
        )
    if problems:
        text = f"No connection from {name_some(problems, 4)}. Open all TCP ports between the hosts."
        return Finding("FAIL", "ports", text)
    return Finding("ok", "ports", "every host accepts connections on a port that the system picks")


def _own_address(place: RankPlace) -> str:
    """Returns the local address from which this host reaches the master, using a UDP socket that sends nothing."""
    targets = socket.getaddrinfo(place.master_addr, place.master_port, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(targets, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])
