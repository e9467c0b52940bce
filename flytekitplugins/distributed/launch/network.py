"""The control channel between hosts: listening, dialling, and proving that both ends belong to the job."""

import asyncio
import hmac
import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Sequence

from ..errors import ClusterError
from ..log import logger
from ..placement import LOOPBACK
from .wire import Channel, Closed, Message

PROTOCOL = 1
HEARTBEAT_SECONDS = 2
#: Missed heartbeats are counted, not timed, so that a process which was itself paused does not blame its peers.
HEARTBEATS_MISSED = 15
SILENT = f"no heartbeat for {HEARTBEAT_SECONDS * HEARTBEATS_MISSED} s (it is frozen, or the link to it is cut)"
#: How often a wait says what it is waiting for.
REMINDER_SECONDS = 10

_HANDSHAKE_LIMIT = 4096
_HANDSHAKE_SECONDS = 10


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


async def admit(channel: Channel, key: bytes, shared: Message) -> None:
    """The coordinator's half of the handshake. Raises ``Closed`` for a stranger."""
    challenge = secrets.token_hex(16)
    channel.send("challenge", protocol=PROTOCOL, challenge=challenge)
    answer = await _receive_soon(channel)
    _check_proof(answer, key, "member", challenge)
    channel.send("welcome", proof=_proof(key, "coordinator", answer.get("challenge")), shared=shared)
    _keep_alive(channel)


async def dial(address: str, ports: Sequence[int], key: bytes, deadline: float) -> tuple[Channel, Message]:
    """Reach the coordinator, trying until ``deadline``; then raise ``Closed`` with the last obstacle."""
    pause, reminder, obstacle = 0.05, time.monotonic() + 1, "no answer"
    while (left := deadline - time.monotonic()) > 0:
        for port in ports:
            try:
                return await asyncio.wait_for(_introduce(address, port, key), min(left, _HANDSHAKE_SECONDS))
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
            reminder = time.monotonic() + REMINDER_SECONDS
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.5)
    raise Closed(obstacle)


async def _introduce(address: str, port: int, key: bytes) -> tuple[Channel, Message]:
    channel = Channel(*await asyncio.open_connection(address, port))
    try:
        greeting = await _receive_soon(channel)
        if greeting.get("protocol") != PROTOCOL:
            raise Closed("it speaks another protocol")
        challenge = secrets.token_hex(16)
        channel.send("answer", proof=_proof(key, "member", greeting.get("challenge")), challenge=challenge)
        welcome = await _receive_soon(channel)
        _check_proof(welcome, key, "coordinator", challenge)
    except BaseException:
        channel.abort()
        raise
    _keep_alive(channel)
    return channel, welcome["shared"]


async def _receive_soon(channel: Channel) -> Message:
    try:
        return await asyncio.wait_for(channel.receive(_HANDSHAKE_LIMIT), _HANDSHAKE_SECONDS)
    except asyncio.TimeoutError:
        raise Closed("it said nothing") from None


def _proof(key: bytes, role: str, challenge: object) -> str:
    return hmac.new(key, f"{role}:{challenge!a}".encode(), "sha256").hexdigest()


def _check_proof(message: Message, key: bytes, role: str, challenge: str) -> None:
    if not hmac.compare_digest(ascii(message.get("proof")), ascii(_proof(key, role, challenge))):
        raise Closed("it does not belong to this job")


def _keep_alive(channel: Channel) -> None:
    # For a process that is itself a rank, whose Python code may be held up too long to send heartbeats.
    connection = channel.writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for name, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 5)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
