"""Steps that are whole blocks of real networks, since those are what the optimisations look for."""

from fuzz.graphs.builder import FLOATS, WIDE_FLOATS, raw, size_of, step, tf
from fuzz.graphs.inputs import Numbers
from fuzz.graphs.movement import sizes_of
from fuzz.graphs.products import convolved, dense, features, image

_ROUNDED = [Numbers.ROUNDED]


def _mean(g, x, axes, keep=True):
    return g.summed(lambda x: tf.reduce_mean(x, axes, keep), x)


def _biased(g, x):
    return g.rounded(tf.nn.bias_add(x, g.weights(x.shape[-1:], x.dtype)))


def _activated(g, x):
    if g.numbers is Numbers.WHOLE:
        return tf.nn.relu6(x)

    def swish(x):
        return g.rounded(x * g.rounded(tf.sigmoid(x), lambda: 1))

    def gelu(x):
        return g.rounded(x * 0.5 * g.rounded(1 + tf.math.erf(x * 0.7071), lambda: 1))

    def hard_swish(x):
        return g.rounded(x * tf.nn.relu6(g.rounded(x + 3)) / 6)

    return g.choice([tf.nn.relu, tf.nn.relu6, tf.nn.relu6, swish, gelu, hard_swish])(x)


def _normalized(g, x):
    """A batch norm in inference."""
    scale, offset, mean, spread = (g.weights(x.shape[-1:], x.dtype) for _ in range(4))
    if g.numbers is Numbers.WHOLE:
        return x * scale + offset
    variance = spread * spread + 0.5
    if x.dtype == tf.float32 and x.shape.rank == 4 and g.chance(0.5):
        y = raw.FusedBatchNormV3(x=x, scale=scale, offset=offset, mean=mean, variance=variance, is_training=False)[0]
    else:
        y = tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-3)
    return g.rounded(y, lambda: 2 * (abs(x) + abs(mean)) * abs(scale) + abs(offset))


def _pointwise(g, x, outputs):
    kernel = g.weights([1, 1, x.shape[-1], outputs], x.dtype, x.shape[-1])
    return g.summed(lambda a, b: tf.nn.conv2d(a, b, 1, "SAME"), x, kernel)


def _excited(g, x):
    squeezed = _activated(g, _biased(g, _pointwise(g, _mean(g, x, [1, 2]), g.size(24))))
    return g.rounded(x * g.rounded(tf.sigmoid(_biased(g, _pointwise(g, squeezed, x.shape[-1]))), lambda: 1))


