import gc
import os
import resource
import sys
import threading

print(os.umask(0), os.sched_getaffinity(0), resource.getrlimit(resource.RLIMIT_NOFILE), sys.executable)
print(gc.isenabled(), sys.getrecursionlimit(), threading.current_thread() is threading.main_thread())
