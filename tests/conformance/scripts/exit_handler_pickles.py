import atexit
import os
import pickle
from pathlib import Path


class Settings:
    rate = 0.1


atexit.register(lambda: Path(f"saved-{os.environ['RANK']}").write_bytes(pickle.dumps(Settings(), 4)))
