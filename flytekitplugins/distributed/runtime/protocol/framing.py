"""Sends messages over a socket, each as a four-byte big-endian length and JSON that is validated on receipt."""

import asyncio
import json
import socket
import struct
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from ...errors import DistributedError
from .messages import Message

#: The largest size of a message, in bytes. It is high because a task's result is sent as one message.
LIMIT = 256 * 2**20
#: The length prefix of a message, in the format that ``multiprocessing.connection`` uses.
_LENGTH = struct.Struct("!I")


class Closed(Exception):
    """Raised when a connection has ended. Its message completes the sentence "The host was lost: ..."."""


class Garbled(Closed):
    """Raised when the other end has violated the protocol, so that reconnecting would not help."""


def encode(message: Message) -> bytes:
    # msgspec's JSON encoder would turn a NaN metric into null, and reject a file name that is not UTF-8.
    body = json.dumps(msgspec.to_builtins(message, enc_hook=_as_builtin), separators=(",", ":")).encode()
    if len(body) > LIMIT:
        raise DistributedError(
            f"A result takes {len(body) >> 20} MiB, and the limit is {LIMIT >> 20} MiB. Return large values as "
            "a FlyteFile, a FlyteDirectory or a data frame."
        )
    return body


def _as_builtin(value: object) -> object:
    """Converts an instance of a subclass of str, int or float, such as a NumPy string, to the plain built-in type."""
    for kind in (str, int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"A {type(value).__name__} cannot be sent in a message.")


def decode(body: bytes, expected: Any) -> Any:
    """Parses a message of the ``expected`` class or union of classes. Raises ``Garbled`` for anything else."""
    try:
        fields = json.loads(body)
        # Check for the "type" field here, since msgspec requires it only when it decodes a union.
        if "type" not in fields:
            raise ValueError("it has no type")
        return msgspec.convert(fields, expected, str_keys=True)
    except (TypeError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Garbled(f"it sent something that is not a valid message ({error!s:.200})") from None


class Channel:
    """An asyncio connection that sends and receives whole messages."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer
        #: The (address, port) of each end. It is empty for a Unix socket, or a TCP connection that closed at once.
        self.local, self.remote = (tuple(writer.get_extra_info(end) or ())[:2] for end in ("sockname", "peername"))
        #: The seconds since the last byte was received. ``Session.tick`` increases it.
        self.silence = 0.0

    async def receive(self, expected: Any, limit: int = LIMIT) -> Any:
        (length,) = _LENGTH.unpack(await self._read(_LENGTH.size))
        if length > limit:
            raise Garbled(f"it announced a message of {length} bytes")
        return decode(await self._read(length), expected)

    async def _read(self, count: int) -> bytes:
        # Each chunk that arrives resets the heartbeat timeout, so that a peer which sends a large message over a slow
        # link is not counted as lost.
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
        """Closes the connection and discards unsent messages, which a lost peer would never read."""
        self.writer.transport.abort()


class BlockingChannel:
    """A blocking connection that sends and receives whole messages, for ranks, supervisors and the fork server."""

    def __init__(self, descriptor: int) -> None:
        self.connection: Connection[Any, Any] = Connection(descriptor)

    @classmethod
    def connect(cls, path: str) -> "BlockingChannel":
        with socket.socket(socket.AF_UNIX) as connecting:
            connecting.setblocking(True)  # The user's code may have set a default socket timeout.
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
