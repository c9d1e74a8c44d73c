import numpy as np
import pytest
from support.differential import floats, tensorflow
from support.kernel_testing import guarded_backend
from support.one_program import assert_one_program
from support.open_shapes import Trace

from tensorkiln.dtypes import F32, F64, I32
from tensorkiln.graph.nodes import Node

tf = tensorflow()

DRAWS = {
    "dropout": lambda x: tf.nn.dropout(x, 0.5, seed=3),
    "stateless": lambda x: tf.random.stateless_uniform(tf.shape(x), [1, 2]),
    "integers": lambda x: tf.random.uniform(tf.shape(x), -5, 99, tf.int64, seed=3),
    "shuffle": lambda x: tf.random.shuffle(x, seed=3),
    "categorical": lambda x: tf.random.categorical(tf.pad(x, [[0, 0], [0, 1]]), tf.shape(x)[1], seed=3),
    "poisson": lambda x: tf.random.poisson(tf.shape(x), 4.0, seed=3),
}
ROUNDED = {
    "normal": lambda x: tf.random.normal(tf.shape(x), seed=3),
    "truncated normal": lambda x: tf.random.truncated_normal(tf.shape(x), seed=3),
    "gamma": lambda x: tf.random.gamma(tf.shape(x), 0.7, seed=3),
}


@pytest.mark.parametrize("name", DRAWS | ROUNDED)
def test_each_shape_moves_the_stream_on_as_in_tensorflow(name):
    inputs = [floats(*shape) for shape in [(3, 5), (1, 1), (0, 4), (9, 2), (6, 0), (1, 7), (2, 8)]]
    assert_one_program((DRAWS | ROUNDED)[name], *inputs, tolerance=0 if name in DRAWS else None)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_an_open_count_may_end_in_part_of_a_block(dtype):
    node, seed = (
        Node("draw", "StatelessRandomUniform", attrs={"dtype": dtype, "T": I32, "Tseed": I32}),
        np.int32([1, 2]),
    )
    draw = Trace(node, [np.int32([7]), seed], backend=guarded_backend())
    for count in [*range(70), 5001, 20_003]:
        (found,) = draw([np.int32([count]), seed])
        np.testing.assert_array_equal(found, tf.random.stateless_uniform([count], seed, dtype=dtype))
