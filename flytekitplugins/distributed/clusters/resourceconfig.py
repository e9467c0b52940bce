"""Parses resourceconfig.json, in which SageMaker lists a job's hosts. For example:

{"current_host": "algo-2", "hosts": ["algo-1", "algo-2"], "network_interface_name": "eth0"}
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ClusterError
from .variables import excerpt

MAX_BYTES = 1_000_000


class IncompleteError(ClusterError):
    """Raised when resourceconfig.json is not valid JSON, as happens while SageMaker is still writing it."""


@dataclass(frozen=True)
class ResourceConfig:
    """The content of SageMaker's resourceconfig.json."""

    current_host: str
    #: The hosts of this host's instance group, sorted so that every host gets the same order.
    hosts: tuple[str, ...]
    interface: str | None
    instance_type: str | None


def read(path: Path) -> ResourceConfig:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise ClusterError(f"{path} cannot be read: {error.strerror}. It must be a file this user may read.") from None
    if len(data) > MAX_BYTES:
        raise ClusterError(f"{path} is over 1 MB, so it is not SageMaker's resource config. Check SAGEMAKER_BASE_DIR.")
    try:
        # Given bytes, json recognises a byte order mark and UTF-16 by itself.
        value = json.loads(data, object_pairs_hook=lambda pairs: _without_conflicts(pairs, path))
    except (ValueError, RecursionError) as error:
        raise IncompleteError(f"{path} is not valid JSON ({error}): {excerpt(data.decode(errors='replace'))}") from None
    return parse(value, str(path))


def parse(value: object, source: str) -> ResourceConfig:
    if not isinstance(value, dict):
        raise ClusterError(f"{source} must hold a JSON object with current_host and hosts, not {excerpt(value)}.")
    hosts = _host_list(value.get("hosts"), source)
    current = _name(value, "current_host", source)
    if current is None or current not in hosts:
        raise ClusterError(
            f"The current host in {source} is {excerpt(value.get('current_host'))}, which is not among its hosts "
            f"{excerpt(hosts)}. It must be one of them."
        )
    instance_type = _name(value, "current_instance_type", source)
    if group := _own_group(value, current, source):
        members = _host_list(group.get("hosts"), f"the instance group in {source}")
        if current not in members or not set(members) <= set(hosts):
            raise ClusterError(
                f"This host's instance group in {source} has the hosts {excerpt(members)}, which must include "
                f"{current!r} and be among {excerpt(hosts)}."
            )
        hosts = members
        instance_type = instance_type or _name(group, "instance_type", source)
    interface = _name(value, "network_interface_name", source)
    return ResourceConfig(current, tuple(sorted(hosts, key=_numeric_order)), interface, instance_type)


def _without_conflicts(pairs: list[tuple[str, Any]], path: Path) -> dict[str, Any]:
    merged = dict(pairs)
    for key, value in pairs:
        if value is not merged[key] and value != merged[key]:
            raise ClusterError(f"{path} gives {key!r} twice, as {excerpt(value)} and {excerpt(merged[key])}. Keep one.")
    return merged


def _name(value: Mapping[str, Any], key: str, source: str) -> str | None:
    found = value.get(key)
    if found is not None and not isinstance(found, str):
        raise ClusterError(f"{key} in {source} must be a string, not {excerpt(found)}.")
    return (found or "").strip() or None


def _host_list(value: object, source: str) -> list[str]:
    names = [name.strip() if isinstance(name, str) else "" for name in value] if isinstance(value, list) else []
    if not names or not all(re.fullmatch(r"[\w.:-]{1,255}", name, re.ASCII) for name in names):
        raise ClusterError(
            f'The hosts in {source} must be a list of names such as ["algo-1", "algo-2"], not {excerpt(value)}.'
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ClusterError(f"The hosts in {source} name {repeated[0]!r} more than once. List each host once.")
    return names


def _own_group(value: Mapping[str, Any], current: str, source: str) -> Mapping[str, Any] | None:
    groups = value.get("instance_groups") or []
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        raise ClusterError(f"instance_groups in {source} must be a list of objects, not {excerpt(groups)}.")
    listed: list[dict[str, Any]] = [group for group in groups if group.get("hosts")]
    if not listed:
        return None
    name = _name(value, "current_group_name", source)
    matches = [group for group in listed if name and _name(group, "instance_group_name", source) == name]
    matches += [group for group in listed if current in _host_list(group["hosts"], f"an instance group in {source}")]
    if not matches:
        raise ClusterError(f"No instance group in {source} holds the current host {current!r}: {excerpt(groups)}.")
    return matches[0]


def _numeric_order(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key that orders host names numerically, so that algo-2 comes before algo-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name
