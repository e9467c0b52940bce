"""Stands in for SageMaker's API, on loopback and in a rig network. moto runs no job and cannot stop one."""

import json
import re
import socket
import threading
from collections import defaultdict

from werkzeug import Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server

from tests.rigs.hosts import GATEWAY
from tests.rigs.processes import DEADLINE, wait_until
from tests.rigs.sagemaker_job import TrainingJob
from tests.rigs.sagemaker_model import ApiError, validate

THROTTLED = ApiError("ThrottlingException", "Rate exceeded")
UNAVAILABLE = ApiError("ServiceUnavailable", "Service is unavailable. Try again later.", 503)
DENIED = ApiError("AccessDeniedException", "User: arn:aws:iam::111122223333:user/ci is not authorized to perform this")
OVER_QUOTA = ApiError(
    "ResourceLimitExceeded",
    "The account-level service limit 'ml.m5.large for training job usage' is 2 Instances, with current utilization "
    "of 2 Instances and a request delta of 2 Instances. Please use AWS Service Quotas to request an increase for "
    "this quota.",
)
NO_CAPACITY = (
    "CapacityError: Unable to provision requested ML compute capacity. Please retry using a different ML instance type."
)


class _QuietHandler(WSGIRequestHandler):
    def log(self, *args):
        pass


class Endpoint:
    """``env`` points a process in the network at this endpoint and at moto, and ``local_env`` one outside it."""

    def __init__(self, network, store):
        self.network, self.store = network, store
        self._lock = threading.Lock()
        self._servers = []
        inside = self._serve(network.listen(), GATEWAY)
        outside = self._serve(socket.create_server(("127.0.0.1", 0)), "127.0.0.1")
        self.env = {**store.env, "AWS_ENDPOINT_URL_SAGEMAKER": inside}
        self.local_env = {**store.local_env, "AWS_ENDPOINT_URL_SAGEMAKER": outside}
        self.jobs = []
        self.reset()

    def reset(self):
        for job in self.jobs:
            job.close()
        self.jobs = []
        #: Every operation that was asked for, in order.
        self.calls = []
        #: By operation: the errors that its next calls get instead of being carried out.
        self.errors = defaultdict(list)
        #: By operation: an error that every call gets after it was carried out, as when an answer is lost.
        self.lost_answers = {}
        #: By operation: an event that its calls wait for before they are carried out.
        self.holds = {}

    def next_job(self):
        """The first job, once something has created it."""
        return wait_until(lambda: self.jobs, "a training job")[0]

    def close(self):
        self.reset()
        for server in self._servers:
            server.shutdown()

    def _serve(self, listener, address):
        with listener:
            server = make_server(address, 0, self._handle, True, request_handler=_QuietHandler, fd=listener.fileno())
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self._servers.append(server)
        return f"http://{address}:{server.port}"

    def _handle(self, environ, start_response):
        request = Request(environ)
        operation = request.headers["X-Amz-Target"].removeprefix("SageMaker.")
        region = re.search("Credential=[^/]+/[0-9]+/([^/]+)/sagemaker/", request.headers["Authorization"])[1]
        if hold := self.holds.get(operation):
            hold.wait(DEADLINE)
        try:
            with self._lock:
                status, body = 200, self._call(operation, json.loads(request.get_data()), region)
        except ApiError as error:
            status, body = error.status, {"__type": error.code, "message": error.message}
        response = Response(json.dumps(body), status, content_type="application/x-amz-json-1.1")
        return response(environ, start_response)

    def _call(self, operation, request, region):
        self.calls.append(operation)
        if self.errors[operation]:
            raise self.errors[operation].pop(0)
        validate(operation, request)
        job = next((job for job in self.jobs if (job.name, job.region) == (request["TrainingJobName"], region)), None)
        if operation == "CreateTrainingJob":
            answer = self._create(job, request, region)
        elif job is None:
            raise ApiError("ValidationException", "Requested resource not found.")
        else:
            answer = {"DescribeTrainingJob": TrainingJob.describe, "StopTrainingJob": self._stop}[operation](job)
        if operation in self.lost_answers:
            raise self.lost_answers[operation]
        return answer

    def _create(self, existing, request, region):
        if existing:
            raise ApiError(
                "ResourceInUse",
                "Training job names must be unique within an AWS account and region, and a training job with this "
                f"name already exists ({existing.arn})",
            )
        self.jobs.append(TrainingJob(request, region, self.network, self.store))
        return {"TrainingJobArn": self.jobs[-1].arn}

    def _stop(self, job):
        if job.status != "InProgress":
            raise ApiError(
                "ValidationException", f"The request was rejected because the training job is in status {job.status}."
            )
        job.stop()
        return {}
