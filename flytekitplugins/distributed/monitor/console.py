"""Prints a job's output: whole lines labelled by rank, one progress bar, and the status line.

One thread reads the ranks' pipes, so that their output never delays a heartbeat. Another writes, so that a slow or
paused reader of the log cannot block the job.
"""

import atexit
import codecs
import logging
import math
import os
import queue
import re
import selectors
import shutil
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rich.text import Text

from .. import log
from ..limits import LIMITS
from ..log import logger
from .display_errors import DisplayWarning

#: A line of output is split after this many characters, so that memory stays bounded.
_LONGEST = 2**20
_CURSOR_UP = re.compile(r"(?:\x1b\[[0-9]*A)+$")

#: The size at which a rank's log file is rotated to ``rank-N.1.log``, which replaces the previous one.
MOST_BYTES = 8 * 2**20

_REDRAW_SECONDS = 0.1
#: When the output is not a terminal, the progress bar and the status are printed as plain lines at these intervals.
_PLAIN_BAR_SECONDS = 10
_PLAIN_STATUS_SECONDS = 30
_LATEST_LINES = 20
_LATEST_LENGTH = 500
_RECENT_LINES = 100

#: The backlog of output, in characters, above which printing ranks are slowed down.
_SLOWING = 2**18
#: The backlog of output, in characters, above which the ranks' lines are dropped.
_MOST_WAITING = 16 * 2**20
#: The most characters in one write. Small writes show whether a slow reader is still making progress.
_PIECE = 4096


