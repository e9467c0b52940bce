"""Distributed training for Flyte tasks: runs a task's function on every rank, locally or on a cluster.

Give a task a :class:`Distributed` config, and call :func:`get_context` inside it::

    @task(task_config=Distributed(nnodes=2, nproc_per_node=8))
    def train() -> None:
        ctx = get_context()
        ctx.init_process_group()
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import Keep, Kubernetes, SageMaker
    from .context import DISTRIBUTED_TRAINING_CONTEXT_KEY, DistributedTrainingContext, get_context
    from .errors import ClusterError, DistributedError, HangError, RankError
    from .flyte1.context import with_distributed_context
    from .flyte1.task import Distributed
    from .reading import list_checkpoints, load_state
    from .runtime.rank.scripts import run_script
    from .targets.sagemaker.submitting.remote_shell import shell_targets

__all__ = [
    "DISTRIBUTED_TRAINING_CONTEXT_KEY",
    "ClusterError",
    "Distributed",
    "DistributedError",
    "DistributedTrainingContext",
    "HangError",
    "Keep",
    "Kubernetes",
    "RankError",
    "SageMaker",
    "get_context",
    "list_checkpoints",
    "load_state",
    "run_script",
    "shell_targets",
    "with_distributed_context",
]

# The public names are imported on first use, for two reasons: `import flytekit` imports this package through the
# connector's entry point, and a script that only calls detect() should not have to import flytekit. Importing
# `Distributed` registers the task plugin.
_HOMES = {
    "DISTRIBUTED_TRAINING_CONTEXT_KEY": ".context",
    "ClusterError": ".errors",
    "Distributed": ".flyte1.task",
    "DistributedError": ".errors",
    "DistributedTrainingContext": ".context",
    "HangError": ".errors",
    "Keep": ".config",
    "Kubernetes": ".config",
    "RankError": ".errors",
    "SageMaker": ".config",
    "get_context": ".context",
    "list_checkpoints": ".reading",
    "load_state": ".reading",
    "run_script": ".runtime.rank.scripts",
    "shell_targets": ".targets.sagemaker.submitting.remote_shell",
    "with_distributed_context": ".flyte1.context",
}

# PID 1 in a container ignores SIGTERM unless it sets a handler. flytekit imports this package before it downloads and
# imports the task's code, so this import is the plugin's first chance to set that handler.
if os.getpid() == 1 and "FLYTE_DISTRIBUTED_CONFIG" in os.environ and "pyflyte" in sys.argv[0]:
    import_module(".signals", __name__).exit_on_sigterm()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return list(__all__)
