"""The handshake in which two hosts prove to each other that they know the job's key, without sending the key."""

import asyncio
import hmac
import secrets
import socket
from typing import TypeVar

from ...limits import LIMITS
from .framing import Channel, Closed, Garbled
from .messages import Answer, Attach, Challenge, Counts, Enrol, Invitation, Welcome
from .session import Liveness

T = TypeVar("T")

PROTOCOL = 6
_HANDSHAKE_BYTES = 4096
#: The largest value that Linux accepts for TCP_KEEPCNT.
_MOST_PROBES = 127


async def challenge(channel: Channel, key: bytes) -> Answer:
    """Challenges a new connection to prove that it knows the key. Returns its answer, or raises ``Closed``."""
    channel.send(Challenge(PROTOCOL, nonce := secrets.token_hex(16)))
    answer = await _receive_soon(channel, Answer)
    _check_proof(answer.proof, key, "member", nonce)
    return answer


def welcome(
    answer: Answer, key: bytes, invitation: Invitation, counts: Counts, refusal: str | None, index: int | None = None
) -> Welcome:
    """Returns the coordinator's last handshake message, with its own proof that it knows the key."""
    return Welcome(_proof(key, "coordinator", answer.nonce), invitation, counts, refusal, index)


async def introduce(address: str, port: int, key: bytes, attach: Attach | Enrol | None) -> tuple[Channel, Welcome]:
    """Connects to the coordinator and performs the agent's side of the handshake.

    Raises ``OSError`` if nothing listens on the port, and ``Closed`` if what listens is not this job's coordinator.
    """
    channel = Channel(*await asyncio.open_connection(address, port))
    try:
        asked = await _receive_soon(channel, Challenge)
        if asked.protocol != PROTOCOL:
            raise Garbled("it speaks another protocol")
        channel.send(Answer(_proof(key, "member", asked.nonce), nonce := secrets.token_hex(16), attach))
        welcomed = await _receive_soon(channel, Welcome)
        _check_proof(welcomed.proof, key, "coordinator", nonce)
    except BaseException:
        channel.abort()
        raise
    return channel, welcomed


def keep_alive(channel: Channel, liveness: Liveness) -> None:
    """Turns on TCP keepalive, so that a reset or a cut link is noticed even without heartbeats."""
    if channel.writer.is_closing():
        return
    connection = channel.writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    idle = max(1, int(liveness.heartbeat_interval))
    interval = min(max(idle, int(liveness.host_timeout / _MOST_PROBES) + 1), 3600)
    count = min(int(liveness.host_timeout / interval) + 1, _MOST_PROBES)
    for name, value in (("TCP_KEEPIDLE", idle), ("TCP_KEEPINTVL", interval), ("TCP_KEEPCNT", count)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def _receive_soon(channel: Channel, expected: type[T]) -> T:
    try:
        message: T = await asyncio.wait_for(channel.receive(expected, _HANDSHAKE_BYTES), LIMITS.handshake)
    except asyncio.TimeoutError:
        raise Closed("it said nothing") from None
    return message


def _proof(key: bytes, role: str, nonce: str) -> str:
    return hmac.new(key, f"{role}:{nonce!a}".encode(), "sha256").hexdigest()


def _check_proof(proof: str, key: bytes, role: str, nonce: str) -> None:
    if not hmac.compare_digest(ascii(proof), ascii(_proof(key, role, nonce))):
        raise Garbled("it does not belong to this job")
