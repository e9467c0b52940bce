"""Splits a file into parts that travel at the same time, within a budget of requests that all transfers share.

An object store limits the speed of each connection, so only many requests at once fill a host's link. Each part holds
one slot of the budget from before it is read until it has been written. That bounds both the requests and the memory.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

from ..concurrency import start_thread

#: A byte range in a file, as (start, end).
Span = tuple[int, int]

PART_BYTES = 8 * 2**20
REQUESTS_PER_HOST = 32
#: S3 and GCS take at most this many parts for one file.
_MOST_PARTS = 10_000


def part_bytes(size: int) -> int:
    return math.ceil(size / _MOST_PARTS / 2**20) * 2**20 if size > _MOST_PARTS * PART_BYTES else PART_BYTES


def split(span: Span, length: int = PART_BYTES) -> list[Span]:
    return [(start, min(start + length, span[1])) for start in range(*span, length)]


class Part:
    """The bytes of one span of a file. Whoever writes them calls :meth:`release`, which frees the part's slot."""

    def __init__(self, span: Span, budget: threading.Semaphore) -> None:
        self.span, self._slot = span, [budget]
        #: Any object with the buffer protocol.
        self.data: Any = b""

    def release(self) -> None:
        self.data = b""
        try:
            self._slot.pop().release()
        except IndexError:
            return  # The writer has released it already.


@contextmanager
def read_ahead(
    read: Callable[[Span], Any], spans: Sequence[Span], budget: threading.Semaphore
) -> Iterator[Iterator[Part]]:
    """Yields an iterator over the parts in order. It reads as many of them at once as the budget has free slots."""
    taken: list[Part] = []
    reads: SimpleQueue[Future[Any]] = SimpleQueue()
    has_ended = threading.Event()

    def take(span: Span) -> Part:
        budget.acquire()
        taken.append(part := Part(span, budget))
        return part

    def fill(part: Part) -> Part:
        part.data = read(part.span)
        return part

    def start_reads() -> None:
        # Slots are taken in order, so the part that the writer needs next never waits for a later one's slot.
        for part in map(take, spans):
            if has_ended.is_set():
                part.release()
                return
            reads.put(start_thread(partial(fill, part)))

    def parts() -> Iterator[Part]:
        start_thread(start_reads).add_done_callback(reads.put)  # The loop gets to that future only if it has failed.
        for _ in spans:
            yield reads.get().result()

    try:
        # A single part needs no thread. It is read here, since obstore cannot be called while it iterates.
        yield parts() if len(spans) > 1 else iter([fill(take(span)) for span in spans])
    finally:
        has_ended.set()
        for part in taken:
            part.release()
