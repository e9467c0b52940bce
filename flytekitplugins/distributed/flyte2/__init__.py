"""The adapter for Flyte 2: ``TaskEnvironment(plugin_config=Distributed(...))``. It imports nothing of flytekit."""

from importlib.util import find_spec

from ..frameworks.framework import missing

if find_spec("flyte") is None:
    raise ImportError(str(missing("flyte", "flyte2")))

from .task import Distributed

__all__ = ["Distributed"]
