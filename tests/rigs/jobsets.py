"""Runs of Flyte 2 tasks: on the rig, and with the same interface on a real Flyte 2.

The rig stands in for Flyte 2's backend, the JobSet controller and the kubelet, and runs the task's real container
command on each host. Each of its rules was seen on Flyte 2.0.43 with JobSet 0.12.0:

- A JobSet succeeds when all its pods have exited with 0. Flyte then reads the prefix, and an error outranks outputs.
- A pod that is deleted or exits otherwise fails the JobSet. Its other pods get SIGTERM, and no file is read.
- A retry starts when all pods have ended.
"""

import contextlib
import functools
import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from flyteidl2.core.execution_pb2 import ContainerError, ErrorDocument
from flyteidl2.task.common_pb2 import Outputs

from tests.rigs import real_flyte
from tests.rigs.processes import DEADLINE, wait_until
from tests.rigs.templates import plain_value


@dataclass(frozen=True)
class Result:
    #: ``None`` unless the run succeeded.
    outputs: dict | None
    #: Flyte 2 keeps only the last attempt's.
    error: str = ""
    attempts: int = 1


def ask_sdk(*arguments):
    command = [sys.executable, Path(__file__).with_name("flyte2_sdk.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=real_flyte.DEADLINE)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@functools.cache
def templates(file):
    return ask_sdk("serialise", file)


def container_of(template):
    """The arguments and the variables."""
    if container := template.get("container"):
        return container["args"], {each["key"]: each["value"] for each in container.get("env", ())}
    container = template["k8sPod"]["podSpec"]["containers"][0]
    return container["args"], {each["name"]: each["value"] for each in container.get("env", ())}


class RigRun:
    def __init__(self, network, store, file, task):
        self._network, self._store, self._folder, self._template = network, store, file.parent, templates(file)[task]
        self._attempts, self._result = [], Future()
        store.write(f"{store.prefix}/a0/inputs.pb", b"")
        self._start_attempt()
        threading.Thread(target=self._run_attempts, daemon=True).start()

    def pod(self, index, attempt=-1):
        return f"run-a0-{range(len(self._attempts))[attempt]}-workers-0-{index}"

    def log(self, index, attempt=-1):
        return self._attempts[attempt][index][1].output

    def wait_for(self, index, pattern):
        self._attempts[-1][index][1].wait_for(pattern)

    def await_attempt(self, number):
        wait_until(lambda: len(self._attempts) > number, f"attempt {number}")

    def drain(self, index):
        self._has_lost_pod = True
        self._attempts[-1][index][1].signal()

    def delete(self, index):
        self._attempts[-1][index][0].signal_all(signal.SIGKILL)

    def finish(self):
        return self._result.result(2 * DEADLINE)

    def files(self):
        return {name: self._store.read(f"{self._prefix}/{name}") for name in self._store.list(self._prefix)}

    def _start_attempt(self):
        attempt, (arguments, variables) = len(self._attempts), container_of(self._template)
        job, size, pods = f"run-a0-{attempt}", int(self._template.get("custom", {}).get("replicas", 1)), []
        self._prefix, self._has_lost_pod = f"{self._store.prefix}/a0/{attempt + 1}", False
        values = {
            "{{.input}}": f"{self._store.prefix}/a0/inputs.pb",
            **dict.fromkeys(["{{.outputPrefix}}", "{{.rawOutputDataPrefix}}"], self._prefix),
            "{{.checkpointOutputPrefix}}": f"{self._prefix}/_flytecheckpoints",
            "{{.prevCheckpointPrefix}}": f"{self._store.prefix}/a0/{attempt}/_flytecheckpoints" if attempt else '""',
            "{{.runName}}": "run",
            "{{.actionName}}": "a0",
        }
        env = {
            **variables,
            **self._store.env,
            "_U_ORG_NAME": "o",
            "_U_RUN_BASE": self._store.prefix,
            "FLYTE_ATTEMPT_NUMBER": attempt,
            "FLYTE_INTERNAL_EXECUTION_PROJECT": "p",
            "FLYTE_INTERNAL_EXECUTION_DOMAIN": "d",
            # Nothing listens there in the pod's namespace. A task that calls no other never connects.
            "_U_EP_OVERRIDE": "127.0.0.1:9",
            "_U_INSECURE": "true",
        }
        for index in range(size):
            name = f"{job}-workers-0-{index}"
            place = {"JOBSET_NAME": job, "JOB_COMPLETION_INDEX": index, "NNODES": size, "POD_NAMESPACE": "ns"}
            own = {**env, **place, "MASTER_PORT": 29500} if self._template["type"] == "clustered-task" else env
            host = self._network.add(f"{name}.{job}.ns", hostname=name)
            command = [values.get(each, each) for each in arguments]
            pods.append((host, host.start(command, env=own, cwd=self._folder, pid1=True)))
        self._attempts.append(pods)

    def _run_attempts(self):
        try:
            retries = self._template.get("metadata", {}).get("retries", {}).get("retries", 0)
            while error := self._await_attempt():
                if error.kind == ContainerError.NON_RECOVERABLE or len(self._attempts) > retries:
                    self._result.set_result(Result(None, error.message, len(self._attempts)))
                    return
                self._start_attempt()
            literals = Outputs.FromString(self.files()["outputs.pb"]).literals
            outputs = {each.name: plain_value(each.value) for each in literals}
            self._result.set_result(Result(outputs, "", len(self._attempts)))
        except BaseException as error:
            self._result.set_exception(error)

    def _await_attempt(self):
        pods = [pod for _, pod in self._attempts[-1]]

        def has_failed():
            return self._has_lost_pod or any(pod.returncode for pod in pods)

        wait_until(lambda: has_failed() or all(pod.returncode == 0 for pod in pods), "the JobSet to end")
        if not has_failed():
            stored = self.files().get("error.pb")
            return stored and ErrorDocument.FromString(stored).error
        for pod in pods:
            with contextlib.suppress(AssertionError, ProcessLookupError):  # It may have exited.
                pod.signal()
        for pod in pods:
            pod.wait()
        return ContainerError(message="jobset failed due to one or more job failures", kind=ContainerError.RECOVERABLE)


class RealRun:
    """Its pods are found by the run's name, so nothing else in the namespace is touched."""

    def __init__(self, config, namespace, pod_logs, file, task):
        real_flyte.config.load_kube_config()
        self._core, self._config, self._namespace, self._logs = (
            real_flyte.client.CoreV1Api(),
            config,
            namespace,
            pod_logs,
        )
        self._name, self._seen = ask_sdk("submit", config, file, task), {}

    def pod(self, index, attempt=-1):
        return self._pod(index, attempt).spec.hostname

    def log(self, index, attempt=-1):
        name = self._pod(index, attempt).metadata.name
        if self._logs:
            file = Path(self._logs, f"{name}.log")
            return file.read_text(errors="replace") if file.exists() else ""
        with contextlib.suppress(real_flyte.ApiException):
            return self._core.read_namespaced_pod_log(name, self._namespace, _preload_content=False).data.decode()
        return ""

    def wait_for(self, index, pattern):
        real_flyte.wait_until(lambda: re.search(pattern, self.log(index)), f"pod {index} to print {pattern}")

    def drain(self, index):
        name = self._pod(index, -1).metadata.name
        eviction = real_flyte.client.V1Eviction(metadata={"name": name, "namespace": self._namespace})
        self._core.create_namespaced_pod_eviction(name, self._namespace, eviction)

    def delete(self, index):
        self._core.delete_namespaced_pod(self._pod(index, -1).metadata.name, self._namespace, grace_period_seconds=0)

    def finish(self):
        return Result(**ask_sdk("finish", self._config, self._name))

    def _pod(self, index, attempt):
        def found():
            for pod in self._core.list_namespaced_pod(self._namespace).items:
                if pod.metadata.name.startswith(self._name):
                    self._seen[pod.metadata.name] = pod
            own = [pod for pod in self._seen.values() if pod.spec.hostname.endswith(f"-workers-0-{index}")]
            return own and sorted(own, key=lambda pod: pod.metadata.creation_timestamp)[attempt]

        return real_flyte.wait_until(found, f"pod {index}")
