"""Loops of several kinds, which run as often as the feed "n" says."""

import numpy as np

from support.saved_files import tf, tf1

LOOPS = ["light:0", "heavy:0", "nested:0", "lists:0"]
FOREVER = {"n": np.inf}


def build():
    n, counter = tf1.placeholder(tf.float64, [], "n"), tf1.get_variable("counter", [], tf.int64)

    def loop(name, step, state):
        steps = tf.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, step(x)), [tf.zeros([], tf.float64), state])
        tf.identity(steps[1], name)

    def fresh_list(x):
        items = tf.raw_ops.TensorListReserve(element_shape=[1 << 10], num_elements=x, element_dtype=tf.float32)
        items = tf.raw_ops.TensorListSetItem(input_handle=items, index=0, item=tf.ones([1 << 10]))
        return tf.raw_ops.TensorListLength(input_handle=items)

    loop("light", lambda x: x + 1, 0)
    loop("heavy", lambda x: tf.tanh(x @ x), tf.eye(256))
    loop("nested", lambda x: tf.while_loop(lambda y: y < x + 3, lambda y: y + 1, [x])[0], 0)
    loop("lists", fresh_list, 1 << 14)
    rows = tf1.placeholder(tf.float32, [None, None], "rows")
    loop("open", lambda x: tf.tanh(x + tf.reduce_mean(x, 0)), rows)
    loop("writing", lambda x: counter.assign_add(1), tf.zeros([], tf.int64))
    tf.identity(counter.assign_add(1), "write")
    tf.identity(counter + 0, "read")
