"""Passes the task's command to a SageMaker job's containers through S3, since it may not fit in the request."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import msgspec

from ...storage.versioned_json import JsonFormat

_FORMAT = JsonFormat(
    key="version", advice="Install the connector's release of flytekitplugins-distributed in the task's image."
)
#: The console script that is each container's first process. Its arguments, joined, are the payload's URI.
ENTRY_POINT = "flyte-distributed-sagemaker"
_LONGEST_ARGUMENT = 256


@dataclass(frozen=True)
class Payload:
    """The task's command and settings, which are stored in S3 at submission and read by each container."""

    command: list[str]
    #: The environment variables that exceed SageMaker's limits, and so cannot be in the request.
    environment: dict[str, str]
    output_prefix: str
    shell_wait: float

    def encode(self) -> bytes:
        return json.dumps(_FORMAT.stamp(**asdict(self))).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Payload":
        return msgspec.convert(_FORMAT.decode("The job's payload", data), cls)


def job_folder(output_prefix: str) -> str:
    return f"{output_prefix.rstrip('/')}/sagemaker"


def payload_uri(output_prefix: str) -> str:
    return f"{job_folder(output_prefix)}/payload.json"


def as_arguments(uri: str) -> list[str]:
    return [uri[start : start + _LONGEST_ARGUMENT] for start in range(0, len(uri), _LONGEST_ARGUMENT)]


def from_arguments(arguments: Sequence[str]) -> str:
    return "".join(arguments)


def release_uri(arguments: Sequence[str]) -> str:
    """Returns the URI of the S3 marker whose presence ends a job's wait for a remote shell."""
    return f"{from_arguments(arguments).rpartition('/')[0]}/released"
