"""Steps that multiply and sum: matrix products, convolutions and pools, and their gradients."""

import math

import numpy as np

from fuzz.graphs.builder import COMPLEX, FLOATS, WIDE_FLOATS, raw, size_of, step, tf, tf1
from fuzz.graphs.inputs import Numbers

_MULTIPLIED = FLOATS | COMPLEX | {tf.int32, tf.int64}
_MAX_PRODUCTS = 60_000_000


def is_affordable(g, x, outputs: int, taps: int = 1) -> bool:
    rows = size_of(x.shape[:-1])
    return rows * outputs <= 4 * g.element_limit and rows * outputs * taps * x.shape[-1] <= _MAX_PRODUCTS


def features(g, x, taps: int = 1) -> int:
    """A number of output channels."""
    wanted = g.choice([g.size(), g.size(), g.size(), g.size(8), g.limited(g.choice([200, 257, 520]))])
    return next(count for count in (wanted, g.size(17), 1) if count == 1 or is_affordable(g, x, count, taps))


def epilogue(g, y):
    """What networks do to a product: a bias or a batch norm, an activation, a residual."""
    for _ in range(g.int(0, 3)):
        apply, factors = g.choice([tf.add, tf.add, tf.multiply, tf.subtract]), g.weights(y.shape[-1:], y.dtype)
        y = g.rounded(apply(y, factors))
    if y.dtype not in COMPLEX and g.chance(0.5):
        y = g.choice([tf.nn.relu, tf.nn.relu6])(y)
    return g.rounded(y + g.like(y)) if g.chance(0.25) else y


def dense(g, x, outputs: int):
    weights = g.weights([x.shape[-1], outputs], x.dtype, x.shape[-1])
    if x.shape.rank > 2 and g.chance(0.5):
        return g.summed(lambda a, b: tf.tensordot(a, b, 1), x, weights)
    return g.summed(tf.matmul, x, weights)


@step(range(2, 5), _MULTIPLIED, sums=True, weight=6)
def dense_layer(g, x):
    return None if x.shape[-1] is None else epilogue(g, dense(g, x, features(g, x)))


@step(range(2, 5), _MULTIPLIED, sums=True, weight=3)
def filled_product(g, x):
    """One number fills an operand and comes again in the epilogue, as in an RNN's first step from a zero state."""
    if not x.shape.num_elements():
        return None
    number = tf.constant(g.choice([0, 0, 1, 2, -1]), x.dtype)

    def filled(shape):
        return tf.fill(shape, number) if g.chance(0.5) else tf.constant(np.full(shape, tf.get_static_value(number)))

    is_image = x.shape.rank == 4 and x.dtype in FLOATS
    window = [g.choice([1, 3])] * 2 if is_image else []
    shapes = x.shape.as_list(), [*window, x.shape[-1], features(g, x, math.prod(window))]
    sides = g.choice([(True, False), (True, False), (False, True), (True, True)])
    left = filled(shapes[0]) if sides[0] else x
    right = filled(shapes[1]) if sides[1] else g.weights(shapes[1], x.dtype, math.prod(shapes[1][:-1]))
    y = (
        convolved(g, lambda a, b: tf.nn.conv2d(a, b, 1, "SAME"), left, right)
        if is_image
        else g.summed(tf.matmul, left, right)
    )
    y = epilogue(g, y) if g.chance(0.5) else y
    shared = g.choice([number, filled(y.shape.as_list()), *(side for side in (left, right) if side.shape == y.shape)])
    return g.rounded(g.choice([tf.add, tf.subtract, tf.multiply])(y, shared))


