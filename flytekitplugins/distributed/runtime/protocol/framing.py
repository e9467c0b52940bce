"""Messages on a socket: a four-byte big-endian length, then JSON that is checked against the type which is expected."""

import asyncio
import json
import socket
import struct
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from ...errors import DistributedError
from .messages import Message

#: A task's result travels in one message.
LIMIT = 256 * 2**20
#: The header that ``multiprocessing.connection`` writes.
_LENGTH = struct.Struct("!I")


class Closed(Exception):
    """A connection has ended. The text completes "The host was lost: ..."."""


class Garbled(Closed):
    """The other side has broken the protocol, so another connection to it would not help."""


def encode(message: Message) -> bytes:
    # msgspec's own JSON would lose a metric that is NaN, and refuse a file name that is not UTF-8.
    body = json.dumps(msgspec.to_builtins(message), separators=(",", ":")).encode()
    if len(body) > LIMIT:
        raise DistributedError(
            f"A result takes {len(body) >> 20} MiB, and the limit is {LIMIT >> 20} MiB. Return large values as "
            "a FlyteFile, a FlyteDirectory or a data frame."
        )
    return body


def decode(body: bytes, expected: Any) -> Any:
    """``expected`` is a class of message, or a union of them."""
    try:
        fields = json.loads(body)
        if "type" not in fields:  # msgspec demands it only where several classes are possible.
            raise ValueError("it has no type")
        return msgspec.convert(fields, expected, str_keys=True)
    except (TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Garbled(f"it sent something that is not a valid message ({error!s:.200})") from None


class Channel:
    """A connection on the event loop of a task process."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer
        #: The address and the port of each end, if it is a TCP connection that has lived long enough to tell them.
        self.local, self.remote = (tuple(writer.get_extra_info(end) or ())[:2] for end in ("sockname", "peername"))
        #: Seconds since the last byte. The connection's session counts it up.
        self.silence = 0.0

    async def receive(self, expected: Any, limit: int = LIMIT) -> Any:
        (length,) = _LENGTH.unpack(await self._read(_LENGTH.size))
        if length > limit:
            raise Garbled(f"it announced a message of {length} bytes")
        return decode(await self._read(length), expected)

    async def _read(self, count: int) -> bytes:
        # In pieces, so that a large message on a slow link is not taken for silence.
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

    def send(self, message: Message) -> None:
        self.send_bytes(encode(message))

    def send_bytes(self, body: bytes) -> None:
        if not self.writer.is_closing():
            self.writer.write(_LENGTH.pack(len(body)) + body)

    def close(self) -> None:
        self.writer.close()

    def abort(self) -> None:
        """Closes without waiting for unsent messages, which a lost peer never takes."""
        self.writer.transport.abort()


class BlockingChannel:
    """A connection without an event loop: in a supervisor, in a rank, or at either end of a fork server's socket."""

    def __init__(self, descriptor: int) -> None:
        self.connection: Connection[Any, Any] = Connection(descriptor)

    @classmethod
    def connect(cls, path: str) -> "BlockingChannel":
        with socket.socket(socket.AF_UNIX) as connecting:
            connecting.setblocking(True)  # Whatever default timeout the user's code has set.
            try:
                connecting.connect(path)
            except OSError as error:
                raise Closed(str(error)) from None
            return cls(connecting.detach())

    def receive(self, expected: Any) -> Any:
        return decode(self.receive_bytes(), expected)

    def receive_bytes(self) -> bytes:
        try:
            return self.connection.recv_bytes(LIMIT)
        except (EOFError, OSError) as error:
            raise Closed(str(error) or "its connection closed") from None

    def send(self, message: Message) -> None:
        try:
            self.connection.send_bytes(encode(message))
        except OSError as error:
            raise Closed(str(error)) from None

    def close(self) -> None:
        self.connection.close()
