"""Ops that read a shape, give a tensor another, or make a tensor from one."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import ALL, I32, I64, INDICES, PLAIN, VARIANT, Array, DType
from tensorkiln.hlo import Dim, Shape, Value
from tensorkiln.hlo.sizes import hint, identical, is_late, substituted, symbols_in
from tensorkiln.hlo.types import replaced
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.operands import (
    int_scalar,
    int_vector,
    is_zero,
    normalize_axis,
    shape_from,
    size_vector,
    valid_shape,
)
from tensorkiln.ops.preconditions import require, require_one_element, require_rank
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

_OF_SHAPE = Signature(attrs={"out_type": I32}, shape_only=["input"], host_memory=["output"], out_type=INDICES)


def _sizes(sizes: Dim | Shape, dtype: DType) -> Value:
    require((np.asarray(sizes) <= dtypes.highest(dtype)).all(), f"the size {sizes} does not fit in {dtype}")
    return hlo.constant(sizes, dtype)


@op("Shape", _OF_SHAPE, inputs=["input: T"], outputs=["output: out_type"])
def shape_of(x: Value, *, out_type: DType) -> Value:
    return _sizes(x.shape, out_type)


@op("ShapeN", _OF_SHAPE, inputs=["input: N * T"], outputs=["output: N * out_type"])
def shapes_of(xs: list[Value], *, out_type: DType) -> list[Value]:
    return [_sizes(x.shape, out_type) for x in xs]


@op("Size", _OF_SHAPE, inputs=["input: T"], outputs=["output: out_type"])
def size_of(x: Value, *, out_type: DType) -> Value:
    return _sizes(x.size, out_type)


@op("Rank", inputs=["input: T"], outputs=["output: int32"], shape_only=["input"], host_memory=["output"])
def rank_of(x: Value) -> Value:
    return hlo.constant(x.rank, I32)


@op("EnsureShape", inputs=["input: T"], outputs=["output: T"])
def ensure_shape(x: Value, *, shape: Shape | None) -> Value:
    if shape is not None:
        fits = len(shape) == x.rank and all(needed in (-1, size) for needed, size in zip(shape, x.shape))
        require(fits, f"the shape {list(x.shape)} is not compatible with the expected shape {list(shape)}")
    return x


@op(
    "Reshape",
    inputs=["tensor: T", "shape: Tshape"],
    outputs=["output: T"],
    attrs={"Tshape": I32},
    constants=["shape"],
    sizes=["shape"],
    Tshape=INDICES,
)
def reshape(x: Value, shape: Array, *, context: LoweringContext) -> Value:
    require_rank("shape", shape, 0, 1)
    sizes = size_vector("shape", shape.ravel())
    missing = [axis for axis, size in enumerate(sizes) if size == -1]
    require(len(missing) <= 1, f"only one size may be -1, but the shape is {sizes}")
    for axis in missing:
        sizes[axis] = _missing_size(x.shape, sizes, valid_shape("shape", replaced(sizes, axis)), context)
    return hlo.reshape(x, valid_shape("shape", sizes))


def _missing_size(shape: Shape, wanted: list[Dim], given: Shape, context: LoweringContext) -> Dim:
    """Finds the size that -1 stands for in `wanted`, whose other sizes are `given`."""
    # The axes that both shapes have cancel, whether they are empty or not.
    rest: list[Dim] = list(shape)
    kept: Dim = 1
    divisor: Dim = 1
    for size in given:
        if (at := next((at for at, other in enumerate(rest) if identical(size, other)), None)) is None:
            divisor *= size
        else:
            kept *= rest.pop(at)
    available = math.prod(rest)
    if _data_may_zero(divisor) or _data_may_zero(kept + available):
        return _missing_late_size(shape, given, context)
    if divisor == 0 or kept + available == 0:
        # If the other sizes already make the tensor empty, the axes that are not empty decide.
        return math.prod(size for size in shape if size) // math.prod(size for size in given if size)
    missing, left_over = divmod(available, divisor)
    require(left_over * kept == 0, f"cannot reshape {math.prod(shape)} values of shape {list(shape)} to {wanted}")
    return missing


def _data_may_zero(size: Dim) -> bool:
    """Tells whether a size is 0 once all that come from data are."""
    return is_late(size) and identical(substituted(size, {x: 0 for x in symbols_in(size) if x.is_late}), 0)


def _missing_late_size(shape: Shape, given: Shape, context: LoweringContext) -> Dim:
    """As `_missing_size`, where only the program can tell whether the other sizes make the tensor empty."""
    full, others = (hlo.reduce_product(hlo.maximum(hlo.constant(sizes, I64), 1)) for sizes in (shape, given))
    count = hlo.select(is_zero(math.prod(given)), full, hlo.constant(math.prod(shape), I64))
    return context.late_size(hlo.maximum(count / others, 0), hint(math.prod(shape)) // max(hint(math.prod(given)), 1))


@op(
    "ExpandDims",
    inputs=["input: T", "dim: Tdim"],
    outputs=["output: T"],
    attrs={"Tdim": I32},
    constants=["dim"],
    Tdim=INDICES,
)
def expand_dims(x: Value, dim: Array) -> Value:
    return hlo.expand_dims(x, normalize_axis(int_scalar("dim", dim.ravel()), x.rank + 1, "dim"))


@op("Squeeze", inputs=["input: T"], outputs=["output: T"], attrs={"squeeze_dims": []})
def squeeze(x: Value, *, squeeze_dims: list[int]) -> Value:
    axes = {normalize_axis(axis, x.rank) for axis in squeeze_dims}
    axes = axes or {axis for axis, size in enumerate(x.shape) if size == 1}
    fits = all(x.shape[axis] == 1 for axis in axes)
    require(fits, f"cannot squeeze axes {squeeze_dims} of shape {list(x.shape)}, as not all have size 1")
    return hlo.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


_TRANSPOSE = Signature(inputs=["x: T", "perm: Tperm"], outputs=["y: T"], attrs={"Tperm": I32}, constants=["perm"])


@op("Transpose", _TRANSPOSE, Tperm=INDICES)
def transpose(x: Value, perm: Array) -> Value:
    return hlo.transpose(x, [normalize_axis(axis, x.rank) for axis in int_vector("perm", perm, x.rank)])


@op("ConjugateTranspose", _TRANSPOSE, Tperm=INDICES)
def conjugate_transpose(x: Value, perm: Array) -> Value:
    return hlo.conjugate(transpose(x, perm))


@op(
    "BroadcastTo",
    inputs=["input: T", "shape: Tidx"],
    outputs=["output: T"],
    attrs={"Tidx": I32},
    constants=["shape"],
    sizes=["shape"],
    Tidx=INDICES,
)
def broadcast_to(x: Value, shape: Array) -> Value:
    return hlo.broadcast_to(x, shape_from("shape", shape))


_TWO_SHAPES = Signature(
    inputs=["s0: T", "s1: T"], attrs={"T": I32}, constants=["s0", "s1"], sizes=["s0", "s1"], T=INDICES
)


def _two_shapes(first: Array, second: Array) -> tuple[Shape, Shape]:
    return tuple(size_vector("s0", first)), tuple(size_vector("s1", second))


@op("BroadcastArgs", _TWO_SHAPES, outputs=["r0: T"], host_memory=["r0"])
def broadcast_args(first: Array, second: Array, *, T: DType) -> Value:
    return hlo.constant(hlo.broadcast_shapes(*_two_shapes(first, second)), T)


@op("BroadcastGradientArgs", _TWO_SHAPES, outputs=["r0: T", "r1: T"], host_memory=["r0", "r1"])
def broadcast_gradient_args(first: Array, second: Array, *, T: DType) -> list[Value]:
    """Returns the axes over which each operand's gradient must be summed.

    An open axis that just happens to have size 1 on both sides is left out, since a sum over it changes nothing.
    """
    shapes = _two_shapes(first, second)
    common = hlo.broadcast_shapes(*shapes)
    if identical(*shapes):
        return [hlo.constant([], T)] * 2

    def stretched(shape: Shape) -> list[int]:
        aligned = zip((1,) * (len(common) - len(shape)) + shape, common)
        return [axis for axis, (size, whole) in enumerate(aligned) if identical(size, 1) or size != whole]

    return [hlo.constant(stretched(shape), T) for shape in shapes]


@op(
    "Fill",
    inputs=["dims: index_type", "value: T"],
    outputs=["output: T"],
    attrs={"index_type": I32},
    constants=["dims"],
    sizes=["dims"],
    index_type=INDICES,
)
def fill(dims: Array, value: Value) -> Value:
    require_one_element("value", value)
    return hlo.broadcast(hlo.reshape(value, ()), shape_from("dims", np.atleast_1d(dims)), ())


@op(
    "Empty",
    inputs=["shape: int32"],
    outputs=["output: dtype"],
    attrs={"init": False},
    constants=["shape"],
    sizes=["shape"],
    stateful=True,
    dtype=ALL,
)
def empty(shape: Array, *, dtype: DType) -> Value:
    return hlo.zeros(shape_from("shape", shape), dtype)


@op("ZerosLike", inputs=["x: T"], outputs=["y: T"], shape_only=["x"], T=ALL | {VARIANT})
def zeros_like(x: Value) -> Value:
    return hlo.zeros(x.shape, x.dtype)


@op("OnesLike", inputs=["x: T"], outputs=["y: T"], shape_only=["x"], T=PLAIN)
def ones_like(x: Value) -> Value:
    return hlo.full_like(x, 1)


@op(
    "OneHot",
    inputs=["indices: TI", "depth: int32", "on_value: T", "off_value: T"],
    outputs=["output: T"],
    attrs={"axis": -1, "TI": I64},
    constants=["depth"],
    sizes=["depth"],
    TI={dtypes.U8, dtypes.I8, I32, I64},
)
def one_hot(indices: Value, depth: Array, on: Value, off: Value, *, axis: int) -> Value:
    for name, x in (("depth", depth), ("on_value", on), ("off_value", off)):
        require_rank(name, x, 0)
    require(-1 <= axis <= indices.rank, f"axis is {axis}, but must be in [-1, {indices.rank}]")
    axis %= indices.rank + 1
    shape = valid_shape("the result's shape", [*indices.shape[:axis], depth.item(), *indices.shape[axis:]])
    indices = indices if indices.dtype in INDICES else hlo.convert(indices, I32)
    wanted = hlo.broadcast(indices, shape, [other for other in range(len(shape)) if other != axis])
    return hlo.select(hlo.equal(wanted, hlo.iota(indices.dtype, shape, axis)), on, off)


_FORMATS = Signature(inputs=["x: T"], outputs=["y: T"], attrs={"T": I32, "src_format": "NHWC", "dst_format": "NCHW"})


def _require_formats(source: str, destination: str) -> None:
    valid = len(set(source)) == len(source) in (4, 5) and sorted(source) == sorted(destination)
    require(valid, f"{source!r} and {destination!r} must be orders of the same four or five letters")


@op("DataFormatDimMap", _FORMATS, T=INDICES)
def data_format_dim_map(x: Value, *, src_format: str, dst_format: str) -> Value:
    _require_formats(src_format, dst_format)
    rank = len(src_format)
    table = hlo.constant([dst_format.index(letter) for letter in src_format], x.dtype)
    return hlo.gather(table, [hlo.remainder(x + rank, rank)])


@op("DataFormatVecPermute", _FORMATS, T=INDICES)
def data_format_vec_permute(x: Value, *, src_format: str, dst_format: str) -> Value:
    _require_formats(src_format, dst_format)
    require_rank("x", x, 1, 2)
    source, destination = src_format, dst_format
    if x.shape[0] == len(source) - 2:
        source, destination = ("".join(letter for letter in text if letter in "DHW") for text in (source, destination))
    fits = x.shape in ((len(source),), (len(source), 2))
    require(fits, f"x must have one entry or pair for each letter of {source!r}, but has shape {list(x.shape)}")
    return hlo.gather(x, [hlo.constant([source.index(letter) for letter in destination], I32)])