@step(range(4, 5), WIDE_FLOATS, sums=True, weight=3)
def inverted_residual(g, x):
    x = image(g, x)
    channels, stride, taps = x.shape[-1], g.choice([1, 1, 2]), g.choice([3, 3, 5])
    wide = channels * g.choice([1, 2, 4, 6])
    if not 0 < size_of(x.shape) * wide <= 20_000_000:
        return None
    y = _activated(g, _normalized(g, _pointwise(g, x, wide))) if wide > channels else x
    padding = "SAME"
    if stride == 2 and g.chance(0.5):
        y, padding = tf.pad(y, [[0, 0], *([taps // 2 - g.int(0, 1), taps // 2 + 1] for _ in range(2)), [0, 0]]), "VALID"
    kernel = g.weights([taps, taps, wide, 1], x.dtype, taps * taps)
    y = g.summed(lambda a, b: tf.nn.depthwise_conv2d(a, b, [1, stride, stride, 1], padding), y, kernel)
    y = _activated(g, _normalized(g, y))
    if g.numbers is Numbers.ROUNDED and g.chance(0.4):
        y = _excited(g, y)
    if stride == 1 and g.chance(0.6):
        return g.rounded(x + _normalized(g, _pointwise(g, y, channels)))
    return _normalized(g, _pointwise(g, y, g.size(48)))


@step(range(4, 5), WIDE_FLOATS, sums=True, weight=1)
def bottleneck(g, x):
    x, narrow = image(g, x), g.size(33)
    if not 0 < size_of(x.shape[:-1]) * narrow <= 100_000:
        return None
    y = _activated(g, _normalized(g, _pointwise(g, x, narrow)))
    y = convolved(
        g, lambda a, b: tf.nn.conv2d(a, b, 1, "SAME"), y, g.weights([3, 3, narrow, narrow], x.dtype, 9 * narrow)
    )
    return tf.nn.relu(g.rounded(x + _normalized(g, _pointwise(g, _activated(g, _normalized(g, y)), x.shape[-1]))))


@step(range(4, 5), WIDE_FLOATS, _ROUNDED)
def squeeze_and_excite(g, x):
    x = image(g, x)
    return _excited(g, x) if size_of(x.shape) else None


@step(range(1, 5), FLOATS, _ROUNDED, weight=4)
def softmax(g, x):
    if x.shape[-1] == 0:
        return None
    if g.chance(0.3):
        return g.rounded(tf.nn.log_softmax(x), lambda: abs(x) + 8)
    y = tf.nn.softmax(x)
    return g.rounded(y, lambda: y * 4)


@step(range(2, 5), WIDE_FLOATS, _ROUNDED, weight=4)
def layer_norm(g, x):
    if not x.shape[-1]:
        return None
    mean = _mean(g, x, [-1])
    variance = _mean(g, g.rounded(tf.math.squared_difference(x, mean)), [-1])
    scale = g.rounded(tf.math.rsqrt(variance + 1e-3) * g.weights(x.shape[-1:], x.dtype))
    offset = g.weights(x.shape[-1:], x.dtype)
    if g.chance(0.5):
        return g.rounded(g.rounded((x - mean) * scale) + offset)
    return g.rounded(g.rounded(x * scale) + g.rounded(offset - g.rounded(mean * scale)))


@step(range(3, 4), WIDE_FLOATS, _ROUNDED, weight=5)
def attention(g, x):
    heads, depth = g.choice([1, 2, 3, 4]), g.size(65)
    if not x.shape[-1] or not 0 < size_of(x.shape[:2]) * size_of(x.shape[1:2]) * heads * depth <= 20_000_000:
        return None
    batch, length, width = sizes_of(x)
    uses_einsum = g.chance(0.5)

    def projected():
        if uses_einsum:
            kernel = g.weights([width, heads, depth], x.dtype, width)
            y = g.summed(lambda a, b: tf.einsum("abc,cde->abde", a, b), x, kernel)
            return g.rounded(y + g.weights([heads, depth], x.dtype))
        y = tf.reshape(_biased(g, dense(g, x, heads * depth)), [batch, length, heads, depth])
        return tf.transpose(y, [0, 2, 1, 3])

    def product(equation, **options):
        return lambda a, b: tf.einsum(equation, a, b) if uses_einsum else tf.matmul(a, b, **options)

    queries, keys, values = g.rounded(projected() * depth**-0.5), projected(), projected()
    scores = g.summed(product("aecd,abcd->acbe"), keys, queries) if uses_einsum else None
    scores = g.summed(product("", transpose_b=True), queries, keys) if scores is None else scores
    if g.chance(0.5):
        is_seen = tf.range(length)[:, None] >= tf.range(length)
        hidden = tf.constant(g.choice([-1e9, -float("inf")]), x.dtype)
        scores = (
            tf.where(is_seen, scores, hidden)
            if g.chance(0.5)
            else scores + tf.where(is_seen, tf.zeros_like(hidden), hidden)
        )
    weights = tf.nn.softmax(scores)
    mixed = g.summed(product("acbe,aecd->abcd"), g.rounded(weights, lambda: weights * 4), values)
    mixed = mixed if uses_einsum else tf.transpose(mixed, [0, 2, 1, 3])
    return g.rounded(x + dense(g, tf.reshape(mixed, [batch, length, heads * depth]), width))


@step(range(2, 4), WIDE_FLOATS, sums=True)
def feed_forward(g, x):
    if not x.shape[-1]:
        return None
    for _ in range(g.int(1, 3)):
        x = _activated(g, _biased(g, dense(g, x, features(g, x))))
    return _biased(g, dense(g, x, features(g, x)))


@step(range(3, 4), WIDE_FLOATS, _ROUNDED)
def recurrent(g, x):
    units, is_gru = g.size(65), g.chance(0.5)
    if not x.shape[-1] or not 0 < size_of(x.shape[1:2]) <= 40 or size_of(x.shape) * units > 5_000_000:
        return None
    gates = 3 if is_gru else 4
    kernel, recurrence = (g.weights([size, gates * units], x.dtype, size) for size in (x.shape[-1], units))

    def gate(x):
        return g.rounded(tf.sigmoid(x), lambda: 1)

    def cell(state, row):
        hidden, memory = state
        new, old = _biased(g, g.summed(tf.matmul, row, kernel)), g.summed(tf.matmul, hidden, recurrence)
        if is_gru:
            (a, b, c), (d, e, f) = tf.split(new, 3, 1), tf.split(old, 3, 1)
            kept, candidate = gate(a + d), g.rounded(tf.tanh(c + gate(b + e) * f))
            return g.rounded(kept * hidden + (1 - kept) * candidate), memory
        a, b, c, d = tf.split(g.rounded(new + old), 4, 1)
        memory = g.rounded(gate(b) * memory + gate(a) * g.rounded(tf.tanh(c)))
        return g.rounded(gate(d) * g.rounded(tf.tanh(memory))), memory

    zeros = tf.zeros([sizes_of(x)[0], units], x.dtype)
    outputs, _ = tf.scan(cell, tf.transpose(x, [1, 0, 2]), (zeros, zeros), reverse=g.chance(0.3))
    return tf.transpose(outputs, [1, 0, 2]) if g.chance(0.5) else outputs[-1]
