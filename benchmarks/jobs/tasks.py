"""One task, configured by the JSON in BENCHMARK_TASK. Only the plugin that it names is imported."""

import json
import os

import workloads
from flytekit import current_context, task

settings = json.loads(os.environ["BENCHMARK_TASK"])
config = None
if settings["plugin"] == "distributed":
    from flytekitplugins.distributed import Distributed

    config = Distributed(**settings["config"])
elif settings["plugin"] == "kfpytorch":
    from flytekitplugins.kfpytorch import Elastic

    config = Elastic(**settings["config"])


@task(task_config=config, enable_deck=settings["deck"], deck_fields=())
def work(workload: str, folder: str, size: int) -> None:
    ctx = current_context().distributed_training_context if settings["plugin"] == "distributed" else None
    workloads.run(workload, folder, size, ctx)
