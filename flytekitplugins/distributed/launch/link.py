"""A rank's connection to its host's agent, and through it to the coordinator."""

import itertools
import os
import queue
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from ..diagnosis.exceptions import capture
from ..diagnosis.stacks import format_frames, users_part
from ..errors import DistributedError, PeerError
from .reports import Reports
from .wire import BlockingChannel, Closed, Message

#: The meeting that every rank comes to when its function has returned.
RETURNED = "returned from the function"
BATCH_SECONDS = 0.5


class Ended(BaseException):
    """The job has ended while this rank was waiting for the others."""


class Link:
    def __init__(self, path: str, rank: int, attempt: int) -> None:
        self._channel = BlockingChannel.connect(path)
        self._tags = {"rank": rank, "attempt": attempt}
        self._sending = threading.RLock()
        self._replies: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        #: Where the answer to each open request goes. Any thread may make one, also while another is in a meeting.
        self._requests: dict[int, queue.SimpleQueue[Message | None]] = {}
        self._request_ids = itertools.count()
        self._has_ended = False
        self._thread = threading.current_thread()
        self._listener = threading.Thread(target=self._listen, name="distributed-link", daemon=True)
        #: For signal.set_wakeup_fd: it tells of SIGTERM whoever handles it, and while native code is running.
        self._signals, self.wakeup_fd = os.pipe()
        os.set_blocking(self._signals, False)
        os.set_blocking(self.wakeup_fd, False)
        self._signalled = False

        #: The same on all ranks between two meetings.
        self.meetings = 0
        self.stopping = False
        self._checks = 0
        self._stop_at = 0
        self._stop_agreed = threading.Event()

        self.reports = Reports()
        self._listener.start()

    def send(self, kind: str, /, **fields: Any) -> None:
        with self._sending, suppress(Closed):
            self._tell_of_signals()
            self._send_progress()
            self._channel.send(kind, **self._tags, **fields)

    def ask(self, kind: str, /, **fields: Any) -> Message:
        """Send and wait for the answer. The coordinator bounds the wait, by ending the job if it must."""
        self.send(kind, **fields)
        reply = self._replies.get()
        if reply is None:
            self._replies.put(None)
            raise Ended
        return reply

    def request(self, **request: Any) -> Any:
        """Ask the job's service on host 0, and wait for its answer. No other rank takes part."""
        number = next(self._request_ids)
        answers = self._requests[number] = queue.SimpleQueue()
        try:
            self.send("request", id=number, request=request)
            answer = None if self._has_ended else answers.get()
        finally:
            del self._requests[number]
        if answer is None:
            raise Ended
        if "error" in answer:
            raise DistributedError(answer["error"], retryable=answer["retryable"])
        return answer["value"]

    def warn(self, text: str) -> None:
        """Show a warning in host 0's log and in the deck, whichever ranks' output is shown."""
        self.send("warning", text=text)

    def gather(self, name: str, value: Any = None, *, root: int = 0) -> list[Any]:
        """Wait for all ranks. ``root`` gets their values and the others an empty list.

        ``name`` completes "rank 3 has ...", and the job fails if ranks come with different names.
        """
        values: list[Any] = self._meet(name, value, root, share=False).get("values", [])
        return values

    def broadcast(self, name: str, value: Any = None, *, root: int = 0) -> Any:
        """Wait for all ranks, and give each the value of ``root``."""
        return self._meet(name, value, root, share=True)["value"]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If this rank fails in the block, the others get a ``PeerError`` from their next meeting in it."""
        try:
            yield
        except PeerError:
            raise
        except Exception as error:
            self.meetings += 1
            self.send("withdraw", number=self.meetings, why=capture(error).summary)
            raise

    def _meet(self, name: str, value: Any, root: int, *, share: bool) -> Message:
        reply = self.ask("meet", number=self.meetings + 1, name=name, value=value, root=root, share=share)
        self.meetings += 1
        if "error" in reply:
            raise PeerError(reply["error"])
        return reply

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Pause the hang clock."""
        self.send("busy", busy=True)
        try:
            yield
        finally:
            self.send("busy", busy=False)

    def should_stop(self) -> bool:
        # The count rises before the flag is read, and the listener sets the flag before it reads the count. So every
        # call that returned False is in the count, and the agreed call, one past the highest count, is still to come.
        self._checks += 1
        if not self.stopping:
            return False
        self._stop_agreed.wait()
        return self._checks >= self._stop_at

    def close(self) -> None:
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._channel.socket.close()
        os.close(self._signals)
        os.close(self.wakeup_fd)

    def _listen(self) -> None:
        # Not select.select(), which fails on the high descriptors of a process with many connections.
        poll = select.poll()
        poll.register(self._channel.socket, select.POLLIN)
        poll.register(self._signals, select.POLLIN)
        try:
            while True:
                ready = dict(poll.poll(BATCH_SECONDS * 1000))
                with self._sending:
                    self._tell_of_signals()
                    self._send_progress()
                if self._channel.socket.fileno() in ready:
                    self._handle(self._channel.receive())
        except Closed:
            self._has_ended = True
            for waiting in (self._replies, *self._requests.copy().values()):
                waiting.put(None)
            self._stop_agreed.set()

    def _handle(self, message: Message) -> None:
        match message["type"]:
            case "stop":
                self.stopping = True
                self.send("checks", checks=self._checks)
                if not self._signalled and self._thread is threading.main_thread() and self._thread.ident:
                    self._signalled = True
                    signal.pthread_kill(self._thread.ident, signal.SIGTERM)
            case "stop_at":
                self._stop_at = message["check"]
                self._stop_agreed.set()
            case "answer":
                if waiting := self._requests.get(message["id"]):
                    waiting.put(message)
            case "stacks":
                frames = traceback.extract_stack(sys._current_frames()[self._thread.ident or 0])
                stack = users_part([(frame.filename, frame.lineno or 0, frame.name) for frame in frames])
                self.send("stack", stack=format_frames(stack), handling=self._handling())
            case _:
                self._replies.put(message)

    def _handling(self) -> dict[str, Any] | None:
        """The exception whose `except` or `finally` block the rank is in."""
        error: Any = sys._current_exceptions().get(self._thread.ident or 0)
        error = error[1] if isinstance(error, tuple) else error  # Before Python 3.12.
        return asdict(capture(error)) if isinstance(error, Exception) else None

    def _tell_of_signals(self) -> None:
        with suppress(BlockingIOError):
            if signal.SIGTERM in os.read(self._signals, 4096) and not self._signalled:
                self._signalled = True
                self._channel.send("signalled", **self._tags)

    def _send_progress(self) -> None:
        if batch := self.reports.take():
            self._channel.send("progress", **self._tags, **batch)
