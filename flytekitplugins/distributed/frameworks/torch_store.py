"""The store through which torch's ranks find each other. By itself, torch would serve it on every address."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_PARAMETERS = (
    *("host_name", "port", "world_size", "is_master", "timeout"),
    *("wait_for_workers", "multi_tenant", "master_listen_fd", "use_libuv"),
)


@contextmanager
def stores_on(torch: Any, reserved: socket.socket) -> Iterator[None]:
    """In the block, a ``TCPStore`` that this process serves on the socket's port uses that socket.

    The port is then never free, and in a local run the store listens on loopback alone.
    """
    kind, port = torch.distributed.TCPStore, reserved.getsockname()[1]
    original = vars(kind)["__init__"]

    def initialise(store: object, *arguments: Any, **options: Any) -> None:
        named = {**dict(zip(_PARAMETERS, arguments, strict=False)), **options}
        if named.get("port") == port and named.get("is_master") and named.get("master_listen_fd") is None:
            reserved.listen(socket.SOMAXCONN)
            # Stores in one process share a server only if each is multi-tenant, as that of init_process_group() is.
            arguments, options = (), {**named, "multi_tenant": True, "master_listen_fd": os.dup(reserved.fileno())}
            if torch.__version__ < (2, 8):  # In those releases that backend may refuse a socket.
                options["use_libuv"] = False
        original.__get__(store)(*arguments, **options)

    kind.__init__ = initialise
    try:
        yield
    finally:
        kind.__init__ = original
