"""A short-lived process, started by a task process, that prints which GPUs a framework can use."""

import os
import sys

import msgspec

from . import FRAMEWORKS

if __name__ == "__main__":
    answer = FRAMEWORKS[sys.argv[1]].usable_gpus()
    # The zero byte sets the answer apart from what the framework has printed, and nothing can follow it.
    os.write(1, b"\0" + msgspec.json.encode(answer))
    os._exit(0)
