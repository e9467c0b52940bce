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

#: The classes and functions of finished scripts, held weakly so that pickle can still find them in ``__main__``.
_left_behind: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def run_script(path: str | os.PathLike[str], /, *argv: object, **hyperparameters: object) -> None:
    """Runs an existing Python training script as ``__main__`` in this rank's process.

    Call it in a ``Distributed`` task to run a script that was written for torchrun. No shell is involved. Strings reach
    the script as they are, paths and Flyte files as local paths, and any other value as JSON, so ``resume=True``
    becomes ``--resume true``. The call returns when the script ends or calls ``sys.exit(0)``.

    Args:
        path: The script. A relative path starts at the working directory, not at the task's file.
        *argv: The script's first arguments. Pass flags that take no value here.
        **hyperparameters: Further arguments, each passed as ``--key value``, or as ``--key=value`` if the value starts
            with ``-``.

    Raises:
        FileNotFoundError: There is no script at ``path``.
        TypeError: An argument is not a string, a path or JSON data.
        SystemExit: The script has exited with an error. This fails the rank, as does any exception from the script.

    Example::

        @task(task_config=Distributed(nproc_per_node=2))
        def train(rate: float) -> None:
            run_script(Path(__file__).with_name("train.py"), "data.csv", "--amp", rate=rate)
    """
    script = Path(os.fspath(path)).absolute()
    if not script.exists():
        raise FileNotFoundError(
            f"There is no script at {script}. A relative path starts at the working directory, not at the task's "
            "file: use Path(__file__).with_name(...)."
        )
    before, pid = (sys.argv[:], sys.path[:]), os.getpid()
    sys.argv[:] = [str(script), *map(_argument, argv), *to_arguments(hyperparameters)]
    sys.path.insert(0, _first_on_path(str(script)))
    try:
        with _restoring_main(), noticing_late_variables(warn), _ending_as_a_program():
            _run_file(str(script))
    finally:
        sys.argv[:], sys.path[:] = before
    if os.getpid() != pid:  # A child process that the script has forked must exit here, and not continue the task.
        sys.exit()


@dataclass(frozen=True, kw_only=True)
class ScriptWork:
    """The work that ``flyte-distributed run`` gives each rank: a script, a module or a program to run."""

    #: The script, module or program, followed by its arguments.
    argv: tuple[str, ...]
    kind: Literal["script", "module", "program"]
    #: Extra environment variables, which override those that every rank gets.
    variables: Mapping[str, str]
    #: Whether rank 0 serves torch's TCP store for the program, as torchrun does. A store that the program started
    #: itself would listen on every address.
    serves_store: bool = False

    def __call__(self, worker: Worker) -> None:
        os.environ.update(self.variables)
        if self.serves_store:
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            # Keep a reference to the TCP store, since its server stops when the object is freed.
            _store = serve_store(worker.place) if worker.place.rank == 0 else None
        survive_sigterm, has_asked = end_on_sigterm(), threading.Event()
        worker.client.is_starting = False

        def when_asked() -> None:
            # A script that has called get_context() can poll should_stop(), so SIGTERM leaves it time to save.
            if not has_asked.is_set() and threading.current_thread() is threading.main_thread():
                has_asked.set()
                survive_sigterm()

        run_as(context := worker.context(Storage()), when_asked)
        if worker.run.locations:
            worker.last_steps.append(partial(_await_saves, worker, checkpoints_of(context)))
        if self.kind == "program":
            run_program(self.argv)
        else:
            _become_script(self.argv, is_module=self.kind == "module")


def _await_saves(worker: Worker, checkpoints: CheckpointClient) -> None:
    # After a stop signal, skip the barrier: the peers may be blocked in a collective until this rank has exited.
    if not worker.client.was_signalled:
        checkpoints.finish()
    elif worker.place.rank == 0:
        checkpoints.await_saves()


def _become_script(argv: Sequence[str], *, is_module: bool) -> None:
    """Runs a script or module as ``python ARGV`` or ``python -m ARGV`` would, and does not restore ``__main__``."""
    sys.argv[:] = argv
    if not getattr(sys.flags, "safe_path", False):
        sys.path[:1] = [os.getcwd() if is_module else _first_on_path(argv[0])]
    with _calling_excepthook(), _ending_as_a_program():
        (run_module if is_module else _run_file)(argv[0])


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
    # A script may leave files unflushed until its process exits, but the task can read them before that.
    flush_open_files()


@contextmanager
def _calling_excepthook() -> Iterator[None]:
    """Calls ``sys.excepthook`` for an exception in the block, so that error trackers see it.

    The earlier hook is skipped for that exception, since the job's error already shows the traceback.
    """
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


def _first_on_path(script: str) -> str:
    """Returns the entry that Python puts first in ``sys.path`` when it runs this file, folder or zip file."""
    return _absolute(script) if _holds_modules(script) else os.path.dirname(os.path.realpath(script))


def _run_file(script: str) -> None:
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
def _restoring_main() -> Iterator[None]:
    """Restores the earlier ``__main__`` after the block, and lets pickle still find the script's classes through it."""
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
    """Makes a path absolute. As Python does for a script, it keeps ``..``, whose meaning a symbolic link can change."""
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
    # multiprocessing's spawned workers run the script as __mp_main__, and pickle its classes under that name.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
