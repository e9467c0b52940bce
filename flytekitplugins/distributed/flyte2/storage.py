"""Builds the fsspec file systems through which a Flyte 2 task reaches its blob store."""

from functools import partial
from typing import Any

import fsspec
from flyte.storage import ABFS, S3

from ..storage.files import Storage


def storage_with(settings: Any) -> Storage:
    """Returns a ``Storage`` for the settings of ``flyte.init(storage=...)``, or for Flyte's variables if ``None``."""
    return Storage(partial(_filesystem, settings))


def _filesystem(settings: Any, uri: str) -> Any:
    """Returns the standard fsspec file system for a URI, such as s3fs.

    Flyte 2 registers its own file systems with fsspec, but the checkpoint store relies on the standard ones.
    """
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
