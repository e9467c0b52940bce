"""The Flyte connector for SageMaker. Every ``import flytekit`` loads this module, so AWS is imported on first use."""

import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flyteidl.core.execution_pb2 import TaskExecution, TaskLog
from flytekit.extend.backend.base_connector import AsyncConnectorBase, ConnectorRegistry, Resource
from flytekit.loggers import logger

from . import TASK_TYPE
from .submitting.connector_state import JobState

if TYPE_CHECKING:
    from flytekit.models.task import TaskExecutionMetadata, TaskTemplate

    from .submitting.job_status import Phase


class SageMakerConnector(AsyncConnectorBase):
    """Answers Flyte's calls to create, poll and stop a training job, in ``pyflyte serve connector``."""

    name = "Distributed SageMaker Connector"

    def __init__(self) -> None:
        # flytekit's type hint asks for a subclass of ResourceMeta, but it calls only encode() and decode(), which
        # JobState has.
        super().__init__(task_type_name=TASK_TYPE, metadata_type=JobState)  # type: ignore[arg-type]
        #: The last known phase of each unfinished job, which is reported again when a poll fails.
        self._phases: dict[str, Phase] = {}

    def create(  # type: ignore[override]
        self,
        task_template: "TaskTemplate",
        output_prefix: str,
        inputs: object = None,
        task_execution_metadata: "TaskExecutionMetadata | None" = None,
        **kwargs: Any,
    ) -> JobState:
        from .submitting import connector_calls

        state = connector_calls.create(task_template, output_prefix, task_execution_metadata)
        self._phases.setdefault(state.name, "QUEUED")
        return state

    def get(self, resource_meta: JobState, **kwargs: Any) -> Resource:  # type: ignore[override]
        from .submitting import connector_calls
        from .submitting.job_status import ENDED, links

        name, region = resource_meta.name, resource_meta.region
        last = self._phases.get(name)
        try:
            phase, message = connector_calls.poll(resource_meta)
        except Exception as error:
            # Flyte abandons the job once six polls have raised over the task's life. So a failed poll reports the last
            # known phase instead of raising.
            phase, message = last or "RUNNING", f"The status of SageMaker job {name} is not available. {error}"
            logger.warning(message)
        # Flyte refuses an event that takes a running task back to an earlier phase.
        if last == "RUNNING" and phase in ("QUEUED", "INITIALIZING"):
            phase = last
        if phase in ENDED:
            self._phases.pop(name, None)
        else:
            self._phases[name] = phase
        exists = not resource_meta.refusal or resource_meta.retry_until is not None
        return Resource(
            phase=TaskExecution.Phase.Value(phase),
            message=message,
            log_links=[TaskLog(name=title, uri=uri) for title, uri in links(name, region).items() if exists],
            custom_info={"job_name": name, "region": region} if exists else None,
        )

    def delete(self, resource_meta: JobState, **kwargs: Any) -> None:  # type: ignore[override]
        from .submitting import connector_calls

        connector_calls.delete(resource_meta)
        self._phases.pop(resource_meta.name, None)


ConnectorRegistry.register(SageMakerConnector())

# A connector server imports the SageMaker SDK at start-up, since the import would take half of the 10 s that Flyte
# allows the first call. If the SDK is missing, that call reports it.
if sys.argv and Path(sys.argv[0]).name == "pyflyte" and "serve" in sys.argv:
    with suppress(Exception):
        import_module(".submitting.connector_calls", __package__)
