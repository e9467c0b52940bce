"""The two patches of torch that a rank applies.

The first is for the store through which the ranks find each other, which torch would serve on every address.

The second keeps a rank from hanging as it frees a DDP model whose process group has been destroyed. The model's reducer
then has the last reference to the group, and drops it with Python's lock held. gloo waits for its threads as it is
freed, and one that has just finished a collective may be waiting for that lock. If the last reference is Python's own,
torch releases the lock first.
"""

import functools
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator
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


def keep_groups_beyond_models(ddp: Any) -> Callable[[], None]:
    """From now on, each new model's group is freed just after its reducer. Returns a function that undoes this.

    Keeping a group any longer would keep its store, in which the next ``init_process_group()`` finds old addresses.
    """
    original = ddp.__init__

    @functools.wraps(original)
    def initialise(model: Any, *arguments: Any, **options: Any) -> None:
        original(model, *arguments, **options)
        for owner in filter(None, (getattr(model, name, None) for name in ("reducer", "logger"))):
            weakref.finalize(owner, _let_go, model.process_group).atexit = False

    ddp.__init__ = initialise
    return functools.partial(setattr, ddp, "__init__", original)


def _let_go(group: object) -> None:
    time.sleep(0.01)  # torch 2.4 keeps the lock even then, so gloo's threads get a turn with it first.
