"""The real ``pyflyte serve connector`` in a rig network, and a stand-in for the propeller that calls it over gRPC."""

import contextlib
import signal
import socket
import threading
import uuid

import grpc
from flyteidl.admin import agent_pb2
from flyteidl.core.execution_pb2 import TaskExecution
from flyteidl.core.tasks_pb2 import TaskTemplate
from flyteidl.service.agent_pb2_grpc import AgentMetadataServiceStub, AsyncAgentServiceStub

from tests.rigs.hosts import GATEWAY
from tests.rigs.processes import DEADLINE
from tests.rigs.templates import encode_inputs
from tests.rigs.verdicts import judge

_PORT = 8000


class Connector:
    """It listens on every interface, so it stays in the network, and pytest reaches it through a relay."""

    def __init__(self, endpoint, env=None):
        self.endpoint = endpoint
        self._env = {**endpoint.env, **(env or {})}
        self._relay = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()
        options = [("grpc.max_reconnect_backoff_ms", 1000), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.insecure_channel(f"127.0.0.1:{self._relay.getsockname()[1]}", options)
        self.tasks = AsyncAgentServiceStub(self._channel)
        self._start()

    def restart(self):
        self._kill()
        self._start()

    def close(self):
        self._channel.close()
        self._relay.shutdown(socket.SHUT_RDWR)
        self._relay.close()
        self._kill()

    def _start(self):
        self.process = self.endpoint.network.start(["pyflyte", "serve", "connector"], env=self._env)
        self.process.wait_for("Starting the connector service")
        stub = AgentMetadataServiceStub(self._channel)
        #: What propeller discovers.
        self.agents = stub.ListAgents(agent_pb2.ListAgentsRequest(), wait_for_ready=True, timeout=DEADLINE).agents

    def _kill(self):
        self.process.signal(signal.SIGKILL)
        self.process.wait()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=[self._relay.accept()[0]], daemon=True).start()

    def _connect(self, client):
        with client, self.endpoint.network.socket() as server, contextlib.suppress(OSError):
            server.connect((GATEWAY, _PORT))
            upstream = threading.Thread(target=_copy, args=[client, server], daemon=True)
            upstream.start()
            _copy(server, client)
            upstream.join()


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class Attempt:
    """One attempt of a task. ``template`` and ``metadata`` may be changed before ``create()``."""

    def __init__(self, connector, template, inputs=None, *, archive=None, execution=None, number=0, folder="metadata"):
        self._connector, self._store = connector, connector.endpoint.store
        self.execution = execution or f"f{uuid.uuid4().hex[:19]}"
        node = f"{self._store.prefix}/{folder}/{self.execution}/n0/data"
        self.output_prefix = f"{node}/{number}"
        raw = f"{self._store.prefix}/raw/{self.execution}-n0"
        self.checkpoint_prefix = f"{raw}-{number}/_flytecheckpoints"
        placeholders = {
            "{{.input}}": self._store.write(f"{node}/inputs.pb", encode_inputs(template, inputs or {})),
            "{{.outputPrefix}}": self.output_prefix,
            "{{.rawOutputDataPrefix}}": f"{raw}-{number}",
            "{{.checkpointOutputPrefix}}": self.checkpoint_prefix,
            "{{.prevCheckpointPrefix}}": f"{raw}-{number - 1}/_flytecheckpoints" if number else '""',
            "{{ .remote_package_path }}": archive and self._store.write(f"{node}/code.tar.gz", archive),
            "{{ .dest_dir }}": ".",
        }
        self.template = TaskTemplate.FromString(template.SerializeToString())
        self.template.container.args[:] = [placeholders.get(word, word) for word in template.container.args]
        self.metadata = agent_pb2.TaskExecutionMetadata(
            task_execution_id={
                "task_id": {"project": "vision", "domain": "staging", "name": template.id.name, "version": "v7"},
                "node_execution_id": {
                    "node_id": "n0",
                    "execution_id": {"project": "team", "domain": "development", "name": self.execution},
                },
                "retry_attempt": number,
            }
        )
        self.state = None

    @property
    def job(self):
        prefix = f"{self.output_prefix}/"
        jobs = self._connector.endpoint.jobs
        [job] = (job for job in jobs if job.request["OutputDataConfig"]["S3OutputPath"].startswith(prefix))
        return job

    def create(self):
        request = agent_pb2.CreateTaskRequest(
            template=self.template, output_prefix=self.output_prefix, task_execution_metadata=self.metadata
        )
        self.state = self._connector.tasks.CreateTask(request, timeout=DEADLINE).resource_meta
        return self

    def get(self):
        """The connector's Resource message."""
        return self._connector.tasks.GetTask(agent_pb2.GetTaskRequest(**self._key()), timeout=DEADLINE).resource

    def status(self):
        resource = self.get()
        return TaskExecution.Phase.Name(resource.phase), resource.message

    def delete(self):
        self._connector.tasks.DeleteTask(agent_pb2.DeleteTaskRequest(**self._key()), timeout=DEADLINE)

    def files(self):
        return {name: self._store.read(f"{self.output_prefix}/{name}") for name in self._store.list(self.output_prefix)}

    def outputs(self):
        """Wait for the job, which must succeed, and read the outputs from S3 as propeller does."""
        self.job.wait()
        phase, message = self.status()
        assert phase == "SUCCEEDED", message
        return judge(self.template, self.files()).outputs

    def _key(self):
        category = {"name": self.template.type, "version": self.template.task_type_version}
        return {"task_category": category, "resource_meta": self.state}