class Lines:
    """Splits the bytes of one pipe into lines, and tracks a progress bar that redraws itself with carriage returns."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._rest = ""
        #: The current text of the progress bar, as a terminal would show it. It is empty if there is no bar.
        self.bar = ""

    def feed(self, data: bytes) -> list[str]:
        """Returns the lines that ``data`` completes. Empty ``data`` marks the end of the stream."""
        text = self._rest + self._decoder.decode(data, final=not data)
        *lines, self._rest = text.split("\n")
        if self._rest and (not data or len(self._rest) > _LONGEST):
            lines.append(self._rest)
            self._rest = ""
        if "\r" not in text:
            self.bar = ""
            return lines
        # A nested tqdm bar moves down a line, draws, and moves up again. Those newlines are not lines of output.
        lines = [_last_drawn(line) for line in lines if not _CURSOR_UP.search(line)]
        drawn = _last_drawn(self._rest)
        self.bar = _CURSOR_UP.sub("", drawn).rstrip() if "\r" in self._rest else ""
        if "\r" in self._rest:
            self._rest = "\r" + drawn + ("\r" if self._rest.endswith("\r") else "")
        return lines


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


class RankLogs:
    """Appends each rank's output to ``rank-N.log``, across restarts.

    ``folders`` gives the log folder of each job member (a host, or a rank that an outer launcher started). The output
    of a member without a folder is not saved.
    """

    def __init__(self, folders: Mapping[int, Path] | None = None) -> None:
        self._folders = folders or {}
        self._has_warned = False

    def write(self, member: int, rank: int, lines: Sequence[str]) -> None:
        if not lines or not (folder := self._folders.get(member)):
            return
        path = folder / f"rank-{rank}.log"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if path.exists() and path.stat().st_size >= MOST_BYTES:
                path.replace(path.with_suffix(".1.log"))
            with path.open("a", encoding="utf-8") as file:
                file.write("\n".join(lines) + "\n")
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Lines are missing from %s: %s. The job goes on.", path, error.strerror)


@dataclass
class _Pipe:
    """The console's end of one rank's standard output or error."""

    member: int
    rank: int
    stream: str
    lines: Lines = field(default_factory=Lines)
    bar_printed: float = 0


class Console(logging.Handler):
    """Prints the output of this process's ranks, labelled by rank. While it is open it also prints the plugin's log."""

    def __init__(
        self, shown_ranks: Collection[int] | None, status: Callable[[], str], files: RankLogs | None = None
    ) -> None:
        super().__init__()
        self._files = files or RankLogs()
        self.setFormatter(log.FORMAT)
        self._shown_ranks, self._writer, warning = shown_ranks, OutputWriter(), DisplayWarning()
        self._status: Callable[[], str] = lambda: warning.around(status) or ""
        self._terminal = _is_terminal()
        self._selector = selectors.DefaultSelector()
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._latest: dict[int, dict[int, deque[str]]] = {}
        self._recent: dict[int, deque[str]] = {}
        self._latest_lock = threading.Lock()
        self._bar_pipe: _Pipe | None = None
        self._live: list[str] = []
        self._drawn_at = self._status_printed_at = time.monotonic()
        self._status_printed = ""
        self._close_by: float | None = None
        self._is_reading = True
        self._thread = threading.Thread(target=self._run, name="distributed-console", daemon=True)
        self._thread.start()
        self._has_log = log.default_handler in log.logger.handlers
        if self._has_log:
            log.logger.addHandler(self)
            log.logger.removeHandler(log.default_handler)

    def listen(self, path: str, member: int) -> None:
        """Opens a Unix socket at ``path``, over which ranks pass their stdout and stderr pipes to the console."""
        inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        inbox.bind(path)
        self._call(lambda: self._selector.register(inbox, selectors.EVENT_READ, member))

    def show(self, line: str) -> None:
        """Prints a line from the plugin or a launcher. Unlike the ranks' output, it is never dropped."""
        if self._is_reading:
            self._call(lambda: self._write("stderr", f"{line}\n", may_drop=False))
        else:
            self._writer.put("stderr", f"{line}\n", may_drop=False)

    def emit(self, record: logging.LogRecord) -> None:
        self.show(self.format(record))

    def take_latest(self, member: int) -> dict[int, list[str]]:
        with self._latest_lock:
            latest = self._latest.pop(member, {})
        return {rank: [line[:_LATEST_LENGTH] for line in lines] for rank, lines in latest.items()}

    def recent(self, rank: int) -> str:
        """Returns the last lines of a rank's standard error, without the C++ backtraces that follow torch's errors."""
        with self._latest_lock:
            return "\n".join(self._recent.get(rank, ()))

    def caught_up(self) -> Future[None]:
        """Returns a future that is done once the console has read the output that is in the ranks' pipes now."""
        done: Future[None] = Future()

        def read_what_is_ready() -> None:
            for key, _ in self._selector.select(0):
                if key.fileobj is not self._woken:
                    self._read(key)
            done.set_result(None)

        self._call(read_what_is_ready)
        return done

    def finish(self) -> None:
        """Writes the remaining output and closes the console. Call it after the ranks have exited."""
        # Reading the pipes has a deadline, since a process that could not be killed may go on printing forever.
        self._close_by = time.monotonic() + LIMITS.kill
        self._call(lambda: None)
        self._thread.join()
        self._is_reading = False
        while not self._calls.empty():
            self._calls.get()()
        if not self._writer.close(LIMITS.log_flush, LIMITS.log_stall):
            # Whatever reads this process's output is too slow, so the rest is flushed at exit. Until then, the plugin's
            # log lines keep going through the same queue, so that they stay in order.
            atexit.register(self._writer.close, LIMITS.log_at_exit, math.inf)
        elif self._has_log:
            log.logger.addHandler(log.default_handler)
            log.logger.removeHandler(self)

    def _call(self, function: Callable[[], object]) -> None:
        self._calls.put(function)
        with suppress(OSError):
            self._waker.send(b".")

    def _run(self) -> None:
        while self._close_by is None or time.monotonic() < self._close_by:
            closing = self._close_by is not None
            ready = self._selector.select(0 if closing else _REDRAW_SECONDS if self._terminal else 1)
            for key, _ in ready:
                self._read(key)
            is_idle = not ready and self._calls.empty()
            while not self._calls.empty():
                self._calls.get()()
            if closing and is_idle:
                break
            self._refresh()
        self._draw([])
        for key in list(self._selector.get_map().values()):
            if isinstance(key.data, _Pipe):
                self._take(key.data, b"")
            key.fileobj.close() if isinstance(key.fileobj, socket.socket) else os.close(key.fd)
        self._selector.close()
        self._waker.close()

    def _read(self, key: selectors.SelectorKey) -> None:
        if isinstance(key.data, _Pipe):
            data = os.read(key.fd, 2**16)
            self._take(key.data, data)
            if not data:
                self._selector.unregister(key.fd)
                os.close(key.fd)
        elif key.fileobj is self._woken:
            self._woken.recv(4096)
        elif isinstance(key.fileobj, socket.socket):
            rank, descriptors, _, _ = socket.recv_fds(key.fileobj, 32, 2)
            for descriptor, stream in zip(descriptors, ("stdout", "stderr"), strict=False):
                os.set_inheritable(descriptor, False)
                # New pipes mean that the rank has started afresh, so the lines kept from its previous run are dropped.
                self._recent.pop(int(rank), None)
                self._selector.register(descriptor, selectors.EVENT_READ, _Pipe(key.data, int(rank), stream))

    def _take(self, pipe: _Pipe, data: bytes) -> None:
        lines = pipe.lines.feed(data)
        self._files.write(pipe.member, pipe.rank, lines)
        with self._latest_lock:
            latest = self._latest.setdefault(pipe.member, {}).setdefault(pipe.rank, deque(maxlen=_LATEST_LINES))
            latest.extend(lines[-_LATEST_LINES:])
            if pipe.stream == "stderr":
                recent = self._recent.setdefault(pipe.rank, deque(maxlen=_RECENT_LINES))
                recent.extend(line[:_LATEST_LENGTH] for line in lines if not line.startswith("frame #"))
        if self._shown_ranks is not None and pipe.rank not in self._shown_ranks:
            return
        bar, now = pipe.lines.bar, time.monotonic()
        if bar and pipe.rank == min(self._shown_ranks or [0]):
            self._bar_pipe = pipe
            if not self._terminal and now - pipe.bar_printed >= _PLAIN_BAR_SECONDS:
                pipe.bar_printed = now
                lines.append(bar)
        if lines:
            label = f"[rank {pipe.rank}] "
            self._write(pipe.stream, label + f"\n{label}".join(lines) + "\n")

    def _refresh(self) -> None:
        now = time.monotonic()
        if self._terminal and now - self._drawn_at >= _REDRAW_SECONDS:
            self._drawn_at, pipe, status = now, self._bar_pipe, self._status()
            bar = f"[rank {pipe.rank}] {pipe.lines.bar}" if pipe and pipe.lines.bar else ""
            self._draw([_fitted(line) for line in (bar, status and f"[distributed] {status}") if line])
        elif not self._terminal and now - self._status_printed_at >= _PLAIN_STATUS_SECONDS:
            self._status_printed_at, status = now, self._status()
            if status and status != self._status_printed:
                self._status_printed = status
                self._write("stderr", f"[distributed] {status}\n")

    def _write(self, stream: str, text: str, *, may_drop: bool = True) -> None:
        self._draw([])
        # Once the ranks have exited, the remaining output is bounded, so it is queued without waiting or dropping.
        self._writer.put(stream, text, may_drop=may_drop and self._close_by is None)

    def _draw(self, live: list[str]) -> None:
        if live != self._live:
            erase = "\r\x1b[K" + "\x1b[A\x1b[K" * (len(self._live) - 1) if self._live else ""
            self._live = live
            self._writer.put("stderr", erase + "\n".join(live))


def _is_terminal() -> bool:
    with suppress(AttributeError, ValueError):
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return False


def _fitted(line: str) -> str:
    """Cuts a line to the terminal's width, because a line that wraps could not be erased."""
    text = Text.from_ansi(line)
    text.truncate(shutil.get_terminal_size().columns - 1)
    return text.plain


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
