"""Detects a SageMaker training or processing job, from the training toolkit's variables or from resourceconfig.json.

That file lists the job's hosts. For example:

{"current_host": "algo-2", "hosts": ["algo-1", "algo-2"], "network_interface_name": "eth0"}
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import ClusterError
from ..log import logger
from ..placement import Placement
from . import shapes
from .variables import Env, excerpt, json_object, quoted, text

#: The variable that ``testing.setup_envars_for_testing()`` sets to mark a fake SageMaker environment.
TESTING = "FLYTE_DISTRIBUTED_TESTING"
_SIGNS = ("TRAINING_JOB_NAME", "SM_HOSTS", "SM_CURRENT_HOST")
_DUMPS = ("SM_RESOURCE_CONFIG", "SM_TRAINING_ENV")

MAX_BYTES = 1_000_000


@dataclass(frozen=True)
class ResourceConfig:
    """The content of SageMaker's resourceconfig.json."""

    current_host: str
    #: The hosts of this host's instance group, sorted so that every host gets the same order.
    hosts: tuple[str, ...]
    interface: str | None
    instance_type: str | None


def detect(env: Env, *, wait: bool = True) -> Placement | None:
    signs = quoted(env, *_SIGNS)
    if not (signs or text(env, *_DUMPS) or any(map(os.path.exists, _paths(env)))):
        return None
    try:
        return _retried(_read_any, env, tries=10 if wait and signs else 1, delay=1)
    except (KeyError, FileNotFoundError) as error:
        raise ClusterError(
            f"This looks like a SageMaker job ({', '.join(signs)}), but its hosts are unknown. {error.args[0]} "
            "Outside SageMaker, set FLYTE_DISTRIBUTED_PLATFORM=local."
        ) from None


def detect_testing(env: Env) -> Placement | None:
    if not (text(env, TESTING) and text(env, "SM_HOSTS") and text(env, "SM_CURRENT_HOST")):
        return None
    return shapes.on_platform(_read_variables(env), "testing", *quoted(env, TESTING))


def from_variables(env: Env, *, tries: int = 10, delay: float = 1) -> Placement:
    """Returns the placement from ``SM_CURRENT_HOST`` and ``SM_HOSTS``. Raises ``KeyError`` if retries find none."""
    return _retried(_read_variables, env, tries=tries, delay=delay)


def from_file(env: Env, *, tries: int = 10, delay: float = 1) -> Placement:
    """Returns the placement from resourceconfig.json, retrying while the file is missing or half written."""
    return _retried(_read_file, env, tries=tries, delay=delay)


def _retried(read: Callable[[Env], Placement], env: Env, *, tries: int, delay: float) -> Placement:
    from retry.api import retry_call

    # The arguments are checked here because retry_call() skips the call for tries=0, and never stops for tries < 0.
    if not isinstance(tries, int) or tries < 1 or delay < 0:
        raise ValueError(f"tries must be a whole number from 1 and delay at least 0, got {tries!r} and {delay!r}.")
    late = (KeyError, FileNotFoundError, IncompleteError)
    return retry_call(read, fargs=[env], exceptions=late, tries=tries, delay=delay, logger=logger)


def _paths(env: Env) -> tuple[Path, Path]:
    """Returns the paths of resourceconfig.json in a training job and in a processing job."""
    base = Path(text(env, "SAGEMAKER_BASE_DIR") or "/opt/ml")
    return base / "input/config/resourceconfig.json", base / "config/resourceconfig.json"


def _read_any(env: Env) -> Placement:
    # resourceconfig.json is preferred to the variables, since MPI launchers copy the first host's to every host.
    try:
        return _read_file(env)
    except FileNotFoundError as no_file:
        if not (text(env, "SM_HOSTS") and text(env, "SM_CURRENT_HOST")) and (dump := _dump(env)):
            return _placement(parse(dump[1], dump[0]), env, quoted(env, dump[0]))
        try:
            return _read_variables(env)
        except KeyError as no_variables:
            raise FileNotFoundError(f"{no_file.args[0]} {no_variables.args[0]}") from None


