"""Runs a task as a SageMaker training job. Every ``import flytekit`` loads this module, so keep its imports light."""

from typing import TYPE_CHECKING, Any

from .. import Target

if TYPE_CHECKING:
    from flytekit import PythonFunctionTask

    from ...config import Distributed

TASK_TYPE = "distributed-sagemaker"


class SageMakerTarget(Target):
    # The task type's version must be 0, the only one that Flyte's static mapping to connectors covers.
    task_type_version = 0
    map_refusal = (
        "map_task does not keep a connector's state, so it would lose track of its SageMaker jobs. "
        "Call the task in a loop inside a @dynamic workflow instead."
    )

    def task_type(self, config: "Distributed") -> str:
        return TASK_TYPE

    def custom(self, config: "Distributed") -> dict[str, Any]:
        from .submitting.template import dump_template

        return dump_template(config)

    def check(self, config: "Distributed", task: "PythonFunctionTask[Distributed]") -> None:
        if task.security_context is not None and task.security_context.secrets:
            raise ValueError(
                f"Task {task.name} has secret_requests, but Flyte puts secrets only into pods, and a SageMaker job is "
                "none. Keep the secret in AWS Secrets Manager, let the job's role read it, and fetch it in the task."
            )
        for option, value in (
            ("pod_template", task.pod_template),
            ("pod_template_name", task.metadata.pod_template_name),
        ):
            if value:
                raise ValueError(
                    f"Task {task.name} has a {option}, but a SageMaker job has no pod. Use environment= and "
                    "container_image= on the task, and instance_type, volume_size_gb and channels in SageMaker(...), "
                    "or run it with target=Kubernetes()."
                )


TARGET = SageMakerTarget()
