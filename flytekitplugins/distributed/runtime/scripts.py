"""Running an existing training script. The task process prepares its arguments, and each rank runs it."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from .. import signals
from ..context import warn
from ..frameworks.torch import noticing_late_variables
from .rank import main_module
from .rank.stdio import flush_open_files


def run_script(path: str | os.PathLike[str], /, *argv: object, **hyperparameters: object) -> None:
    """Run the Python script at ``path`` as ``__main__`` in this process, with ``argv`` and then ``--key value`` pairs.

    No shell is involved. Strings arrive as they are, paths and Flyte files as local paths, and any other value as
    JSON. The script's ``sys.exit(0)`` is a normal return; any other exit fails the rank.
    """
    script = Path(os.fspath(path)).absolute()
    if not script.exists():
        raise FileNotFoundError(
            f"There is no script at {script}. A relative path starts at the working directory, not at the task's "
            "file: use Path(__file__).with_name(...)."
        )
    before, pid = (sys.argv[:], sys.path[:]), os.getpid()
    sys.argv[:] = [str(script), *map(_argument, argv), *to_arguments(hyperparameters)]
    sys.path.insert(0, main_module.first_on_path(str(script)))
    try:
        with main_module.restoring_main(), noticing_late_variables(warn), _ending_as_a_program():
            main_module.run_file(str(script))
    finally:
        sys.argv[:], sys.path[:] = before
    if os.getpid() != pid:  # A child that the script has forked ends with the script, and has no part in the task.
        sys.exit()


def become_script(argv: Sequence[str], *, is_module: bool) -> None:
    """Makes the rest of this process's life that of ``python ARGV`` or ``python -m ARGV``."""
    sys.argv[:] = argv
    if not getattr(sys.flags, "safe_path", False):
        sys.path[:1] = [os.getcwd() if is_module else main_module.first_on_path(argv[0])]
    with _calling_excepthook(), _ending_as_a_program():
        (main_module.run_module if is_module else main_module.run_file)(argv[0])


def run_program(command: Sequence[str]) -> None:
    """Runs a program as this process's child, and passes signals to all of its processes, as torchrun does."""
    child: psutil.Popen | None = None
    early: list[int] = []

    def pass_on(number: int) -> None:
        if child is None:
            early.append(number)
            return
        with suppress(psutil.Error):
            for process in [*child.children(recursive=True), child]:
                with suppress(psutil.Error, OSError):
                    if number not in signals.USER_SIGNALS or signals.is_caught(number, process.pid):
                        process.send_signal(number)

    passed = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, *signals.USER_SIGNALS)
    with signals.listening_for(passed, pass_on):
        child = psutil.Popen(command, stdin=subprocess.DEVNULL)
        for number in early:
            pass_on(number)
        while child.poll() is None:
            with suppress(psutil.TimeoutExpired):
                child.wait(signals.WAKE_SECONDS)
    if code := int(child.returncode):
        sys.exit(code if code > 0 else 128 - code)


@contextmanager
def _ending_as_a_program() -> Iterator[None]:
    try:
        yield
    except SystemExit as exit_:
        if exit_.code not in (None, 0):
            flush_open_files()
            raise
    flush_open_files()  # A script counts on its exit for that, but its task may read the files at once.


@contextmanager
def _calling_excepthook() -> Iterator[None]:
    """Error trackers learn of a failure through the hook. Python's own would print what the job's verdict shows."""
    ending: BaseException | None = None
    default: Callable[..., object] = sys.excepthook
    sys.excepthook = lambda kind, error, trace: None if error is ending else default(kind, error, trace)
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        ending = error
        with suppress(Exception):
            sys.excepthook(type(error), error, error.__traceback__)
        raise


def to_arguments(hyperparameters: Mapping[str, object]) -> list[str]:
    arguments = []
    for name, value in hyperparameters.items():
        text = _argument(value)
        # argparse would take a separate "-1e-05" or "--x" for an option.
        arguments += [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
    return arguments


def _argument(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    try:
        return json.dumps(value, ensure_ascii=False, default=os.fspath)
    except TypeError:
        raise TypeError(
            f"run_script() takes strings, paths and what JSON can hold, got {value!r:.80}. Convert it first."
        ) from None
