"""Stands in for propeller and Kubeflow's training operator: a task's real container command, once per rig host."""

import hashlib
import itertools
import signal
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import pytest

from tests.rigs.blobstore import BlobStore
from tests.rigs.hosts import Network
from tests.rigs.processes import DEADLINE
from tests.rigs.templates import Package, encode_inputs, package, primary_container, pytorch_job
from tests.rigs.verdicts import judge

#: The operator's port for every pod of a PyTorchJob.
PORT = 23456


@dataclass
class Job:
    """One attempt of a task. ``hosts`` and ``pods`` (the processes) fill in by index as pods start."""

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
    hosts: dict = field(init=False, default_factory=dict)
    pods: dict = field(init=False, default_factory=dict)

    def __post_init__(self):
        self.name = self._name(self.attempt)
        self.node_prefix = f"{self.store.prefix}/metadata/project-domain-{self.execution}/n0/data"
        self.output_prefix = f"{self.node_prefix}/{self.attempt}"
        self.checkpoint_prefix = self._checkpoints(self.attempt)
        self._spec = pytorch_job(self.template)
        size = self._spec.worker_replicas.common.replicas
        workers = [f"{self.name}-worker-{index}" for index in range(size)]
        forms = {"pod": [self.name], "elastic": workers, "master": [f"{self.name}-master-0", *workers[:-1]]}
        self.pod_names = forms[self.form]
        self._verdict = Future()
        self._deciding = threading.Lock()
        self._deleted = set()

    def start(self, *indices, hostname=None, resolvable=True, env=None, pid1=False):
        """Start these pods, or all that have not been started. A deleted pod can be started again, on a new host."""
        for index in indices or [index for index in range(len(self.pod_names)) if index not in self.pods]:
            host = self.hosts[index] = self.network.add(self.pod_names[index], hostname=hostname, resolvable=resolvable)
            arguments, variables = primary_container(self.template)
            self.pods[index] = host.start(
                [self._render(argument) for argument in arguments],
                env={**variables, **self._propeller_env(), **self._operator_env(index), **self.env, **(env or {})},
                # The image's working directory holds the code, unless that comes in an archive.
                cwd=host.home if self.package.archive else self.package.source,
                pid1=pid1,
            )
            threading.Thread(target=self._watch, args=[index, self.pods[index]], daemon=True).start()
        return self

    def wait(self, timeout=DEADLINE):
        """Flyte's verdict, as of the first exit that ends the job. The other pods are left to end by themselves."""
        return self._verdict.result(timeout)

    @property
    def ended(self):
        return self._verdict.done()

    def exit_codes(self, timeout=DEADLINE):
        """Wait for every pod that was started."""
        return {index: pod.wait(timeout) for index, pod in sorted(self.pods.items())}

    def survivors(self):
        return [command for host in self.hosts.values() for command in host.survivors()]

    def files(self):
        """The output prefix as it is now."""
        return {name: self.store.read(f"{self.output_prefix}/{name}") for name in self.store.list(self.output_prefix)}

    def writes(self, name="outputs.pb"):
        """How often a file of the output prefix has been uploaded so far."""
        return self.store.uploads.count(f"{self.output_prefix}/{name}")

    def delete(self, index):
        """The pod vanishes at once, as with ``kubectl delete --force``. The operator does not count that as failed."""
        self._deleted.add(self.pods[index])
        self.hosts[index].unpublish()
        self.hosts[index].signal_all(signal.SIGKILL)

    def retry(self):
        """The next attempt, with no pod started yet."""
        return replace(self, attempt=self.attempt + 1)

    def recover(self):
        """The first attempt of an execution that recovers this one, with no pod started yet."""
        job = replace(self, execution=f"{self.execution}r", attempt=0, recovered=self.checkpoint_prefix)
        for name in {"inputs.pb", "code.tar.gz"}.intersection(self.store.list(self.node_prefix)):
            self.store.write(f"{job.node_prefix}/{name}", self.store.read(f"{self.node_prefix}/{name}"))
        return job

    def _watch(self, index, pod):
        code = pod.wait(None)
        with self._deciding:
            if pod in self._deleted:
                return
            is_decisive = code != 0 or self.form != "master" or index == 0
            if is_decisive and not self.ended:
                failure = f"{self.pod_names[index]} failed with exit code {code}." if code else None
                try:
                    self._verdict.set_result(judge(self.template, self.files(), failure))
                except Exception as error:
                    self._verdict.set_exception(error)
            # A service publishes only the addresses of pods that are ready.
            self.hosts[index].unpublish()

    def _name(self, attempt):
        return f"{self.execution}-n0-{attempt}"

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

    def job(self, file, task, inputs=None, *, fast=False, form=None, env=None, registration_env=None):
        """Register a file and prepare the first attempt of one of its tasks. Flyte gives a task all of its inputs.

        ``env`` is for every pod. ``registration_env`` is set only while the file is serialised.
        """
        packaged = package(file, fast=fast, env=registration_env)
        template = packaged.template(task)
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
