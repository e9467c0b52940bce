"""Runs distributed tasks under Flyte 2, without importing flytekit.

Pass ``Distributed`` as the ``plugin_config`` of a task environment::

    env = flyte.TaskEnvironment(name="training", plugin_config=Distributed(nnodes=2, nproc_per_node=8))

    @env.task
    def train() -> int:
        return get_context().world_size

Flyte 2 supports neither ``target=SageMaker(...)`` nor a range for ``nnodes``.
"""

from importlib.util import find_spec

from ..frameworks.framework import missing

if find_spec("flyte") is None:
    raise ImportError(str(missing("flyte", "flyte2")))

from .task import Distributed

__all__ = ["Distributed"]
