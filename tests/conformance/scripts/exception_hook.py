import os
import sys

sys.excepthook = lambda kind, error, trace: print("tracked", error)
if os.environ["RANK"] == "1":
    raise ValueError("the loss is not a number")
