"""Graphs of one hard computation in float32, beside the same in float64 and the magnitude of its terms."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fuzz.graphs.builder import RandomGraph, raw, tf, tf1
from fuzz.rounding import numbers
from fuzz.rounding.numbers import Draw, near, normal

_EPSILON = 2**-10  # of batch norms


class Problem(NamedTuple):
    function: Callable
    operands: Sequence[tf.Tensor]
    exact: Callable | None = None  # if `function` does not take float64
    terms: Callable | None = None  # if they are not what the operands' magnitudes give


PROBLEMS: list[Callable[["RoundingGraph"], Problem]] = []


def problem(build):
    PROBLEMS.append(build)
    return build


class RoundingGraph(RandomGraph):
    """The seeds take the problems in turn. Each has enough outputs to show the size of TensorFlow's error."""

    def _build(self) -> None:
        build = PROBLEMS[self.recipe.seed % len(PROBLEMS)]
        self.symbols, self.state, self.names = [], [], [build.__name__]
        function, operands, exact, terms = build(self)
        wide, exact = [tf.cast(x, tf.float64) for x in operands], exact or function
        self.fetches = [function(*operands).name]
        self.references = [exact(*wide).name, (terms(*wide) if terms else exact(*map(abs, wide))).name]

    def length(self, least: int, most: int) -> int:
        """As likely to lie in one decade as in another."""
        return self.limited(round(least * (max(most, least) / least) ** self.random.random()))

    def data(self, shape: Sequence[int], draw: Draw | None = None) -> tf.Tensor:
        return self.fresh(shape, tf.float32, "input", draw or numbers.data(self))

    def parameter(self, shape: Sequence[int], draw: Draw | None = None) -> tf.Tensor:
        kind = self.choice(["constant", "constant", "variable", "variable", "input"])
        return self.fresh(shape, tf.float32, kind, draw or numbers.factors(self))


def _convolve(x, kernel, stride=1, padding="SAME"):
    return tf.nn.convolution(x, kernel, stride, padding)


def _depthwise(x, kernel, stride=1, padding="SAME"):
    return tf1.nn.depthwise_conv2d_native(x, kernel, [1, stride, stride, 1], padding)


