import numpy as np
import pytest
from support.differential import extremes, floats, integers, tensorflow
from support.graph_comparison import Graph, in_xla, scalar_function
from support.native import native, native_params
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as xla
from tensorflow.compiler.xla import xla_data_pb2 as proto

from tensorkiln.dtypes import BF16, C64, F16, F32, F64, I8, I32, I64, U32

tf = tensorflow()


def numbers(kind, **fields):
    return getattr(proto, f"{kind}DimensionNumbers")(**fields).SerializeToString()


def binary(body, dtype=F32):
    return scalar_function(lambda a, b: body(a, b), dtype, dtype)


BATCHED = numbers(
    "Dot",
    lhs_batch_dimensions=[2],
    rhs_batch_dimensions=[0],
    lhs_contracting_dimensions=[3, 0],
    rhs_contracting_dimensions=[1, 3],
)
CHANNELS_FIRST = numbers(
    "Convolution",
    input_feature_dimension=1,
    input_spatial_dimensions=[2],
    kernel_input_feature_dimension=1,
    kernel_spatial_dimensions=[2],
    output_batch_dimension=1,
    output_feature_dimension=2,
    output_spatial_dimensions=[0],
)
PATCHES = numbers("Gather", offset_dims=[0, 2], collapsed_slice_dims=[1], start_index_map=[2, 1], index_vector_dim=0)
ROWS = numbers("Gather", offset_dims=[1], collapsed_slice_dims=[0], start_index_map=[0], index_vector_dim=1)
STRIPS = numbers(
    "Scatter", update_window_dims=[0], inserted_window_dims=[0], scatter_dims_to_operand_dims=[1, 0], index_vector_dim=1
)


def convolve(x, kernel, feature_groups=1, batch_groups=1, dtype=None):
    geometry = [2], [[2, -1]], [2], [3], feature_groups
    return xla.xla_conv_v2(x, kernel, *geometry, CHANNELS_FIRST, "", dtype or x.dtype, batch_groups)


def scatter(x, indices, updates):
    return xla.xla_scatter(x, indices, updates, binary(tf.subtract), STRIPS, False)


def select_and_scatter(x, source):
    functions = binary(tf.greater_equal), binary(tf.add)
    return xla.xla_select_and_scatter(x, [2, 3], [1, 2], [[1, 0], [1, 1]], source, 0.5, *functions)


def sum_and_maximum(x, y):
    reducer = scalar_function(lambda a, b, c, d: (a + c, tf.maximum(b, d)), *[F32] * 4)
    return [
        reduce([x, y], [0.0, -np.inf], [2, 0], reducer)
        for reduce in (xla.xla_variadic_reduce, xla.xla_variadic_reduce_v2)
    ]


def reduce_precision(x):
    return [xla.xla_reduce_precision(x, *bits) for bits in ((5, 10), (8, 7), (3, 2), (1, 1), (4, 0), (99, 99))]


