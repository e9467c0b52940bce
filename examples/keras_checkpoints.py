"""Keras on two hosts, with a checkpoint after each epoch.

pyflyte run examples/keras_checkpoints.py train

A retry goes on from the last epoch. Unlike with Keras's BackupAndRestore, the hosts need no shared disk.
"""

import tempfile

import numpy as np
import tensorflow as tf
from flytekit import task

from flytekitplugins.distributed import Distributed, get_context


@task(task_config=Distributed(nnodes=2, framework="tensorflow"), retries=3)
def train(epochs: int = 3) -> float:
    """Return the weights' mean, which approaches 1."""
    ctx, strategy = get_context(), tf.distribute.MultiWorkerMirroredStrategy()
    inputs = np.random.default_rng(0).normal(size=(256, 16)).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((inputs, inputs.sum(axis=1)))

    tf.keras.utils.set_random_seed(0)
    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.Input((16,)), tf.keras.layers.Dense(1)])
        model.compile(tf.keras.optimizers.Adam(0.05), "mse")
        model.optimizer.build(model.trainable_variables)
        state, done = tf.train.Checkpoint(model=model, optimizer=model.optimizer), 0
        if checkpoint := ctx.load_checkpoint():
            state.read(str(checkpoint.path / "state")).assert_consumed()
            done = checkpoint.step

    for epoch in range(done + 1, epochs + 1):
        # An epoch's order follows from its number, so a resumed run sees the same batches.
        batches = rows.shuffle(len(inputs), seed=epoch).batch(32)
        history = model.fit(batches, initial_epoch=epoch - 1, epochs=epoch, verbose=0).history
        ctx.report(epoch, loss=history["loss"][-1])
        # Saving is a collective, so every rank writes. All have the same values, and only rank 0's files are kept.
        with ctx.save_checkpoint(epoch) as folder, tempfile.TemporaryDirectory() as scratch:
            state.write(f"{folder if ctx.is_main else scratch}/state")
        if ctx.should_stop():
            break
    return float(model.get_weights()[0].mean())
