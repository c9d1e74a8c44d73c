"""Writes the small models that the manual's samples use into the current folder. It needs TensorFlow.

saved_model/   a TF2 SavedModel, whose signature maps x, float32 [?, 6], to y = x @ w, float32 [?, 2]
checkpoint/    a TF1 graph with the same x and y, `labels`, `loss` and the op `train`, and its checkpoint
x.npy          two rows for x
"""

import numpy as np
import tensorflow as tf

tf1 = tf.compat.v1

WEIGHTS = np.arange(12, dtype=np.float32).reshape(6, 2)


def write_saved_model(folder: str) -> None:
    module = tf.Module()
    module.w = tf.Variable(WEIGHTS)
    serve = tf.function(lambda x: {"y": x @ module.w}, autograph=False)
    tf.saved_model.save(module, folder, serve.get_concrete_function(tf.TensorSpec([None, 6], name="x")))


def write_checkpoint(prefix: str) -> None:
    with tf.Graph().as_default(), tf1.Session() as session:
        x, labels = tf1.placeholder(tf.float32, [None, 6], "x"), tf1.placeholder(tf.float32, [None, 2], "labels")
        y = tf.matmul(x, tf1.Variable(WEIGHTS, name="w"), name="y")
        loss = tf.reduce_mean(tf.square(y - labels), name="loss")
        tf1.train.GradientDescentOptimizer(0.1).minimize(loss, name="train")
        session.run(tf1.global_variables_initializer())
        tf1.train.Saver(save_relative_paths=True).save(session, prefix)


if __name__ == "__main__":
    write_saved_model("saved_model")
    write_checkpoint("checkpoint/model")
    np.save("x.npy", np.array([[1, 0, 2, 0, 0, -1], [0, 1, 0, 0, 0, 0]], np.float32))
