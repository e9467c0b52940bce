"""The store through which torch's ranks find each other. Rank 0 serves it before the user's code begins."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..placement import Placement

_PARAMETERS = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers", "multi_tenant")


@contextmanager
def serving_store(torch: Any, place: Placement, reserved: socket.socket) -> Iterator[None]:
    """Serves on a socket that is already bound, so that the port is never free and no rank has to dial twice.

    torch lets stores in one process share a server if each is made with ``multi_tenant``, as that of
    ``init_process_group()`` is. Code that serves its own ``TCPStore`` on ``MASTER_PORT`` works under torchrun, so in
    the block such a store is made that way too.
    """
    kind = torch.distributed.TCPStore
    reserved.listen(socket.SOMAXCONN)
    _server = kind(
        place.master_addr,
        place.master_port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=reserved.detach(),
        use_libuv=torch.__version__ >= (2, 8),  # In older releases that backend may refuse a socket.
    )
    original = vars(kind)["__init__"]

    def initialise(store: object, *arguments: Any, **options: Any) -> None:
        named = {**dict(zip(_PARAMETERS, arguments, strict=False)), **options}
        if named.get("port") == place.master_port and len(arguments) <= len(_PARAMETERS):
            arguments, options = (), {**named, "multi_tenant": True}
        original.__get__(store)(*arguments, **options)

    kind.__init__ = initialise
    try:
        yield
    finally:
        kind.__init__ = original
