"""The plugin's logger. It writes to standard error whatever the logging configuration is, as the ranks do."""

import logging
import sys
from contextlib import suppress


def write(name: str, text: str) -> None:
    """Writes text to the stream ``"stdout"`` or ``"stderr"``. If the stream is closed or full, the text is dropped."""
    stream = getattr(sys, name)  # Notebooks and pytest replace the stream, so it is looked up each time.
    with suppress(OSError, ValueError, AttributeError):
        if stream is not getattr(sys, f"__{name}__"):
            stream.write(text)
            stream.flush()
            return
        # Write through a separate file object. After a failed write, text left in the stream's own buffer would fail
        # again at exit, and turn the exit code into 120.
        stream.flush()
        with open(stream.fileno(), "w", encoding=stream.encoding, errors="backslashreplace", closefd=False) as file:
            file.write(text)


class _StandardError(logging.Handler):
    """The default log handler, which writes to standard error. A job's ``Console`` replaces it while ranks run."""

    def emit(self, record: logging.LogRecord) -> None:
        write("stderr", f"{self.format(record)}\n")


FORMAT = logging.Formatter("[distributed] %(message)s")
default_handler = _StandardError()
default_handler.setFormatter(FORMAT)

logger = logging.getLogger("flytekitplugins.distributed")
logger.setLevel(logging.INFO)
logger.propagate = False
logger.addHandler(default_handler)
