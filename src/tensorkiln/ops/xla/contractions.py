"""General dot products and convolutions."""

from __future__ import annotations

import itertools

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import COMPLEX, INDICES, NUMBERS, Array, DType
from tensorkiln.formats import messages
from tensorkiln.hlo import Value
from tensorkiln.ops.math.matmul import contract, einsum
from tensorkiln.ops.operands import accumulator, int_scalar, int_vector
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.xla.dimensions import other_axes, padding_pairs, read_numbers

op = Lowerings(__name__)

_ONE_TYPE = Signature(outputs=["output: T"], attrs={"precision_config": ""}, T=NUMBERS)
_THREE_TYPES = Signature(
    outputs=["output: preferred_element_type"], LhsT=NUMBERS, RhsT=NUMBERS, preferred_element_type=NUMBERS
)


def _in_result_type(lhs: Value, rhs: Value, dtype: DType) -> list[Value]:
    """Converts both sides to a type that holds them and the result."""
    types = {lhs.dtype, rhs.dtype, dtype}
    wide = dtype if len(types) == 1 else np.result_type(*map(accumulator, types))
    return [hlo.convert(x, wide) for x in (lhs, rhs)]


@op("XlaDot", _ONE_TYPE, inputs=["lhs: T", "rhs: T"])
def dot(lhs: Value, rhs: Value, *, dimension_numbers: str) -> Value:
    numbers = read_numbers(messages.DotDimensionNumbers, dimension_numbers)
    left = [*numbers.lhs_batch_dimensions, *numbers.lhs_contracting_dimensions]
    right = [*numbers.rhs_batch_dimensions, *numbers.rhs_contracting_dimensions]
    rows, columns = other_axes("lhs's dimensions", left, lhs.rank), other_axes("rhs's dimensions", right, rhs.rank)
    fits = [lhs.shape[axis] for axis in left] == [rhs.shape[axis] for axis in right]
    fits = fits and len(numbers.lhs_batch_dimensions) == len(numbers.rhs_batch_dimensions)
    require(fits, f"cannot pair axes {left} of shape {list(lhs.shape)} with axes {right} of shape {list(rhs.shape)}")
    labels = [left[right.index(axis)] if axis in right else lhs.rank + axis for axis in range(rhs.rank)]
    result = [*numbers.lhs_batch_dimensions, *rows, *(lhs.rank + axis for axis in columns)]
    return contract(lhs, range(lhs.rank), rhs, labels, result)


@op("XlaDotV2", _THREE_TYPES, inputs=["lhs: LhsT", "rhs: RhsT"])
def dot_v2(lhs: Value, rhs: Value, *, dimension_numbers: str, preferred_element_type: DType) -> Value:
    product = dot(*_in_result_type(lhs, rhs, preferred_element_type), dimension_numbers=dimension_numbers)
    return hlo.convert(product, preferred_element_type)


@op("XlaEinsum", inputs=["a: T", "b: T"], outputs=["product: T"], T=NUMBERS)
def xla_einsum(a: Value, b: Value, *, equation: str) -> Value:
    return einsum([a, b], equation=equation)


def _batch_groups_as_features(x: Value, groups: int) -> Value:
    batch, *space, features = x.shape
    require(groups > 0 and batch % groups == 0, f"cannot split a batch of {batch} into {groups} groups")
    grouped = hlo.move_axis(hlo.reshape(x, [groups, batch // groups, *space, features]), 0, x.rank - 1)
    return hlo.reshape(grouped, [batch // groups, *space, groups * features])


def _convolve(x: Value, kernel: Value, *geometry: Array, batch_groups: int) -> Value:
    """Convolves operands in the layout of `hlo.convolution`."""
    if x.dtype in COMPLEX:
        pairs = itertools.product([hlo.real(x), hlo.imag(x)], [hlo.real(kernel), hlo.imag(kernel)])
        products = (_convolve(*pair, *geometry, batch_groups=batch_groups) for pair in pairs)
        real_real, real_imag, imag_real, imag_imag = products
        return hlo.make_complex(real_real - imag_imag, real_imag + imag_real)
    strides, padding, input_dilation, dilation, feature_groups = geometry
    count, groups = x.rank - 2, int_scalar("feature_group_count", feature_groups)
    require(1 in (groups, batch_groups), "cannot have both feature groups and batch groups")
    return hlo.convolution(
        _batch_groups_as_features(x, batch_groups) if batch_groups != 1 else x,
        kernel,
        int_vector("window_strides", strides, count),
        padding_pairs(padding, count),
        int_vector("rhs_dilation", dilation) or None,
        int_vector("lhs_dilation", input_dilation) or None,
        groups * batch_groups,
    )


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
def conv(lhs: Value, rhs: Value, *geometry: Array, dimension_numbers: str, batch_group_count: int = 1) -> Value:
    n = read_numbers(messages.ConvolutionDimensionNumbers, dimension_numbers)
    x = hlo.transpose(lhs, [n.input_batch_dimension, *n.input_spatial_dimensions, n.input_feature_dimension])
    kernel_axes = [*n.kernel_spatial_dimensions, n.kernel_input_feature_dimension, n.kernel_output_feature_dimension]
    output_axes = [n.output_batch_dimension, *n.output_spatial_dimensions, n.output_feature_dimension]
    require(not other_axes("the output's dimensions", output_axes, lhs.rank), "the output lacks a dimension")
    result = _convolve(x, hlo.transpose(rhs, kernel_axes), *geometry, batch_groups=batch_group_count)
    return hlo.transpose(result, np.argsort(output_axes))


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
    lhs, rhs = _in_result_type(lhs, rhs, preferred_element_type)
    result = conv(lhs, rhs, *geometry, dimension_numbers=dimension_numbers, batch_group_count=batch_group_count)
    return hlo.convert(result, preferred_element_type)
