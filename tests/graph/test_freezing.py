"""Graphs in which freezing has left a constant where a variable was give what the unfrozen graph does."""

import numpy as np
import pytest
import tensorflow as tf
from support.saved_files import WEIGHTS, tf1
from tensorflow.python.ops import control_flow_util

import tensorkiln


def moving_average(w, x):
    def update():
        with tf.control_dependencies([tf1.assign_sub(w, tf.ones_like(w)), tf1.assign_add(w, tf.ones_like(w))]):
            return x * 2

    return tf.cond(x > 0, update, lambda: x + tf.reduce_sum(w))


def loop(w, x):
    return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + tf.reduce_sum(w * tf.gather(w, i))), (0, x))[1]


def scatter(w, x):
    return tf.identity(tf1.scatter_add(w, [0], [[x, x]]))


@pytest.mark.parametrize(
    ("build", "is_resource", "is_functional"),
    [
        (moving_average, False, False),
        (moving_average, True, False),
        (moving_average, True, True),
        (loop, True, False),
        (loop, True, True),
        (scatter, False, False),
    ],
)
def test_a_constant_stands_for_its_variable(tmp_path, monkeypatch, build, is_resource, is_functional):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", is_functional)
    with tf.Graph().as_default() as graph, tf1.Session() as session:
        w = tf1.Variable(WEIGHTS, name="w", use_resource=is_resource)
        tf.identity(build(w, tf1.placeholder(tf.float32, [], "x")), name="y")
        frozen, expected = graph.as_graph_def(), {}
        for x in -1, 1:
            session.run(w.initializer)
            expected[x] = session.run("y:0", {"x:0": x})
    (node,) = (node for node in frozen.node if node.name == "w")
    attrs = {"dtype": {"type": tf.float32.as_datatype_enum}, "value": {"tensor": tf.make_tensor_proto(WEIGHTS)}}
    node.CopyFrom(tf1.NodeDef(name="w", op="Const", attr=attrs))
    (tmp_path / "frozen.pb").write_bytes(frozen.SerializeToString())
    for engine in "auto", "compiled", "dataflow":
        model = tensorkiln.load(tmp_path / "frozen.pb", engine=engine)
        for x in 1, -1, 1:
            np.testing.assert_array_equal(model.run("y:0", {"x": x}), expected[x])
