"""Prints how long ``import flytekit`` takes: import_flytekit.py with|without.

The plugin reaches that import only through its entry point, so hiding the entry point is the same as not having it.
"""

import sys
import time
from importlib import metadata

PLUGIN = "flytekitplugins.distributed"
installed = metadata.entry_points
wanted = sys.argv[1] == "with"


def visible(**selection: str) -> object:
    points = installed(**selection)
    if wanted or selection.get("group") != "flytekit.plugins":
        return points
    return [point for point in points if PLUGIN not in point.value]


metadata.entry_points = visible
began = time.perf_counter()
__import__("flytekit")
print(time.perf_counter() - began)
if (PLUGIN in sys.modules) != wanted:
    sys.exit(f"{PLUGIN} was {'not ' if wanted else ''}imported. Install the package again to refresh its entry point.")
