import os
import pickle
import threading
from pathlib import Path


def schedule(step):
    return step / 2


threading.Timer(0.3, lambda: Path(f"saved-{os.environ['RANK']}").write_bytes(pickle.dumps(schedule, 4))).start()
