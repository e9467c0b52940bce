"""Reaches a bucket of S3, GCS or Azure through obstore, which moves the bytes outside Python's lock."""

import functools
import mimetypes
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import obstore
from obstore import exceptions

from ..concurrency import in_parallel
from ..errors import DistributedError
from ..limits import LIMITS
from .backend import Backend
from .clouds import Bucket, Connection
from .listings import parents_of
from .parts import PART_BYTES, REQUESTS_PER_HOST, Part, Span, part_bytes
from .retries import BAD_CREDENTIALS

P = ParamSpec("P")
T = TypeVar("T")

#: A request with a body of up to this size is expected to be sent at once, even on a slow and busy link.
_SMALL_BODY = 2**18
#: obstore takes no name with an empty part, a part of dots or a control character.
_REFUSED_NAME = re.compile(r"//|/\.\.?(/|$)|[\x00-\x1f\x7f]")
_BAD_NAME = re.compile("InvalidBucketName|InvalidResourceName|InvalidObjectName|KeyTooLong")


class CredentialsError(Exception):
    """The store does not accept the credentials. They are read again before the next request, so a retry may work."""


def _operation(method: Callable[Concatenate["ObjectStore", P], T]) -> Callable[Concatenate["ObjectStore", P], T]:
    """Turns obstore's exceptions into Python's own, and leaves to fsspec what obstore cannot do."""

    @functools.wraps(method)
    def call(self: "ObjectStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        connection = self._connect()
        try:
            return method(self, *args, **kwargs)
        except (exceptions.BaseError, FileNotFoundError) as error:
            if reason := _reason_for_fsspec(error):
                return cast(T, getattr(self._fallback(reason), method.__name__)(*args, **kwargs))
            translated = _translate(error, connection)
            if isinstance(translated, CredentialsError | PermissionError) and self._connection is connection:
                self._connection = None
            raise translated from None
        except BaseException as error:
            if type(error).__name__ == "PanicException":  # `except Exception` would miss a panic in obstore's Rust.
                raise OSError(f"obstore failed: {error}") from None
            raise

    return call


class ObjectStore:
    """The ``Backend`` for one bucket. Any thread may use it, but no process that was forked after its first call."""

    def __init__(self, bucket: Bucket, fallback: Callable[[str], Backend]) -> None:
        self._bucket, self._fallback = bucket, fallback
        self._connecting = threading.Lock()
        self._connection: Connection | None = None
        self._is_link_slow = False
        #: When each recently written object may be changed again, by ``time.monotonic()``.
        self._busy_until: dict[str, float] = {}

    @_operation
    def names(self, folder: str) -> set[str]:
        found = obstore.list_with_delimiter(self._client(), start := self._key(folder))
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return {path.rpartition("/")[2] for path in paths if path != start}

    @_operation
    def sizes(self, folder: str) -> dict[str, int]:
        found = obstore.list(self._client(), start := self._key(folder)).collect()
        sizes = {each["path"][len(start) :].lstrip("/"): each["size"] for each in found}
        # A cloud's console marks a folder with an empty object, which obstore lists under the folder's name.
        folders = {"", *parents_of(sizes)}
        return {name: size for name, size in sizes.items() if size or name not in folders}

    @_operation
    def size(self, uri: str) -> int:
        return int(self._head(uri)["size"])

    @_operation
    def modified(self, uri: str) -> datetime:
        return cast(datetime, self._head(uri)["last_modified"])

    @_operation
    def read(self, uri: str, span: Span | None = None) -> Any:
        if span:
            return obstore.get_range(self._client(), self._key(uri), start=span[0], end=span[1])
        return obstore.get(self._client(), self._key(uri)).bytes()

    @_operation
    def write(self, uri: str, data: bytes) -> None:
        self._put(uri, data, len(data))

    @_operation
    def write_parts(self, uri: str, parts: Iterator[Part], size: int) -> None:
        self._put(uri, map(_lend, parts), size)

    @_operation
    def remove(self, uri: str) -> None:
        self._await_turn(uri)
        obstore.delete(self._client(), self._key(uri))

    def remove_tree(self, folder: str) -> None:
        def remove(name: str) -> None:
            with suppress(FileNotFoundError):
                self.remove(f"{folder}/{name}".removesuffix("/."))

        in_parallel(remove, names := self.sizes(folder), REQUESTS_PER_HOST)
        if self._bucket.may_have_folders:
            for name in sorted({".", *parents_of(names)}, key=lambda each: (each == ".", -len(each))):
                remove(name)

    def _put(self, uri: str, content: Any, size: int) -> None:
        client, key = self._client(is_bulk=size > _SMALL_BODY), self._key(uri)
        self._await_turn(uri)
        try:
            options: dict[str, Any] = {"chunk_size": part_bytes(size), "max_concurrency": REQUESTS_PER_HOST}
            # Without its content type, a browser would download a deck or a log instead of showing it.
            options["attributes"] = {"Content-Type": mimetypes.guess_type(key)[0] or "application/octet-stream"}
            obstore.put(client, key, content, use_multipart=size > PART_BYTES, **options)
        except exceptions.BaseError as error:
            self._is_link_slow |= size > _SMALL_BODY and "kind: Timeout" in str(error)
            raise
        finally:
            if pause := self._bucket.seconds_between_writes:
                now = time.monotonic()
                with self._connecting:
                    recent = {each: end for each, end in self._busy_until.items() if end > now}
                    self._busy_until = {**recent, uri: now + pause}

    def _await_turn(self, uri: str) -> None:
        time.sleep(max(0, self._busy_until.get(uri, 0) - time.monotonic()))

    def _head(self, uri: str) -> Any:
        try:
            return obstore.head(self._client(), self._key(uri))
        except exceptions.BaseError as error:
            if _status(error) in (400, 403):  # The answer to HEAD has no body, so only a GET tells why it is refused.
                obstore.get_range(self._client(), self._key(uri), start=0, end=1)
            raise

    def _key(self, uri: str) -> str:
        if _REFUSED_NAME.search(path := uri.removeprefix(self._bucket.uri)):
            raise exceptions.InvalidPathError(path)
        return path.strip("/")

    def _connect(self) -> Connection:
        with self._connecting:
            connection = self._connection = self._connection or self._bucket.connect()
            return connection

    def _client(self, *, is_bulk: bool = False) -> Any:
        """Returns a client that fails at once, or one for large bodies that waits longer and repeats a failed request.

        ``Storage`` retries every operation. But obstore gives up a whole file when one of its parts has failed. It also
        cannot tell a slow upload from a silent store, so a part gets little time until a file has failed by that.
        """
        silence, connection = timedelta(seconds=LIMITS.store_silence), self._connect()
        if not is_bulk:
            return connection.client("quick", {"read_timeout": silence}, {"max_retries": 0})
        backoff = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=2), "base": 2}
        limit = timedelta(seconds=min(LIMITS.part_retries, LIMITS.store_timeout))
        retries = {"max_retries": 1000, "retry_timeout": limit, "backoff": backoff}
        if self._is_link_slow:
            return connection.client("slow bulk", {}, retries)
        return connection.client("bulk", {"timeout": silence}, retries)


