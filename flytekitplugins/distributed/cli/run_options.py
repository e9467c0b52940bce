"""Defines the options of ``flyte-distributed run``: all of torchrun's, in all their spellings, and a few more."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import rich_click as click

from ..frameworks import FRAMEWORKS
from ..log import logger
from ..placement import DEFAULT_PORT

F = TypeVar("F", bound=Callable[..., Any])

_SECONDS = click.FloatRange(0, min_open=True)
_FLAG = {"is_flag": True}
_TORCHRUN: dict[str, dict[str, Any]] = {
    "nnodes": {"help": "Hosts, or MIN:MAX. By default the cluster's. Without a cluster they are simulated here."},
    "nproc-per-node": {"help": 'Ranks per host, "cpu", "gpu", or by default "auto": GPUs, else Neuron cores, else 1.'},
    "node-rank": {"type": click.IntRange(0), "help": "This host's number, on hosts that you start by hand."},
    "master-addr": {"help": "Host 0's address, on hosts that you start by hand."},
    "master-port": {"type": click.IntRange(0, 65535), "help": f"A free port on host 0. By default {DEFAULT_PORT}."},
    "rdzv-backend": {"type": click.Choice(["static", "c10d"]), "help": "With c10d, hosts need no --node-rank."},
    "rdzv-endpoint": {"help": "Host 0's address, with or without a port."},
    "rdzv-id": {"help": "Tells this job from others at the same endpoint, and becomes TORCHELASTIC_RUN_ID."},
    "max-restarts": {"type": click.IntRange(0), "default": 0, "help": "Restarts of all ranks after a failure."},
    "standalone": {**_FLAG, "help": "Ignore any cluster and run here."},
    "module": {**_FLAG, "help": "SCRIPT is the name of a module, as for python -m."},
    "no-python": {**_FLAG, "help": "SCRIPT is a program of any kind."},
    "log-dir": {"type": click.Path(file_okay=False), "help": "A folder for a file with each rank's output."},
    "role": {"hidden": True},
    "rdzv-conf": {"hidden": True},
    "shutdown-timeout": {"hidden": True, "type": _SECONDS},
    "local-ranks-filter": {"hidden": True},
    "virtual-local-rank": {**_FLAG, "hidden": True},
    "run-path": {**_FLAG, "hidden": True},
    "monitor-interval": {"hidden": True},
    "start-method": {"hidden": True},
}
#: The torchrun options that are accepted but have no effect, each with the explanation that the user is shown.
_WITHOUT_EFFECT = {
    "redirects": "The ranks' output is shown, and --log-dir also writes it to files.",
    "tee": "The ranks' output is shown, and --log-dir also writes it to files.",
    "duplicate-stdout-filters": "--log-dir writes all of each rank's output to a file.",
    "duplicate-stderr-filters": "--log-dir writes all of each rank's output to a file.",
    "logs-specs": "--log-dir has one layout.",
    "event-log-handler": "torchrun's events do not occur.",
    "local-addr": "A host's address is the one from which it reaches host 0.",
    "numa-binding": "Ranks are not bound to cores. Use numactl with --no-python.",
    "signals-to-handle": "SIGUSR1 and SIGUSR2 reach the ranks that handle them, and the others stop the job.",
}
_OWN: dict[str, dict[str, Any]] = {
    "framework": {"type": click.Choice(list(FRAMEWORKS)), "default": "torch"},
    "join-timeout": {"type": float, "help": "Seconds to wait for the other hosts. By default 900."},
    "hang-timeout": {"type": _SECONDS, "help": "Seconds without progress after which the job fails."},
    "grace-period": {"type": float, "help": "Seconds that the ranks have to save after a stop signal."},
    "log-ranks": {"help": "The ranks whose output is shown, such as 0,8. By default all."},
    "checkpoint-dir": {"help": "A folder or a URI for the script's checkpoints. A later run resumes from it."},
    "inputs-may-change": {
        "help": 'The script\'s options that may differ in that later run, such as steps,workers, or "all".'
    },
}
_SHORT = {"module": ["-m"], "redirects": ["-r"], "tee": ["-t"]}


def with_options(command: F) -> F:
    """Adds all options to the command. torchrun's can also be set by variables such as ``PET_NPROC_PER_NODE``."""
    torchruns = {**_TORCHRUN, **{name: {"hidden": True} for name in _WITHOUT_EFFECT}}
    for name, settings in reversed({**torchruns, **_OWN}.items()):
        variable = f"PET_{name.replace('-', '_').upper()}" if name in torchruns else None
        command = click.option(f"--{name}", *_SHORT.get(name, []), envvar=variable, **settings)(command)
    return command


def spell_out(token: str) -> str:
    """Returns an option's full name. Like torchrun, it accepts underscores for hyphens and any unambiguous prefix."""
    name, torchruns = token.replace("_", "-"), [*_TORCHRUN, *_WITHOUT_EFFECT]
    fitting = [each for each in torchruns if each.startswith(name)] if len(name) > 1 else []
    return fitting[0] if len(fitting) == 1 else name


def warn_of_those_without_effect(options: Mapping[str, Any]) -> None:
    for name, reason in _WITHOUT_EFFECT.items():
        if options[name.replace("-", "_")] not in (None, "", "0"):
            logger.warning("--%s has no effect here. %s", name, reason)
