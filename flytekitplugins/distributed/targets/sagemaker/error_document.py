"""The task's own verdict: the error.pb that ``pyflyte-execute`` leaves in the output prefix."""

import textwrap
from dataclasses import dataclass

from flyteidl.core.errors_pb2 import ContainerError, ErrorDocument
from google.protobuf.message import DecodeError

from .s3 import S3Objects


@dataclass(frozen=True)
class TaskError:
    """A task's error document, as the connector or a container's first process reads it."""

    #: Starts with the cause.
    message: str
    retryable: bool
    #: When it was raised, in seconds since the epoch.
    time: float


def read_error(storage: S3Objects, output_prefix: str) -> TaskError | None:
    uri = f"{output_prefix.rstrip('/')}/error.pb"
    if (data := storage.read(uri)) is None:
        return None
    try:
        error = ErrorDocument.FromString(data).error
    except DecodeError:
        return TaskError(f"The task failed, and its error document {uri} is damaged.", True, float("inf"))
    return TaskError(
        cause_first(error.message), error.kind == ContainerError.RECOVERABLE, error.timestamp.ToNanoseconds() / 1e9
    )


def cause_first(message: str) -> str:
    """flytekit's own documents end with the exception, where SageMaker's 1024 characters would cut it off."""
    trace, found, cause = message.partition("\nMessage:\n\n")
    if not (found and trace.startswith("Trace:\n")):
        return message
    return f"{textwrap.dedent(cause).strip()}\n\n{textwrap.dedent(trace.removeprefix('Trace:')).strip()}"