def _read_file(env: Env) -> Placement:
    training, processing = _paths(env)
    for path in (training, processing):
        if os.path.exists(path):
            config = read(path)
            return _placement(config, env, (f"{path}: {config.current_host} of {len(config.hosts)} host(s)",))
    raise FileNotFoundError(f"SageMaker's resource config is missing: there is neither {training} nor {processing}.")


def _read_variables(env: Env) -> Placement:
    if missing := [name for name in ("SM_CURRENT_HOST", "SM_HOSTS") if not text(env, name)]:
        raise KeyError(f"SageMaker's {' and '.join(missing)} {'are' if missing[1:] else 'is'} not set.")
    try:
        hosts = json.loads(env["SM_HOSTS"])
    except (ValueError, RecursionError) as error:
        raise ClusterError(
            f'SM_HOSTS must be a JSON list like ["algo-1", "algo-2"], but it is {excerpt(env["SM_HOSTS"])} ({error}).'
        ) from None
    _, dump = _dump(env) or ("", {})
    value = {
        "current_host": env["SM_CURRENT_HOST"],
        "hosts": hosts,
        "network_interface_name": text(env, "SM_NETWORK_INTERFACE_NAME"),
        "current_instance_type": text(env, "SM_CURRENT_INSTANCE_TYPE") or dump.get("current_instance_type"),
        "instance_groups": dump.get("instance_groups"),
    }
    config = parse(value, "SM_CURRENT_HOST and SM_HOSTS")
    return _placement(config, env, quoted(env, "SM_CURRENT_HOST", "SM_HOSTS"))


def _dump(env: Env) -> tuple[str, dict[str, object]] | None:
    """Returns the name and the content of the variable in which SageMaker's toolkit repeats the resource config."""
    if value := json_object(env, "SM_RESOURCE_CONFIG"):
        return "SM_RESOURCE_CONFIG", value
    if value := json_object(env, "SM_TRAINING_ENV"):
        # In SM_TRAINING_ENV, the top-level instance_groups is only a list of names, so it is not used.
        nested = value.get("resource_config")
        return "SM_TRAINING_ENV", nested if isinstance(nested, dict) else {**value, "instance_groups": None}
    return None


def _placement(config: ResourceConfig, env: Env, evidence: tuple[str, ...]) -> Placement:
    hosts = config.hosts
    evidence = quoted(env, "TRAINING_JOB_NAME") + evidence
    found = shapes.host(
        "sagemaker", node_rank=hosts.index(config.current_host), nnodes=len(hosts), hosts=hosts, evidence=evidence
    )
    found = replace(found, network_interface_name=config.interface, instance_type=config.instance_type)
    return shapes.with_master(found, env, hosts[0], job_id=text(env, "TRAINING_JOB_NAME"))


def under_mpi(ranks: Placement, site: Placement, env: Env) -> Placement:
    """Returns an MPI rank's placement, extended with the hosts of the SageMaker job that it runs in."""
    hosts = site.hosts
    if any(map(os.path.exists, _paths(env))) or ranks.nnodes == 1:
        current = site.current_host
    elif ranks.current_host in hosts:
        current = ranks.current_host
    else:
        # mpirun may have copied SM_CURRENT_HOST from its own host, so that variable is unreliable. AWS's launchers
        # assign ranks to hosts in order, so this host's name is computed from the rank.
        current = hosts[(ranks.rank or 0) * len(hosts) // (ranks.world_size or 1)]
    if ranks.nnodes == 1:
        hosts = (current,)
    found = replace(
        shapes.on_platform(ranks, "sagemaker", *site.evidence),
        current_host=current,
        hosts=hosts,
        node_rank=hosts.index(current),
        nnodes=len(hosts),
        network_interface_name=site.network_interface_name,
        instance_type=site.instance_type,
    )
    # mpirun need not put rank 0 on the first host, so the MPI broadcast may still replace this master address.
    return shapes.with_master(found, env, current if ranks.rank == 0 else hosts[0], job_id=site.job_id)


class IncompleteError(ClusterError):
    """Raised when resourceconfig.json is not valid JSON, as happens while SageMaker is still writing it."""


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
