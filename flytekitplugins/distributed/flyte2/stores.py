"""The store of a Flyte 2 task, and an attempt's output prefix in it."""

import os
from functools import partial
from typing import Any

import fsspec
from flyte.models import TaskContext
from flyte.storage import ABFS, S3
from flyteidl2.core import execution_pb2
from flyteidl2.task import common_pb2

from ..adapter.prefix import Prefix
from ..checkpoints.storage import Storage
from ..diagnosis.faults import Kind
from ..diagnosis.verdict import Verdict


def storage_with(settings: Any) -> Storage:
    """``settings`` are those of ``flyte.init(storage=...)``. Without them the SDK's variables count."""
    return Storage(partial(_filesystem, settings))


def _filesystem(settings: Any, uri: str) -> Any:
    """The SDK registers file systems of its own with fsspec. The checkpoint store is built on fsspec's usual ones."""
    match fsspec.utils.get_protocol(uri):
        case "file":
            return fsspec.filesystem("file", auto_mkdir=True)
        case "s3":
            from s3fs import S3FileSystem

            s3 = settings if isinstance(settings, S3) else S3.auto()
            region = {"region_name": s3.region} if s3.region else {}
            return S3FileSystem(
                key=s3.access_key_id, secret=s3.secret_access_key, endpoint_url=s3.endpoint, client_kwargs=region
            )
        case "gs":
            from gcsfs import GCSFileSystem

            return GCSFileSystem()
        case "abfs" | "abfss":
            from adlfs import AzureBlobFileSystem

            azure = settings if isinstance(settings, ABFS) else ABFS.auto()
            names = ("account_name", "account_key", "tenant_id", "client_id", "client_secret")
            return AzureBlobFileSystem(anon=False, **{name: getattr(azure, name) for name in names})
        case other:
            return fsspec.filesystem(other)


def code_of(verdict: Verdict) -> str:
    """As for any task, the name of the exception's class."""
    exception = verdict.cause.exception
    return str(exception["classes"][0][1].rpartition(".")[2]) if exception else type(verdict.to_exception()).__name__


def is_recoverable(verdict: Verdict) -> bool:
    """Flyte 2 retries every failure of a task's own but a ``NonRecoverableError``, which is the reverse of flytekit."""
    cause = verdict.cause
    if any(name == "NonRecoverableError" for _, name in (cause.exception or {}).get("classes", ())):
        return False
    return cause.retryable or cause.kind not in (Kind.CLUSTER, Kind.INTERNAL)


class Flyte2Prefix(Prefix):
    """The prefix of a task process in a pod. Its number counts from 1, and FLYTE_ATTEMPT_NUMBER from 0."""

    page, first_number = "report.html", 1

    @classmethod
    def of(cls, context: TaskContext, storage: Storage) -> "Flyte2Prefix":
        uri, attempt = context.output_path.rstrip("/"), int(os.environ.get("FLYTE_ATTEMPT_NUMBER") or 0)
        node, _, last = uri.rpartition("/")
        return cls(uri, storage, attempt, node if last == str(attempt + 1) else None)

    def _stored_beside(self, outputs: bytes) -> list[str]:
        literals = [each.value for each in common_pb2.Outputs.FromString(outputs).literals]
        return [each.offloaded_metadata.uri for each in literals if each.HasField("offloaded_metadata")]

    def _error_document(self, verdict: Verdict) -> bytes:
        kinds = execution_pb2.ContainerError
        error = execution_pb2.ContainerError(
            code=code_of(verdict),
            message=verdict.text_with_last_lines,
            kind=kinds.RECOVERABLE if is_recoverable(verdict) else kinds.NON_RECOVERABLE,
            origin=execution_pb2.ExecutionError.USER,
        )
        return bytes(execution_pb2.ErrorDocument(error=error).SerializeToString())
