"""Reads and writes small S3 objects with plain botocore, so that a container's PID 1 needs no thread or flytekit."""

import functools
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from ...errors import DistributedError

AWS_ERRORS = (BotoCoreError, ClientError)
#: The AWS timeouts for the connector. Flyte allows each call 10 s, and abandons a job after a few slower calls.
SHORT_TIMEOUTS = Config(connect_timeout=2, read_timeout=4, retries={"mode": "standard", "total_max_attempts": 2})
LONG_TIMEOUTS = Config(connect_timeout=10, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 6})


def error_code(error: Exception) -> str:
    return str(error.response.get("Error", {}).get("Code", "")) if isinstance(error, ClientError) else ""


class S3Objects:
    def __init__(self, limits: Config) -> None:
        self._limits = limits

    @functools.cached_property
    def _client(self) -> Any:
        return botocore.session.get_session().create_client("s3", config=self._limits)

    def read(self, uri: str) -> bytes | None:
        try:
            return bytes(self._client.get_object(**_address(uri))["Body"].read())
        except ClientError as error:
            if error_code(error) == "NoSuchKey":
                return None
            raise

    def write(self, uri: str, data: bytes) -> None:
        self._client.put_object(Body=data, **_address(uri))


def _address(uri: str) -> dict[str, str]:
    if not uri.startswith("s3://"):
        raise DistributedError(f"A SageMaker job needs Flyte's storage to be S3, but its files would be at {uri}.")
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}
