"""Compares small graphs with TensorFlow: for ops that keep state, take functions or exist only in XLA."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

import tensorkiln
from support.differential import assert_same, tensorflow
from tensorkiln import errors


def scalar_function(body, *dtypes):
    tf = tensorflow()
    return tf.function(body, autograph=False).get_concrete_function(*(tf.TensorSpec([], dtype) for dtype in dtypes))


def in_xla(body):
    return tensorflow().function(body, jit_compile=True, autograph=False)


class Graph:
    """The graph that `build` makes of a placeholder for each array."""

    def __init__(self, build, *arrays):
        tf = tensorflow()
        with tf.Graph().as_default() as graph:
            inputs = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in arrays]
            self.fetches = [output.name for output in tf.nest.flatten(build(*inputs))]
            self.initializer = tf.compat.v1.global_variables_initializer().name
        self.graph, self.graph_def = graph, graph.as_graph_def()
        self.feeds = {placeholder.name: x for placeholder, x in zip(inputs, arrays)}

    def _steps(self, session, count):
        with session:
            session.run([self.initializer])
            return [np.asarray(x) for _ in range(count) for x in session.run(self.fetches, self.feeds)]

    def expected(self, steps=1):
        v1 = tensorflow().compat.v1
        config = v1.ConfigProto(intra_op_parallelism_threads=1)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        return self._steps(v1.Session(graph=self.graph, config=config), steps)

    def found(self, steps=1, engine="compiled"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "graph.pb")
            path.write_bytes(self.graph_def.SerializeToString())
            return self._steps(tensorkiln.load(path, engine=engine), steps)

    def assert_matches(self, steps=1, engine="compiled", tolerance=None):
        for port, pair in enumerate(zip(self.found(steps, engine), self.expected(steps), strict=True)):
            assert_same(*pair, tolerance, f"result {port}")

    def assert_refused(self, message, engine="compiled"):
        with pytest.raises(errors.InvalidArgumentError, match=message):
            self.found(engine=engine)
