"""Ends a process without taking its libraries apart, which costs one that has loaded torch about a second."""

import gc
import os
import sys

VARIABLE = "TEST_SHORT_EXIT"


def skip_teardown():
    """Runs as the last exit handler. The process keeps its exit code, and its output is flushed."""
    if VARIABLE not in os.environ or sys.platform != "linux":
        return
    import ctypes

    gc.freeze()
    # Python empties only the modules that it finds in sys.modules.
    kept = {*sys.stdlib_module_names, "__main__"}
    libraries = [sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] not in kept]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(libraries))
    libc = ctypes.CDLL(None)
    libc.fflush(None)
    libc.on_exit(libc._exit, None)  # It runs before the destructors of native libraries, and is given the code.
