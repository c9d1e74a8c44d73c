"""Reductions over axes and over windows, and batch normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Value
from tensorkiln.hlo.general import windows
from tensorkiln.hlo.general.axes import other_axes
from tensorkiln.hlo.ir import need
from tensorkiln.hlo.primitives import Window
from tensorkiln.hlo.sizes import fixed_shape, product
from tensorkiln.stablehlo.lowering import Site
from tensorkiln.stablehlo.registry import Ints, custom_call, rule
from tensorkiln.stablehlo.rules.movement import edge_pairs


def _inputs_and_initial(operands: Sequence[Value], site: Site) -> tuple[list[Value], list[Value]]:
    """Splits the operands, and promotes them to the types that the reducer works in."""
    count = len(operands) // 2
    need(count and len(operands) == 2 * count, "it needs inputs, and an initial value for each")
    promoted = list(map(hlo.convert, operands, site.argument_dtypes(count) * 2))
    return promoted[:count], promoted[count:]


@rule("reduce")
def reduce(*operands: Value, dimensions: Ints, site: Site) -> list[Value]:
    return hlo.reduce(*_inputs_and_initial(operands, site), dimensions, site.on_scalars())


@rule("reduce_window")
def reduce_window(
    *operands: Value,
    window_dimensions: Ints,
    window_strides: Ints,
    base_dilations: Ints,
    window_dilations: Ints,
    padding: Ints,
    site: Site,
) -> list[Value]:
    window = Window(window_dimensions, window_strides, edge_pairs(padding), window_dilations)
    return windows.reduce_window(*_inputs_and_initial(operands, site), site.on_scalars(), window, base_dilations)


@custom_call("stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(*operands: Value, site: Site) -> list[Value]:
    xs, initial = _inputs_and_initial(operands[:-5], site)
    sizes, strides, spacing, dilation, padding = map(site.sizes, operands[-5:])
    window = Window(sizes, fixed_shape(strides), edge_pairs(padding), fixed_shape(dilation))
    return windows.reduce_window(xs, initial, site.on_scalars(), window, fixed_shape(spacing))


@rule("select_and_scatter")
def select_and_scatter(
    x: Value, source: Value, initial: Value, *, window_dimensions: Ints, window_strides: Ints, padding: Ints, site: Site
) -> Value:
    source, initial = map(hlo.convert, (source, initial), site.argument_dtypes(2, 1))
    geometry = window_dimensions, window_strides, edge_pairs(padding)
    return windows.select_and_scatter(x, source, initial, *geometry, site.on_scalars(0), site.on_scalars(1))


class _Features:
    """Goes between a tensor and vectors along its feature axis."""

    def __init__(self, x: Value, axis: int) -> None:
        need(x.dtype in dtypes.FLOATS, "cannot normalise {}", x.type)
        self._shape, self._axis, self._others = x.shape, axis, other_axes("feature_index", [axis], x.rank)
        self._count = product(x.shape[other] for other in self._others)

    def spread(self, vector: Value) -> Value:
        return hlo.broadcast(vector, self._shape, [self._axis])

    def total(self, x: Value) -> Value:
        return hlo.reduce_sum(hlo.broadcast_to(x, self._shape), self._others)

    def mean(self, x: Value) -> Value:
        return self.total(x) / self._count


@rule("batch_norm_inference")
def batch_norm_inference(
    x: Value, scale: Value, offset: Value, mean: Value, variance: Value, *, epsilon: float, feature_index: int
) -> Value:
    spread = _Features(x, feature_index).spread
    return (x - spread(mean)) * spread(scale * hlo.rsqrt(variance + epsilon)) + spread(offset)


@rule("batch_norm_training")
def batch_norm_training(x: Value, scale: Value, offset: Value, *, epsilon: float, feature_index: int) -> list[Value]:
    features = _Features(x, feature_index)
    mean = features.mean(x)
    centred = x - features.spread(mean)
    variance = features.mean(centred * centred)
    output = batch_norm_inference(x, scale, offset, mean, variance, epsilon=epsilon, feature_index=feature_index)
    return [output, mean, variance]


@rule("batch_norm_grad")
def batch_norm_grad(
    x: Value, scale: Value, mean: Value, variance: Value, gradient: Value, *, epsilon: float, feature_index: int
) -> list[Value]:
    features = _Features(x, feature_index)
    spread, factor = features.spread, hlo.rsqrt(variance + epsilon)
    normalised = (x - spread(mean)) * spread(factor)
    along = gradient * normalised
    rest = gradient - spread(features.mean(gradient)) - normalised * spread(features.mean(along))
    return [rest * spread(scale * factor), features.total(along), features.total(gradient)]
