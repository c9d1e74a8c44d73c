"""Writes small models with TensorFlow, in each of its formats."""

import numpy as np
import tensorflow as tf

tf1 = tf.compat.v1

WEIGHTS = np.arange(12, dtype=np.float32).reshape(6, 2)
X = np.array([[1, 0, 2, 0, 0, -1]], np.float32)


def write_graph(path, build):
    with tf.Graph().as_default() as graph:
        build()
    tf.io.write_graph(graph, str(path.parent), path.name, as_text=path.suffix == ".pbtxt")
    return path


def product(weights):
    return tf.matmul(tf1.placeholder(tf.float32, [None, 6], "x"), tf.convert_to_tensor(weights), name="y")


def trained_product(**options):
    """y = x @ w, and a session in which w is WEIGHTS, which the graph itself does not hold."""
    weights = tf1.get_variable("w", [6, 2], initializer=tf1.zeros_initializer(), **options)
    session = tf1.Session(config=tf1.ConfigProto(device_count={"CPU": 2}))
    parts = list(weights) if "partitioner" in options else [weights]
    for part, value in zip(parts, np.split(WEIGHTS, len(parts))):
        session.run(part.initializer, {part.initializer.inputs[1]: value})
    return session, product(weights)


def write_meta(prefix, saver_options=None, **variable_options):
    with tf.Graph().as_default():
        session, _ = trained_product(**variable_options)
        tf1.train.Saver(**saver_options or {}).save(session, str(prefix))
    return prefix.with_name(f"{prefix.name}.meta")


def write_saved_model(folder, scale=1.0):
    """A TF2 SavedModel with a variable, whose signature maps x to y = x @ WEIGHTS * scale."""
    module = tf.Module()
    module.w = tf.Variable(WEIGHTS * scale)
    serve = tf.function(lambda x: {"y": x @ module.w}, autograph=False)
    tf.saved_model.save(module, str(folder), serve.get_concrete_function(tf.TensorSpec([None, 6], name="x")))
    return folder
