"""A rank's standard output and error, which go through pipes to its host's console, and its other open files."""

import ctypes
import gc
import io
import os
import socket
import sys
from contextlib import suppress


def send_to_console(path: str, rank: int, *, is_buffered: bool) -> None:
    """Replaces the descriptors themselves, so that the output of native code and of children is labelled too."""
    pipes = [os.pipe(), os.pipe()]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as console:
        console.connect(path)
        socket.send_fds(console, [str(rank).encode()], [read for read, _ in pipes])
    for target, (read, write) in enumerate(pipes, start=1):
        os.dup2(write, target)
        os.close(read)
        os.close(write)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    # The old objects may believe that they write to a file in which they can seek.
    for target, name in enumerate(("stdout", "stderr"), start=1):
        binary = open(target, "wb", buffering=-1 if is_buffered else 0, closefd=False)  # noqa: SIM115
        text = io.TextIOWrapper(binary, "utf-8", "backslashreplace", line_buffering=True, write_through=not is_buffered)
        text.mode = "w"  # type: ignore[misc]
        setattr(sys, name, text)
        setattr(sys, f"__{name}__", text)


def flush_output() -> None:
    """Writes out what Python and the C library have buffered."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)


def flush_open_files() -> None:
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with suppress(Exception):
                each.flush()
    # As at Python's exit, a collection while the files are alive makes a later one close each wrapper before its file.
    gc.collect()
