"""The task class that ``@task(task_config=Distributed(...))`` makes."""

import inspect
from typing import Any

from flytekit import FlyteContext, FlyteContextManager, PythonFunctionTask
from flytekit.core.base_task import IgnoreOutputs
from flytekit.core.promise import translate_inputs_to_literals
from flytekit.core.python_function_task import AsyncPythonFunctionTask
from flytekit.core.type_engine import TypeEngine
from flytekit.exceptions.user import FlyteUserRuntimeException
from flytekit.extend import TaskPlugins
from flytekit.models.literals import LiteralMap

from ..adapter import sources
from ..config import Distributed
from ..runtime.rank.stop_signal import inside_rank
from .execution import execute
from .registration import RegisteredTask
from .state import params_of, state_of, with_params

__all__ = ["Distributed", "DistributedTask"]


class DistributedTask(RegisteredTask, AsyncPythonFunctionTask[Distributed]):  # type: ignore[metaclass]
    """A task with a ``Distributed`` config, in every process that imports the task's module.

    flytekit admits ``async def`` only for a subclass of its async task, so this is one. It is awaited only then.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not inside_rank():
            sources.record_imports()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if inspect.iscoroutinefunction(self.task_function):
            return AsyncPythonFunctionTask.__call__(self, *args, **kwargs)
        return PythonFunctionTask.__call__(self, *args, **kwargs)

    def dispatch_execute(self, ctx: FlyteContext, input_literal_map: LiteralMap) -> Any:
        """The literals go to the ranks as they are: this process downloads and loads no input."""
        if getattr(self.execute, "__func__", None) is not type(self).execute:
            # flytekit's task_mock() and patch() have replaced execute(), which the plain path calls.
            return super().dispatch_execute(ctx, input_literal_map)
        params = params_of(ctx).with_enable_deck(self.enable_deck).build()
        with with_params(params, ctx) as entered:
            try:
                return execute(self, self.task_config, entered, input_literal_map)
            except IgnoreOutputs as ignored:
                if state_of(ctx).is_local_execution():
                    raise
                raise FlyteUserRuntimeException(ignored) from ignored

    def execute(self, **kwargs: Any) -> Any:
        """For ``map_task``, which passes and expects Python values."""
        ctx, types = FlyteContextManager.current_context(), self.python_interface
        inputs = translate_inputs_to_literals(ctx, kwargs, self.interface.inputs, types.inputs)
        literals = execute(self, self.task_config, ctx, LiteralMap(inputs)).literals
        values = tuple(TypeEngine.to_python_value(ctx, literals[name], kind) for name, kind in types.outputs.items())
        return values if len(values) > 1 or types.output_tuple_name else next(iter(values), None)


TaskPlugins.register_pythontask_plugin(Distributed, DistributedTask)
