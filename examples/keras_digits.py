"""Keras on two hosts under MultiWorkerMirroredStrategy.

pyflyte run examples/keras_digits.py train
"""

import tensorflow as tf
from flytekit import task
from sklearn.datasets import load_digits

from flytekitplugins.distributed import Distributed, get_context

GLOBAL_BATCH = 64


@task(task_config=Distributed(nnodes=2, framework="tensorflow"))
def train(epochs: int = 10) -> float:
    """Return the accuracy on images that were held out."""
    ctx = get_context()
    strategy = tf.distribute.MultiWorkerMirroredStrategy()  # Finds its peers in TF_CONFIG, which is already set.

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    # Every worker builds the same batches, and the strategy gives each its share.
    batches = tf.data.Dataset.from_tensor_slices((images[:1536], labels[:1536])).batch(GLOBAL_BATCH)

    tf.keras.utils.set_random_seed(0)
    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.layers.Dense(64, activation="relu"), tf.keras.layers.Dense(10)])
        model.compile(tf.keras.optimizers.Adam(0.01), tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    report = tf.keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: ctx.report(epoch + 1, **logs))
    model.fit(batches, epochs=epochs, callbacks=[report], verbose=0)

    checksum = sum(abs(weights).sum() for weights in model.get_weights())
    print(f"one of {strategy.num_replicas_in_sync} replicas, weights {checksum:.4f}")
    return float((model(images[1536:]).numpy().argmax(axis=1) == labels[1536:]).mean())
