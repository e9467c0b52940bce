"""Runs a SageMaker job from a terminal, printing its status and its CloudWatch log, and stops it if interrupted."""

import sys
import time
from collections.abc import Iterator

from botocore.exceptions import ClientError

from ....errors import DistributedError
from ..s3 import AWS_ERRORS, error_code
from . import control, jobs
from .connector_state import JobState
from .job_status import ENDED, LOG_GROUP, Phase, links
from .request import Submission

_POLL_SECONDS = 3


def run_job(submission: Submission) -> None:
    state = control.state_of(submission)
    try:
        state = _start(submission)
        phase, message = _follow(state)
    except BaseException:
        # The job is stopped on any exception, since nobody would collect its result. flytekit turns Ctrl-C into
        # SystemExit.
        _stop(state)
        raise
    if phase != "SUCCEEDED":
        raise DistributedError(message, retryable=phase == "RETRYABLE_FAILED")


def _start(submission: Submission) -> JobState:
    try:
        control.store(submission)
    except control.ERRORS as error:
        return control.refuse(control.state_of(submission), error)
    return control.create(submission)


def _follow(state: JobState) -> tuple[Phase, str]:
    if state.refusal and state.retry_until is None:
        return control.poll(state)
    _say(f"Submitted SageMaker job {state.name} in {state.region}. Ctrl-C stops it.")
    for title, uri in links(state.name, state.region).items():
        _say(f"{title}: {uri}")
    tail = LogTail(state.name, state.region)
    said: dict[str, str] = {}

    def say_once(topic: str, text: str) -> None:
        if said.get(topic) != text:
            said[topic] = text
            _say(text)

    def show_log() -> None:
        try:
            for host, line in tail.new_lines():
                print(f"{host} | {line}", flush=True)
        except AWS_ERRORS as error:
            if not jobs.is_transient(error):
                say_once("log", f"The job's log is not available. {error}")

    while True:
        try:
            phase, message = control.poll_with_retries(state)
        except AWS_ERRORS as error:
            phase, message = "RUNNING", f"The job's status is not available; trying again. {error}"
        if phase not in ENDED:
            say_once("status", message)
        # The log is read once more after the job has ended, because CloudWatch lags behind the job.
        time.sleep(_POLL_SECONDS)
        show_log()
        if phase in ENDED:
            say_once("status", message if phase == "SUCCEEDED" else f"SageMaker job {state.name} failed.")
            return phase, message


def _stop(state: JobState) -> None:
    try:
        control.stop(state)
    except AWS_ERRORS as error:
        _say(
            f"SageMaker job {state.name} may still be running. {error}\nStop it with `flyte-distributed shell "
            f"{state.name} --region {state.region} --stop`."
        )
    else:
        _say(f"Stopped SageMaker job {state.name}.")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class LogTail:
    """Reads a job's CloudWatch log. The SageMaker SDK's reader is tied to one region, and mixes up similar names."""

    def __init__(self, job_name: str, region: str) -> None:
        self._client = jobs.session().client("logs", region_name=region)
        self._prefix = f"{job_name}/"
        self._tokens: dict[str, str] = {}

    def new_lines(self) -> Iterator[tuple[str, str]]:
        """Yields (host, line) for each log line since the last call, also from streams that a restart has added."""
        for stream in self._streams():
            host = stream.removeprefix(self._prefix).rpartition("-")[0]
            while True:
                token = self._tokens.get(stream)
                page = self._client.get_log_events(
                    logGroupName=LOG_GROUP,
                    logStreamName=stream,
                    startFromHead=True,
                    **({"nextToken": token} if token else {}),
                )
                # CloudWatch may return an empty page mid-stream. Only a repeated token marks the end.
                if page["nextForwardToken"] == token:
                    break
                self._tokens[stream] = page["nextForwardToken"]
                yield from ((host, event["message"]) for event in page["events"])

    def _streams(self) -> list[str]:
        pages = self._client.get_paginator("describe_log_streams").paginate(
            logGroupName=LOG_GROUP, logStreamNamePrefix=self._prefix
        )
        try:
            names = [stream["logStreamName"] for page in pages for stream in page["logStreams"]]
        except ClientError as error:
            # The log group does not exist until the account's first training job creates it.
            if error_code(error) == "ResourceNotFoundException":
                return []
            raise
        return [name for name in names if not name.endswith("/ssm")]
