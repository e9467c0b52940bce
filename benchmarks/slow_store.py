"""moto's S3 on loopback, behind one link of a fixed speed that all its clients share."""

import io
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

BYTES_PER_SECOND = 16 * 2**20
BUCKET = "benchmark"


class SlowStore:
    def __init__(self) -> None:
        from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class QuietHandler(WSGIRequestHandler):
            def log(self, *args: Any) -> None:
                pass

        self._moto, self._link = DomainDispatcherApplication(create_backend_app), threading.Lock()
        self._posting = threading.Lock()
        self.server = make_server("127.0.0.1", 0, self._handle, threaded=True, request_handler=QuietHandler)
        #: The bytes of all answers to a GET.
        self.fetched = 0
        url = f"http://127.0.0.1:{self.server.port}"
        self.variables = {
            **dict.fromkeys(("AWS_ENDPOINT_URL", "FLYTE_AWS_ENDPOINT"), url),
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "benchmark"),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def size_of(self, uri: str) -> int:
        prefix = uri.removeprefix(f"s3://{BUCKET}/")
        return sum(each.size for name, each in _backend().get_bucket(BUCKET).keys.items() if name.startswith(prefix))

    def _handle(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> list[bytes]:
        sent = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        self._carry(len(sent))
        # moto can take longer to join the parts of an upload than the client waits. The client's repeated request
        # must then wait for the first, or each would join them again, with gigabytes of memory.
        with self._posting if environ["REQUEST_METHOD"] == "POST" else nullcontext():
            body = b"".join(self._moto({**environ, "wsgi.input": io.BytesIO(sent)}, start_response))
        self._carry(len(body), is_fetched=environ["REQUEST_METHOD"] == "GET")
        return [body]

    def _carry(self, count: int, *, is_fetched: bool = False) -> None:
        """Requests take turns at the link by small pieces, so that a short one does not wait for a long one."""
        for start in range(0, count, 2**19):
            with self._link:
                time.sleep((piece := min(2**19, count - start)) / BYTES_PER_SECOND)
                self.fetched += piece * is_fetched
            time.sleep(0)


def _backend() -> Any:
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import s3_backends

    return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]


@contextmanager
def slow_store() -> Iterator[SlowStore]:
    store = SlowStore()
    _backend().create_bucket(BUCKET, "us-east-1")
    threading.Thread(target=store.server.serve_forever, daemon=True).start()
    try:
        yield store
    finally:
        store.server.shutdown()
        _backend().reset()
