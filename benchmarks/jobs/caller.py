"""Calls the task once per folder in one process, and notes how each call went: caller.py NAME SIZE FOLDER..."""

import json
import os
import sys
import time
import traceback
from pathlib import Path

if __name__ == "__main__":
    from tasks import work

    os.environ["BENCHMARK_CALLER"] = str(os.getpid())
    workload, size, *folders = sys.argv[1:]
    for folder in folders:
        began, failure = time.time(), None
        try:
            work(workload=workload, folder=folder, size=int(size))
        except Exception as error:
            failure = error
        ended = time.time()
        told = "".join(traceback.format_exception(failure)) if failure else None
        Path(folder, "call.json").write_text(json.dumps({"began": began, "ended": ended, "error": told}))
