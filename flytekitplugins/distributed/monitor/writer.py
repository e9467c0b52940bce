"""Writes to standard output and error on a thread, so that a slow or paused reader cannot block the job."""

import threading
import time
from collections import deque

from .. import log
from ..limits import LIMITS

#: The backlog of output, in characters, above which printing ranks are slowed down.
_SLOWING = 2**18
#: The backlog of output, in characters, above which the ranks' lines are dropped.
_MOST_WAITING = 16 * 2**20
#: The most characters in one write. Small writes show whether a slow reader is still making progress.
_PIECE = 4096


class OutputWriter:
    """Queues output for a writer thread. A slow reader slows the ranks that print, but a stalled reader does not."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[tuple[str, str]] = deque()
        self._size = self._dropped_lines = 0
        self._progressed_at = time.monotonic()
        self._is_closed = False
        threading.Thread(target=self._run, name="distributed-writer", daemon=True).start()

    def put(self, stream: str, text: str, *, may_drop: bool = True) -> None:
        with self._changed:
            if may_drop:
                self._await_size(_SLOWING, LIMITS.log_stall, LIMITS.log_stall)
            if may_drop and self._size > _MOST_WAITING:
                self._dropped_lines += text.count("\n")
                return
            self._admit_dropped_lines()
            self._append(stream, text)

    def close(self, limit: float, longest_stall: float) -> bool:
        """Waits for the queued output to be written, and returns whether it was in time.

        If not, the writer stays open.
        """
        with self._changed:
            self._admit_dropped_lines()
            self._is_closed = self._await_size(0, limit, longest_stall)
            self._changed.notify_all()
            return self._is_closed

    def _admit_dropped_lines(self) -> None:
        if count := self._dropped_lines:
            self._dropped_lines = 0
            self._append("stderr", f"[distributed] {count:,} lines were dropped, because the log was not being read.\n")

    def _append(self, stream: str, text: str) -> None:
        if not self._size:
            self._progressed_at = time.monotonic()
        self._waiting.append((stream, text))
        self._size += len(text)
        self._changed.notify_all()

    def _await_size(self, most: int, limit: float, longest_stall: float) -> bool:
        deadline = time.monotonic() + limit
        while self._size > most:
            if (left := min(deadline, self._progressed_at + longest_stall) - time.monotonic()) <= 0:
                return False
            self._changed.wait(left)
        return True

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if not self._waiting:
                    return
                stream, text = self._waiting.popleft()
            while text:
                # End each write at a line break if possible, since other processes may write to the same pipe.
                end = len(text) if len(text) <= _PIECE else text.rfind("\n", 0, _PIECE) + 1 or _PIECE
                log.write(stream, text[:end])
                text = text[end:]
                with self._changed:
                    self._size, self._progressed_at = self._size - end, time.monotonic()
                    self._changed.notify_all()
