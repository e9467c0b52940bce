import os
import signal

if os.environ["RANK"] == "1":
    print("last words", end="")
    os.kill(os.getpid(), signal.SIGKILL)
