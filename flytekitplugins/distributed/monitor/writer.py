"""Writing to the task process's standard output and error, whose reader may be slow or may pause."""

import threading
import time
from collections import deque

from .. import log
from ..limits import LIMITS

#: In characters, the backlog at which the ranks are slowed, and the one that is kept for a reader that has paused.
_SLOWING = 2**18
_MOST_WAITING = 16 * 2**20
#: A write is at most this long, so that a reader which is only slow is seen to make progress.
_PIECE = 4096


class OutputWriter:
    """A thread of the task process. A slow reader slows the ranks that print, and one that has paused does not."""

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
        """Returns whether all has been written in time. If not, the writer stays open."""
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
                # A piece ends with a line where it can, since other processes may write to the same pipe.
                end = len(text) if len(text) <= _PIECE else text.rfind("\n", 0, _PIECE) + 1 or _PIECE
                log.write(stream, text[:end])
                text = text[end:]
                with self._changed:
                    self._size, self._progressed_at = self._size - end, time.monotonic()
                    self._changed.notify_all()
