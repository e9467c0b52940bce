import atexit
import threading

atexit.register(print, "registered first")
atexit.register(print, "registered last")
threading.Timer(0.3, print, ["thread"]).start()
print("last line")
