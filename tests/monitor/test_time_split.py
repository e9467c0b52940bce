"""Where the time went, with a clock that the test advances."""

from dataclasses import replace

import pytest

from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.monitor.timeline import PARTS, Progress, split_time


class Attempt:
    """A job whose steps take a second each."""

    def __init__(self, began=0, head_start=0, joining=0):
        self.now, self.step, self._began = 0, 0, began
        self.history = History(lambda: self.now, head_start=head_start)
        self.history.joining(1, 2)
        self.now += joining
        self.history.joining(2, 2)

    def start(self, after=0, loads=None, setting_up=0):
        self.now += after
        self.history.started(0, ["a", "b"])
        self.step = 0
        if loads:
            self.step, seconds = loads
            self.now += seconds
            self.history.spent("loading", seconds, self.step)
        self.now += setting_up
        return self

    def train(self, steps):
        for _ in range(steps):
            self.now, self.step = self.now + 1, self.step + 1
            self.history.progressed(0, Progress(1, 1, [(self.step, {"loss": 1 / self.step})]))
        return self

    def save(self, seconds, is_stored=True):
        self.now += seconds
        self.history.spent("saving", seconds, self.step)
        if is_stored:
            self.history.checkpointed(self.step, "uri")
        return self

    def fail(self):
        self.history.failed(0, 1, "cause")
        return self

    def end(self, succeeded):
        self.history.finished(succeeded)
        return replace(self.history.snapshot().attempts[-1], began=self._began)


def parts(*attempts):
    return [round(split_time(attempts).seconds[name], 6) for name in PARTS]


def test_three_attempts_add_up_to_their_wall_time():
    first = Attempt(0, 4, joining=10).start(2, setting_up=3).train(100).save(5).train(30).fail().end(False)
    second = Attempt(154 + 60, 4).start(2, (100, 7), 3).train(50).save(5).train(20).fail().end(False)
    third = Attempt(214 + 91 + 40, 4, joining=1).start(2, (150, 7), 3).train(50).end(True)
    assert parts(first, second, third) == [11, 27, 200, 50, 10, 14, 100]
    assert split_time([first, second, third]).total == 345 + 67


def test_a_save_that_was_never_stored_keeps_nothing():
    job = Attempt().start().train(10).save(1).train(10).save(1, is_stored=False).train(5).fail()
    assert parts(job.start(1, (10, 0)).train(20).end(True))[2:4] == [30, 15]


def test_a_round_that_fails_before_it_saves_or_even_loads_is_lost_alone():
    job = Attempt().start().train(10).save(0).fail().start(0, (10, 0)).train(7).fail().start(setting_up=3).fail()
    assert parts(job.start(0, (10, 0)).train(5).end(True))[2:4] == [15, 10]


def test_after_a_last_failure_only_what_is_stored_counts_as_kept():
    assert parts(Attempt().start().train(10).save(0).train(4).fail().end(False))[2:4] == [10, 4]
    assert parts(Attempt().start().train(4).fail().end(False))[2:4] == [0, 4]


@pytest.mark.parametrize(("goes_on_after", "redone"), [(0, 40), (30, 10), (40, 0)])
def test_without_the_plugins_checkpoints_the_steps_show_what_was_kept(goes_on_after, redone):
    job = Attempt().start().train(40).fail().start()
    job.step = goes_on_after
    assert parts(job.train(50 - goes_on_after).end(True))[2:4] == [50, redone]


def test_a_retry_that_starts_while_the_attempt_before_it_saves_counts_no_second_twice():
    first = Attempt().start().train(10).save(20).fail().end(False)
    second = Attempt(12, 4).start(1, (10, 15)).train(10).end(True)
    assert split_time([first, second]).total == 12 + 30
