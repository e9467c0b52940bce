"""Finds the address and the credentials for a bucket of S3, GCS or Azure.

Flyte, and users' own configuration, give the settings as options for s3fs, gcsfs and adlfs. Those libraries leave the
search for credentials to each cloud's own SDK, and so does this module. Profiles, roles and workload identity
therefore work as they do for flytekit's files.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from ..errors import DistributedError
from ..limits import LIMITS

Options = Mapping[str, Any]

#: Options that only tune fsspec's own caches and transfers.
_TUNING = re.compile(r".*(cache|block_?size|concurrency|timeout|retries|max_pool|listings_expiry).*")
_AZURE_HOST = re.compile(r"(?P<account>\w+)\.(?:dfs|blob)\.(?P<domain>core\.[\w.]+)")


@dataclass
class Connection:
    """Makes obstore's clients for a bucket, all with the credentials that were found at one moment."""

    make: Callable[..., Any]
    http: Options = field(default_factory=dict)
    #: Says that no credentials were found, if requests are sent without any although nobody asked for that.
    lack: str = ""
    _clients: dict[str, Any] = field(default_factory=dict)

    def client(self, name: str, http: Options, retries: Options) -> Any:
        if name not in self._clients:
            common = {"allow_http": True, "timeout": timedelta(seconds=LIMITS.store_request), **self.http}
            self._clients[name] = self.make(client_options={**common, **http}, retry_config=retries)
        return self._clients[name]


class Bucket:
    """The bucket or container that a URI names, and the fsspec options with which to reach it."""

    #: The URI schemes, which are also the keys of fsspec's configuration.
    schemes: ClassVar[tuple[str, ...]]
    #: The options that :meth:`connect` understands. A dot leads into a nested option.
    known: ClassVar[set[str]]
    seconds_between_writes: ClassVar[float] = 0
    #: Whether a folder may remain when its files have been removed.
    may_have_folders: ClassVar[bool] = False

    def __init__(self, uri: str, options: Options) -> None:
        scheme, _, rest = uri.partition("://")
        self.name, self.options = rest.partition("/")[0], options
        #: The start of the URI of every object in the bucket.
        self.uri = f"{scheme}://{self.name}"

    def unsupported(self) -> list[str]:
        """Returns the settings that only fsspec can follow."""
        return [name for name in _names_in(self.options) if name not in self.known and not _TUNING.fullmatch(name)]

    def connect(self) -> Connection:
        """Reads the credentials afresh."""
        raise NotImplementedError


class S3(Bucket):
    schemes = ("s3", "s3a")
    known: ClassVar = {
        *("key", "secret", "token", "profile", "anon", "endpoint_url", "config_kwargs.s3.addressing_style"),
        *("client_kwargs.endpoint_url", "client_kwargs.region_name", "client_kwargs.verify"),
    }

    def unsupported(self) -> list[str]:
        is_special = self.name.startswith("arn:") or self.name.endswith("--x-s3")
        return [*super().unsupported(), *(["this kind of bucket"] if is_special else [])]

    def connect(self) -> Connection:
        from botocore.httpsession import get_cert_path
        from botocore.session import Session
        from obstore.store import S3Store

        options, session = self.options, Session(profile=self.options.get("profile"))
        if options.get("key"):
            session.set_credentials(options["key"], options.get("secret"), options.get("token"))
        address, region = self._locate(session)
        # obstore prefers its second name for the endpoint, which it would otherwise take from the environment.
        config: Any = {"endpoint": address, "aws_endpoint_url_s3": address, "virtual_hosted_style_request": True}
        config |= {"region": region, "skip_signature": bool(options.get("anon")), "disable_bulk_delete": True}

        def credentials() -> Any:
            # botocore renews a role's key ten minutes before it ends, so obstore must ask again within that time.
            key, secret, token, *_ = session.get_credentials().get_frozen_credentials()
            until = datetime.now(timezone.utc) + timedelta(minutes=6)
            return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": until}

        bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        verify, http = options.get("client_kwargs", {}).get("verify", bundle), dict[str, Any]()
        if verify is False:
            http["allow_invalid_certificates"] = True
        elif address.startswith("https:"):
            trusted = Path(get_cert_path(verify or True))
            files = trusted.glob("*.[0-9]") if trusted.is_dir() else [trusted]
            http["root_certificate"] = b"\n".join(map(Path.read_bytes, files))
        return Connection(partial(S3Store, self.name, config=config, credential_provider=credentials), http)

    def _locate(self, session: Any) -> tuple[str, str]:
        """Returns the bucket's address and region. obstore follows no redirect, and reads no profile's endpoint."""
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import ClientError, ParamValidationError

        config = Config(
            s3=self.options.get("config_kwargs", {}).get("s3"),
            signature_version=UNSIGNED if self.options.get("anon") else None,
            connect_timeout=5,
            read_timeout=LIMITS.store_silence,
            retries={"total_max_attempts": 1},
        )
        arguments = {"endpoint_url": self.options.get("endpoint_url"), **self.options.get("client_kwargs", {})}
        client, addresses = session.create_client("s3", config=config, **arguments), []
        client.meta.events.register("before-send", lambda request, **_: addresses.append(request.url))
        try:
            answer = client.head_bucket(Bucket=self.name)["ResponseMetadata"]
        except ParamValidationError:
            raise DistributedError(f"{self.uri} names no valid bucket. Check the URI.") from None
        except ClientError as error:  # A refusal names the region too, and a job may lack the right to ask.
            if (answer := error.response["ResponseMetadata"])["HTTPStatusCode"] >= 500:
                raise
        finally:
            client.close()
        region = answer["HTTPHeaders"].get("x-amz-bucket-region") or client.meta.region_name
        return addresses[-1].rstrip("/"), "us-east-1" if region == "aws-global" else region


