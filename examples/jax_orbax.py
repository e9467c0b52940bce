"""JAX on two hosts, with weights that are sharded over them and saved by Orbax. It needs orbax-checkpoint.

pyflyte run examples/jax_orbax.py train

A retry goes on from the last checkpoint. The hosts need no shared disk, and each runs one rank.
"""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flytekit import task
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from flytekitplugins.distributed import Distributed, get_context


def checkpointer() -> ocp.Checkpointer:
    # By default Orbax expects a shared disk, on which one host makes the folders and merges the others' files. Here
    # each host makes its own folders, and each shard is a file, so the plugin can put the hosts' files together.
    options = ocp.options.MultiprocessingOptions(primary_host=None)
    arrays = ocp.type_handlers.ArrayHandler(primary_host=None)
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False, multiprocessing_options=options, type_handler_registry=registry
    )
    return ocp.Checkpointer(handler, multiprocessing_options=options)


@jax.jit
def descend(state, key):
    def loss_of(weights):
        inputs = jax.random.normal(key, (32, len(weights)))
        return jnp.mean((inputs @ weights - inputs.sum(axis=1)) ** 2)

    loss, gradient = jax.value_and_grad(loss_of)(state["weights"])
    velocity = 0.5 * state["velocity"] + gradient
    return {"weights": state["weights"] - 0.02 * velocity, "velocity": velocity}, loss


@task(task_config=Distributed(nnodes=2, framework="jax"), retries=3)
def train(steps: int = 30) -> float:
    """Return the weights' mean, which approaches 1."""
    ctx, orbax = get_context(), checkpointer()
    sharded = NamedSharding(Mesh(jax.devices(), "model"), PartitionSpec("model"))
    state = {name: jax.device_put(np.zeros(16, "float32"), sharded) for name in ("weights", "velocity")}

    done = 0
    if checkpoint := ctx.load_checkpoint():
        shardings = ocp.checkpoint_utils.construct_restore_args(state)
        state, done = orbax.restore(checkpoint.path / "state", state, restore_args=shardings), checkpoint.step

    for step in range(done + 1, steps + 1):
        state, loss = descend(state, jax.random.key(step))
        ctx.report(step, loss=float(loss))
        stopping = ctx.should_stop()
        if stopping or step % 10 == 0:
            with ctx.save_checkpoint(step) as folder:
                orbax.save(folder / "state", state)
                # Each host has written an index beside the arrays' folders, with its own clock in it. Rank 0's is kept.
                for file in (folder / "state").iterdir():
                    if file.is_file() and not ctx.is_main:
                        file.unlink()
        if stopping:
            break
    return float(state["weights"].mean())
