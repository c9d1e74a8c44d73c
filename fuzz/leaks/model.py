"""A small model that takes each of the ways through the runtime."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from fuzz.leaks.runs import WIDTH


def write_model(folder: Path) -> Path:
    module = tf.Module()
    module.weights = tf.Variable(np.random.default_rng(0).normal(size=(WIDTH, 20_000)).astype(np.float32))
    module.total = tf.Variable(tf.zeros(WIDTH))

    def infer(x, row):
        """Brief, so it gets a shortcut, and it fails for a row out of range."""
        return {"y": tf.nn.softmax(x @ module.weights[:, :WIDTH]) + tf.gather(module.weights[:, 0], row)}

    def train(x):
        """It has a loop and a list, and it writes."""
        steps = tf.scan(lambda state, step: tf.tanh(state + step), x)
        return {"y": module.total.assign_add(tf.reduce_mean(steps, [0, 1]))}

    x = tf.TensorSpec([None, None, WIDTH], name="x")
    inputs = {infer: [x, tf.TensorSpec([], tf.int32, "row")], train: [x]}
    signatures = {f.__name__: tf.function(f, specs, autograph=False) for f, specs in inputs.items()}
    tf.saved_model.save(module, str(folder), signatures)
    return folder