CASES = {
    "XlaDot": (lambda a, b: xla.xla_dot(a, b, BATCHED, ""), floats(2, 3, 4, 5), floats(4, 5, 6, 2)),
    "XlaDotV2": (
        lambda a, b: xla.xla_dot_v2(a, b, BATCHED, "", I32),
        integers(2, 3, 4, 5, dtype=I8, high=99),
        integers(4, 5, 6, 2, dtype=I8, high=99),
    ),
    "XlaEinsum": (lambda a, b: xla.xla_einsum(a, b, "ab,cb->ca"), floats(2, 3), floats(4, 3)),
    "XlaConv": (
        lambda x, k: xla.xla_conv(x, k, [1], [[0, 1]], [1], [1], 2, CHANNELS_FIRST, ""),
        floats(2, 4, 7),
        floats(6, 2, 3),
    ),
    "XlaConvV2: batch groups": (lambda x, k: convolve(x, k, batch_groups=2), floats(4, 3, 7), floats(6, 3, 2)),
    "XlaConvV2: widening": (
        lambda x, k: convolve(x, k, dtype=F32),
        floats(1, 2, 7, dtype=BF16),
        floats(3, 2, 2, dtype=BF16),
    ),
    "XlaGather": (
        lambda x, i: xla.xla_gather(x, i, [2, 1, 3], PATCHES, False),
        floats(3, 4, 6),
        integers(2, 5, 2, low=-2),
    ),
    "XlaGather: rows": (
        lambda x, i: xla.xla_gather(x, i, np.array([1, 3]), ROWS, False),
        floats(5, 3),
        integers(7, dtype=I64),
    ),
    "XlaScatter": (scatter, floats(4, 6), integers(30, 2, low=-1, high=6), floats(3, 30)),
    "XlaDynamicSlice, XlaDynamicUpdateSlice": (
        lambda x, y, i: [xla.xla_dynamic_slice(x, i, [2, 1]), xla.xla_dynamic_update_slice(x, y, i)],
        floats(3, 4),
        floats(1, 2),
        np.array([7, 1], I32),
    ),
    "XlaPad": (lambda x: xla.xla_pad(x, 9.0, [1, -1], [-2, 2], [1, 2]), floats(3, 4)),
    "XlaBroadcastHelper": (
        lambda x, y: [xla.xla_broadcast_helper(x, y, [0, 2]), xla.xla_broadcast_helper(y, y, np.zeros(0, I32))],
        floats(2, 4),
        floats(2, 3, 4),
    ),
    "XlaOptimizationBarrier": (lambda x, y: xla.xla_optimization_barrier([x, y]), floats(2), integers(3)),
    "XlaReduce": (lambda x: xla.xla_reduce(x, 1, [0], binary(tf.multiply, I32)), integers(3, 4)),
    "XlaVariadicReduce, XlaVariadicReduceV2": (sum_and_maximum, floats(2, 3, 4), floats(2, 3, 4, seed=1)),
    "XlaReduceWindow": (
        lambda x: xla.xla_reduce_window(x, 0.0, [2, 3], [1, 2], [2, 1], [1, 2], [[1, 0], [2, 1]], binary(tf.add)),
        floats(3, 7),
    ),
    "XlaSelectAndScatter": (select_and_scatter, integers(3, 6, dtype=F32, low=-4, high=0), floats(3, 3)),
    **{
        f"XlaReducePrecision: {t}": (reduce_precision, np.r_[extremes(t), floats(40, dtype=t) * 9].astype(t))
        for t in (F16, F32, F64)
    },
    "XlaDequantize": (
        lambda x: [xla.xla_dequantize(x, -1.0, 6.0, "MIN_COMBINED", flip) for flip in (False, True)],
        integers(2, 3, 2, dtype=U32, high=2**32),
    ),
}


@pytest.mark.parametrize("name", native_params(CASES))
def test_ops_follow_xla(name):
    build, *arrays = CASES[name]
    Graph(in_xla(build), *arrays).assert_matches(tolerance=0 if name.startswith("XlaReducePrecision") else None)


def test_complex_convolution():
    """XLA's own crashes on a CPU."""
    x, kernel = floats(1, 1, 7, dtype=C64), floats(1, 1, 3, dtype=C64)
    (result,) = Graph(lambda *xs: xla.xla_conv(*xs, [1], [[0, 0]], [1], [1], 1, CHANNELS_FIRST, ""), x, kernel).found()
    np.testing.assert_allclose(result.ravel(), np.correlate(x.ravel(), kernel.ravel().conj()), rtol=1e-5)


@native("XlaIf", "XlaWhile")
def test_branches_and_loops():
    """TensorFlow 2.22 cannot compile its own XlaIf."""

    def build(x):
        double, negate, is_small = (scalar_function(f, F32) for f in (lambda y: y * 2, lambda y: -y, lambda y: y < 20))
        return [xla.xla_if(p, [x], double, negate, [F32]) for p in (x > 0, x < 0)], xla.xla_while([x], is_small, double)

    assert Graph(build, np.array(1.5, F32)).found() == [3, -1.5, 24]


def unknown(x):
    """Hides a shape from TensorFlow's own checks."""
    return tf.raw_ops.PlaceholderWithDefault(input=x, shape=None)


MISFITS = {
    "cannot read dimension_numbers": lambda x: xla.xla_dot(x, x, b"\xff", ""),
    "must be distinct and in": lambda x: xla.xla_dot(x, x, BATCHED, ""),
    "does not permute": lambda x: xla.xla_conv(x[None], x, [1], [[0, 0]], [1], [1], 1, CHANNELS_FIRST, ""),
    "do not suit shape": lambda x: xla.xla_gather(x, [0], [1, 9], ROWS, False),
    "must have 2 components": lambda x: scatter(x, [[0]], [[1.0]]),
    "the windows of updates": lambda x: scatter(x, [[0, 0]], x),
    r"start_indices must have shape \[2\]": lambda x: xla.xla_dynamic_slice(x, unknown([0]), unknown([1, 1])),
    "source must have shape": lambda x: select_and_scatter(x, x),
    "below the rank 2": lambda x: xla.xla_reduce(x, 0.0, [2], binary(tf.add)),
    "the reducer must return": lambda x: xla.xla_reduce(x, 0.0, [0], binary(tf.less)),
}


@pytest.mark.parametrize("message", MISFITS)
def test_misfits_are_refused(message):
    Graph(lambda x: MISFITS[message](unknown(x)), floats(2, 3)).assert_refused(message)
