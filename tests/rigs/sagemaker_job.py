"""A training job in the rig: its statuses, and its entry point as PID 1 of one rig host per instance."""

import contextlib
import json
import signal
import threading
import time

import boto3
import psutil

from tests.rigs.processes import wait_until

LOG_GROUP = "/aws/sagemaker/TrainingJobs"
_PRIMARY = {
    **{status: status for status in ("Completed", "Failed", "Stopping", "Stopped")},
    **dict.fromkeys(("MaxRuntimeExceeded", "MaxWaitTimeExceeded"), "Stopped"),
}


class TrainingJob:
    """It stays Starting until the test calls ``run()``, or moves it on by hand with ``enter()``."""

    def __init__(self, request, region, network, store):
        self.request, self.region = request, region
        self.name = request["TrainingJobName"]
        self.arn = f"arn:aws:sagemaker:{region}:111122223333:training-job/{self.name}"
        self.names = [f"algo-{number + 1}" for number in range(request["ResourceConfig"]["InstanceCount"])]
        #: Of the latest run, in the order of ``names``.
        self.hosts, self.containers = [], []
        self.failure_reason = None
        self._network, self._store = network, store
        self._transitions = []
        self._ending = None
        self._watcher = None
        self.enter("Starting")

    @property
    def secondary_status(self):
        return self._transitions[-1]["Status"]

    @property
    def status(self):
        return _PRIMARY.get(self.secondary_status, "InProgress")

    def enter(self, secondary_status, failure_reason=None):
        self.failure_reason = failure_reason and failure_reason[:1024]
        message = f"The rig has set {secondary_status}."
        self._transitions.append({"Status": secondary_status, "StartTime": time.time(), "StatusMessage": message})

    def describe(self):
        transitions = list(self._transitions)
        secondary = transitions[-1]["Status"]
        return {
            **{key: value for key, value in self.request.items() if key != "Tags"},
            "TrainingJobArn": self.arn,
            "TrainingJobStatus": _PRIMARY.get(secondary, "InProgress"),
            "SecondaryStatus": secondary,
            "SecondaryStatusTransitions": transitions,
            "CreationTime": transitions[0]["StartTime"],
            **({"FailureReason": self.failure_reason} if self.failure_reason else {}),
        }

    def run(self, workdir=None, *, env=None, prepare=None):
        """Start the containers on new hosts, also after an interruption.

        ``workdir`` and ``env`` stand for the image. ``prepare(host)`` may add to a host's disk first.
        """
        self._ending = None
        if self.secondary_status != "Starting":
            self.enter("Starting")
        self.enter("Downloading")
        # A real instance does not call itself algo-N.
        self.hosts = [self._network.add(name, hostname="aws") for name in self.names]
        for host in self.hosts:
            self._fill_opt_ml(host)
            if prepare:
                prepare(host)
        algorithm = self.request["AlgorithmSpecification"]
        command = [*algorithm["ContainerEntrypoint"], *algorithm.get("ContainerArguments", ())]
        platform = {"TRAINING_JOB_NAME": self.name, "TRAINING_JOB_ARN": self.arn, "AWS_REGION": self.region}
        variables = {**self._store.env, **(env or {}), **self.request.get("Environment", {}), **platform}
        self.containers = [
            host.start(command, env=variables, cwd=workdir or host.home, pid1=True) for host in self.hosts
        ]
        self.enter("Training")
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        return self

    def stop(self, ending="Stopped"):
        """SIGTERM to every container, and SIGKILL 120 s later. ``ending`` may be MaxRuntimeExceeded or Interrupted."""
        if not (self._watcher and self._watcher.is_alive()):
            self.enter(ending)
            return
        self._ending = (ending, time.monotonic() + 120)
        if ending != "Interrupted":
            self.enter("Stopping")
        self._signal(signal.SIGTERM)

    def wait(self):
        """The containers' exit codes, once the run is over."""
        wait_until(lambda: not self._watcher.is_alive(), f"the end of {self.name}")
        return [container.returncode for container in self.containers]

    def failure_files(self):
        files = (host.opt_ml / "output/failure" for host in self.hosts)
        return [file.read_text() if file.exists() else None for file in files]

    def close(self):
        if self._watcher:
            self._signal(signal.SIGKILL)
            self.wait()
        for name, container in zip(self.names, self.containers, strict=False):
            # pytest shows this when the test has failed.
            print(f"----- {self.name} {name}, exit code {container.returncode} -----\n{container.output}")

    def _signal(self, number):
        for container in self.containers:
            if pid := container.pid:
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).send_signal(number)

    def _fill_opt_ml(self, host):
        for folder in ("input/config", "input/data", "model", "output/data"):
            (host.opt_ml / folder).mkdir(parents=True)
        channels = {}
        for channel in self.request.get("InputDataConfig", ()):
            name, source = channel["ChannelName"], channel["DataSource"]["S3DataSource"]
            channels[name] = {
                "TrainingInputMode": channel.get("InputMode", "File"),
                "S3DistributionType": source["S3DataDistributionType"],
                "RecordWrapperType": "None",
            }
            for key in self._store.list(source["S3Uri"]):
                file = host.opt_ml / "input/data" / name / key
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self._store.read(f"{source['S3Uri']}/{key}"))
        instance_type, group = self.request["ResourceConfig"]["InstanceType"], "homogeneousCluster"
        resources = {
            "current_host": host.name,
            "current_instance_type": instance_type,
            "current_group_name": group,
            "hosts": sorted(self.names),
            # A real group's hosts are in no particular order.
            "instance_groups": [
                {"instance_group_name": group, "instance_type": instance_type, "hosts": self.names[::-1]}
            ],
            "network_interface_name": "eth0",
            "topology": None,
        }
        for name, content in {
            "resourceconfig": resources,
            "inputdataconfig": channels,
            "hyperparameters": self.request.get("HyperParameters", {}),
        }.items():
            (host.opt_ml / f"input/config/{name}.json").write_text(json.dumps(content))

    def _watch(self):
        logs = _LogShipper(self, self._store.local_url)
        failed = None
        while None in (codes := [container.returncode for container in self.containers]):
            if failed is None and not self._ending:
                failed = next((index for index, code in enumerate(codes) if code), None)
            # AWS promises the other containers no time once one has failed.
            if failed is not None or (self._ending and time.monotonic() > self._ending[1]):
                self._signal(signal.SIGKILL)
            logs.ship()
            time.sleep(0.1)
        logs.ship()
        if self._ending:
            self.enter(self._ending[0])
        elif any(codes):
            failed = next(index for index, code in enumerate(codes) if code) if failed is None else failed
            self.enter("Failed", f"AlgorithmError: {self.failure_files()[failed] or ''}, exit code: {codes[failed]}")
        else:
            self.enter("Uploading")
            self.enter("Completed")


class _LogShipper:
    def __init__(self, job, url):
        self._client = boto3.client("logs", endpoint_url=url, region_name=job.region)
        with contextlib.suppress(self._client.exceptions.ResourceAlreadyExistsException):
            self._client.create_log_group(logGroupName=LOG_GROUP)
        self._sent = {}
        for name, container in zip(job.names, job.containers, strict=True):
            stream = f"{job.name}/{name}-{int(time.time())}"
            with contextlib.suppress(self._client.exceptions.ResourceAlreadyExistsException):
                self._client.create_log_stream(logGroupName=LOG_GROUP, logStreamName=stream)
            self._sent[stream, container] = 0

    def ship(self):
        for (stream, container), sent in self._sent.items():
            lines = container.output.split("\n")[sent:-1]
            self._sent[stream, container] += len(lines)
            if events := [{"timestamp": int(time.time() * 1000), "message": line} for line in lines if line]:
                self._client.put_log_events(logGroupName=LOG_GROUP, logStreamName=stream, logEvents=events)