@problem
def deep_matmul(g):
    rows, columns = g.choice([(4, 4), (1, 16), (16, 1), (1, 100), (7, 33), (40, 5), (30, 70)])
    depth, flips = g.length(2000, 4_000_000 // (rows + columns)), (g.chance(0.5), g.chance(0.3))
    left, right = (
        g.data([rows, depth][:: -1 if flips[0] else 1]),
        g.parameter([depth, columns][:: -1 if flips[1] else 1]),
    )
    return Problem(lambda a, b: tf.matmul(a, b, *flips), [left, right])


@problem
def deep_convolution(g):
    rank, outputs, stride = g.choice([1, 2, 2, 3]), g.choice([2, 8, 24, 40]), g.choice([1, 1, 2])
    taps = g.choice([[5, 101], [1, 3, 3, 7], [2, 3]][rank - 1])
    channels = g.length(30, 20_000 // taps**rank)
    x = g.data([1, *[taps + g.int(2, 5 if rank > 1 else 30)] * rank, channels])
    kernel, padding = (
        g.parameter([*[taps] * rank, channels, outputs]),
        "SAME" if rank < 3 and g.chance(0.5) else "VALID",
    )
    return Problem(lambda a, b: _convolve(a, b, stride if rank < 3 else 1, padding), [x, kernel])


@problem
def three_by_three(g):
    """Of the sizes that Winograd's algorithm serves."""
    side, channels, outputs = g.length(12, 40), g.choice([24, 32, 64]), g.choice([24, 32, 64])
    mark = numbers.marked(normal(), g.choice([-9999, 1e6, 1e20]))
    x = g.data([1, side, side + g.int(0, 3), channels], mark if g.chance(0.4) else None)
    return Problem(_convolve, [x, g.parameter([3, 3, channels, outputs])])


@problem
def long_line(g):
    """Of the sizes that Winograd's algorithm serves."""
    taps, stride = g.choice([(3, 1), (4, 1), (5, 1), (5, 2), (7, 1), (7, 3), (11, 2)])
    channels, outputs, padding = g.choice([48, 67]), g.choice([96, 131]), g.choice(["SAME", "VALID"])
    mark = numbers.marked(normal(), g.choice([-9999, 1e6, 1e20]))
    x = g.data([2, taps + g.length(100, 400), channels], mark if g.chance(0.4) else None)
    return Problem(lambda a, b: _convolve(a, b, stride, padding), [x, g.parameter([taps, channels, outputs])])


@problem
def filter_gradient(g):
    is_depthwise, taps, stride = g.chance(0.4), g.choice([2, 3]), g.choice([1, 1, 2])
    batch, channels, outputs = g.choice([1, 4, 64]), g.choice([4, 9]), g.choice([1, 2] if is_depthwise else [1, 4, 17])
    side = math.isqrt(g.length(10_000, 150_000) // batch) + taps
    x = g.data([batch, side, side, channels])
    dy = g.data([batch, *[-(-side // stride)] * 2, outputs * (channels if is_depthwise else 1)], numbers.factors(g))
    op = raw.DepthwiseConv2dNativeBackpropFilter if is_depthwise else raw.Conv2DBackpropFilter
    options = {"filter_sizes": [taps, taps, channels, outputs], "strides": [1, stride, stride, 1], "padding": "SAME"}
    return Problem(lambda a, b: op(input=a, out_backprop=b, **options), [x, dy])


@problem
def input_gradient(g):
    side, channels, outputs = g.int(4, 9), g.choice([1, 3, 24]), g.length(100, 3000)
    options = {"input_sizes": [1, side, side, channels], "strides": [1] * 4, "padding": "SAME"}
    operands = [g.data([1, side, side, outputs]), g.parameter([3, 3, channels, outputs])]
    return Problem(lambda dy, kernel: raw.Conv2DBackpropInput(filter=kernel, out_backprop=dy, **options), operands)


@problem
def depthwise(g):
    taps, channels, padding = g.length(3, 65), g.choice([3, 16, 21]), g.choice(["SAME", "VALID"])
    x, kernel = g.data([1, taps + 4, taps + 5, channels]), g.parameter([taps, taps, channels, g.choice([1, 1, 2])])
    return Problem(lambda a, b: _depthwise(a, b, 1, "VALID" if taps > 31 else padding), [x, kernel])


@problem
def reduction(g):
    kept = g.choice([16, 17, 64, 300])
    count = g.length(1000, 4_000_000 // kept)
    side = math.isqrt(count) + 1
    shape, axes = g.choice(
        [
            ([kept, count], [1]),
            ([count, kept], [0]),
            ([side, kept, side], [0, 2]),
            ([count // 3 + 1, kept, 3], [0, 2]),
            ([kept // 2, count, 2], [1]),
        ]
    )
    reduce = g.choice([tf.reduce_sum, tf.reduce_mean])
    return Problem(lambda x: reduce(x, axes), [g.data(shape)])


@problem
def variance(g):
    shape, axis = g.choice([([16, g.length(100, 200_000)], 1), ([g.length(100, 200_000), 16], 0)])
    x = g.data(shape, normal(g.choice([0, 100, 1e4])))

    def spread(x):
        return tf.nn.moments(x, [axis])[1]

    return Problem(spread, [x], terms=spread)


@problem
def softmax(g):
    x = g.data([16, g.length(1000, 200_000)], g.choice([normal(), normal(1e4), numbers.marked(numbers.equal(0), 2)]))
    return Problem(tf.nn.softmax, [x], terms=tf.nn.softmax)


@problem
def running_sum(g):
    count, width = g.length(1000, 100_000), g.choice([4, 17])
    if g.chance(0.5):
        axis, reverse = g.int(0, 1), g.chance(0.5)
        return Problem(lambda x: tf.cumsum(x, axis, reverse=reverse), [g.data([count, width][:: -1 if axis else 1])])
    segments = g.indices([count], 5)
    return Problem(lambda x: tf.math.unsorted_segment_sum(x, segments, 5), [g.data([count, width])])


@problem
def average_pool(g):
    rank, channels = g.choice([2, 2, 3]), g.choice([4, 16])
    taps = g.length(3, 150 if rank == 2 else 20)
    side = taps + g.choice([1, 2] if channels < 16 else [0, 0, 2])
    # In three dimensions TensorFlow passes over some NaNs, and has no float64.
    x = g.data([1, *[side] * rank, channels], None if rank == 2 else numbers.factors(g))

    def exact(x):
        apart = tf.transpose(x, [rank + 1, *range(1, rank + 1), 0])
        sums = _convolve(apart, tf.ones([*[taps] * rank, 1, 1], tf.float64), 1, "VALID")
        return tf.transpose(sums, [rank + 1, *range(1, rank + 1), 0]) / taps**rank

    return Problem(lambda x: tf.nn.avg_pool(x, taps, 1, "VALID"), [x], exact)


class _Magnitudes(NamedTuple):
    x: Draw
    weight: float
    mean: Draw
    scale: Draw


def _magnitudes(g) -> _Magnitudes:
    """Ones at which folding a scale or a shift into the weights would cancel, overflow or underflow."""
    offset = g.choice([100, 1e4, 1e6])
    return g.choice(
        [
            _Magnitudes(normal(), 1, normal(), near(1)),
            *[_Magnitudes(normal(offset), 1, normal(offset), near(30))] * 3,
            _Magnitudes(near(1e-30), 1e25, near(1e-6), near(1e20)),
            _Magnitudes(near(1e30), 1e-25, near(1e4), near(1e-20)),
            _Magnitudes(near(1e-5), 1, near(1e-7), near(1e38)),
            _Magnitudes(normal(), 1, normal(), numbers.marked(near(1), g.choice([np.inf, -np.inf, 0]))),
        ]
    )


def _layer(g, magnitudes: _Magnitudes) -> tuple[Callable, list[tf.Tensor]]:
    """A product of rank 4. Half of them only pick an element of the input, and so have no error to hide another in."""
    channels, side, taps, picks = g.choice([4, 24, 33]), g.length(4, 20), g.choice([1, 3]), g.chance(0.5)
    function = g.choice([_convolve, _depthwise, lambda x, w: tf.matmul(x, w[taps // 2, taps // 2])])
    shape = [taps, taps, channels, 1 if function is _depthwise else channels]

    def weights(generator, shape):
        if not picks:
            return near(magnitudes.weight / math.prod(shape[1:]))(generator, shape)
        values = np.zeros(shape)
        values[taps // 2, taps // 2] = 1 if function is _depthwise else np.eye(channels)
        return values * magnitudes.weight

    return function, [g.data([2, side, side, channels], magnitudes.x), g.parameter(shape, weights)]


@problem
def scaled_product(g):
    magnitudes = _magnitudes(g)
    layer, (x, w) = _layer(g, magnitudes)
    mean, scale = (g.parameter(x.shape[-1:], draw) for draw in (magnitudes.mean, magnitudes.scale))
    form = g.choice([lambda y, m, s: (y + m) * s, lambda y, m, s: (y + m) * s, lambda y, m, s: (y + m) / (1 / s)])
    form = form if g.chance(0.8) else lambda y, m, s: y * s
    return Problem(
        lambda x, w, m, s: form(layer(x, w), -m, s),
        [x, w, mean, scale],
        terms=lambda x, w, m, s: form(layer(abs(x), abs(w)), abs(m), abs(s)),
    )


@problem
def batch_norm(g):
    magnitudes = _magnitudes(g)
    layer, (x, w) = _layer(g, magnitudes)
    draws = magnitudes.scale, normal(), magnitudes.mean, near(g.choice([1, 100]))
    vectors, is_fused = [g.parameter(x.shape[-1:], draw) for draw in draws], g.chance(0.7)

    def normalize(x, w, scale, offset, mean, variance):
        if is_fused:
            return tf1.nn.fused_batch_norm(layer(x, w), scale, offset, mean, variance, _EPSILON, is_training=False)[0]
        return tf.nn.batch_normalization(layer(x, w), mean, variance, offset, scale, _EPSILON)

    def exact(x, w, scale, offset, mean, variance):
        return (layer(x, w) - mean) * scale * tf.math.rsqrt(variance + _EPSILON) + offset

    def terms(x, w, scale, offset, mean, variance):
        return exact(abs(x), abs(w), abs(scale), abs(offset), -abs(mean), variance)

    return Problem(normalize, [x, w, *vectors], exact, terms)


@problem
def training_batch_norm(g):
    side, channels = g.length(8, 150), g.choice([16, 21])
    x = g.data([2, side, side, channels], normal(g.choice([0, 100, 1e4])))

    def exact(x, scale, offset, sign=-1):
        mean, variance = tf.nn.moments(x, [0, 1, 2])
        x, mean, offset = (x, mean, offset) if sign < 0 else map(abs, (x, mean, offset))
        return (x + sign * mean) * scale * tf.math.rsqrt(variance + _EPSILON) + offset

    return Problem(
        lambda *operands: tf1.nn.fused_batch_norm(*operands, epsilon=_EPSILON)[0],
        [x, g.parameter([channels], near(30)), g.parameter([channels], normal())],
        exact,
        lambda *operands: exact(*operands, sign=1),
    )
