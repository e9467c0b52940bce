import os
import sys
import time

if "again" not in sys.argv:
    os.execv(sys.executable, [sys.executable, __file__, "again"])
time.sleep(0.3)
print("again as rank", os.environ["RANK"])
