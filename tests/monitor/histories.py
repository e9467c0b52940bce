"""Histories of made-up jobs, for the shapes that are too large to launch."""

import math
import random

from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.monitor.timeline import Progress


def trained(hosts, per_host, *, slow=(), batches=40):
    """Ranks tied by a collective, ten steps a batch. Those in ``slow`` work three times as long as the others."""
    noise = random.Random(0)
    history = History()
    history.started(0, [f"worker-{host}" for host in range(hosts) for _ in range(per_host)])
    for step in range(10, batches * 10 + 1, 10):
        for rank in range(hosts * per_host):
            metrics = {
                "loss": 2.3 * math.exp(-step / 90) + noise.uniform(0.1, 0.3),
                "work_seconds": (0.12 if rank in slow else 0.04) * noise.uniform(0.95, 1.05),
            }
            history.progressed(rank, Progress(10, 1.3 if slow else 0.5, [(step, metrics)]))
            history.printed(rank, [f"rank {rank} finished step {step}"])
        if step % 100 == 0:
            history.checkpointed(step, f"s3://bucket/checkpoints/{step}")
    return history
