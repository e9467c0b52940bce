"""Runs torchrun for host 0 of a local elastic job, with its rendezvous store listening only on loopback."""

import sys

import torch
from torch.distributed.run import main

from ...clusters.network import bind
from ...frameworks.torch.patches import stores_on

if __name__ == "__main__":
    with bind([int(sys.argv[1])], loopback=True, purpose="torchrun") as reserved, stores_on(torch, reserved):
        main(sys.argv[2:])
