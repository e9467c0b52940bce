"""S3, GCS and Azure on loopback, each behind a proxy in which a test can see requests and answer them itself.

``moto`` and ``gcs`` need only Python. fake-gcs-server lacks the multipart uploads of GCS's XML API, which Google
documents as compatible with S3's. So moto serves them, and the proxy adds Google's tokens and its limit of one write a
second to a name. ``seaweedfs`` and ``azurite`` are real servers, which `make test-stores` installs.
"""

import base64
import contextlib
import functools
import http.client
import json
import os
import secrets
import socket
import subprocess
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import fsspec
import pytest

from tests.rigs.blobstore import serve_moto
from tests.rigs.components import require_program
from tests.rigs.processes import wait_until

REAL = [pytest.param(name, marks=pytest.mark.stores) for name in ("seaweedfs", "azurite")]
EVERY_CLOUD = ["moto", "gcs", *REAL]


def refusal(status, code, details=""):
    return status, {}, f"<Error><Code>{code}</Code><Message>From the proxy.</Message>{details}</Error>".encode()


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def is_part(self):
        return self.method == "PUT" and ("partNumber=" in self.target or "blockid=" in self.target)


class Proxy:
    """``rule(request)`` may wait, and may return the (status, headers, body) to answer with."""

    def __init__(self, forward, wrap=lambda listener: listener):
        self.rule = lambda request: None
        #: The method, the path and the length of the answer of every request.
        self.seen = []
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = Request(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, body)
                status, headers, body = proxy.rule(request) or forward(request)
                proxy.seen.append((request.method, request.path, len(body)))
                self.send_response_only(status)
                for name, value in {"content-length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, *_):
                pass  # The client has hung up, or the server behind the proxy is down. Either ends the connection.

        self._server = Server(("127.0.0.1", 0), Handler)
        self._server.socket, self.port = wrap(self._server.socket), self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Cloud:
    """``uri`` is an empty bucket, which this process reaches with no further settings."""

    def __init__(self, folder, monkeypatch, cleanup):
        self.folder, self.monkeypatch, self.cleanup = folder, monkeypatch, cleanup
        self.bucket, self.key, self.port = f"bucket-{secrets.token_hex(6)}", new_key(), None
        self.proxy = cleanup.enter_context(contextlib.closing(Proxy(self.forward)))
        self.start()
        self.create_bucket()
        self.hand_out_key()

    def change_key(self):
        """The store stops accepting the key that this process has, until ``hand_out_key()``."""
        self.key = new_key()

    def forward(self, request):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as server:
            server.request(request.method, request.target, request.body or None, request.headers)
            answer = server.getresponse()
            headers = {
                k.lower(): v for k, v in answer.getheaders() if k.lower() not in ("transfer-encoding", "connection")
            }
            return answer.status, headers, answer.read()


class Moto(Cloud):
    @property
    def uri(self):
        return f"s3://{self.bucket}"

    def start(self):
        self.port = self.cleanup.enter_context(serve_moto())

    def create_bucket(self):
        self.client().create_bucket(Bucket=self.bucket)

    def hand_out_key(self):
        (file := self.folder / "credentials").write_text(
            f"[default]\naws_access_key_id={self.key}\naws_secret_access_key={self.key}\n"
        )
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            self.monkeypatch.delenv(name, raising=False)
        self.monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
        self.monkeypatch.setenv("AWS_ENDPOINT_URL", self.proxy.url)

    def forward(self, request):
        has_key = f"Credential={self.key}/" in request.headers.get("authorization", "")
        return super().forward(request) if has_key else refusal(403, "InvalidAccessKeyId")

    def files(self, folder):
        """Every file below a folder, as the cloud's own SDK reads it."""
        client, start = self.client(), folder.removeprefix(f"{self.uri}/") + "/"
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=start)
        keys = [each["Key"] for page in pages for each in page.get("Contents", ())]
        return {key.removeprefix(start): client.get_object(Bucket=self.bucket, Key=key)["Body"].read() for key in keys}

    def client(self):
        return _s3_client(self.port, self.key)


