import time
from concurrent.futures import ThreadPoolExecutor

ThreadPoolExecutor(1).submit(lambda: (time.sleep(0.3), print("uploaded")))
