"""The plugin's own messages. They go to standard error whatever the logging set-up, as the ranks' output does."""

import logging
import sys
from contextlib import suppress


def write(name: str, text: str) -> None:
    """Writes to ``sys.stdout`` or ``sys.stderr``, by name. A stream that is closed or full costs only the text."""
    stream = getattr(sys, name)  # It is looked up each time, because notebooks and pytest replace it.
    with suppress(OSError, ValueError, AttributeError):
        if stream is not getattr(sys, f"__{name}__"):
            stream.write(text)
            stream.flush()
            return
        # Text that stayed in the stream's own buffer would fail again at exit, and turn the exit code into 120.
        stream.flush()
        with open(stream.fileno(), "w", encoding=stream.encoding, errors="backslashreplace", closefd=False) as file:
            file.write(text)


class _StandardError(logging.Handler):
    """The log's handler in any process, except while a console takes its place."""

    def emit(self, record: logging.LogRecord) -> None:
        write("stderr", f"{self.format(record)}\n")


FORMAT = logging.Formatter("[distributed] %(message)s")
default_handler = _StandardError()
default_handler.setFormatter(FORMAT)

logger = logging.getLogger("flytekitplugins.distributed")
logger.setLevel(logging.INFO)
logger.propagate = False
logger.addHandler(default_handler)
