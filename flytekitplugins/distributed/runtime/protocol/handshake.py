"""The control channel between hosts: listening, dialling, and proving that both ends belong to the job."""

import asyncio
import hmac
import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Sequence
from typing import TypeVar

from ...errors import ClusterError
from ...limits import LIMITS
from ...log import logger
from ...placement import LOOPBACK
from .framing import Channel, Closed
from .messages import Answer, Challenge, Invitation, Welcome

T = TypeVar("T")

PROTOCOL = 2
_HANDSHAKE_BYTES = 4096


def silent_for(seconds: float) -> str:
    return f"no heartbeat for {seconds:g} s (it is frozen, or the link to it is cut)"


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def bind(ports: Sequence[int], *, loopback: bool, purpose: str) -> socket.socket:
    """A socket bound to the first of ``ports`` that is free; port 0 is any."""
    dual = not loopback and socket.has_dualstack_ipv6()
    for port in ports:
        bound = socket.socket(socket.AF_INET6 if dual else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if dual:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        try:
            bound.bind((LOOPBACK if loopback else "", port))
        except OSError as error:
            bound.close()
            reason = error.strerror
        else:
            return bound
    raise ClusterError(
        f"Cannot listen on {name_ports(ports)} for {purpose}: {reason}. End the process that holds it, or set "
        "MASTER_PORT to a free port on every host."
    )


def name_ports(ports: Sequence[int]) -> str:
    return f"port {ports[0]}" if len(ports) == 1 else f"ports {ports[0]}-{ports[-1]}"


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
