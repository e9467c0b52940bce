"""Runs an existing training script in a rank, for ``run_script()`` and for ``flyte-distributed run``.

It does not use ``runpy``, which puts the earlier ``__main__`` back after the script's last line, when the script's
threads and exit handlers may still need to pickle its classes.
"""

import builtins
import json
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal

import psutil

from ... import signals
from ...checkpoints.client import CheckpointClient
from ...context import checkpoints_of, run_as, warn
from ...errors import DistributedError
from ...frameworks.torch import noticing_late_variables, serve_store
from ...storage.files import Storage
from .stdio import flush_open_files
from .stop_signal import end_on_sigterm
from .worker import Worker

#: The classes and functions of scripts that have ended, for as long as something else refers to them.
_left_behind: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, kw_only=True)
class ScriptWork:
    """The command makes it, and each rank calls it."""

    #: What to run, and then its arguments.
    argv: tuple[str, ...]
    kind: Literal["script", "module", "program"]
    #: Set after the variables that every rank gets.
    variables: Mapping[str, str]
    #: Whether rank 0 serves torch's store for the program, as torchrun does. Its own would be on every address.
    serves_store: bool = False

    def __call__(self, worker: Worker) -> None:
        os.environ.update(self.variables)
        if self.serves_store:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            _store = serve_store(worker.place) if worker.place.rank == 0 else None
        survive_sigterm, has_asked = end_on_sigterm(), threading.Event()

        def when_asked() -> None:
            # A script that has its context can hear of a stop, and so gets the time to save.
            if not has_asked.is_set() and threading.current_thread() is threading.main_thread():
                has_asked.set()
                survive_sigterm()

        run_as(context := worker.context(Storage()), when_asked)
        if worker.run.locations:
            worker.last_steps.append(partial(_await_saves, worker, checkpoints_of(context)))
        if self.kind == "program":
            run_program(self.argv)
        else:
            become_script(self.argv, is_module=self.kind == "module")


def _await_saves(worker: Worker, checkpoints: CheckpointClient) -> None:
    # After a stop signal a script's peers may be in a collective, and leave it only when this rank has gone.
    if not worker.client.was_signalled:
        checkpoints.finish()
    elif worker.place.rank == 0:
        checkpoints.await_saves()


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
    sys.path.insert(0, first_on_path(str(script)))
    try:
        with restoring_main(), noticing_late_variables(warn), _ending_as_a_program():
            run_file(str(script))
    finally:
        sys.argv[:], sys.path[:] = before
    if os.getpid() != pid:  # A child that the script has forked ends with the script, and has no part in the task.
        sys.exit()


def become_script(argv: Sequence[str], *, is_module: bool) -> None:
    """Makes the rest of this process's life that of ``python ARGV`` or ``python -m ARGV``."""
    sys.argv[:] = argv
    if not getattr(sys.flags, "safe_path", False):
        sys.path[:1] = [os.getcwd() if is_module else first_on_path(argv[0])]
    with _calling_excepthook(), _ending_as_a_program():
        (run_module if is_module else run_file)(argv[0])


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


def first_on_path(script: str) -> str:
    """The entry that Python puts first in ``sys.path`` for a file, a folder or a zip file."""
    return _absolute(script) if _holds_modules(script) else os.path.dirname(os.path.realpath(script))


def run_file(script: str) -> None:
    path = _absolute(script)
    if finder := _holds_modules(path):
        _run_spec(finder.find_spec("__main__"), f"{path} has no __main__.py to run.")
        return
    main = ModuleType("__main__")
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    # get_code() would leave a compiled copy of a source file in __pycache__.
    is_source = isinstance(loader, SourceFileLoader)
    _run(main, compile(loader.get_data(path), path, "exec") if is_source else loader.get_code("__main__"))


def run_module(name: str) -> None:
    spec: Any = find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = find_spec(name := f"{name}.__main__")
    sys.argv[0] = spec.origin if spec else name
    _run_spec(spec, f"There is no module named {name} in {os.getcwd()} or among the installed packages.")


@contextmanager
def restoring_main() -> Iterator[None]:
    """After the block the earlier ``__main__`` is back, and pickle still finds the script's classes through it."""
    before = sys.modules["__main__"]
    try:
        yield
    finally:
        names = vars(sys.modules["__main__"])
        _make_main(before)
        _left_behind.update({name: each for name, each in names.items() if isinstance(each, type | FunctionType)})
        vars(before).setdefault("__getattr__", _find_left_behind)


def _find_left_behind(name: str) -> Any:
    if getattr(found := _left_behind.get(name), "__module__", None) != "__main__":
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    return found


def _absolute(path: str) -> str:
    """As Python does, this keeps ``..``, whose meaning a symbolic link can change."""
    return os.path.join(os.getcwd(), path)


def _holds_modules(path: str) -> Any:
    return pkgutil.get_importer(_absolute(path))


def _run_spec(spec: Any, absence: str) -> None:
    if spec is None or spec.loader is None:
        raise DistributedError(absence)
    main = module_from_spec(spec)
    main.__name__ = "__main__"
    _run(main, spec.loader.get_code(spec.name))


def _run(main: ModuleType, code: CodeType | None) -> None:
    assert code
    vars(main).update(__builtins__=builtins, __annotations__={})
    _make_main(main)
    exec(code, vars(main))


def _make_main(main: ModuleType) -> None:
    # A spawned worker runs the script under the second name, and so pickles the script's classes under it.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
