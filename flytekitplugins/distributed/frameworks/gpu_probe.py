"""A subprocess that prints, as JSON, which GPUs a framework can use."""

import os
import sys

import msgspec

from . import FRAMEWORKS

if __name__ == "__main__":
    answer = FRAMEWORKS[sys.argv[1]].usable_gpus()
    # The framework may print to stdout too. A zero byte marks where the JSON begins, and _exit() skips the exit
    # handlers, which could print after it.
    os.write(1, b"\0" + msgspec.json.encode(answer))
    os._exit(0)
