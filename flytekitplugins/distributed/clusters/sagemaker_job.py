"""Detects a SageMaker training or processing job, from resourceconfig.json or the training toolkit's variables."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..errors import ClusterError
from ..log import logger
from ..placement import Placement
from . import resourceconfig, shapes
from .variables import Env, excerpt, json_object, quoted, text

#: The variable that ``testing.setup_envars_for_testing()`` sets to mark a fake SageMaker environment.
TESTING = "FLYTE_DISTRIBUTED_TESTING"
_SIGNS = ("TRAINING_JOB_NAME", "SM_HOSTS", "SM_CURRENT_HOST")
_DUMPS = ("SM_RESOURCE_CONFIG", "SM_TRAINING_ENV")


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

    # The retry package would return None for tries=0, and retry for ever for a negative number.
    if not isinstance(tries, int) or tries < 1 or delay < 0:
        raise ValueError(f"tries must be a whole number from 1 and delay at least 0, got {tries!r} and {delay!r}.")
    late = (KeyError, FileNotFoundError, resourceconfig.IncompleteError)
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
            return _placement(resourceconfig.parse(dump[1], dump[0]), env, quoted(env, dump[0]))
        try:
            return _read_variables(env)
        except KeyError as no_variables:
            raise FileNotFoundError(f"{no_file.args[0]} {no_variables.args[0]}") from None


def _read_file(env: Env) -> Placement:
    training, processing = _paths(env)
    for path in (training, processing):
        if os.path.exists(path):
            config = resourceconfig.read(path)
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
    config = resourceconfig.parse(value, "SM_CURRENT_HOST and SM_HOSTS")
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


def _placement(config: resourceconfig.ResourceConfig, env: Env, evidence: tuple[str, ...]) -> Placement:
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
        # SM_CURRENT_HOST may have been copied from mpirun's host. AWS's launchers fill the hosts with ranks in order,
        # so the host follows from the rank.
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
