"""Places a process in a PBS or LSF job, from the scheduler's list of slots and the launcher's process index."""

import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import ClusterError
from ..placement import LOOPBACK, Placement
from . import shapes
from .variables import Env, excerpt, number, text

_HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


@dataclass(frozen=True, kw_only=True)
class LaunchedCopy:
    """The indexes (from 0) and counts that a PBS or LSF launcher gives a process. Unknown values are ``None``."""

    index: int
    count: int | None = None
    node_index: int | None = None
    local_index: int | None = None
    local_count: int | None = None
    job_id: str | None
    evidence: tuple[str, ...]


def read_node_file(env: Env, variable: str) -> list[str]:
    """Returns the host of each slot, from the node file that ``variable`` names, which has one line per slot."""
    path = env[variable].strip()
    try:
        content = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"{variable}={path} cannot be read on {socket.gethostname()}: {getattr(error, 'strerror', error)}. The "
            "scheduler may write it on the first node only. In the batch script, copy it to a folder that all nodes "
            f"share, and set {variable} to the copy."
        ) from None
    slots = [name for line in content.splitlines() if (name := line.partition("#")[0].strip())]
    if not slots:
        raise ClusterError(f"{variable}={path} lists no host. Set it to a file with one host name on each line.")
    check_host_names(slots, f"{variable}={path}")
    return slots


def check_host_names(names: Sequence[str], source: str) -> None:
    for name in names:
        if not _HOST_NAME.fullmatch(name):
            raise ClusterError(f"{source} holds {excerpt(name)} where one host name belongs. Correct it.")


def place(platform: str, env: Env, copy: LaunchedCopy, slots: Sequence[str]) -> Placement:
    """Returns the placement of a process that a PBS or LSF launcher started.

    ``slots`` lists hosts in rank order. With one process per host, each has the role "host". With any other number,
    each process is a rank.
    """
    hosts = list(dict.fromkeys(slots))
    stated = copy.count or number(env, "WORLD_SIZE")
    count = stated or (copy.local_count * len(hosts) if copy.local_count else len(slots))
    evidence = copy.evidence
    if not copy.count:
        reason = "WORLD_SIZE says" if stated else "a launch on the whole allocation gives"
        evidence += (f"the launcher does not count its copies; {reason} {count}",)
    if (copy.index, count) == (0, 1):
        return shapes.local(*evidence, "a single copy has no peers")

    one_host = len(hosts) == 1 or copy.local_count == count
    per_host = count == len(hosts) and copy.local_count in (None, 1)
    here = _own_index(hosts, copy.node_index)
    if per_host or (copy.index == 0 and not one_host):
        expected = copy.index
    elif copy.index < count == len(slots) and not (copy.count or copy.local_count):
        expected = hosts.index(slots[copy.index])
    else:
        expected = None
    in_order = here is None or (here < len(hosts) and expected in (None, here))
    if copy.index >= count or not (in_order or (stated and text(env, "MASTER_ADDR"))):
        raise ClusterError(
            f"This copy of the command, on {socket.gethostname()}, does not fit a job of {count} copies on the hosts "
            f"{excerpt(hosts)} in that order ({'; '.join(evidence)}). Set WORLD_SIZE to the number of copies that the "
            "launcher starts. If they use other hosts or another order, also set MASTER_ADDR to the first copy's host."
        )

    if per_host:
        known = hosts if in_order else ()
        found = shapes.host(platform, node_rank=copy.index, nnodes=count, hosts=known, evidence=evidence)
    else:
        on_host = (copy.index, count) if one_host else None
        name = hosts[here] if in_order and here is not None else None
        found = shapes.rank(platform, (copy.index, count), on_host, current_host=name, evidence=evidence)
        if not one_host:
            found = replace(found, local_rank=copy.local_index, local_world_size=copy.local_count)
    return shapes.with_master(found, env, LOOPBACK if one_host else hosts[0], job_id=copy.job_id)


def _own_index(hosts: Sequence[str], launchers_index: int | None) -> int | None:
    """Returns this machine's index in ``hosts``, by hostname if possible and otherwise the launcher's index.

    The hostname comes first, since a launcher numbers only the hosts that it uses.
    """
    name = socket.gethostname().partition(".")[0].lower()
    matches = [index for index, host in enumerate(hosts) if host.partition(".")[0].lower() == name]
    return matches[0] if len(matches) == 1 else launchers_index
