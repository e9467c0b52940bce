import gc
import os
import resource
import sys
import threading

files = resource.getrlimit(resource.RLIMIT_NOFILE)
state = os.umask(0), os.sched_getaffinity(0), files, os.path.dirname(sys.executable)
print(repr(state).replace(os.environ["CALLERS_STATE"], "the caller's"))
print(gc.isenabled(), sys.getrecursionlimit(), threading.current_thread() is threading.main_thread())
