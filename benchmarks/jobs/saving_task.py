"""The workloads of saving.py as a task, with this plugin's ``save_state()`` and ``load_state()``."""

import json
import os
from collections.abc import Iterator

import saving
import torch
from flytekit import task

from flytekitplugins.distributed import Distributed, get_context


class PluginSaver:
    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._state = {"model": model, "optimizer": optimizer}

    def save(self, step: int) -> None:
        get_context().save_state(step, self._state, background=saving.SETTINGS["background"])

    def wait(self) -> None:
        get_context().load_checkpoint()

    def load(self) -> int:
        return get_context().load_state(self._state) or 0

    def steps(self) -> Iterator[int]:
        return get_context().steps(10**9, self._state)


# Each launch has another folder for its findings, also one that resumes from the launch before it.
@task(task_config=Distributed(inputs_may_change=["folder"], **json.loads(os.environ["BENCHMARK_TASK"])["config"]))
def work(workload: str, folder: str, size: int) -> None:
    saving.run(workload, folder, size, PluginSaver)
