"""General dot products and convolutions."""

from __future__ import annotations

from tensorkiln.dtypes import INDICES, NUMBERS, Array, DType
from tensorkiln.formats import messages
from tensorkiln.hlo import Value
from tensorkiln.hlo.general.products import GeneralConvolution, dot_general
from tensorkiln.ops.math.matmul import einsum
from tensorkiln.ops.operands import int_scalar, int_vector
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.xla.dimensions import padding_pairs, read_numbers

op = Lowerings(__name__)

_ONE_TYPE = Signature(outputs=["output: T"], attrs={"precision_config": ""}, T=NUMBERS)
_THREE_TYPES = Signature(
    outputs=["output: preferred_element_type"], LhsT=NUMBERS, RhsT=NUMBERS, preferred_element_type=NUMBERS
)


@op("XlaDot", _ONE_TYPE, inputs=["lhs: T", "rhs: T"])
def dot(lhs: Value, rhs: Value, *, dimension_numbers: str) -> Value:
    return dot_v2(lhs, rhs, dimension_numbers=dimension_numbers, preferred_element_type=lhs.dtype)


@op("XlaDotV2", _THREE_TYPES, inputs=["lhs: LhsT", "rhs: RhsT"])
def dot_v2(lhs: Value, rhs: Value, *, dimension_numbers: str, preferred_element_type: DType) -> Value:
    n = read_numbers(messages.DotDimensionNumbers, dimension_numbers)
    batch = n.lhs_batch_dimensions, n.rhs_batch_dimensions
    summed = n.lhs_contracting_dimensions, n.rhs_contracting_dimensions
    return dot_general(lhs, rhs, batch, summed, preferred_element_type)


@op("XlaEinsum", inputs=["a: T", "b: T"], outputs=["product: T"], T=NUMBERS)
def xla_einsum(a: Value, b: Value, *, equation: str) -> Value:
    return einsum([a, b], equation=equation)


_GEOMETRY = ["window_strides", "padding", "lhs_dilation", "rhs_dilation", "feature_group_count"]
_GEOMETRY_INPUTS = [f"{name}: Tindices" for name in _GEOMETRY]


@op(
    "XlaConv",
    _ONE_TYPE,
    inputs=["lhs: T", "rhs: T", *_GEOMETRY_INPUTS],
    constants=_GEOMETRY,
    sizes=["padding"],
    Tindices=INDICES,
)
def conv(lhs: Value, rhs: Value, *geometry: Array, dimension_numbers: str) -> Value:
    return conv_v2(
        lhs, rhs, *geometry, dimension_numbers=dimension_numbers, batch_group_count=1, preferred_element_type=lhs.dtype
    )


@op(
    "XlaConvV2",
    _THREE_TYPES,
    inputs=["lhs: LhsT", "rhs: RhsT", *_GEOMETRY_INPUTS],
    attrs={"batch_group_count": 1},
    constants=_GEOMETRY,
    sizes=["padding"],
    Tindices=INDICES,
)
def conv_v2(
    lhs: Value,
    rhs: Value,
    *geometry: Array,
    dimension_numbers: str,
    batch_group_count: int,
    preferred_element_type: DType,
) -> Value:
    n = read_numbers(messages.ConvolutionDimensionNumbers, dimension_numbers)
    (strides, padding, input_dilation, dilation, feature_groups), count = geometry, lhs.rank - 2
    return GeneralConvolution(
        [n.input_batch_dimension, *n.input_spatial_dimensions, n.input_feature_dimension],
        [*n.kernel_spatial_dimensions, n.kernel_input_feature_dimension, n.kernel_output_feature_dimension],
        [n.output_batch_dimension, *n.output_spatial_dimensions, n.output_feature_dimension],
        int_vector("window_strides", strides, count),
        padding_pairs(padding, count),
        int_vector("lhs_dilation", input_dilation),
        int_vector("rhs_dilation", dilation),
        int_scalar("feature_group_count", feature_groups),
        batch_group_count,
    ).apply(lhs, rhs, preferred_element_type)
