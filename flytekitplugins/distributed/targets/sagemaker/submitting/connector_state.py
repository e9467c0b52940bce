"""What Flyte keeps for a connector between its calls. A restarted connector knows nothing else."""

import json
from dataclasses import asdict, dataclass

import msgspec

from ....storage.versioned_json import JsonFormat

_FORMAT = JsonFormat(
    key="version", advice="Run the release of flytekitplugins-distributed that created the job until it ends."
)


@dataclass(frozen=True, kw_only=True)
class JobState:
    """One attempt's job, as the connector hands it to Flyte and gets it back."""

    output_prefix: str
    #: Both are empty if no request could be built.
    name: str = ""
    region: str = ""
    #: Why there is no job. Raising from create would retry every error, and leave a job that did start running.
    refusal: str | None = None
    retryable: bool = False
    #: After a passing error, polls try to create the job until this time, in seconds since the epoch.
    retry_until: float | None = None

    def encode(self) -> bytes:
        return json.dumps(_FORMAT.stamp(**asdict(self))).encode()

    @classmethod
    def decode(cls, data: bytes) -> "JobState":
        return msgspec.convert(_FORMAT.decode("The job's state", data), cls)
