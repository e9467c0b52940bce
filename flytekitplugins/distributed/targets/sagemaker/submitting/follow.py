"""Runs a SageMaker job from a terminal, printing its status and log, and stops the job if interrupted."""

import sys
import time

from ....errors import DistributedError
from ..s3 import AWS_ERRORS
from . import control, jobs
from .connector_state import JobState
from .job_status import ENDED, Phase, links
from .logs import LogTail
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
