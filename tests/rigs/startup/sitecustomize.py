"""Python runs this file as it starts, in the processes that the tests start.

The suite starts thousands of processes that import flytekit or torch and soon exit. Each would spend up to a third of
its time searching those libraries' objects for garbage, during the imports and again as it exits.
"""

import atexit
import gc
import os
import sys

from short_exit import skip_teardown
from time_limits import ImportHook

sys.meta_path.insert(0, ImportHook())
gc.set_threshold(100_000)
atexit.register(skip_teardown)

# Ranks and scripts keep their last collection, because tests check that they exit as any Python program does.
if len(sys.orig_argv) > 1 and os.path.basename(sys.orig_argv[1]).startswith(("pyflyte", "torchrun")):
    atexit.register(gc.freeze)
