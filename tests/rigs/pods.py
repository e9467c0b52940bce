"""Stands in for propeller, Kubeflow's training operator and the kubelet: a task's real container command per rig host.

Each rule was seen on Flyte 1.16.8 with training operator 1.9.4, and tests/flyte1/backend runs the same cases on both:

- The first pod to exit with 0 ends an elastic-form job, and Flyte then reads the output prefix.
- Under the restart policy NEVER, a pod that is terminating or has exited otherwise fails the job, and no file is read.
- Under ON_FAILURE a container that fails is started again, and a deleted pod is created again. The job fails when the
  restarts of containers reach the backoff limit.
- A single pod that is terminating fails its attempt at once.
- When the job has ended, its running pods are deleted, unless the clean-pod policy is "none".
- Suspending a job deletes its pods, and resuming it creates them again on the same output prefix.
- Nothing enforces the run policy's deadline.
"""

import contextlib
import hashlib
import itertools
import signal
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import psutil
import pytest
from flyteidl.plugins.kubeflow.common_pb2 import CLEANPOD_POLICY_NONE, RESTART_POLICY_ON_FAILURE
from google.protobuf.json_format import MessageToDict

from tests.rigs.blobstore import BlobStore
from tests.rigs.hosts import Network
from tests.rigs.processes import DEADLINE, wait_until
from tests.rigs.templates import Package, encode_inputs, package, primary_container, pytorch_job
from tests.rigs.verdicts import judge

#: The operator's port for every pod of a PyTorchJob.
PORT = 23456


