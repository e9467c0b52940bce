"""Reads the error.pb that a failed task leaves in its output prefix."""

import textwrap
from dataclasses import dataclass

from flyteidl.core.errors_pb2 import ContainerError, ErrorDocument
from google.protobuf.message import DecodeError

from .s3 import S3Objects


@dataclass(frozen=True)
class TaskError:
    """The error that a failed task has stored for Flyte."""

    #: The error's text, which starts with the cause and not with the traceback.
    message: str
    retryable: bool
    #: When the error was raised, in seconds since the epoch.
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
    """Moves the exception ahead of the traceback in a flytekit error, since SageMaker shows only 1024 characters."""
    trace, found, cause = message.partition("\nMessage:\n\n")
    if not (found and trace.startswith("Trace:\n")):
        return message
    return f"{textwrap.dedent(cause).strip()}\n\n{textwrap.dedent(trace.removeprefix('Trace:')).strip()}"
