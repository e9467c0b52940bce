import atexit
import os

if os.environ["RANK"] == "1":
    atexit.register(print, "exit handler")
    try:
        raise ValueError("the loss is not a number")
    finally:
        print("cleaned up")