@step(range(2, 5), _MULTIPLIED, sums=True, weight=5)
def matmul(g, x):
    flipped = g.chance(0.25), g.chance(0.4)
    if x.shape[-1] is None or g.chance(0.1):
        affordable = size_of(x.shape) * size_of(x.shape[-2:-1]) < _MAX_PRODUCTS
        return g.summed(lambda a, b: tf.matmul(a, b, transpose_b=True), x, g.like(x)) if affordable else None
    batch = [1 if size is None or g.chance(0.2) else size for size in x.shape[:-2]]
    matrix = [x.shape[-1], features(g, x)]
    if size_of(batch + matrix) > 8 * g.element_limit:
        return None
    y = g.operand(batch + matrix[:: -1 if flipped[1] else 1], x.dtype)
    x = tf.linalg.matrix_transpose(x) if flipped[0] else x
    return g.summed(lambda a, b: tf.matmul(a, b, adjoint_a=flipped[0], transpose_b=flipped[1]), x, y)


def convolved(g, function, *operands):
    """Winograd's error is spread over a tile, and comes to far less than 1/2 on whole numbers."""
    y = function(*operands)
    if g.numbers is Numbers.WHOLE and y.dtype == tf.float32:
        return tf.math.rint(y)
    return g.rounded(y, lambda: _largest_finite(function(*map(abs, operands))))


def _largest_finite(x):
    return tf.reduce_max(tf.where(tf.math.is_finite(x), x, tf.zeros_like(x)))


