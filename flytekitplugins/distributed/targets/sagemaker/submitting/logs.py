"""Follows a SageMaker job's log in CloudWatch."""

from collections.abc import Iterator

from botocore.exceptions import ClientError

from ..s3 import error_code
from . import jobs
from .job_status import LOG_GROUP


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
