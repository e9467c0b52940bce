"""Executions on the Flyte and Kubernetes that FLYTECTL_CONFIG and KUBECONFIG name.

Every pod and job is found through the label with its execution's name, so nothing else in the namespace is touched.
"""

import contextlib
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

from flyteidl.admin.task_execution_pb2 import TaskExecutionListRequest
from flytekit.configuration import Config
from flytekit.models.core.execution import WorkflowExecutionPhase
from flytekit.remote import FlyteRemote
from kubernetes import client, config
from kubernetes.client.rest import ApiException

from tests.rigs.executions import Result
from tests.rigs.templates import plain_value

#: Pods may have to wait for a node and pull their image.
DEADLINE = 900
_JOBS = {"group": "kubeflow.org", "version": "v1", "plural": "pytorchjobs"}


def wait_until(condition, what):
    end = time.monotonic() + DEADLINE
    while not (value := condition()):
        assert time.monotonic() < end, f"Waited {DEADLINE} s for {what}."
        time.sleep(0.5)
    return value


class Backend:
    def __init__(self, file, project, domain, image, namespace=None, pod_logs=None):
        config.load_kube_config()
        self.core, self.custom = client.CoreV1Api(), client.CustomObjectsApi()
        self.remote = FlyteRemote(Config.auto(), default_project=project, default_domain=domain)
        self.namespace, self.pod_logs = namespace or f"{project}-{domain}", pod_logs
        self._module, self._version = file.stem, f"suite-{uuid.uuid4().hex[:12]}"
        self.executions, self._secrets = [], []
        options = ["--project", project, "--domain", domain, "--image", image, "--version", self._version]
        command = [Path(sys.executable).with_name("pyflyte"), "register", *options, file.name]
        done = subprocess.run(command, cwd=file.parent, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self, task, inputs=None, *, env=None):
        entity = self.remote.fetch_task(name=f"{self._module}.{task}", version=self._version)
        return self._execute(entity, inputs or {}, env)

    def run_mapped(self, workflow, task, name, values):
        entity = self.remote.fetch_workflow(name=f"{self._module}.{workflow}", version=self._version)
        result = self._execute(entity, dict.fromkeys(entity.interface.inputs, values), None).finish()
        assert result.outputs, result.errors
        return result.outputs["o0"]

    def run_dynamic(self, task, inputs):
        result = self.start(task, inputs).finish()
        assert result.outputs, result.errors
        return result.outputs["o0"]

    def add_secret(self, group, key, value):
        # This fails if the name is taken, so that a secret which is not the suite's own is never replaced or removed.
        secret = {"metadata": {"name": group}, "stringData": {key: value}}
        self.core.create_namespaced_secret(self.namespace, secret)
        self._secrets.append(group)

    def clean_up(self):
        while self._secrets:
            self.core.delete_namespaced_secret(self._secrets.pop(), self.namespace)
        while self.executions:
            self.executions.pop().clean_up()

    def _execute(self, entity, inputs, env):
        return Execution(self, self.remote.execute(entity, inputs, execution_name=new_name(), envs=env).id)


def new_name():
    return f"fd{uuid.uuid4().hex[:10]}"


class Execution:
    """Pods are those of the newest attempt, unless one is named."""

    def __init__(self, backend, identifier):
        self._backend, self._id, self._client = backend, identifier, backend.remote.client
        self._where = {"namespace": backend.namespace}
        self._own = {**self._where, "label_selector": f"execution-id={identifier.name}"}
        backend.executions.append(self)
        print(f"Execution {identifier.name}")

    def pod(self, index, attempt=-1):
        def name():
            attempts = self._attempts()
            return attempts and attempts[attempt].closure.metadata.generated_name

        job = wait_until(name, "the attempt to start")
        is_one_pod = self._attempts()[attempt].closure.metadata.plugin_identifier != "pytorch"
        return job if is_one_pod else f"{job}-worker-{index}"

    def log(self, index, attempt=-1):
        name = self.pod(index, attempt)
        if self._backend.pod_logs:
            file = Path(self._backend.pod_logs, f"{name}.log")
            return file.read_text(errors="replace") if file.exists() else ""
        with contextlib.suppress(ApiException):  # The pod may not have started.
            return self._backend.core.read_namespaced_pod_log(name, **self._where, _preload_content=False).data.decode()
        return ""

    def wait_for(self, index, pattern):
        def has_printed():
            is_done = self._is_done()
            found = re.search(pattern, self.log(index), re.MULTILINE)
            assert found or not is_done, f"It ended before it printed {pattern}: {self.finish()}"
            return found

        wait_until(has_printed, f"pod {index} to print {pattern}")

    def drain(self, index):
        """An eviction, which is what `kubectl drain` asks for."""
        name = self.pod(index)
        eviction = client.V1Eviction(metadata=client.V1ObjectMeta(name=name, **self._where))
        self._backend.core.create_namespaced_pod_eviction(name, **self._where, body=eviction)

    def delete(self, index):
        self._backend.core.delete_namespaced_pod(self.pod(index), **self._where, grace_period_seconds=0)

    def suspend(self):
        self._set_suspended(True)
        wait_until(lambda: not self.pods(), "the pods to be removed")

    def resume(self):
        self._set_suspended(False)

    def abort(self):
        self._client.terminate_execution(self._id, "The test aborts it.")

    def pods(self):
        return self._backend.core.list_namespaced_pod(**self._own).items

    def jobs(self):
        return self._backend.custom.list_namespaced_custom_object(**_JOBS, **self._own)["items"]

    def has_pod(self, index):
        return self.pod(index) in [pod.metadata.name for pod in self.pods() if not pod.metadata.deletion_timestamp]

    def await_no_running_pod(self):
        wait_until(lambda: all(pod.status.phase in ("Succeeded", "Failed") for pod in self.pods()), "the pods to end")

    def recover(self):
        return Execution(self._backend, self._client.recover_execution(self._id, new_name()))

    def finish(self):
        wait_until(self._is_done, f"execution {self._id.name} to end")
        errors = [each.closure.error.message for each in self._attempts() if each.closure.HasField("error")]
        if self._phase() != WorkflowExecutionPhase.SUCCEEDED:
            return Result(None, errors)
        literals = self._client.get_execution_data(self._id).full_outputs.to_flyte_idl().literals
        return Result({name: plain_value(literal) for name, literal in literals.items()}, errors)

    def clean_up(self):
        if not self._is_done():
            self.abort()

    def _set_suspended(self, value):
        name = self.pod(0).removesuffix("-worker-0")
        change = {"spec": {"runPolicy": {"suspend": value}}}
        self._backend.custom.patch_namespaced_custom_object(**_JOBS, **self._where, name=name, body=change)

    def _phase(self):
        return self._client.get_execution(self._id).closure.phase

    def _is_done(self):
        phases = WorkflowExecutionPhase
        return self._phase() in (phases.SUCCEEDED, phases.FAILED, phases.ABORTED, phases.TIMED_OUT)

    def _attempts(self):
        """flyteidl's messages, since flytekit's models of them lack the generated name."""
        attempts = []
        for node in self._client.list_node_executions(self._id)[0]:
            request = TaskExecutionListRequest(node_execution_id=node.id.to_flyte_idl(), limit=100)
            attempts += self._client.raw.list_task_executions_paginated(request).task_executions
        return sorted(attempts, key=lambda each: each.id.retry_attempt)