def _lend(part: Part) -> memoryview:
    """Returns the part's bytes for obstore, and releases the part when obstore drops them.

    obstore has no other way to tell that it has sent a part.
    """
    view = memoryview(part.data)
    weakref.finalize(view, part.release)
    return view


def _reason_for_fsspec(error: Exception) -> str | None:
    if isinstance(error, exceptions.InvalidPathError):
        return 'a name with "//" or a control character'
    # gcsfs sends a large file as one stream, which needs only the right to create objects.
    return "a role without storage.multipartUploads.create" if "storage.multipartUploads.create" in str(error) else None


def _status(error: Exception) -> int | None:
    found = re.search(r"(?:status |\()code: (\d{3})", str(error))
    return int(found[1]) if found else None


def _translate(error: Exception, connection: Connection) -> Exception:
    """Returns the exception that says whether to retry. obstore's has the store's answer only as text."""
    text, status = str(error).partition("\n\nDebug source")[0], _status(error)
    code, *words = ("".join(re.findall(f"<{tag}>([^<\n]*)", text)[:1]) for tag in ("Code", "Message", "Details"))
    # The rest of the answer is left out, since it can repeat the request's session token.
    summary = f"{code} ({status}): {' '.join(words).strip()}" if code else text.partition("<")[0].strip()
    if re.search("DELETE [^ ]*uploadId=", text):  # obstore drops an upload's own error if it then cannot abort it.
        return OSError(f"An upload failed, and its parts could not be removed. {summary}")
    if isinstance(error, FileNotFoundError) or status == 404:
        return FileNotFoundError(summary)
    if isinstance(error, exceptions.UnauthenticatedError) or status == 401 or BAD_CREDENTIALS.search(summary):
        return CredentialsError(summary)
    if status == 403:
        return CredentialsError(f"{summary} {connection.lack}") if connection.lack else PermissionError(summary)
    if _BAD_NAME.search(code):
        return DistributedError(f"The store refuses a name. {summary}")
    if isinstance(error, exceptions.GenericError) and not status:
        # The cause of a failed connection, such as a refusal or a certificate, is only in the error's details.
        summary += "".join(f" ({each})" for each in re.findall(r'(?:message|error): "(.+)"', str(error))[-1:])
    return OSError(summary)
