"""A rank's side of the agreements on the call at which all ranks stop, or save.

The rank counts its calls of ``should_stop()`` and ``should_save()``. Once it has heard that a stop or a save is coming,
it tells the coordinator its count, and its next call waits for the agreed number. Each call is counted before it looks
for such news, and the news is noted before the count is read. So no rank has passed the call on which they agree.
"""

import math
from concurrent.futures import Future


class Agreements:
    """The user's thread asks the questions, and the rank's listener thread brings the coordinator's news."""

    def __init__(self) -> None:
        self._calls = 0
        self.is_stopping = False
        self._stop_at: Future[float] = Future()
        #: The call at which a save is due, by the turn of ``SaveTimer`` that it is for, and the newest of them.
        self._save_at: dict[int, Future[float]] = {}
        self._newest: Future[float] = Future()
        self._has_said_not_to_save = False

    def should_stop(self, *, for_a_save: bool) -> bool:
        """Returns whether the agreed stop has come. ``for_a_save`` says that the caller is ``should_save()``.

        In ``if should_save(): save()`` followed by ``if should_stop(): break``, a stop between the two calls would
        lose the save. So ``should_stop()`` is never true right after ``should_save()`` has not known of the stop.
        """
        self._calls += 1
        has_come = self.is_stopping and self._calls >= self._stop_at.result()
        is_held_back = self._has_said_not_to_save and not for_a_save
        self._has_said_not_to_save = for_a_save and not has_come
        return has_come and not is_held_back

    def is_save_due(self, turn: int) -> bool:
        self._calls += 1
        self._save_at.pop(turn - 1, None)
        return turn in self._save_at and self._calls >= self._save_at[turn].result()

    def expect_stop(self) -> int:
        """Makes the next call wait for :meth:`stop_at`, and returns the number of calls so far."""
        self.is_stopping = True
        return self._calls

    def expect_save(self, turn: int) -> int:
        """Makes the next call in that turn wait for :meth:`save_at`, and returns the number of calls so far."""
        self._newest = self._save_at[turn] = Future()
        return self._calls

    def stop_at(self, call: int) -> None:
        self._stop_at.set_result(call)

    def save_at(self, call: int | None) -> None:
        self._newest.set_result(math.inf if call is None else call)

    def close(self) -> None:
        """Releases a call that waits, because the job has ended."""
        if not self._stop_at.done():
            self.stop_at(0)
        if not self._newest.done():
            self.save_at(None)