def image(g, x, least_channels: int = 1):
    """`x`, or a new image if its channels will not do."""
    if x.shape[-1] and least_channels <= x.shape[-1] <= 600:
        return x
    channels = g.limited(g.choice([size for size in (1, 3, 8, 16, 24, 25, 32, 40, 67, 96) if size >= least_channels]))
    space = [g.size(math.isqrt(max(g.element_limit // channels, 50))) for _ in x.shape[2:]]
    if "length" in g.symbols:
        space[-1] = "length"
    return g.fresh(["batch" if "batch" in g.symbols else g.int(1, 2), *space, channels], x.dtype, "input")


def _geometry(g, x, same_strides: bool = False):
    """A window, strides, dilations and padding that suit `x`."""
    space = x.shape[1:-1]
    window = [g.choice([1, 2, 3, 3, 3, 5, 7][: 5 if len(space) > 2 else 7]) for _ in space]
    window = [window[0]] * len(space) if g.chance(0.5) else window
    strides, dilations = ([g.choice([1, 1, 2, 2, 3]) for _ in space] for _ in range(2))
    strides = [strides[0]] * len(space) if same_strides else strides
    ones = [1] * len(space)
    strides, dilations = g.choice([(ones, ones), (strides, ones), (strides, ones), (ones, dilations)])
    if 0 in space:  # TensorFlow cannot build a dilated convolution of nothing.
        dilations = ones
    fits = all(size and size > (taps - 1) * gap for size, taps, gap in zip(space, window, dilations))
    return window, strides, dilations, g.choice(["SAME", "VALID"]) if fits else "SAME"


def _with_gradients(g, function, x, kernel):
    """A convolution, or now and then the gradient of one of its operands."""
    is_spoilt = x.shape.rank == 5 and g.share_not_finite  # by NaNs that the strides skip: see docs/compatibility.md
    if not x.shape.num_elements() or x.dtype not in WIDE_FLOATS or g.depth or g.chance(0.7) or is_spoilt:
        return epilogue(g, convolved(g, function, x, kernel))
    which, y = g.int(0, 1), function(x, kernel)

    def gradient(other, dy):
        operands = [tf.identity(x), other] if which == 0 else [other, tf.identity(kernel)]
        return tf.gradients(function(*operands), operands[which], dy)[0]

    return convolved(g, gradient, [kernel, x][which], g.weights(y.shape.as_list(), y.dtype))


@step(range(3, 6), FLOATS, sums=True, weight=7)
def convolution(g, x):
    x = image(g, x)
    window, strides, dilations, padding = _geometry(g, x)
    outputs, channels = features(g, x, math.prod(window)), x.shape[-1]
    groups = g.choice([count for count in (1, 1, 1, 2, 3, 4) if channels % count == 0]) if len(window) == 2 else 1
    if len(window) == 2 and g.chance(0.2):
        x = tf.pad(x, [[0, 0], *([g.int(0, 3), g.int(0, 3)] for _ in window), [0, 0]])
    shape = [*window, channels // groups, -(-outputs // groups) * groups]
    if size_of(shape) > 8 * max(g.element_limit, 4000) or (len(window) == 3 and max(dilations) > 1):
        return None

    def convolve(x, kernel):
        return tf.nn.convolution(x, kernel, strides, padding, dilations=dilations)

    kernel = g.weights(shape, x.dtype, math.prod(shape[:-1]))
    if groups > 1 or max(dilations) > 1:  # TensorFlow has no gradients for these on a CPU.
        return epilogue(g, convolved(g, convolve, x, kernel))
    return _with_gradients(g, convolve, x, kernel)


@step(range(4, 5), {tf.float32}, sums=True, weight=3)
def winograd(g, x):
    x, outputs = image(g, x, 24), g.limited(g.choice([24, 31, 32, 48, 65]))
    padding = g.choice(["SAME", "SAME", [[0, 0], *([g.int(1, 2), g.int(1, 2)] for _ in range(2)), [0, 0]]])
    kernel = g.weights([3, 3, x.shape[-1], outputs], x.dtype, 9 * x.shape[-1])
    if size_of(x.shape) * outputs * 9 > 4 * _MAX_PRODUCTS or not size_of(x.shape):
        return None
    return epilogue(g, convolved(g, lambda a, b: tf.nn.conv2d(a, b, 1, padding), x, kernel))


@step(range(4, 5), FLOATS, sums=True, weight=4)
def depthwise(g, x):
    x = image(g, x)
    window, strides, dilations, padding = _geometry(g, x, same_strides=True)
    kernel = g.weights([*window, x.shape[-1], g.choice([1, 1, 1, 2, 3])], x.dtype, math.prod(window))

    def convolve(x, kernel):
        return tf1.nn.depthwise_conv2d(x, kernel, [1, *strides, 1], padding, dilations)

    return _with_gradients(g, convolve, x, kernel) if size_of(x.shape) else None


@step(range(4, 5), WIDE_FLOATS, weight=3)
def max_pool(g, x):
    if not size_of(x.shape):
        return None
    window, strides, _, padding = _geometry(g, x)
    y = raw.MaxPool(input=x, ksize=[1, *window, 1], strides=[1, *strides, 1], padding=padding)
    if g.numbers is Numbers.WHOLE and not (g.depth or g.share_not_finite) and x.shape.num_elements() and g.chance(0.3):
        return g.small(tf.gradients(y, x, g.like(y))[0])
    if g.share_not_finite and g.numbers is not Numbers.EXTREME:
        # A window with no finite value gives the lowest one. Whether a sum of those overflows depends on its order.
        y = tf.where(tf.equal(y, y.dtype.min), tf.ones_like(y), y)
    return y


@step(range(3, 6), WIDE_FLOATS, [Numbers.ROUNDED])
def average_pool(g, x):
    window, strides, _, padding = _geometry(g, x)
    # In three dimensions TensorFlow passes over some NaNs: see docs/compatibility.md.
    if not size_of(x.shape) or (x.shape.rank == 5 and (x.dtype != tf.float32 or g.share_not_finite)):
        return None
    return g.summed(lambda x: tf.nn.avg_pool(x, window, strides, padding), x)


@step(range(4, 5), {tf.float32}, weight=1)
def resize(g, x):
    if not x.shape[1:].num_elements():
        return None
    size, corners = [g.size(33), g.size(33)], g.int(0, 2)
    options = {"size": size, "align_corners": corners == 1, "half_pixel_centers": corners == 2}
    if g.numbers is Numbers.ROUNDED and not g.share_not_finite:
        return g.rounded(raw.ResizeBilinear(images=x, **options), lambda: _largest_finite(abs(x)))
    return raw.ResizeNearestNeighbor(images=x, **options)
