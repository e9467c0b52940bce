"""The requests that the checkpoint service makes of the hosts' task processes, from sending each to its reply."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ...checkpoints.requests import Host, ToUploader
from ...errors import ClusterError
from ..protocol.messages import Peer, Reply, UploaderRequest
from .assignment import first_member_of_each_host
from .effects import Send


class HostRequests:
    """Keeps the open requests, in host 0's task process. ``can_be_asked`` says whether a peer is still there."""

    def __init__(self, send: Callable[[Send], None], can_be_asked: Callable[[Peer], bool]) -> None:
        self._send, self._can_be_asked = send, can_be_asked
        self._ids = itertools.count()
        self._open: dict[int, tuple[Peer, asyncio.Future[Reply | None]]] = {}

    def hosts(self, peers: Iterable[Peer]) -> list[Host]:
        return [Host(peer.host, partial(self._ask, peer)) for peer in first_member_of_each_host(peers)]

    def hear(self, reply: Reply) -> None:
        if (found := self._open.get(reply.id)) and not found[1].done():
            found[1].set_result(reply)

    def give_up_on_the_lost(self) -> None:
        for peer, reply in self._open.values():
            if not (reply.done() or self._can_be_asked(peer)):
                reply.set_result(None)

    async def _ask(self, peer: Peer, body: ToUploader) -> Any:
        number, reply = next(self._ids), None
        if self._can_be_asked(peer):
            self._open[number] = peer, asyncio.Future()
            try:
                self._send(Send([peer.index], UploaderRequest(number, body)))
                reply = await self._open[number][1]
            finally:
                del self._open[number]
        if reply is None:
            raise ClusterError(f"{peer.host} has left the job.", retryable=True)
        return reply.result()
