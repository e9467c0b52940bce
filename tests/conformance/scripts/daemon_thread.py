import threading
import time

threading.Thread(target=time.sleep, args=[3600], daemon=True).start()
print("not waited for")
