"""What users rely on of the interpreter's exit, for ranks that skip it: with torch loaded it takes half a second."""

import atexit
import ctypes
import gc
import io
import sys
import threading
from contextlib import suppress

#: Kept from the collector, which may close a file before the buffer that wraps it has been written.
_files: list[io.IOBase] = []


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)


def flush_files() -> None:
    """Write out every file that has been left open."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    _files[:] = sorted((each for each in objects if type(each) in kinds), key=_depth)
    for file in _files:
        with suppress(Exception):
            if file.writable():
                file.flush()


def join_threads() -> None:
    threading._shutdown()  # type: ignore[attr-defined]


def shut_down() -> None:
    join_threads()
    atexit._run_exitfuncs()
    flush_files()
    for file in _files:
        with suppress(Exception):
            if _depth(file) < 2 and file.fileno() > 2:  # A compressed file ends with a trailer.
                file.close()
    gc.collect()
    flush_output()


def _depth(file: io.IOBase) -> int:
    """Wrappers come before what they wrap."""
    if isinstance(file, io.TextIOBase):
        return 0
    return 2 if isinstance(file, io.BufferedWriter | io.BufferedRandom | io.RawIOBase) else 1
