import numpy as np
import pytest
from support.differential import extremes, floats, integers, tensorflow
from support.graph_comparison import Graph, scalar_function
from support.native import native
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as xla

from tensorkiln import errors
from tensorkiln.dtypes import BF16, F16, F32, F64, I32

tf = tensorflow()


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@native("XlaSort", "XlaKeyValueSort")
def test_plain_sorts_order_floats_totally(dtype):
    keys = np.concatenate([extremes(dtype), -extremes(dtype)[:1]])
    Graph(lambda x: [xla.xla_sort(x), xla.xla_key_value_sort(x, tf.range(len(keys)))], keys).assert_matches(tolerance=0)


def sort(operands, dimension, less):
    comparator = scalar_function(less, *(x.dtype for x in operands for _ in "lr"))
    return xla.xla_variadic_sort(operands, dimension, comparator, True, name="sort")


def by_remainder(a, b, *payloads):
    return a % 3 < b % 3


OPERANDS = integers(4, 19), floats(4, 19), floats(4, 19, dtype=np.complex64)


@pytest.mark.parametrize("engine", ["compiled", "dataflow"])
def test_variadic_sort(engine):
    Graph(lambda *xs: [sort(xs, axis, by_remainder) for axis in (0, 1)], *OPERANDS).assert_matches(engine=engine)


@native("XlaVariadicSort")
def test_a_comparator_may_branch_and_check():
    def less(a, b):
        with tf.control_dependencies([tf.debugging.assert_less(a, 100)]):
            return tf.cond(tf.equal(a % 2, b % 2), lambda: a > b, lambda: a % 2 < 1)

    (result,) = Graph(lambda x: sort([x], 0, less), np.arange(6, dtype=I32)).found()
    assert result.tolist() == [4, 2, 0, 5, 3, 1]


def test_a_comparator_that_is_no_ordering_still_permutes():
    x = np.arange(1000, dtype=I32)
    (result,) = Graph(lambda x: sort([x], 0, lambda a, b: (a * 7 + b * 13) % 5 < 3), x).found()
    np.testing.assert_array_equal(np.sort(result), x)


@native("XlaVariadicSortLegacy")
def test_the_dimension_may_be_an_attribute_as_in_older_graphs():
    graph = Graph(lambda *xs: sort(xs, 1, by_remainder), *OPERANDS)
    (node,) = [node for node in graph.graph_def.node if node.name == "sort"]
    del node.input[-1]
    node.attr["dimension"].i = 1
    graph.assert_matches()


@pytest.mark.parametrize(
    ("less", "dimension", "other", "message"),
    [
        (lambda a, b, *_: tf.stack([a < b] * 2), 0, 3, r"must return \[pred\[\]\], but returns \[pred\[2\]\]"),
        (lambda a, b, *_: a - b, 0, 3, r"but returns \[s32\[\]\]"),
        (by_remainder, 1, 3, "dimension is 1"),
        (by_remainder, 0, 4, r"must have shape \[3\], but has shape \[4\]"),
    ],
)
def test_bad_sorts_name_the_node(less, dimension, other, message):
    Graph(lambda *xs: sort(xs, dimension, less), integers(3), floats(other)).assert_refused(f"'sort'.*{message}")


def test_a_fault_in_the_comparator_is_reported():
    def less(a, b):
        hidden = tf.raw_ops.PlaceholderWithDefault(input=[a, b], shape=None)
        return tf.raw_ops.NthElement(input=hidden, n=8, name="inner") < b

    Graph(lambda x: sort([x], 0, less), integers(3)).assert_refused("'inner'.*n is 8")


def test_a_dimension_that_cannot_be_known_names_its_source():
    def build(x):
        return sort([x], tf.random.uniform([], 0, 1, I32, name="dice"), by_remainder)

    with pytest.raises(errors.UnimplementedError, match=r"'sort'.*dice"):
        Graph(build, integers(3)).found()
