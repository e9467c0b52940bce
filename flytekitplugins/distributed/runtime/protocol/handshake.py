"""The control channel between hosts: listening, dialling, and proving that both ends belong to the job."""

import asyncio
import hmac
import os
import secrets
import socket
import time
from collections.abc import Sequence
from typing import TypeVar

from ...clusters.network import name_ports
from ...limits import LIMITS
from ...log import logger
from .framing import Channel, Closed
from .messages import Answer, Challenge, Invitation, Welcome

T = TypeVar("T")

PROTOCOL = 2
_HANDSHAKE_BYTES = 4096


def silent_for(seconds: float) -> str:
    return f"no heartbeat for {seconds:g} s (it is frozen, or the link to it is cut)"


async def admit(channel: Channel, key: bytes, invitation: Invitation) -> None:
    """The coordinator's half of the handshake. Raises ``Closed`` for a stranger."""
    channel.send(Challenge(PROTOCOL, nonce := secrets.token_hex(16)))
    answer = await _receive_soon(channel, Answer)
    _check_proof(answer.proof, key, "member", nonce)
    channel.send(Welcome(_proof(key, "coordinator", answer.nonce), invitation))
    _keep_alive(channel)


async def dial(address: str, ports: Sequence[int], key: bytes, deadline: float) -> tuple[Channel, Invitation]:
    """Reach the coordinator, trying until ``deadline``; then raise ``Closed`` with the last obstacle."""
    pause, reminder, obstacle = 0.05, time.monotonic() + 1, "no answer"
    while (left := deadline - time.monotonic()) > 0:
        for port in ports:
            try:
                return await asyncio.wait_for(_introduce(address, port, key), min(left, LIMITS.handshake))
            except socket.gaierror:
                obstacle = "its name does not resolve"
                break
            except Closed:
                obstacle = f"what listens on port {port} does not belong to this job"
            except (OSError, asyncio.TimeoutError) as error:
                if port == ports[0]:
                    number = getattr(error, "errno", None)
                    obstacle = f"{name_ports(ports)}: {os.strerror(number) if number else 'no answer'}"
        if time.monotonic() >= reminder:
            logger.info("Waiting for %s (%s).", address, obstacle)
            reminder = time.monotonic() + LIMITS.reminder
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.5)
    raise Closed(obstacle)


async def _introduce(address: str, port: int, key: bytes) -> tuple[Channel, Invitation]:
    channel = Channel(*await asyncio.open_connection(address, port))
    try:
        challenge = await _receive_soon(channel, Challenge)
        if challenge.protocol != PROTOCOL:
            raise Closed("it speaks another protocol")
        channel.send(Answer(_proof(key, "member", challenge.nonce), nonce := secrets.token_hex(16)))
        welcome = await _receive_soon(channel, Welcome)
        _check_proof(welcome.proof, key, "coordinator", nonce)
    except BaseException:
        channel.abort()
        raise
    _keep_alive(channel)
    return channel, welcome.invitation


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
        raise Closed("it does not belong to this job")


def _keep_alive(channel: Channel) -> None:
    # For a process that is itself a rank, whose Python code may be held up too long to send heartbeats.
    connection = channel.writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for name, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 5)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
