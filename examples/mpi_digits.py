"""Softmax regression with mpi4py on two hosts, under the real ``mpirun``.

pyflyte run examples/mpi_digits.py train
"""

import numpy as np
from flytekit import task
from sklearn.datasets import load_digits

from flytekitplugins.distributed import Distributed, get_context

TRAINING_IMAGES = 1536


@task(task_config=Distributed(nnodes=2, nproc_per_node=1, framework="mpi"))
def train(steps: int = 100) -> float:
    """Return the accuracy on images that were held out."""
    from mpi4py import MPI  # Importing it starts MPI, which only a rank should do.

    ctx = get_context()
    world = MPI.COMM_WORLD
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    mine = slice(world.rank, TRAINING_IMAGES, world.size)
    inputs, targets = images[mine], np.eye(10)[labels[mine]]

    weights = np.zeros((64, 10))
    for step in range(1, steps + 1):
        scores = np.exp(inputs @ weights)
        chances = scores / scores.sum(axis=1, keepdims=True)
        gradient = inputs.T @ (chances - targets)
        world.Allreduce(MPI.IN_PLACE, gradient)
        weights -= gradient / TRAINING_IMAGES
        ctx.report(step, loss=-np.log(chances[targets == 1]).mean())

    print(f"one of {world.size} replicas, weights {abs(weights).sum():.4f}")
    return float(((images[TRAINING_IMAGES:] @ weights).argmax(axis=1) == labels[TRAINING_IMAGES:]).mean())
