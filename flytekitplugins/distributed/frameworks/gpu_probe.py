"""A subprocess that prints, as JSON, which GPUs a framework can use."""

import os
import sys

import msgspec

from . import FRAMEWORKS

if __name__ == "__main__":
    answer = FRAMEWORKS[sys.argv[1]].usable_gpus()
    # A zero byte separates the answer from the framework's own output, and _exit() keeps any more from following.
    os.write(1, b"\0" + msgspec.json.encode(answer))
    os._exit(0)
