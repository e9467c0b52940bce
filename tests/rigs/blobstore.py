"""moto's S3 (and its other services), served by pytest to the rig's hosts and to loopback.

moto runs in the pytest process, so it is imported once. Each test has its own bucket and its own faults.
"""

import contextlib
import functools
import socket
import sys
import threading
import uuid
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import parse_qs

import pytest

from tests.rigs.components import require_module
from tests.rigs.hosts import GATEWAY
from tests.rigs.processes import DEADLINE

_REFUSAL = b"<Error><Code>AccessDenied</Code><Message>The rig refused this upload.</Message></Error>"
_UNAVAILABLE = b"<Error><Code>ServiceUnavailable</Code><Message>The rig's store is down.</Message></Error>"


@dataclass
class Fault:
    """Applies to the uploads whose URI matches ``pattern``, until it is lifted."""

    pattern: str
    fails: bool
    _hit: threading.Event = field(default_factory=threading.Event)
    _lifted: threading.Event = field(default_factory=threading.Event)

    def wait(self, timeout=DEADLINE):
        """Return once an upload has run into this fault."""
        assert self._hit.wait(timeout), f"Nothing was sent to {self.pattern}."

    def lift(self):
        self._lifted.set()

    def lift_after(self, seconds):
        """Let it last so long from the moment at which a request first runs into it."""
        self.wait()
        self._lifted.wait(seconds)
        self.lift()

    def refuses(self, uri):
        if self._lifted.is_set() or not fnmatchcase(uri, self.pattern):
            return False
        self._hit.set()
        if not self.fails:
            self._lifted.wait()
        return self.fails


class BlobStore:
    """``env`` points a process on a rig host at the store, and ``local_env`` one outside the rig."""

    def __init__(self, network):
        require_module("moto")
        import boto3

        self.bucket = f"bucket-{uuid.uuid4().hex[:12]}"
        self.prefix = f"s3://{self.bucket}"
        #: The URI of every finished upload, in order.
        self.uploads = []
        #: The URI and the length of every answer to a GET.
        self.downloads = []
        self._faults = []
        self._outages = []
        self._servers = []
        self.url = self._serve(network.listen(), GATEWAY)
        self.local_url = self._serve(socket.create_server(("127.0.0.1", 0)), "127.0.0.1")
        self.env, self.local_env = _variables(self.url), _variables(self.local_url)
        self.client = boto3.client("s3", endpoint_url=self.local_url, region_name="us-east-1")
        self.client.create_bucket(Bucket=self.bucket)

    def write(self, uri, data):
        self.client.put_object(**_address(uri), Body=data)
        return uri

    def read(self, uri):
        return self.client.get_object(**_address(uri))["Body"].read()

    def remove(self, uri):
        self.client.delete_object(**_address(uri))

    def list(self, prefix):
        """The paths of all objects below a prefix, relative to it."""
        bucket, key = _address(prefix.rstrip("/") + "/").values()
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
        return [item["Key"].removeprefix(key) for page in pages for item in page.get("Contents", ())]

    def hold(self, pattern):
        """Make the uploads that match a glob, such as ``*/outputs.pb``, wait until the fault is lifted."""
        self._faults.append(Fault(pattern, fails=False))
        return self._faults[-1]

    def fail(self, pattern):
        """Refuse the uploads that match a glob with a 403, which no client retries."""
        self._faults.append(Fault(pattern, fails=True))
        return self._faults[-1]

    def outage(self, pattern="*"):
        """Answer 503 to every request of a rig host whose URI or listed prefix matches, until the fault is lifted."""
        self._outages.append(Fault(pattern, fails=True))
        return self._outages[-1]

    def close(self):
        for fault in self._faults:
            fault.lift()
        for server in self._servers:
            server.shutdown()
        self.client.close()

    def _serve(self, listener, address):
        self._servers.append(server := _start_server(listener, address, self._handle))
        return f"http://{address}:{server.port}"

    def _handle(self, environ, start_response):
        uri = f"s3:/{environ['PATH_INFO']}"
        listed = "".join(f"/{prefix}" for prefix in parse_qs(environ["QUERY_STRING"]).get("prefix", ()))
        if environ["HTTP_HOST"].startswith(GATEWAY) and any(outage.refuses(uri + listed) for outage in self._outages):
            start_response("503 Service Unavailable", [("Content-Type", "application/xml")])
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [_UNAVAILABLE]
        if environ["REQUEST_METHOD"] == "GET":
            body = b"".join(_moto()(environ, start_response))
            self.downloads.append((uri, len(body)))
            return [body]
        # A large file comes in parts, and exists only after the POST that completes them.
        finishing = "POST" if "uploadId=" in environ["QUERY_STRING"] else "PUT"
        if environ["REQUEST_METHOD"] != finishing or not uri.startswith(f"{self.prefix}/"):
            return _moto()(environ, start_response)
        if any(fault.refuses(uri) for fault in self._faults):
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [_REFUSAL]
        response = _moto()(environ, start_response)
        self.uploads.append(uri)
        return response


def _start_server(listener, address, app):
    from werkzeug.serving import WSGIRequestHandler, make_server

    class QuietHandler(WSGIRequestHandler):
        def log(self, *args):
            pass

    with listener:
        server = make_server(address, 0, app, True, request_handler=QuietHandler, fd=listener.fileno())
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    return server


@contextlib.contextmanager
def serve_moto():
    """Yields a port of loopback on which moto answers, with no rig around it."""
    require_module("moto")
    server = _start_server(socket.create_server(("127.0.0.1", 0)), "127.0.0.1", _moto())
    try:
        yield server.port
    finally:
        server.shutdown()


@functools.cache
def _moto():
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app

    app = DomainDispatcherApplication(create_backend_app)
    # It lists moto's own folders at every call, which is a third of a request's time.
    app.get_backend_for_host = functools.cache(app.get_backend_for_host)
    return app


def _address(uri):
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _variables(url):
    # The credentials, the region and the ban on the metadata look-up come from conftest.py.
    return {"AWS_ENDPOINT_URL": url, "FLYTE_AWS_ENDPOINT": url}


@pytest.fixture
def blobstore(network):
    with contextlib.closing(BlobStore(network)) as store:
        yield store
    if s3fs := sys.modules.get("s3fs"):
        s3fs.S3FileSystem.clear_instance_cache()  # A task that pytest called itself has a client for this address.
