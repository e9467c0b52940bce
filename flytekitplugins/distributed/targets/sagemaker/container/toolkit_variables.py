"""Computes the ``SM_*`` variables that AWS's training toolkits would set, since our entry point replaces them."""

import json
import logging
import os
import re
from collections.abc import Mapping

from ....clusters import accelerators
from ....placement import Placement
from .failure import base_dir, failure_path

#: The value of SM_MASTER_PORT in AWS's toolkits. The plugin uses another port, so a script may use this one.
_MASTER_PORT = 7777


def toolkit_variables(place: Placement, env: Mapping[str, str]) -> dict[str, str]:
    base = base_dir(env)

    def config(name: str) -> str:
        path = base / "input" / "config" / name
        return path.read_text(encoding="utf-8-sig") if path.exists() else "{}"

    input_data = json.loads(config("inputdataconfig.json"))
    channels = {name: str(base / "input" / "data" / name) for name in input_data}
    parameters = decode_hyperparameters(config("hyperparameters.json"))
    gpus = accelerators.find_gpus(env)
    # Each entry of this dict becomes both an SM_* variable and a key of SM_TRAINING_ENV.
    facts = {
        "current_host": place.current_host,
        "current_instance_type": place.instance_type,
        "hosts": list(place.hosts),
        "network_interface_name": place.network_interface_name,
        "master_addr": place.hosts[0],
        "master_port": _MASTER_PORT,
        "num_cpus": os.cpu_count(),
        "num_gpus": accelerators.count_device_files() if gpus is None else len(gpus),
        "num_neurons": accelerators.neuron_cores(env),
        "log_level": int(level) if (level := env.get("SM_LOG_LEVEL", "")).isdecimal() else logging.INFO,
        "model_dir": str(base / "model"),
        "input_dir": str(base / "input"),
        "input_config_dir": str(base / "input" / "config"),
        "input_data_dir": str(base / "input" / "data"),
        "output_dir": str(base / "output"),
        "output_data_dir": str(base / "output" / "data"),
        "input_data_config": input_data,
        "resource_config": json.loads(config("resourceconfig.json")),
    }
    values = {
        **facts,
        "host_count": len(place.hosts),
        "current_host_rank": place.node_rank,
        "output_failure": str(failure_path(env)),
        "channels": list(channels),
        **{f"channel_{name}": path for name, path in channels.items()},
        "hps": parameters,
        **{f"hp_{name}": value for name, value in parameters.items()},
        "training_env": {
            **facts,
            "job_name": env.get("TRAINING_JOB_NAME"),
            "channel_input_dirs": channels,
            "hyperparameters": parameters,
        },
    }
    return {
        f"SM_{re.sub('[^A-Z0-9]', '_', name.upper())}": value if isinstance(value, str) else json.dumps(value)
        for name, value in values.items()
        if value is not None
    }


def decode_hyperparameters(raw_json: str) -> dict[str, object]:
    """Parses hyperparameters.json or ``SM_HPS``: ``{"k": "v"}`` and ``{"k": "\\"v\\""}`` both give the string v."""
    try:
        values = json.loads(raw_json)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The hyperparameters are not JSON ({error}): {raw_json[:200]!r}") from None
    if not isinstance(values, dict):
        raise ValueError(f"The hyperparameters must be a JSON object, got {raw_json[:200]!r}.")
    return {key: _value(value) if isinstance(value, str) else value for key, value in values.items()}


def _value(text: str) -> object:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    # A scalar is decoded only if it encodes back to the same text, so that the version "1.10" does not become 1.1.
    if isinstance(value, str | list | dict) or json.dumps(value) == text:
        return value
    return text
