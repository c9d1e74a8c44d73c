"""Pooling, with its gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import F32, FLOATS, I32, I64, INDICES, REALS, Array, DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Axes, Operand, Shape, Value
from tensorkiln.hlo.builder import ScalarFunction
from tensorkiln.hlo.sizes import identical
from tensorkiln.ops.attribute_kinds import Attrs
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.nn.windows import ImageLayout, Window
from tensorkiln.ops.operands import (
    add_at,
    check_indices,
    flat_positions,
    int_vector,
    keep_larger,
    lowest_finite,
    shape_from,
    size_vector,
    widen,
)
from tensorkiln.ops.preconditions import require, require_shape
from tensorkiln.ops.registry import Lowerings
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)


def _require_supported(shape: Shape, sizes: Shape, strides: Axes) -> None:
    """Checks that the window is supported. The arguments have the channels last."""
    require(
        all(size > 0 for size in sizes + strides), f"ksize {list(sizes)} and strides {list(strides)} must be positive"
    )
    if (sizes[0], strides[0]) != (1, 1):
        raise UnimplementedError("cannot pool over the batch")
    if sizes[-1] != 1 and (math.prod(sizes[:-1]) != 1 or strides[-1] != sizes[-1] or shape[-1] % sizes[-1]):
        raise UnimplementedError("can pool over channels only in windows that tile them, and not over space as well")


@dataclass(frozen=True)
class Pooling:
    """A window over every axis of a tensor, so that the data format needs no transposes."""

    window: Window

    @classmethod
    def of(cls, shape: Shape, rank: int, attrs: Attrs) -> Pooling:
        layout = ImageLayout(attrs.get("data_format", "NHWC"), rank)
        sizes, strides = tuple(attrs.get("ksize", ())), tuple(attrs.get("strides", ()))
        _require_supported(
            layout.reorder("the input's shape", shape),
            layout.reorder("ksize", sizes),
            layout.reorder("strides", strides),
        )
        padding = layout.padding(attrs.get("padding", ""), attrs.get("explicit_paddings", ()))
        if not isinstance(padding, str):
            padding.insert(0, (0, 0))
            padding.insert(layout.channel_axis, (0, 0))
            fits = all(max(amounts) < size for amounts, size in zip(padding, sizes))
            require(fits, f"the padding {padding} must be smaller than the window {list(sizes)}")
        return cls(Window.over(shape, sizes, strides, padding))

    def reduce(self, xs: Sequence[Value], identities: Sequence[Operand], reducer: ScalarFunction) -> list[Value]:
        xs = [self.window.centred(x, 0) if x.rank == 5 else x for x in xs]
        return hlo.reduce_window(xs, identities, reducer, self.window.sizes, self.window.strides, self.window.padding)

    def maximum(self, x: Value) -> Value:
        return self.reduce([x], [lowest_finite(x.dtype)], keep_larger)[0]

    def maximum_or_nan(self, x: Value) -> Value:
        """Takes maxima that propagate NaN. TensorFlow passes over NaN only in two dimensions."""
        return self.reduce([x], [dtypes.lowest(x.dtype)], hlo.maximum)[0]

    def _counts(self, dtype: DType) -> Value:
        """Counts the elements of each window that lie inside the input."""
        window = self.window
        axes = [axis for axis, amounts in enumerate(window.padding) if not identical(amounts, (0, 0))]
        shape = [window.output[axis] for axis in axes]
        counts = hlo.constant(math.prod(size for axis, size in enumerate(window.sizes) if axis not in axes), I32)
        for position, axis in enumerate(axes):
            start = hlo.iota(I32, shape, position) * window.strides[axis] - window.padding[axis][0]
            counts = counts * (hlo.minimum(start + window.sizes[axis], window.input[axis]) - hlo.maximum(start, 0))
        return hlo.broadcast(hlo.convert(counts, dtype), window.output, axes)

    def average(self, x: Value) -> Value:
        (total,) = self.reduce([widen(x)], [0], hlo.add)
        return hlo.convert(total / self._counts(total.dtype), x.dtype)

    def _sum_over_windows(
        self, share: Callable[..., Value], pixels: Sequence[Value], windows: Sequence[Value]
    ) -> Value:
        """Sums `share(*pixels, *windows)` for each element of the input, over the windows that hold it."""
        window = self.window
        pooled = [axis for axis, pair in enumerate(zip(window.sizes, window.strides)) if not identical(pair, (1, 1))]
        first, last = min(pooled, default=0), max(pooled, default=0) + 1
        numbers = window.covering(range(first, last))
        shape = (*window.input[:first], *numbers.shape, *window.input[last:])
        summed, flat = (
            range(first, last),
            (*window.output[:first], math.prod(window.output[first:last]), *window.output[last:]),
        )
        shares = share(
            *(hlo.broadcast(x, shape, [axis for axis in range(len(shape)) if axis not in summed]) for x in pixels),
            *(hlo.gather(hlo.reshape(x, flat), [numbers], first) for x in windows),
        )
        exists = hlo.broadcast(numbers, shape, range(first, first + numbers.rank)) >= 0
        return hlo.reduce_sum(hlo.select(exists, shares, 0), summed)

    def average_gradient(self, gradient: Value) -> Value:
        require_shape("grad", gradient, self.window.output)
        wide = widen(gradient)
        return hlo.convert(self._sum_over_windows(lambda x: x, [], [wide / self._counts(wide.dtype)]), gradient.dtype)

    def argmax(self, x: Value) -> list[Value]:
        """Finds the first largest element of each window, and its position in the flattened input."""

        def keep_first_largest(best: Value, best_at: Value, other: Value, other_at: Value) -> list[Value]:
            wins = (best < other) | (best_at < 0)
            return [hlo.select(wins, other, best), hlo.select(wins, other_at, best_at)]

        return self.reduce([x, flat_positions(x.shape)], [lowest_finite(x.dtype), -1], keep_first_largest)

    def maximum_gradient(self, x: Value, output: Value, gradient: Value) -> Value:
        require_shape("orig_output", output, self.window.output)
        require_shape("grad", gradient, self.window.output)
        return self._sum_over_windows(
            lambda at, best_at, passed: hlo.select(hlo.equal(at, best_at), passed, 0),
            [flat_positions(x.shape)],
            [self.argmax(x)[1], gradient],
        )

    def _positions(self) -> list[Value]:
        """Returns, for each axis, where each element [*output, *sizes] of the windows lies.

        Padding lies out of range.
        """
        return [at - before for at, (before, _) in zip(self.window.padded_positions(), self.window.padding)]

    def _over_windows(self, name: str, per_window: Value) -> Value:
        require_shape(name, per_window, self.window.output)
        return hlo.broadcast(per_window, self.window.output + self.window.sizes, range(per_window.rank))

    def shared_maximum_gradient(self, x: Value, output: Value, gradient: Value) -> Value:
        """Gives the gradient to every element that is close to the largest, as TensorFlow does in three dimensions."""
        require_shape("orig_output", output, self.window.output)
        require_shape("grad", gradient, self.window.output)
        return self._sum_over_windows(
            lambda own, largest, passed: passed * hlo.convert(abs(own - largest) < 1e-5, passed.dtype),
            [x],
            [output, gradient],
        )

    def maximum_second_gradient(self, x: Value, output: Value, gradient: Value) -> Value:
        """Computes the gradient at the first element of each window that equals its output, or 0 if none does."""
        require_shape("grad", gradient, x.shape)
        positions = self._positions()
        is_output = hlo.equal(hlo.gather(x, positions), self._over_windows("orig_output", output))
        candidates = hlo.select(is_output, hlo.gather(flat_positions(x.shape), positions), x.size)
        first = hlo.reduce_min(candidates, range(x.rank, 2 * x.rank))
        return hlo.select(first < x.size, hlo.gather(hlo.reshape(gradient, [x.size]), [first]), 0)


def _max_pool_op(name: str, method: Callable[..., Value], rank: int, inputs: list[str], attrs: Attrs) -> None:
    @op(name, inputs=inputs, outputs=["output: T"], attrs=attrs, T=REALS)
    def lower(*operands: Value, context: LoweringContext) -> Value:
        return method(Pooling.of(operands[0].shape, rank, context.node.attrs), *operands)


def _max_pool_op_v2(name: str, method: Callable[..., Value], inputs: list[str], attrs: Attrs) -> None:
    """Registers a max-pooling op whose window comes as two more inputs."""
    window = ["ksize", "strides"]

    @op(
        name,
        inputs=[*inputs, "ksize: int32", "strides: int32"],
        outputs=["output: T"],
        attrs=attrs,
        constants=window,
        sizes=["ksize"],
        T=REALS,
    )
    def lower(*operands: Any, context: LoweringContext) -> Value:
        given = {"ksize": size_vector("ksize", operands[-2]), "strides": int_vector("strides", operands[-1])}
        return method(Pooling.of(operands[0].shape, 4, {**context.node.attrs, **given}), *operands[:-2])


_2D, _3D = {"data_format": "NHWC"}, {"data_format": "NDHWC"}
_GRADIENT = ["orig_input: T", "orig_output: T", "grad: T"]
_max_pool_op("MaxPool", Pooling.maximum, 4, ["input: T"], {**_2D, "T": F32, "explicit_paddings": []})
_max_pool_op("MaxPoolGrad", Pooling.maximum_gradient, 4, _GRADIENT, {**_2D, "T": F32, "explicit_paddings": []})
_max_pool_op("MaxPoolGradGrad", Pooling.maximum_second_gradient, 4, _GRADIENT, _2D)
_max_pool_op_v2("MaxPoolV2", Pooling.maximum, ["input: T"], {**_2D, "T": F32})
_max_pool_op_v2("MaxPoolGradV2", Pooling.maximum_gradient, _GRADIENT, {**_2D, "T": F32})
_max_pool_op_v2("MaxPoolGradGradV2", Pooling.maximum_second_gradient, _GRADIENT, _2D)
_max_pool_op("MaxPool3D", Pooling.maximum_or_nan, 5, ["input: T"], _3D)
_max_pool_op(
    "MaxPool3DGrad",
    Pooling.shared_maximum_gradient,
    5,
    ["orig_input: TInput", "orig_output: TInput", "grad: T"],
    {**_3D, "T": F32, "TInput": F32},
)
_max_pool_op("MaxPool3DGradGrad", Pooling.maximum_second_gradient, 5, _GRADIENT, _3D)


def _average_pool(name: str, rank: int, source: str, attrs: Attrs) -> None:
    @op(name, inputs=[f"{source}: T"], outputs=["output: T"], attrs=attrs, T=FLOATS)
    def forward(x: Value, *, context: LoweringContext) -> Value:
        return Pooling.of(x.shape, rank, context.node.attrs).average(x)

    @op(
        f"{name}Grad",
        inputs=["orig_input_shape: int32", "grad: T"],
        outputs=["output: T"],
        attrs=attrs,
        constants=["orig_input_shape"],
        sizes=["orig_input_shape"],
        T=FLOATS,
    )
    def backward(shape: Array, gradient: Value, *, context: LoweringContext) -> Value:
        return Pooling.of(shape_from("orig_input_shape", shape), rank, context.node.attrs).average_gradient(gradient)


_average_pool("AvgPool", 4, "value", _2D)
_average_pool("AvgPool3D", 5, "input", _3D)


def _image_starts(positions: Value, image: Shape) -> Value:
    return hlo.iota(positions.dtype, positions.shape) * math.prod(image[1:])


@op(
    "MaxPoolWithArgmax",
    inputs=["input: T"],
    outputs=["output: T", "argmax: Targmax"],
    attrs={"Targmax": I64, "include_batch_in_index": False},
    T=REALS,
    Targmax=INDICES,
)
def max_pool_with_argmax(
    x: Value, *, Targmax: DType, include_batch_in_index: bool, context: LoweringContext
) -> list[Value]:
    largest, positions = Pooling.of(x.shape, 4, context.node.attrs).argmax(x)
    if not include_batch_in_index:
        positions = positions - _image_starts(positions, x.shape)
    return [largest, hlo.convert(positions, Targmax)]


@op(
    "MaxPoolGradWithArgmax",
    inputs=["input: T", "grad: T", "argmax: Targmax"],
    outputs=["output: T"],
    attrs={"include_batch_in_index": False},
    shape_only=["input"],
    T=REALS,
    Targmax=INDICES,
)
def max_pool_grad_with_argmax(
    x: Value, gradient: Value, positions: Value, *, include_batch_in_index: bool, context: LoweringContext
) -> Value:
    require_shape("grad", gradient, Pooling.of(x.shape, 4, context.node.attrs).window.output)
    require_shape("argmax", positions, gradient.shape)
    if not include_batch_in_index:
        positions = positions + _image_starts(positions, x.shape)
    check_indices(positions, x.size, "argmax")
    return add_at(positions, gradient, x.shape)
