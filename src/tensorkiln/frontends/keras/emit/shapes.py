"""Says what is known of each op's results while the graph is built: their shapes, and the values of sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Protocol, TypeAlias

from tensorkiln.errors import InvalidArgumentError
from tensorkiln.graph.nodes import AttrValue

Shape: TypeAlias = tuple[int | None, ...]  # The rank is always known.
Items: TypeAlias = tuple[int | None, ...]  # of a small integer tensor, flat
Attrs: TypeAlias = Mapping[str, AttrValue]


class Described(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def items(self) -> Items | None: ...


Inputs: TypeAlias = Sequence[Described]
Rule: TypeAlias = Callable[[Inputs, Attrs], Shape | list[Shape]]  # a list if the op may have several results

SHAPES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        SHAPES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def items_of(x: Described) -> Items:
    if x.items is not None:
        return x.items
    if (count := product(x.shape)) is None or count > 128:
        raise InvalidArgumentError("the rank of a result is not known before the model runs")
    return (None,) * count


def known(values: Iterable[int | None], what: str) -> list[int]:
    listed = list(values)
    if None in listed:
        raise InvalidArgumentError(f"{what} must be known before the model runs")
    return [x for x in listed if x is not None]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def _axes(x: Described, rank: int) -> list[int]:
    return [axis_of(axis, rank) for axis in known(items_of(x), "an axis")]


def product(sizes: Iterable[int | None]) -> int | None:
    listed = list(sizes)
    return None if None in listed else math.prod(known(listed, "a size"))


def _total(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(known(sizes, "a size"))


def _with(shape: Shape, axis: int, *sizes: int | None) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _common(shapes: Iterable[Shape]) -> Shape:
    return tuple(next((x for x in sizes if x is not None), None) for sizes in zip(*shapes, strict=True))


def _broadcast(shapes: Iterable[Shape]) -> Shape:
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(next((x for x in xs if x not in (1, None)), None if None in xs else 1) for xs in columns)[::-1]


def window_count(size: int | None, window: int, stride: int, is_same: bool) -> int | None:
    """Counts the places of a window along an axis."""
    return None if size is None else max(0, -((size if is_same else size - window + 1) // -stride))


@_rule(
    "Abs Acos Acosh AsString Asin Asinh Atan Atanh BiasAdd Bucketize Cast Ceil ComplexAbs Conj Cos Cosh Cumprod Cumsum "
    "Elu Erf Erfc Exp Expm1 Floor Identity Imag IsFinite IsInf IsNan LeakyRelu Log Log1p LogSoftmax LogicalNot Neg "
    "OnesLike Real Reciprocal Relu Relu6 ReverseV2 Roll Round Rsqrt Selu Sigmoid Sign Sin Sinh Softmax Softplus "
    "Softsign Sqrt Square StaticRegexReplace StopGradient StringLower StringToHashBucketFast StringToHashBucketStrong "
    "StringToNumber StringUpper StringStrip Tan Tanh ZerosLike"
)
def _unchanged(xs: Inputs, attrs: Attrs) -> Shape:
    return xs[0].shape


@_rule(
    "Add AddN AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div DivNoNan Equal FloorDiv FloorMod "
    "Greater GreaterEqual LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual Pow "
    "RealDiv RightShift SelectV2 SquaredDifference Sub Xlogy"
)
def _elementwise(xs: Inputs, attrs: Attrs) -> Shape:
    return _broadcast(x.shape for x in xs)


_rule("Select LookupTableFindV2")(lambda xs, attrs: xs[1].shape)
_rule("Shape")(lambda xs, attrs: (len(xs[0].shape),))
_rule("Size Rank")(lambda xs, attrs: ())
_rule("Fill RandomUniform RandomStandardNormal Conv2DBackpropInput Conv3DBackpropInputV2")(
    lambda xs, attrs: items_of(xs[0])
)
_rule("BroadcastTo")(lambda xs, attrs: items_of(xs[1]))
_rule("GatherNd")(lambda xs, attrs: (*xs[1].shape[:-1], *xs[0].shape[known(xs[1].shape[-1:], "a depth")[0] :]))
_rule("FusedBatchNormV3")(lambda xs, attrs: [xs[0].shape, *[xs[1].shape] * 5])
_rule("TopKV2")(lambda xs, attrs: [(*xs[0].shape[:-1], *items_of(xs[1]))] * 2)
_rule("Transpose")(lambda xs, attrs: tuple(xs[0].shape[axis] for axis in _axes(xs[1], len(xs[0].shape))))
_rule("Tile")(lambda xs, attrs: tuple(map(product, zip(xs[0].shape, items_of(xs[1]), strict=True))))
_rule("ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate")(
    lambda xs, attrs: (xs[0].shape[0], *items_of(xs[1]), xs[0].shape[3])
)


@_rule("All Any ArgMax ArgMin Max Mean Min Prod Sum")
def _reduce(xs: Inputs, attrs: Attrs) -> Shape:
    axes, keeps = _axes(xs[1], len(xs[0].shape)), attrs.get("keep_dims")
    return tuple(1 if axis in axes else size for axis, size in enumerate(xs[0].shape) if keeps or axis not in axes)


@_rule("Range")
def _range(xs: Inputs, attrs: Attrs) -> Shape:
    bounds = [items_of(x)[0] for x in xs]
    return (None if None in bounds else len(range(*known(bounds, "a bound"))),)


@_rule("Reshape")
def _reshape(xs: Inputs, attrs: Attrs) -> Shape:
    sizes = items_of(xs[1])
    count, rest = product(xs[0].shape), product(size for size in sizes if size != -1)
    return tuple(size if size != -1 else count // rest if count is not None and rest else None for size in sizes)


@_rule("ExpandDims")
def _expand_dims(xs: Inputs, attrs: Attrs) -> Shape:
    (axis,) = _axes(xs[1], len(xs[0].shape) + 1)
    return (*xs[0].shape[:axis], 1, *xs[0].shape[axis:])


@_rule("Squeeze")
def _squeeze(xs: Inputs, attrs: Attrs) -> Shape:
    axes = [axis_of(axis, len(xs[0].shape)) for axis in attrs["squeeze_dims"]]
    return tuple(size for axis, size in enumerate(xs[0].shape) if (axis not in axes if axes else size != 1))


@_rule("Pack")
def _pack(xs: Inputs, attrs: Attrs) -> Shape:
    shape = _common(x.shape for x in xs)
    axis = axis_of(attrs["axis"], len(shape) + 1)
    return (*shape[:axis], len(xs), *shape[axis:])


@_rule("Unpack")
def _unpack(xs: Inputs, attrs: Attrs) -> list[Shape]:
    count: int = attrs["num"]
    return [_with(xs[0].shape, axis_of(attrs["axis"], len(xs[0].shape)))] * count


@_rule("ConcatV2")
def _concat(xs: Inputs, attrs: Attrs) -> Shape:
    shape = _common(x.shape for x in xs[:-1])
    (axis,) = _axes(xs[-1], len(shape))
    return _with(shape, axis, _total([x.shape[axis] for x in xs[:-1]]))


@_rule("Split")
def _split(xs: Inputs, attrs: Attrs) -> list[Shape]:
    count: int = attrs["num_split"]
    (axis,) = _axes(xs[0], len(xs[1].shape))
    return [_with(xs[1].shape, axis, None if (size := xs[1].shape[axis]) is None else size // count)] * count


@_rule("SplitV")
def _split_unevenly(xs: Inputs, attrs: Attrs) -> list[Shape]:
    (axis,), sizes = _axes(xs[2], len(xs[0].shape)), items_of(xs[1])
    rest = _total([xs[0].shape[axis], *(size and -size for size in sizes if size != -1)])
    return [_with(xs[0].shape, axis, rest if size == -1 else size) for size in sizes]


@_rule("Pad PadV2 MirrorPad")
def _pad(xs: Inputs, attrs: Attrs) -> Shape:
    widths = items_of(xs[1])
    return tuple(map(_total, zip(xs[0].shape, widths[::2], widths[1::2], strict=True)))


@_rule("Slice")
def _slice(xs: Inputs, attrs: Attrs) -> Shape:
    axes = zip(xs[0].shape, items_of(xs[1]), items_of(xs[2]), strict=True)
    return tuple(_total([whole, start and -start]) if size == -1 else size for whole, start, size in axes)


def _bounds(xs: Inputs, attrs: Attrs, index: int) -> slice | None:
    """Returns one entry of a StridedSlice, or None if a part of it is not known."""
    begin, end, stride = (items_of(x)[index] for x in xs[1:])
    is_open = [attrs[mask] >> index & 1 for mask in ("begin_mask", "end_mask")]
    if stride is None or (begin is None and not is_open[0]) or (end is None and not is_open[1]):
        return None
    return slice(None if is_open[0] else begin, None if is_open[1] else end, stride)


@_rule("StridedSlice")
def _strided_slice(xs: Inputs, attrs: Attrs) -> Shape:
    rest, count = list(xs[0].shape), len(items_of(xs[1]))
    result: list[int | None] = []
    for index in range(count):
        if attrs["ellipsis_mask"] >> index & 1:
            later = sum(not attrs["new_axis_mask"] >> other & 1 for other in range(index + 1, count))
            result += [rest.pop(0) for _ in range(len(rest) - later)]
        elif attrs["new_axis_mask"] >> index & 1:
            result.append(1)
        else:
            size, bounds = rest.pop(0), _bounds(xs, attrs, index)
            if not attrs["shrink_axis_mask"] >> index & 1:
                result.append(None if size is None or bounds is None else len(range(size)[bounds]))
    return (*result, *rest)


@_rule("GatherV2")
def _gather(xs: Inputs, attrs: Attrs) -> Shape:
    (axis,) = _axes(xs[2], len(xs[0].shape))
    return _with(xs[0].shape, axis, *xs[1].shape[attrs["batch_dims"] :])


@_rule("OneHot")
def _one_hot(xs: Inputs, attrs: Attrs) -> Shape:
    axis = axis_of(attrs["axis"], len(xs[0].shape) + 1)
    return (*xs[0].shape[:axis], *items_of(xs[1]), *xs[0].shape[axis:])


@_rule("MatMul BatchMatMul BatchMatMulV2")
def _matmul(xs: Inputs, attrs: Attrs) -> Shape:
    left, right = (x.shape for x in xs)
    rows = left[-1 if attrs.get("transpose_a") or attrs.get("adj_x") else -2]
    columns = right[-2 if attrs.get("transpose_b") or attrs.get("adj_y") else -1]
    return (*_broadcast([left[:-2], right[:-2]]), rows, columns)


@_rule("Einsum")
def _einsum(xs: Inputs, attrs: Attrs) -> Shape:
    operands, result = attrs["equation"].split("->")
    sizes: dict[str, Shape] = {}
    for labels, x in zip(operands.replace("...", ".").split(","), xs, strict=True):
        rest = list(x.shape)
        for label in labels:
            taken = tuple(rest.pop(0) for _ in range(len(x.shape) - len(labels) + 1 if label == "." else 1))
            sizes[label] = _broadcast([sizes.get(label, ()), taken])
    return tuple(size for label in result.replace("...", ".") for size in sizes[label])


def _windowed(x: Shape, window: Sequence[int | None], attrs: Attrs, channels: int | None) -> Shape:
    first = 2 if attrs["data_format"].startswith("NC") else 1
    padding = attrs.get("explicit_paddings") or [0] * 2 * len(x)
    counts = []
    for axis, length in enumerate(known(window, "the size of a window"), first):
        reach = (length - 1) * attrs.get("dilations", [1] * len(x))[axis] + 1
        size = _total([x[axis], *padding[2 * axis : 2 * axis + 2]])
        counts.append(window_count(size, reach, attrs["strides"][axis], attrs["padding"] == "SAME"))
    return (x[0], channels, *counts) if first == 2 else (x[0], *counts, channels)


_rule("Conv2D Conv3D")(lambda xs, attrs: _windowed(xs[0].shape, xs[1].shape[:-2], attrs, xs[1].shape[-1]))
_rule("DepthwiseConv2dNative")(
    lambda xs, attrs: _windowed(xs[0].shape, xs[1].shape[:-2], attrs, product(xs[1].shape[-2:]))
)


@_rule("AvgPool AvgPool3D MaxPool MaxPool3D")
def _pool(xs: Inputs, attrs: Attrs) -> Shape:
    if attrs["data_format"].startswith("NC"):
        return _windowed(xs[0].shape, attrs["ksize"][2:], attrs, xs[0].shape[1])
    return _windowed(xs[0].shape, attrs["ksize"][1:-1], attrs, xs[0].shape[-1])


_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "FloorDiv": operator.floordiv,
    "Maximum": max,
    "Minimum": min,
    "Mul": operator.mul,
    "Sub": operator.sub,
}


def result_items(op: str, xs: Inputs, attrs: Attrs, port: int) -> Items | None:
    """Works out the values of an integer scalar or vector, as far as they follow from shapes and constants."""
    if op == "Shape":
        return xs[0].shape
    if all(x.items is None or len(x.shape) > 1 for x in xs[: 1 if op in ("StridedSlice", "Prod") else None]):
        return None
    if op in ("Identity", "Cast", "Unpack") and (values := xs[0].items) is not None:
        return values[port : port + 1] if op == "Unpack" else values
    if op in ("Pack", "ConcatV2") and all(len(x.shape) <= 1 and None not in x.shape for x in xs):
        return tuple(item for x in (xs if op == "Pack" else xs[:-1]) for item in items_of(x))
    if op == "Prod":
        return (product(items_of(xs[0])),)
    if op == "StridedSlice" and not attrs["ellipsis_mask"] | attrs["new_axis_mask"]:
        values, bounds = items_of(xs[0]), _bounds(xs, attrs, 0)
        return bounds and ((values[bounds.start],) if attrs["shrink_axis_mask"] else values[bounds])
    if op in _ARITHMETIC and (left := xs[0].items) and (right := xs[1].items):
        pairs = zip(left * (len(right) if len(left) == 1 else 1), right * (len(left) if len(right) == 1 else 1))
        return tuple(None if a is None or b is None else _ARITHMETIC[op](a, b) for a, b in pairs)
    return None
