"""Prints the milliseconds and the MiB that one of 8 ranks needs for its first batch: sampling.py ours|torch SIZE."""

import sys
import time
from pathlib import Path

import psutil
from torch.utils.data import BatchSampler, DistributedSampler

from flytekitplugins.distributed import DistributedTrainingContext

ctx, size = DistributedTrainingContext("a", ["a"], rank=0, world_size=8), int(sys.argv[2])
Path("/proc/self/clear_refs").write_text("5")  # This resets the kernel's high-water mark of resident memory.
before, began = psutil.Process().memory_info().rss, time.perf_counter()
if sys.argv[1] == "ours":
    batches = ctx.batch_sampler(size, 256)
    batches.start_at(10**6)
else:
    batches = BatchSampler(DistributedSampler(range(size), 8, 0), 32, drop_last=True)
assert len(next(iter(batches))) == 32
seconds = time.perf_counter() - began
peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
print(1000 * seconds, (peak - before) / 2**20)