@dataclass
class Job:
    """One attempt of a task. ``hosts`` and ``pods`` (the newest containers) fill in by index as pods start."""

    network: Network
    store: BlobStore
    package: Package
    template: object
    execution: str
    #: "elastic" or "master" are the two forms of PyTorchJob. "pod" is one plain pod.
    form: str
    env: dict
    attempt: int = 0
    #: For a first attempt, the checkpoint prefix of the last attempt of the execution that it recovers.
    recovered: str = '""'
    #: For an element of a map task, its index.
    index: int | None = None
    hosts: dict = field(init=False, default_factory=dict)
    pods: dict = field(init=False, default_factory=dict)

    def __post_init__(self):
        self.name = self._name(self.attempt)
        self.node_prefix = f"{self.store.prefix}/metadata/project-domain-{self.execution}/n0/data"
        element = "" if self.index is None else f"/0/{self.index}"
        self.output_prefix = f"{self.node_prefix}{element}/{self.attempt}"
        self.checkpoint_prefix = self._checkpoints(self.attempt)
        self._spec = pytorch_job(self.template)
        size = self._spec.worker_replicas.common.replicas
        workers = [f"{self.name}-worker-{index}" for index in range(size)]
        forms = {"pod": [self.name], "elastic": workers, "master": [f"{self.name}-master-0", *workers[:-1]]}
        self.pod_names = forms[self.form]
        self._verdict = Future()
        self._lock = threading.RLock()
        self._options = {}
        #: The containers whose pods are being deleted, and those whose pods have vanished.
        self._terminating, self._vanished = set(), set()
        #: The pods that stay pending when they are created again.
        self.unschedulable = set()
        #: Every container that each pod has had, and those whose pods were deleted.
        self.containers, self.deleted = {}, set()
        self.restarts = 0
        self._is_suspended = self._is_gone = False
        self._grace = MessageToDict(self.template.k8s_pod.pod_spec).get("terminationGracePeriodSeconds", 30)
        self._restarts_pods = self._spec.worker_replicas.common.restart_policy == RESTART_POLICY_ON_FAILURE
        self.network.on_close.append(self._forget)

    def start(self, *indices, hostname=None, resolvable=True, env=None, pid1=False):
        """Start these pods, or all that have not been started."""
        with self._lock:
            for index in indices or [index for index in range(len(self.pod_names)) if index not in self.pods]:
                self._options[index] = env or {}, pid1
                self.hosts[index] = self.network.add(self.pod_names[index], hostname=hostname, resolvable=resolvable)
                self._start_container(index)
        return self

    def _start_container(self, index):
        (env, pid1), host = self._options[index], self.hosts[index]
        arguments, variables = primary_container(self.template)
        self.pods[index] = host.start(
            [self._render(argument) for argument in arguments],
            env={**variables, **self._propeller_env(), **self._operator_env(index), **self.env, **env},
            # The image's working directory holds the code, unless that comes in an archive.
            cwd=host.home if self.package.archive else self.package.source,
            pid1=pid1,
        )
        self.containers.setdefault(index, []).append(self.pods[index])
        threading.Thread(target=self._watch, args=[index, self.pods[index]], daemon=True).start()

    def _create_again(self, index):
        if index not in self.unschedulable and not (self.ended or self._is_suspended or self._is_gone):
            env, pid1 = self._options[index]
            self.start(index, env=env, pid1=pid1)

    def wait(self, timeout=DEADLINE):
        """Flyte's verdict, as of the first exit that ends the job. The other pods may still be running."""
        return self._verdict.result(timeout)

    @property
    def ended(self):
        return self._verdict.done()

    def exit_codes(self, timeout=DEADLINE):
        """Wait until the job has ended and no container runs. Returns the exit code of each pod's first container."""
        self.wait(timeout)
        for pod in self.pods.values():
            pod.wait(timeout)
        return {index: containers[0].wait(timeout) for index, containers in sorted(self.containers.items())}

    def await_container(self, index, count):
        """Returns a pod's container once the pod has had so many."""
        wait_until(lambda: len(self.containers[index]) >= count, f"container {count} of pod {index}")
        return self.containers[index][count - 1]

    def survivors(self):
        return [command for host in self.hosts.values() for command in host.survivors()]

    def files(self):
        """The output prefix as it is now."""
        return {name: self.store.read(f"{self.output_prefix}/{name}") for name in self.store.list(self.output_prefix)}

    def writes(self, name="outputs.pb"):
        """How often a file of the output prefix has been uploaded so far."""
        return self.store.uploads.count(f"{self.output_prefix}/{name}")

    def drain(self, index):
        """The pod is deleted in the ordinary way: SIGTERM, and SIGKILL after its termination grace period."""
        with self._lock:
            self._terminate(index)
            if self.form == "pod":
                self._end("The pod was deleted.")
            elif not self._restarts_pods:
                self._end("1 Worker replica(s) failed.")

    def delete(self, index):
        """The pod vanishes at once, as with its node."""
        with self._lock:
            self._vanished.add(self.pods[index])
            self.hosts[index].unpublish()
            self.hosts[index].signal_all(signal.SIGKILL)
            self._create_again(index)

    def suspend(self):
        """Returns when the pods have gone."""
        with self._lock:
            self._is_suspended = True
            for index in self.pods:
                self._terminate(index)
        for pod in self.pods.values():
            pod.wait()
        wait_until(lambda: not self._terminating, "the pods to be removed")

    def resume(self):
        with self._lock:
            self._is_suspended = False
            for index in list(self.pods):
                self._create_again(index)

    def abort(self):
        with self._lock:
            self._is_gone = True
            for index in self.pods:
                self._terminate(index)

    def retry(self):
        """The next attempt, with no pod started yet."""
        return replace(self, attempt=self.attempt + 1)

    def element(self, index):
        """For a map task, the first attempt of one element, with no pod started yet."""
        variables = {"BATCH_JOB_ARRAY_INDEX_VAR_NAME": "FLYTE_K8S_ARRAY_INDEX", "FLYTE_K8S_ARRAY_INDEX": index}
        return replace(self, index=index, env={**self.env, **variables})

    def recover(self):
        """The first attempt of an execution that recovers this one, with no pod started yet."""
        job = replace(self, execution=f"{self.execution}r", attempt=0, recovered=self.checkpoint_prefix)
        for name in {"inputs.pb", "code.tar.gz"}.intersection(self.store.list(self.node_prefix)):
            self.store.write(f"{job.node_prefix}/{name}", self.store.read(f"{self.node_prefix}/{name}"))
        return job

    def _terminate(self, index):
        pod, host = self.pods[index], self.hosts[index]
        if pod in self._terminating or not (pid := pod.pid):
            return
        self._terminating.add(pod)
        self.deleted.add(pod)
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(pid).terminate()
        killer = threading.Timer(self._grace, lambda: pod.returncode is None and host.signal_all())
        killer.daemon = True
        killer.start()

    def _watch(self, index, pod):
        code = pod.wait(None)
        with self._lock:
            was_terminating = pod in self._terminating
            self._terminating.discard(pod)
            if pod in self._vanished or self._is_gone:
                return
            if self.ended or self._is_suspended:
                pass
            elif code == 0:
                if self.form != "master" or index == 0:
                    self._end()
            elif not self._restarts_pods or self.form == "pod":
                self._end(f"{self.pod_names[index]} failed with exit code {code}.")
            elif was_terminating:
                self.hosts[index].unpublish()
                self._create_again(index)
                return
            elif (restarts := self.restarts + 1) >= self._spec.run_policy.backoff_limit:
                self._end("The job has reached the specified backoff limit.")
            else:
                self.restarts = restarts
                self.hosts[index].signal_all()  # A container's processes end with its first one.
                self._start_container(index)
                return
            # A service publishes only the addresses of pods that are ready.
            self.hosts[index].unpublish()

    def _end(self, failure=None):
        if self.ended:
            return
        try:
            aggregates = self.env.get("_F_DES") == "Earliest"
            self._verdict.set_result(judge(self.template, self.files(), failure, aggregates))
        except Exception as error:
            self._verdict.set_exception(error)
        if self._spec.run_policy.clean_pod_policy != CLEANPOD_POLICY_NONE:
            for index in self.pods:
                self._terminate(index)

    def _forget(self):
        with self._lock:
            self._is_gone = True

    def _name(self, attempt):
        return f"{self.execution}-n0-{'' if self.index is None else f'0-n{self.index}-'}{attempt}"

    def _raw_prefix(self, attempt):
        shard = hashlib.sha256(self._name(attempt).encode()).hexdigest()[:2]
        return f"{self.store.prefix}/raw/{shard}/{self._name(attempt)}"

    def _checkpoints(self, attempt):
        return f"{self._raw_prefix(attempt)}/_flytecheckpoints"

    def _render(self, argument):
        return {
            "{{.input}}": f"{self.node_prefix}/inputs.pb",
            "{{.outputPrefix}}": self.output_prefix,
            "{{.rawOutputDataPrefix}}": self._raw_prefix(self.attempt),
            "{{.checkpointOutputPrefix}}": self.checkpoint_prefix,
            "{{.prevCheckpointPrefix}}": self._checkpoints(self.attempt - 1) if self.attempt else self.recovered,
            "{{ .remote_package_path }}": f"{self.node_prefix}/code.tar.gz",
            "{{ .dest_dir }}": ".",
        }.get(argument, argument)

    def _propeller_env(self):
        return {
            **self.store.env,
            "FLYTE_ATTEMPT_NUMBER": self.attempt,
            "FLYTE_INTERNAL_EXECUTION_ID": self.execution,
            "FLYTE_INTERNAL_EXECUTION_PROJECT": "project",
            "FLYTE_INTERNAL_EXECUTION_DOMAIN": "domain",
            "FLYTE_INTERNAL_EXECUTION_WORKFLOW": "project:domain:workflow",
            "FLYTE_INTERNAL_TASK_PROJECT": "project",
            "FLYTE_INTERNAL_TASK_DOMAIN": "domain",
            "FLYTE_INTERNAL_TASK_NAME": self.template.id.name,
            "FLYTE_INTERNAL_TASK_VERSION": "v1",
        }

    def _operator_env(self, index):
        if self.form == "pod":
            return {}
        name, first, size = self.pod_names[index], self.pod_names[0], len(self.pod_names)
        # propeller names only the workers.
        shared = {"PYTHONUNBUFFERED": 1, "_F_WN": name if "-worker-" in name else None}
        if self.form == "master":
            address = {"MASTER_ADDR": first, "MASTER_PORT": PORT, "PET_MASTER_ADDR": first, "PET_MASTER_PORT": PORT}
            ranks = {"RANK": index, "PET_NODE_RANK": index, "WORLD_SIZE": size, "PET_NNODES": size}
            return {**shared, **address, **ranks, "PET_NPROC_PER_NODE": "auto"}
        elastic = self._spec.elastic_config
        return {
            **shared,
            "PET_RDZV_ENDPOINT": f"{first}:{PORT}",
            "PET_RDZV_BACKEND": elastic.rdzv_backend,
            "PET_NNODES": f"{elastic.min_replicas}:{elastic.max_replicas}",
            "PET_NPROC_PER_NODE": elastic.nproc_per_node,
            "PET_MAX_RESTARTS": elastic.max_restarts,
        }


class Cluster:
    def __init__(self, network, store):
        self.network = network
        self.store = store
        self._executions = (f"exec{number}" for number in itertools.count())

    def job(self, file, task, inputs=None, *, fast=False, form=None, env=None, registration_env=None, template=None):
        """Register a file and prepare the first attempt of one of its tasks. Flyte gives a task all of its inputs.

        ``env`` is for every pod. ``registration_env`` is set only while the file is serialised. ``template``
        stands for one that was registered before.
        """
        packaged = package(file, fast=fast, env=registration_env)
        template = template or packaged.template(task)
        form = form or ("elastic" if template.type == "pytorch" else "pod")
        job = Job(self.network, self.store, packaged, template, next(self._executions), form, env or {})
        self.store.write(f"{job.node_prefix}/inputs.pb", encode_inputs(template, inputs or {}))
        if fast:
            self.store.write(f"{job.node_prefix}/code.tar.gz", packaged.archive)
        return job

    def run(self, file, task, inputs=None, **options):
        """Start all pods, and return the verdict once they have all exited."""
        job = self.job(file, task, inputs, **options).start()
        job.exit_codes()
        return job.wait()


@pytest.fixture
def cluster(network, blobstore):
    return Cluster(network, blobstore)
