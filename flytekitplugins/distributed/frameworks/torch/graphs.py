"""Keeps track of the CUDA graphs that this process captures, since they change what a rank may do with NCCL.

- Reading NCCL's flight recorder queries CUDA events, which would break a capture that is under way.
- The recorder counts a collective when it is captured and not when it is replayed, so ranks that have captured
  unequally often would seem to be out of step.
- NCCL does not shut down while a graph that has captured one of its calls is alive (pytorch/pytorch#115388).
"""

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class Graphs:
    """The CUDA graphs of one process."""

    def __init__(self) -> None:
        self.alive: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_captured = False
        #: While a thread holds this lock, no capture begins.
        self.lock = threading.Lock()

    @contextmanager
    def watching(self, torch: Any) -> Iterator[None]:
        """In the block, notices every capture, whether the user's code or ``torch.compile`` makes it."""
        kinds = torch.cuda.CUDAGraph, getattr(getattr(torch, "accelerator", None), "Graph", None)
        with ExitStack() as patches:
            for kind in filter(None, kinds):
                patches.callback(setattr, kind, "capture_begin", kind.capture_begin)
                kind.capture_begin = self._noticed(kind.capture_begin)
            yield

    def release(self) -> None:
        """Frees the graphs that are still alive, after which they cannot be replayed."""
        while self.alive:
            self.alive.pop().reset()

    def _noticed(self, capture_begin: Any) -> Any:
        @functools.wraps(capture_begin)
        def notice_and_begin(graph: Any, *arguments: Any, **options: Any) -> Any:
            with self.lock:
                self.has_captured = True
                self.alive.add(graph)
            return capture_begin(graph, *arguments, **options)

        return notice_and_begin


GRAPHS = Graphs()
