"""A rank's connection to its host's agent, and through it to the coordinator."""

import itertools
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any, Literal, TypeVar, cast

from ...checkpoints.requests import Request, ToDownloader, ToService
from ...diagnosis.exceptions import capture, of_bug
from ...diagnosis.faults import Fault
from ...diagnosis.stacks import RETURNED, BarrierName, format_stack
from ...errors import PeerError
from ...frameworks.collectives import Recorder
from ...limits import LIMITS
from ...signals import is_caught
from ..protocol import messages as m
from ..protocol.framing import BlockingChannel, Closed
from .agreements import Agreements
from .progress import CollectivePoller, Reports
from .stop_signal import has_users_handler

T = TypeVar("T")

_MOST_NAN_METRICS = 64


class Ended(BaseException):
    """Raised in a rank that was waiting for the others when the job ended. ``except Exception`` does not stop it."""


class RankClient:
    """A rank's client for barriers, progress reports, stop signals and checkpoint requests.

    A listener thread handles the coordinator's messages while the user's code runs.
    """

    def __init__(self, channel: BlockingChannel, recorder: Recorder) -> None:
        self._channel, self._recorder, self._poller = channel, recorder, CollectivePoller(recorder)
        self._sending = threading.RLock()
        #: The coordinator's answers, for the thread that runs the user's code. ``None`` means that the job has ended.
        self._answers: queue.SimpleQueue[m.Assignment | m.PassedBarrier | m.Exit | None] = queue.SimpleQueue()
        #: A reply queue for each pending checkpoint request. Any thread may ask, even while another is at a barrier.
        self._requests: dict[int, queue.SimpleQueue[m.Reply | None]] = {}
        self._request_ids = itertools.count()
        self._has_ended = False
        self._worker = threading.current_thread()
        self._listener = threading.Thread(target=self._listen, name="distributed-listener", daemon=True)
        #: A pipe for ``signal.set_wakeup_fd``. It reveals a SIGTERM under any handler, even during a native call.
        self._signals, self.wakeup_fd = os.pipe()
        os.set_blocking(self._signals, False)
        os.set_blocking(self.wakeup_fd, False)
        self._was_signalled = False

        #: How many barriers this rank has passed. Between two barriers, the count is equal on all ranks.
        self.barriers_passed = 0
        #: The message whose answer the user's thread is waiting for, or ``None`` if that thread is not waiting.
        self._waiting_with: m.RankEvent | None = None
        #: Whether the rank is still importing the task's module or reading its inputs.
        self.is_starting = True
        self._must_start_by = float("inf")
        self.agreements = Agreements()
        self._asks_to_stop = False

        self._reports = Reports()
        #: The metrics whose last value on this rank was NaN.
        self.nan_metrics: set[str] = set()
        self._pid = os.getpid()
        self._listener.start()

    def report(self, step: float | None, metrics: Mapping[str, float]) -> None:
        previous = self._reports.last_call
        self._reports.add(step, metrics)
        self.note_metrics(metrics)
        # The listener thread normally sends reports, but a long step that holds the GIL would delay it by a whole step.
        # So after a long step, this thread sends the report itself.
        if self._reports.last_call - previous > LIMITS.batch and os.getpid() == self._pid:
            self._send()
            time.sleep(0.001)  # Release the GIL, in case the agent that relays the report is in this process.

    def note_metrics(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if value == value:
                self.nan_metrics.discard(name)
            elif len(self.nan_metrics) < _MOST_NAN_METRICS:
                self.nan_metrics.add(name)

    @property
    def stopping(self) -> bool:
        return self.agreements.is_stopping

    def should_stop(self, sync: bool, *, for_a_save: bool = False) -> bool:
        self._asks_to_stop = True
        return self.agreements.should_stop(for_a_save=for_a_save) if sync else self.stopping

    def warn(self, text: str) -> None:
        """Shows a warning in host 0's log and in the deck, whichever ranks' output is shown."""
        self._send(m.Warned(text))

    def spent(self, activity: Literal["saving", "loading"], seconds: float, step: int | None) -> None:
        self._send(m.Spent(activity, seconds, step))

    def send_tabs(self, html: dict[str, str]) -> None:
        self._send(m.DeckTabs(html))

    @contextmanager
    def busy(self, *, is_writing: bool = False) -> Iterator[None]:
        """Resets the hang timer, and applies the longer timeout for checkpoints during the block.

        With ``is_writing``, the block runs code that may hang, so a long silence in it gets the stacks logged.
        """
        self._send(m.Busy(True, is_writing))
        try:
            yield
        finally:
            self._send(m.Busy(False, is_writing))

    def request(self, request: Request[T]) -> T:
        """Sends a request to host 0's checkpoint service or to this host's downloader, and returns the answer."""
        number = next(self._request_ids)
        replies = self._requests[number] = queue.SimpleQueue()
        try:
            if isinstance(request, ToDownloader):
                self._send(m.DownloaderRequest(number, request))
            else:
                self._send(m.ServiceRequest(number, cast(ToService, request)))
            reply = None if self._has_ended else replies.get()
        finally:
            del self._requests[number]
        if reply is None:
            raise Ended
        return request.read_answer(reply.result())

    def post(self, request: ToService) -> None:
        """Sends a request to host 0's checkpoint service, and waits for no answer."""
        self._send(m.ServiceRequest(next(self._request_ids), request))

    def barrier(self, name: BarrierName) -> None:
        """Waits for all ranks. The job fails if the ranks pass different barrier names."""
        self._pass_barrier(name, None, 0, is_broadcast=False)

    def gather(self, done: str, value: Any = None, *, root: int = 0) -> list[Any]:
        """Waits for all ranks, and returns their values on ``root`` and an empty list elsewhere.

        ``done`` names the barrier, and completes the sentence "rank 3 has ..." in an error.
        """
        return self._pass_barrier(BarrierName(done), value, root, is_broadcast=False) or []

    def broadcast(self, done: str, value: Any = None, *, root: int = 0) -> Any:
        """Waits for all ranks, and returns the value of ``root`` on each."""
        return self._pass_barrier(BarrierName(done), value, root, is_broadcast=True)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Makes an exception in the block raise ``PeerError`` on the other ranks, at their next barrier."""
        try:
            yield
        except PeerError:
            raise
        except Exception as error:
            self.barriers_passed += 1
            self._send(m.LeftBarrier(self.barriers_passed, capture(error).summary))
            raise

    def await_assignment(self, port: int, world_size: int) -> m.Assignment:
        assignment = self._ask(m.Ready(port, world_size))
        assert isinstance(assignment, m.Assignment)
        return assignment

    def finish(self, ending: m.Done | m.Failed, *, leaves_if_stopped: bool = False) -> None:
        """Sends the rank's result or failure, and waits for the job's end. Raises ``Ended`` if the job has failed."""
        if self.was_signalled and leaves_if_stopped:
            self._send(ending)
            return
        self._ask(ending)

    @property
    def was_signalled(self) -> bool:
        self._send()  # _send() also checks for a SIGTERM that has just arrived, and so updates _was_signalled.
        return self._was_signalled

    def close(self) -> None:
        # close() alone would not wake the listener thread, and a forked child may hold the socket too.
        with socket.socket(fileno=os.dup(self._channel.connection.fileno())) as connection, suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._channel.close()
        os.close(self._signals)
        os.close(self.wakeup_fd)

    def _pass_barrier(self, name: BarrierName, value: Any, root: int, *, is_broadcast: bool) -> Any:
        passed = self._ask(m.AtBarrier(self.barriers_passed + 1, name, value, root, is_broadcast))
        assert isinstance(passed, m.PassedBarrier)
        self.barriers_passed += 1
        if passed.error is not None:
            raise PeerError(passed.error)
        return passed.value

    def _ask(self, event: m.RankEvent) -> m.RankOrder:
        """Sends a message and returns the answer. There is no timeout, since the coordinator ends a job that hangs."""
        is_worker = threading.current_thread() is self._worker
        try:
            # Hold the lock, so that the listener thread cannot report this rank as stalled at a barrier before the
            # coordinator has been told that it arrived there.
            with self._sending:
                self._waiting_with = event if is_worker else self._waiting_with
                self._send(event)
            answer = self._answers.get()
        finally:
            self._waiting_with = None if is_worker else self._waiting_with
        if answer is None:
            self._answers.put(None)
            raise Ended
        return answer

    def _send(self, event: m.RankEvent | m.DownloaderRequest | None = None) -> None:
        """Sends any pending SIGTERM notice and progress report, and then ``event``, so that they arrive in order."""
        with self._sending, suppress(Closed):
            if self._has_ended:
                return
            with suppress(BlockingIOError):
                if signal.SIGTERM in os.read(self._signals, 4096) and not self._was_signalled:
                    self._was_signalled = True
                    self._channel.send(m.Signalled())
            if progress := self._reports.take():
                self._channel.send(m.Reported(progress))
            if event:
                self._channel.send(event)

    def _listen(self) -> None:
        connection = self._channel.connection
        try:
            while True:
                ready = wait([connection, self._signals], LIMITS.batch)
                with self._sending:
                    self._send(self._poller.news(self._waiting_with))
                if self.is_starting and time.monotonic() > self._must_start_by:
                    self._must_start_by = float("inf")
                    self._send(m.NotStarted())
                if connection in ready:
                    self._obey(self._channel.receive(m.RankOrder))
        except Closed:
            pass
        except Exception as error:
            self._send(m.Failed(of_bug(error)))
        self._has_ended = True
        self._answers.put(None)
        for replies in self._requests.copy().values():
            replies.put(None)
        self.agreements.close()

    def _obey(self, order: m.RankOrder) -> None:
        match order:
            case m.Stop():
                self._send(m.Calls(self.agreements.expect_stop()))
                self._must_start_by = time.monotonic() + LIMITS.start_after_stop
                self._signal_worker()  # Run the user's SIGTERM handler on every rank, not only the signalled one.
            case m.PassSignal(stops=True):
                # A stop signal that has no handler would kill a rank that polls should_stop() before it could save.
                # Such a rank gets SIGTERM instead, which the plugin catches.
                survives = self._asks_to_stop and not has_users_handler(order.number)
                self._signal_worker(signal.SIGTERM if survives else order.number)
            case m.PassSignal():
                # The signal would kill a rank that has no handler for it.
                if is_caught(order.number) and self._worker.ident:
                    signal.pthread_kill(self._worker.ident, order.number)
            case m.Abort():
                self._abort()
            case m.SendArrivals():
                self._send(m.Arrived(self._recorder.arrivals()))
            case m.StopAt():
                self.agreements.stop_at(order.call)
            case m.SaveDue():
                self._send(m.Calls(self.agreements.expect_save(order.turn), order.poll))
            case m.SaveAt():
                self.agreements.save_at(order.call)
            case m.Reply():
                if replies := self._requests.get(order.id):
                    replies.put(order)
            case m.PassedBarrier() if isinstance(self._waiting_with, m.Done):
                pass  # A finished rank waits for Exit, so it ignores its release from the final barrier.
            case m.SendStack():
                frames = traceback.extract_stack(sys._current_frames()[self._worker.ident or 0])
                stack = format_stack([(frame.filename, frame.lineno or 0, frame.name) for frame in frames])
                self._send(m.Stack(stack, self._exception_being_handled(), self._recorder.read()))
            case _:
                self._answers.put(order)

    def _signal_worker(self, number: int = signal.SIGTERM) -> None:
        if not self._was_signalled and self._worker is threading.main_thread() and self._worker.ident:
            self._was_signalled = True
            signal.pthread_kill(self._worker.ident, number)

    def _abort(self) -> None:
        """Ends this rank after a failure.

        As under torchrun, running user code dies at once unless it handles SIGTERM.
        """
        sent = self._waiting_with
        has_left = isinstance(sent, m.Done | m.Failed) or (isinstance(sent, m.AtBarrier) and sent.name == RETURNED)
        if not has_left and (self._was_signalled or not has_users_handler()):
            os._exit(128 + signal.SIGTERM)
        with self._sending:
            self._channel.send(m.CleaningUp())
        if not has_left:
            self.agreements.expect_stop()
            self._signal_worker()
        raise Closed("the round has failed")

    def _exception_being_handled(self) -> Fault | None:
        error: Any = sys._current_exceptions().get(self._worker.ident or 0)
        # Before Python 3.12, _current_exceptions() returns tuples.
        error = error[1] if isinstance(error, tuple) else error
        return capture(error) if isinstance(error, Exception) else None
