"""Passes Flyte 2's settings for its blob store on to this plugin's ``Storage``."""

from typing import Any

from flyte.storage import ABFS, S3

from ..storage.backends import Backends
from ..storage.files import Storage


def storage_with(settings: Any) -> Storage:
    """Returns a ``Storage`` for the settings of ``flyte.init(storage=...)``, or for Flyte's variables if ``None``."""
    s3 = settings if isinstance(settings, S3) else S3.auto()
    azure = settings if isinstance(settings, ABFS) else ABFS.auto()
    for_s3 = {
        "key": s3.access_key_id,
        "secret": s3.secret_access_key,
        "endpoint_url": s3.endpoint,
        "client_kwargs": {"region_name": s3.region} if s3.region else None,
        "config_kwargs": {"s3": {"addressing_style": s3.addressing_style}} if s3.addressing_style else None,
    }
    names = ("account_name", "account_key", "tenant_id", "client_id", "client_secret")
    for_azure = {"anon": False, **{name: getattr(azure, name) for name in names}}
    return Storage(Backends({"s3": for_s3, "abfs": for_azure, "abfss": for_azure}))
