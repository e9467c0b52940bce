"""The plugin's own messages. They go to standard error whatever the logging set-up, as the ranks' output does."""

import logging
import sys


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: notebooks and pytest replace sys.stderr.
        print(self.format(record), file=sys.stderr, flush=True)


FORMAT = logging.Formatter("[distributed] %(message)s")
default_handler = _StandardError()
default_handler.setFormatter(FORMAT)

logger = logging.getLogger("flytekitplugins.distributed")
logger.setLevel(logging.INFO)
logger.propagate = False
logger.addHandler(default_handler)
