"""What each kind of failure of rank 1 of 2 must be told as, wherever the job runs."""

from pathlib import Path

from tests.rigs.commands import is_alive
from tests.rigs.processes import wait_until

FAULTY = Path(__file__).with_name("tasks") / "faulty.py"
WITHOUT_TORCH = {"WITHOUT_TORCH": "1"}

#: how: (the task, what follows "rank 1 on HOST", more of the text, whether it is retryable)
RANK_FAILURES = {
    "exception": ("fails", "raised ValueError: the loss is not a number", "in misbehave", False),
    "recoverable subclass": ("fails", "raised Flaky: ", "the data is not there yet", True),
    "unpicklable": ("fails", "raised Unpicklable: cannot hold a lock", "raise Unpicklable(", False),
    "late": ("fails", "raised ValueError: the loss is not a number", "in misbehave", False),
    "sigkill": ("fails", "was killed by SIGKILL", "out of memory", False),
    "segfault": ("fails", "was killed by SIGSEGV", "in misbehave", False),
    "sys.exit": ("fails", "exited with code 0 before it had a result", "sys.exit(0)", False),
    "os._exit": ("fails", "exited with code 0 before it had a result", "return from the function", False),
    "early return": ("fails", "has returned from the function, but rank 0 waits", "not by rank 1", False),
    "hang": ("hangs", "is the odd one out", "Stack of rank 0:", True),
}


def await_ranks_gone(folder, ranks):
    """For the ranks of `faulty.take_part`, and the daemons that they started."""
    pids = [int(pid) for file in Path(folder).glob("pids-*") for pid in file.read_text().split()]
    assert len(pids) == 2 * ranks
    wait_until(lambda: not any(map(is_alive, pids)), "the ranks and their daemons to end", timeout=30)
