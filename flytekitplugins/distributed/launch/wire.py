"""Messages between processes: a four-byte big-endian length, then a JSON object with a ``type``."""

import asyncio
import json
import socket
import struct
from typing import Any

from ..errors import DistributedError

Message = dict[str, Any]

#: A result travels in one message.
LIMIT = 256 * 2**20
_LENGTH = struct.Struct("!I")


class Closed(Exception):
    """The other side has gone, or sent something that is not a message."""


def encode(kind: str, /, **fields: Any) -> bytes:
    body = json.dumps({**fields, "type": kind}, separators=(",", ":")).encode()
    if len(body) > LIMIT:
        raise DistributedError(
            f"A result takes {len(body) >> 20} MiB, and the limit is {LIMIT >> 20} MiB. Return large values as "
            "a FlyteFile, a FlyteDirectory or a data frame."
        )
    return _LENGTH.pack(len(body)) + body


def _length(header: bytes, limit: int) -> int:
    length: int = _LENGTH.unpack(header)[0]
    if length > limit:
        raise Closed(f"it announced a message of {length} bytes")
    return length


def decode(body: bytes | bytearray) -> Message:
    try:
        message = json.loads(body)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        raise Closed("it sent something that is not a message")
    return message


class Channel:
    """A connection on an event loop."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer
        #: Heartbeat periods since the last byte. Whoever watches the connection counts it up.
        self.silence = 0

    async def receive(self, limit: int = LIMIT) -> Message:
        return decode(await self._read(_length(await self._read(_LENGTH.size), limit)))

    async def _read(self, count: int) -> bytes:
        chunks = []
        while count:
            try:
                chunk = await self._reader.read(count)
            except OSError as error:
                raise Closed(f"its connection broke ({error.strerror or type(error).__name__})") from None
            if not chunk:
                raise Closed("its connection closed")
            self.silence = 0
            chunks.append(chunk)
            count -= len(chunk)
        return b"".join(chunks)

    def send(self, kind: str, /, **fields: Any) -> None:
        self.send_encoded(encode(kind, **fields))

    def send_encoded(self, frame: bytes) -> None:
        if not self.writer.is_closing():
            self.writer.write(frame)

    def close(self) -> None:
        self.writer.close()

    def abort(self) -> None:
        """Close without waiting for unsent messages, which a lost peer never takes."""
        self.writer.transport.abort()


class BlockingChannel:
    """A connection for the processes that have no event loop."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    @classmethod
    def connect(cls, path: str) -> "BlockingChannel":
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(None)
        try:
            connection.connect(path)
        except OSError as error:
            connection.close()
            raise Closed(str(error)) from None
        return cls(connection)

    def receive(self) -> Message:
        return decode(self._read(_length(self._read(_LENGTH.size), LIMIT)))

    def _read(self, count: int) -> bytes:
        chunks = []
        while count:
            try:
                chunk = self.socket.recv(min(count, 2**20))
            except OSError as error:
                raise Closed(str(error)) from None
            if not chunk:
                raise Closed("its connection closed")
            chunks.append(chunk)
            count -= len(chunk)
        return b"".join(chunks)

    def send(self, kind: str, /, **fields: Any) -> None:
        try:
            self.socket.sendall(encode(kind, **fields))
        except OSError as error:
            raise Closed(str(error)) from None
