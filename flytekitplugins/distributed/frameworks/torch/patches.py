"""The patches that a rank applies to torch's rendezvous, process groups and DDP. Each says why it is needed."""

import functools
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

MIXED_BACKEND = "cpu:gloo,cuda:nccl"
_PARAMETERS = (
    *("host_name", "port", "world_size", "is_master", "timeout"),
    *("wait_for_workers", "multi_tenant", "master_listen_fd", "use_libuv"),
)


@contextmanager
def stores_on(torch: Any, reserved: socket.socket) -> Iterator[None]:
    """In the block, a ``TCPStore`` server on the reserved socket's port listens on that very socket.

    So no other process can take the port in between, and in a local run the store listens only on loopback.
    """
    kind, port = torch.distributed.TCPStore, reserved.getsockname()[1]
    original = vars(kind)["__init__"]

    def initialise(store: object, *arguments: Any, **options: Any) -> None:
        named = {**dict(zip(_PARAMETERS, arguments, strict=False)), **options}
        if named.get("port") == port and named.get("is_master") and named.get("master_listen_fd") is None:
            reserved.listen(socket.SOMAXCONN)
            # With multi_tenant, TCPStores in one process share the server on a port. init_process_group() sets it on
            # its own store, and the sharing works only if every store sets it.
            arguments, options = (), {**named, "multi_tenant": True, "master_listen_fd": os.dup(reserved.fileno())}
            if torch.__version__ < (2, 8):  # Before torch 2.8, the libuv backend may refuse an existing socket.
                options["use_libuv"] = False
        original.__get__(store)(*arguments, **options)

    kind.__init__ = initialise
    try:
        yield
    finally:
        kind.__init__ = original


@functools.cache
def keep_nccls_timeout(c10d: Any) -> None:
    """Gives process groups with the mixed backend NCCL's default timeout of 10 minutes, and not gloo's 30.

    Passing a timeout would cover only the default group. Subgroups, such as a device mesh's, inherit just its backend.
    """
    default_of = c10d._get_default_timeout
    c10d._get_default_timeout = lambda backend: default_of("nccl" if backend == MIXED_BACKEND else backend)


def keep_groups_beyond_models(ddp: Any) -> Callable[[], None]:
    """Patches DDP so that each new model's process group is freed just after its reducer. Returns the undo function.

    A rank would otherwise hang as it frees a model whose process group has been destroyed. The reducer then holds the
    last reference to the group, and drops it with the GIL held. gloo's destructor waits for its threads, and a thread
    that has just finished a collective may be waiting for the GIL. If the last reference is a Python one, torch
    releases the GIL first.

    The group must not live longer than that. It keeps its rendezvous store alive, and the next ``init_process_group()``
    would find stale peer addresses there.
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
    # torch 2.4 frees a process group with the GIL held, which deadlocks if a gloo thread is waiting for the GIL. This
    # sleep lets such threads finish first.
    time.sleep(0.01)
