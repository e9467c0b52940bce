"""``flyte-distributed info``: prints what this process can detect about its cluster."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import rich_click as click

from .. import clusters
from ..errors import ClusterError
from ..frameworks import devices
from ..placement import Placement, host_port

_ROLES = {
    "local": "no peers were started; a task simulates its hosts on this machine",
    "host": "one process per host; a task starts this host's ranks",
    "rank": "this process is already a rank; a task runs in place",
}
_FIELDS = (
    *("platform", "role", "current_host", "hosts", "node_rank", "nnodes", "rank", "world_size", "local_rank"),
    *("local_world_size", "master_addr", "master_port", "network_interface_name", "instance_type", "job_id"),
    *("restart_count", "evidence", "warnings"),
)
_MOST_HOSTS_SHOWN = 8


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON. What is not known is null.")
def info(as_json: bool) -> None:
    """Say which cluster this process is in, and why. No other host is asked."""
    try:
        placement = clusters.detect()
        facts = _facts(placement)
    except ClusterError as error:
        raise click.ClickException(str(error)) from error
    # The report is one write, so that several processes under a launcher do not interleave their lines.
    click.echo(json.dumps(facts) if as_json else _table(placement, facts))


def _facts(placement: Placement) -> dict[str, Any]:
    found, gpus = asdict(placement), devices.find("torch", os.environ)
    return {
        **{name: found[name] for name in _FIELDS},
        "gpus": gpus.entries,
        "auto_nproc_per_node": devices.auto_ranks(gpus, os.environ),
        "added_variables": clusters.network.defaults(placement, os.environ),
    }


def _table(found: Placement, facts: dict[str, Any]) -> str:
    hosts = ", ".join(found.hosts[:_MOST_HOSTS_SHOWN])
    if len(found.hosts) > _MOST_HOSTS_SHOWN:
        hosts += f" and {len(found.hosts) - _MOST_HOSTS_SHOWN} more"
    if found.needs_broadcast:
        master = "rank 0 broadcasts it over MPI when a task starts"
    else:
        master = host_port(found.master_addr or found.current_host, found.master_port)
    ranks = f"{_nth(found.rank, found.world_size)}; on this host {_nth(found.local_rank, found.local_world_size)}"
    rows: dict[str, Sequence[str | None]] = {
        "Platform": [found.platform],
        "Role": [f"{found.role}: {_ROLES[found.role]}"],
        "Host": [f"{found.current_host} ({_nth(found.node_rank, found.nnodes)})"],
        "Hosts": [hosts or "not known until a task starts"],
        "Rank": [ranks if found.role == "rank" else None],
        "Master": [master if found.role != "local" else None],
        "Interface": [found.network_interface_name],
        "Instance": [found.instance_type],
        "Devices": [f'{len(facts["gpus"])} GPU(s); nproc_per_node="auto" is {facts["auto_nproc_per_node"]}'],
        "Ranks get": [f"{name}={value}" for name, value in facts["added_variables"].items()],
        "Because": found.evidence or ["no launcher's or platform's variables are set"],
        "Warning": found.warnings,
    }
    return "\n".join(
        f"{'' if index else label:<11}{line}"
        for label, lines in rows.items()
        for index, line in enumerate(lines)
        if line
    )


def _nth(index: int | None, count: int | None) -> str:
    return f"{'?' if index is None else index} of {count or '?'}"
