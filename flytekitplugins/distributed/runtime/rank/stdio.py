"""Redirects a rank's standard output and error to its host's console, and flushes the rank's open files."""

import ctypes
import gc
import io
import os
import socket
import sys
from contextlib import suppress


def send_to_console(path: str, rank: int, *, is_buffered: bool) -> None:
    """Redirects this rank's standard output and error through pipes to the console that listens at ``path``.

    It replaces the file descriptors, so that the output of native code and of child processes is labelled too.
    """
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
    # Make new stream objects, since the old ones may assume that they write to a seekable file.
    for target, name in enumerate(("stdout", "stderr"), start=1):
        binary = open(target, "wb", buffering=-1 if is_buffered else 0, closefd=False)  # noqa: SIM115
        text = io.TextIOWrapper(binary, "utf-8", "backslashreplace", line_buffering=True, write_through=not is_buffered)
        text.mode = "w"  # type: ignore[misc]
        setattr(sys, name, text)
        setattr(sys, f"__{name}__", text)


def flush_output() -> None:
    """Flushes the standard output and error buffers of Python and of the C library."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    ctypes.CDLL(None).fflush(None)


def flush_open_files() -> None:
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with suppress(Exception):
                each.flush()
    # Collect garbage now, while the files are still referenced, as Python does at exit. The collector then later closes
    # each wrapper, such as a text stream, before the file that it writes to.
    gc.collect()
