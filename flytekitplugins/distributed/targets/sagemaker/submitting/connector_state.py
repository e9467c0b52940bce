"""The state that Flyte stores between the connector's calls, which is all that a restarted connector knows."""

import json
from dataclasses import asdict, dataclass

import msgspec

from ....storage.versioned_json import JsonFormat

_FORMAT = JsonFormat(
    key="version", advice="Run the release of flytekitplugins-distributed that created the job until it ends."
)


@dataclass(frozen=True, kw_only=True)
class JobState:
    """Identifies one attempt's SageMaker job. The connector returns it to Flyte, and gets it back with each call."""

    output_prefix: str
    #: The SageMaker job's name and region. Both are empty if no request could be built.
    name: str = ""
    region: str = ""
    #: The error from creating the job, which the next poll reports. If the connector's create() raised it instead,
    #: Flyte would retry even a permanent error, and would never stop a job that had started after all.
    refusal: str | None = None
    retryable: bool = False
    #: After a transient error, polls keep trying to create the job until this time, in seconds since the epoch.
    retry_until: float | None = None

    def encode(self) -> bytes:
        return json.dumps(_FORMAT.stamp(**asdict(self))).encode()

    @classmethod
    def decode(cls, data: bytes) -> "JobState":
        return msgspec.convert(_FORMAT.decode("The job's state", data), cls)
