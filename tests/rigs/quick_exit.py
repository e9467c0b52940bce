"""Preloaded by a fork server, this ends each rank as soon as its exit handlers have run, with the usual exit code.

Taking torch's modules apart would cost a rank half a second, which is more than most tests' work.
"""

import atexit
import os
import sys

_status = None


def _note_and_exit(status=None):
    global _status
    _status = status
    raise SystemExit(status)


@atexit.register
def _leave():
    # Python sets last_value for an exception that nothing has caught.
    if isinstance(_status, int | None) and not hasattr(sys, "last_value"):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_status or 0)


sys.exit = _note_and_exit
