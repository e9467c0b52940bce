"""Distributed training for Flyte tasks: one function, real ranks, wherever it is started."""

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
    "run_script",
    "shell_targets",
    "with_distributed_context",
]

# Names load on first use: `import flytekit` imports this package through the connector's entry point, and a script
# that only calls detect() should not pay for flytekit. Loading `Distributed` is what registers the task plugin.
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
    "run_script": ".runtime.rank.scripts",
    "shell_targets": ".targets.sagemaker.submitting.remote_shell",
    "with_distributed_context": ".flyte1.context",
}

# A container's first process gets no signal that it does not handle. In a distributed task's container, flytekit loads
# this package before it downloads and imports the task's code, and that is the plugin's first chance to set a handler.
if os.getpid() == 1 and "FLYTE_DISTRIBUTED_CONFIG" in os.environ and "pyflyte" in sys.argv[0]:
    import_module(".signals", __name__).exit_on_sigterm()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return list(__all__)
