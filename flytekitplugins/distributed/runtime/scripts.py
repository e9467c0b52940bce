"""Running an existing training script. The task process prepares its arguments, and each rank runs it."""

import json
import os
import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .rank.stdio import flush_open_files
from .rank.stop_signal import end_on_sigterm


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
    with _as_program([str(script), *map(_argument, argv), *to_arguments(hyperparameters)], script.resolve().parent):
        _ = runpy.run_path(str(script), run_name="__main__")  # Keeps its files alive until they are flushed.


@dataclass(frozen=True)
class ScriptWork:
    """The work of ``flyte-distributed run``. The command makes it, and each rank calls it."""

    script: str
    arguments: tuple[str, ...]
    is_module: bool

    def __call__(self, worker: object) -> None:
        end_on_sigterm()
        if self.is_module:
            with _as_program([self.script, *self.arguments], Path.cwd()):
                _ = runpy.run_module(self.script, run_name="__main__", alter_sys=True)
        else:
            run_script(self.script, *self.arguments)


@contextmanager
def _as_program(argv: list[str], folder: Path) -> Iterator[None]:
    before = sys.argv[:], sys.path[:]
    sys.argv[:] = argv
    sys.path.insert(0, str(folder))
    try:
        yield
        flush_open_files()  # A script counts on its exit for that, but its task may read the files at once.
    except SystemExit as exit_:
        flush_open_files()
        if exit_.code:
            raise
    finally:
        sys.argv[:], sys.path[:] = before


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