class Gcs(Bucket):
    schemes = ("gs", "gcs")
    known: ClassVar = {"project", "token", "endpoint_url"}
    # Google allows one write a second to one name.
    seconds_between_writes = 1

    def unsupported(self) -> list[str]:
        is_plain = self.options.get("token") in (None, "anon", "google_default")
        # The emulators of GCS lack the multipart uploads of its XML API.
        emulator = (
            ["STORAGE_EMULATOR_HOST"] if os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default") else []
        )
        return [*super().unsupported(), *([] if is_plain else ["token"]), *emulator]

    def connect(self) -> Connection:
        import google.auth
        from google.auth.exceptions import DefaultCredentialsError
        from obstore.auth.google import GoogleCredentialProvider
        from obstore.store import GCSStore

        domain = os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"
        address = self.options.get("endpoint_url") or f"https://storage.{domain}"
        make = partial(GCSStore, self.name, base_url=address.rstrip("/"))
        # With skip_signature, obstore would still ask the metadata server for a token when it writes.
        anonymously = partial(make, credential_provider=partial(dict, token="", expires_at=None))
        if self.options.get("token") == "anon":
            return Connection(anonymously)
        try:
            found, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/devstorage.read_write"])
        except DefaultCredentialsError:  # A public bucket needs none.
            return Connection(anonymously, lack="Google's default credentials were not found.")
        return Connection(partial(make, credential_provider=GoogleCredentialProvider(found)))


class Azure(Bucket):
    schemes = ("abfs", "abfss", "az")
    _of_one_account = ("account_name", "account_key", "connection_string", "sas_token")
    _of_a_principal = ("tenant_id", "client_id", "client_secret")
    known: ClassVar = {*_of_one_account, *_of_a_principal, "account_host", "anon"}
    may_have_folders = True

    def __init__(self, uri: str, options: Options) -> None:
        """Reads ``abfs://CONTAINER/...``, ``abfs://CONTAINER@HOST/...`` and ``abfs://HOST/CONTAINER/...``."""
        super().__init__(uri, options)
        container, _, host = self.name.rpartition("@")
        self._host = _AZURE_HOST.fullmatch(host)
        if self._host and not container:
            container = uri.removeprefix(f"{self.uri}/").partition("/")[0]
            self.uri += f"/{container}"
        self.name = container or host
        if self._host and self._settings().get("account_name", self._host["account"]) != self._host["account"]:
            # Another account's secrets are of no use, and must not be sent. Empty values hide those in the environment.
            self.options = {**options, **dict.fromkeys([*self._of_one_account, "account_host"], "")}

    def connect(self) -> Connection:
        from azure.identity import ClientSecretCredential, DefaultAzureCredential
        from obstore.auth.azure import AzureCredentialProvider
        from obstore.store import AzureStore

        found = self._settings()
        if not (account := self._host["account"] if self._host else found.get("account_name")):
            raise DistributedError(
                f"{self.uri} names no storage account. Set AZURE_STORAGE_ACCOUNT_NAME, or write the URI as "
                f"abfs://{self.name}@ACCOUNT.dfs.core.windows.net/..."
            )
        host = (
            found.get("account_host") or f"{account}.blob.{self._host['domain'] if self._host else 'core.windows.net'}"
        )
        make = partial(AzureStore, self.name, account_name=account, endpoint=found.get("url", f"https://{host}"))
        provider: Any
        if key := found.get("account_key"):
            provider = partial(dict, access_key=key, expires_at=None)
        elif token := found.get("sas_token"):
            provider = partial(dict, sas_token=token.lstrip("?"), expires_at=None)
        elif found.get("client_secret"):
            provider = AzureCredentialProvider(
                ClientSecretCredential(*(found.get(n, "") for n in self._of_a_principal))
            )
        elif str(found.get("anon")).lower() in ("true", "t", "1"):
            return Connection(partial(make, skip_signature=True))
        else:
            provider = AzureCredentialProvider(DefaultAzureCredential())
        return Connection(partial(make, credential_provider=provider))

    def _settings(self) -> dict[str, Any]:
        """Returns the options, with adlfs's variables where one is missing, and a connection string taken apart."""
        variables = {name: os.environ.get(f"AZURE_STORAGE_{name.upper()}") for name in self.known - {"account_host"}}
        found = {name: value for name, value in (variables | dict(self.options)).items() if value}
        if text := found.get("connection_string"):
            from azure.storage.blob import BlobServiceClient

            client = BlobServiceClient.from_connection_string(text)
            url, _, token = client.url.partition("?")
            key = getattr(client.credential, "account_key", None)
            found |= {"account_name": client.account_name, "account_key": key, "sas_token": token}
            found["url"] = url.rstrip("/")
        return found


CLOUDS = {scheme: cloud for cloud in (S3, Gcs, Azure) for scheme in cloud.schemes}


def _names_in(options: Options, start: str = "") -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _names_in(value, f"{start}{name}.")
        elif value is not None:
            yield f"{start}{name}"