class Gcs(Moto):
    def __init__(self, *arguments):
        self._written = {}
        #: The names that were written again within a second.
        self.too_soon = []
        super().__init__(*arguments)

    @property
    def uri(self):
        return f"gs://{self.bucket}"

    def hand_out_key(self):
        from cryptography.hazmat.primitives import serialization as s
        from cryptography.hazmat.primitives.asymmetric import rsa

        pem = rsa.generate_private_key(65537, 2048).private_bytes(
            s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption()
        )
        account = {"type": "service_account", "project_id": "project", "client_email": f"{self.key}@example.com"}
        account |= {"private_key": pem.decode(), "token_uri": f"{self.proxy.url}/token"}
        (file := self.folder / "account.json").write_text(json.dumps(account))
        self.monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
        self.monkeypatch.setitem(fsspec.config.conf, "gs", {"endpoint_url": self.proxy.url})

    def forward(self, request):
        if request.path == "/token":
            claims = json.loads(
                base64.urlsafe_b64decode(parse_qs(request.body)[b"assertion"][0].split(b".")[1] + b"==")
            )
            token = claims["iss"].partition("@")[0] if "devstorage" in claims["scope"] else "without a scope"
            return 200, {}, json.dumps({"access_token": token, "expires_in": 3600}).encode()
        if request.headers.get("authorization") != f"Bearer {self.key}":
            return refusal(401, "AuthenticationRequired")
        if request.method in ("PUT", "DELETE") and "uploadId=" not in request.target:
            if (now := time.monotonic()) < self._written.get(request.path, -1) + 1:
                self.too_soon.append(request.path)
                return refusal(429, "SlowDown")
            self._written[request.path] = now
        headers = {**request.headers, "authorization": "AWS4-HMAC-SHA256 Credential=key/1/us-east-1/s3/aws4_request"}
        target = f"{quote(request.path)}?{urlsplit(request.target).query}"
        return Cloud.forward(self, Request(request.method, target, headers, request.body))


class RealServer(Cloud):
    """Changing the key restarts the server, so that is an outage too."""

    def start(self):
        self.port = self.port or free_port()
        (self.folder / "data").mkdir(exist_ok=True)
        command, variables = self.command()
        with (self.folder / "server.log").open("a") as log:
            self._process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, cwd=self.folder
            )
        self.cleanup.callback(self.stop)
        wait_until(self._is_up, "the store to start")

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def change_key(self):
        self.stop()
        super().change_key()
        self.start()

    def _is_up(self):
        assert self._process.poll() is None, (self.folder / "server.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class SeaweedFs(RealServer, Moto):
    forward = Cloud.forward

    def __init__(self, *arguments):
        names = ("master.port", "volume.port", "filer.port")
        self._ports = [f"-{name}{kind}={free_port()}" for name in names for kind in ("", ".grpc")]
        super().__init__(*arguments)

    def command(self):
        user = {"name": "job", "actions": ["Admin"], "credentials": [{"accessKey": self.key, "secretKey": self.key}]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        options = "-ip=127.0.0.1 -dir=data -volume.max=64 -master.volumeSizeLimitMB=256 -volume.preStopSeconds=0"
        s3 = f"-s3 -s3.config=s3.json -s3.port={self.port} -s3.port.grpc={free_port()} -s3.port.iceberg=0"
        return [require_program("weed"), "server", *options.split(), *s3.split(), *self._ports], {}


class Azurite(RealServer):
    @property
    def uri(self):
        return f"abfs://{self.bucket}@account.dfs.core.windows.net"

    def command(self):
        options = f"--blobHost 127.0.0.1 --blobPort {self.port} --location data --silent --disableTelemetry"
        command = [require_program("azurite-blob"), *options.split(), "--skipApiVersionCheck"]
        return command, {"AZURITE_ACCOUNTS": f"account:{self.key}"}

    def create_bucket(self):
        self.container().create_container()

    def hand_out_key(self):
        self.monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", self.connection_string(self.proxy.port))

    def connection_string(self, port):
        return f"AccountName=account;AccountKey={self.key};BlobEndpoint=http://127.0.0.1:{port}/account"

    def files(self, folder):
        client, start = self.container(), folder.removeprefix(f"{self.uri}/") + "/"
        names = client.list_blob_names(name_starts_with=start)
        return {name.removeprefix(start): client.download_blob(name).readall() for name in names}

    def container(self):
        from azure.storage.blob import ContainerClient

        return ContainerClient.from_connection_string(self.connection_string(self.port), self.bucket)


@functools.lru_cache(maxsize=1)
def _s3_client(port, key):
    import boto3

    keys = {"aws_access_key_id": key, "aws_secret_access_key": key}
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", region_name="us-east-1", **keys)


def new_key():
    return secrets.token_hex(16)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def cloud(request, tmp_path, monkeypatch):
    """moto, unless the test has ``parametrize("cloud", ..., indirect=True)``."""
    kind = {"moto": Moto, "gcs": Gcs, "seaweedfs": SeaweedFs, "azurite": Azurite}[getattr(request, "param", "moto")]
    (folder := tmp_path / "cloud").mkdir()
    with contextlib.ExitStack() as cleanup:
        yield kind(folder, monkeypatch, cleanup)
