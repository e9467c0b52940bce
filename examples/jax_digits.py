"""Data-parallel JAX on two hosts. ``jax.distributed.initialize`` has been called before the task starts.

pyflyte run examples/jax_digits.py train
"""

import jax
import jax.numpy as jnp
import numpy as np
from flytekit import task
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits

from flytekitplugins.distributed import Distributed, get_context


def cross_entropy(weights, images, labels):
    return -jnp.mean(jnp.sum(jax.nn.log_softmax(images @ weights) * jax.nn.one_hot(labels, 10), axis=1))


@jax.jit
def descend(weights, images, labels):
    loss, gradient = jax.value_and_grad(cross_entropy)(weights, images, labels)
    return weights - gradient, loss


@task(task_config=Distributed(nnodes=2, framework="jax"))
def train(steps: int = 100) -> float:
    """Return the accuracy on images that were held out."""
    ctx = get_context()
    images, labels = load_digits(return_X_y=True)
    images = images / 16

    # Each host supplies its own rows of one global array, and JAX sums the gradients over all of them.
    rows = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    mine = slice(ctx.rank, 1536, ctx.world_size)
    batch = [jax.make_array_from_process_local_data(rows, array[mine]) for array in (images, labels)]

    weights = np.zeros((64, 10), "float32")
    for step in range(1, steps + 1):
        weights, loss = descend(weights, *batch)
        ctx.report(step, loss=float(loss))

    weights = np.asarray(weights)
    print(f"one of {jax.process_count()} replicas, weights {abs(weights).sum():.4f}")
    return float(((images[1536:] @ weights).argmax(axis=1) == labels[1536:]).mean())
