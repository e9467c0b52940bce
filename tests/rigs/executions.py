"""Flyte executions on the rig, with their retries. ``real_flyte`` gives the same interface to a real cluster."""

import re
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from flyteidl.core.dynamic_job_pb2 import DynamicJobSpec
from flyteidl.core.literals_pb2 import Literal

from tests.rigs.processes import DEADLINE, wait_until
from tests.rigs.verdicts import judge


@dataclass(frozen=True)
class Result:
    #: ``None`` unless the execution succeeded.
    outputs: dict | None
    #: What Flyte shows for each attempt that failed, in order.
    errors: list


class Backend:
    def __init__(self, cluster, file):
        self._cluster, self._file, self._env = cluster, file, {}

    def start(self, task, inputs=None, *, env=None):
        return Execution(self._cluster.job(self._file, task, inputs, fast=True, env={**self._env, **(env or {})}))

    def run_mapped(self, workflow, task, name, values):
        """Runs a workflow that is one ``map_task`` of ``task`` over its input ``name``."""
        first, results = self._cluster.job(self._file, f"map_{task}", {name: values}, fast=True), []
        for index in range(len(values)):
            results.append(Execution(first.element(index)).finish())
        return [result.outputs and result.outputs["o0"] for result in results]

    def run_dynamic(self, task, inputs):
        """Runs a dynamic workflow that returns the outputs of its nodes, none of which needs another's."""
        builder = self._cluster.job(self._file, task, inputs, fast=True).start()
        assert builder.pods[0].wait() == 0, builder.pods[0].output
        spec, outputs = DynamicJobSpec.FromString(builder.files()["futures.pb"]), []
        for node in spec.nodes:
            [template] = (each for each in spec.tasks if each.id.name == node.task_node.reference_id.name)
            given = {each.var: Literal(scalar=each.binding.scalar) for each in node.inputs}
            job = self._cluster.job(self._file, None, given, fast=True, template=template)
            outputs.append(Execution(job).finish().outputs["o0"])
        return outputs

    def add_secret(self, group, key, value):
        self._env[f"_FSEC_{group}_{key}".upper()] = value


class Execution:
    """Pods are those of the newest attempt, unless one is named."""

    def __init__(self, job):
        self._jobs, self._result = [job.start(pid1=True)], Future()
        threading.Thread(target=self._run_attempts, daemon=True).start()

    def pod(self, index, attempt=-1):
        return self._jobs[attempt].pod_names[index]

    def log(self, index, attempt=-1):
        return self._jobs[attempt].pods[index].output

    def wait_for(self, index, pattern):
        wait_until(lambda: re.search(pattern, self.log(index), re.MULTILINE), f"{self.pod(index)} to print {pattern}")

    def drain(self, index):
        self._jobs[-1].drain(index)

    def delete(self, index):
        self._jobs[-1].delete(index)

    def suspend(self):
        self._jobs[-1].suspend()

    def resume(self):
        self._jobs[-1].resume()

    def abort(self):
        self._jobs[-1].abort()
        self._result.set_result(Result(None, []))

    def has_pod(self, index):
        return self._jobs[-1].pods[index] not in self._jobs[-1].deleted

    def await_no_running_pod(self):
        for job in self._jobs:
            for pod in job.pods.values():
                pod.wait()
            assert job.survivors() == []

    def recover(self):
        return Execution(self._jobs[-1].recover())

    def finish(self):
        return self._result.result(2 * DEADLINE)

    def _run_attempts(self):
        try:
            self._result.set_result(self._attempts())
        except BaseException as error:
            if not self._result.done():
                self._result.set_exception(error)

    def _attempts(self):
        errors = []
        while True:
            job = self._jobs[-1]
            verdict = job.wait(2 * DEADLINE)
            if verdict.phase != "retryable" or job.attempt == job.template.metadata.retries.retries:
                break
            errors.append(verdict.message)
            self._jobs.append(job.retry().start(pid1=True))
        if verdict.was_read:
            # Flyte reads the prefix some seconds after the first exit, so the other pods must have left it alone.
            job.exit_codes()
            later = judge(job.template, job.files())
            assert (later.phase, later.message) == (verdict.phase, verdict.message)
        if verdict.phase == "succeeded":
            return Result(verdict.outputs if job.template.interface.outputs.variables else {}, errors)
        return Result(None, [*errors, verdict.message])
