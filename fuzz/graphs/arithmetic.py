"""Steps that compute: elementwise ops, casts, reductions, scans and sorts."""

from fuzz.graphs.builder import (
    ALL,
    COMPLEX,
    DTYPES,
    EXACT,
    FLOATS,
    INTEGERS,
    NUMBERS,
    REALS,
    SIGNED,
    WIDE_FLOATS,
    raw,
    size_of,
    step,
    tf,
)
from fuzz.graphs.inputs import Numbers

_SUMMED = NUMBERS - {tf.uint32, tf.uint64}
# Each has a rounding error relative to its result, but for those whose formulas add 1.
_SMOOTH = [tf.tanh, tf.sigmoid, tf.math.erf, tf.math.erfc, tf.sin, tf.cos, tf.atan, tf.nn.softsign, tf.math.asinh]
_AROUND_ONE = [tf.nn.elu, tf.nn.selu, tf.nn.softplus]
_OF_POSITIVES = [tf.math.log, tf.math.log1p, tf.sqrt, tf.math.rsqrt, tf.math.reciprocal]
_OF_BOUNDED = [tf.exp, tf.math.expm1, tf.sinh, tf.cosh, tf.tan]


def _operands(g, x):
    return g.shuffled([x, g.partner(x)])


def _without_nan(x):
    """For ops whose answer to a NaN depends, in TensorFlow, on where it lies."""
    return tf.where(tf.math.is_nan(x), tf.ones_like(x), x) if x.dtype in FLOATS else x


@step(dtypes=NUMBERS, weight=12)
def arithmetic(g, x):
    if x.dtype in COMPLEX and g.numbers is not Numbers.WHOLE:
        return None
    a, b = _operands(g, x)
    return g.small(g.rounded(g.choice([raw.AddV2, raw.AddV2, raw.Sub, raw.Mul])(x=a, y=b)))


@step(dtypes=REALS, weight=3)
def with_scalar(g, x):
    a, b = g.shuffled([x, tf.constant(g.choice([0, 1, 1, 2, 3]), x.dtype)])
    return g.small(g.rounded(g.choice([raw.AddV2, raw.Sub, raw.Mul, raw.Maximum, raw.Minimum])(x=a, y=b)))


@step(dtypes=REALS, weight=4)
def extremum(g, x):
    return g.choice([tf.maximum, tf.minimum])(*_operands(g, x))


@step(dtypes=FLOATS | SIGNED, weight=4)
def rectify(g, x):
    return g.choice([tf.abs, tf.negative, tf.nn.relu, tf.nn.relu, tf.nn.relu6])(x)


@step(dtypes=FLOATS, numbers=EXACT)
def to_whole(g, x):
    return g.choice([tf.floor, tf.math.ceil, tf.math.rint, tf.round, tf.sign])(x)


@step(dtypes=FLOATS, numbers=[Numbers.EXTREME], weight=4)
def quotient(g, x):
    # The divisor is no result, since the sign of a zero that `maximum` gives depends on its position in TensorFlow.
    divisor = g.fresh([1 if size is None else size for size in x.shape], x.dtype)
    return g.choice([tf.realdiv, tf.math.divide_no_nan, tf.math.multiply_no_nan, tf.math.floormod])(x, divisor)


@step(dtypes=INTEGERS, weight=5)
def divide_integers(g, x):
    y = g.partner(x)
    # The lowest number over -1 traps in TensorFlow.
    is_bad = tf.equal(y, 0) | tf.equal(y, -1) if x.dtype in SIGNED else tf.equal(y, 0)
    y = g.choice([tf.constant(g.choice([1, 2, 3, 7, 64]), x.dtype), tf.where(is_bad, tf.constant(5, x.dtype), y)])
    return g.choice([raw.FloorDiv, raw.FloorMod, raw.TruncateDiv])(x=x, y=y)


@step(dtypes=INTEGERS, weight=5)
def bitwise(g, x):
    ops = [raw.BitwiseAnd, raw.BitwiseOr, raw.BitwiseXor, raw.LeftShift, raw.RightShift]
    y = g.choice(ops)(x=x, y=g.partner(x))
    return g.choice([tf.identity, tf.identity, tf.bitwise.invert, lambda y: raw.PopulationCount(x=y)])(y)


@step(dtypes={tf.bool}, weight=8)
def logic(g, x):
    return g.choice([tf.logical_and, tf.logical_or, tf.not_equal, lambda a, b: ~a & b])(*_operands(g, x))


@step(dtypes=REALS, numbers=EXACT, weight=4)
def compare(g, x):
    test = g.choice([tf.less, tf.less_equal, tf.greater, tf.equal, tf.not_equal])(*_operands(g, x))
    return test if g.chance(0.2) else tf.where(test, *_operands(g, x))


@step()
def choose(g, x):
    return tf.where(g.mask(x.shape[g.int(0, x.shape.rank) :]), *_operands(g, x))


@step(weight=4)
def cast(g, x):
    dtype = g.choice([g.dtype, g.choice(DTYPES)])
    if dtype in COMPLEX and g.numbers is not Numbers.WHOLE:
        return None
    if g.numbers is Numbers.ROUNDED and x.dtype in FLOATS:
        return g.rounded(tf.cast(x, dtype)) if dtype in FLOATS else None
    if x.dtype in COMPLEX and dtype not in COMPLEX:
        x = g.choice([tf.math.real, tf.math.imag])(x)
    if x.dtype in FLOATS and dtype in INTEGERS:  # A result that does not fit is undefined.
        x = tf.maximum(tf.minimum(_without_nan(x), 120), -120 * (dtype in SIGNED))
    if x.dtype in INTEGERS and dtype not in INTEGERS and g.numbers is not Numbers.EXTREME:
        x = tf.bitwise.bitwise_and(x, 7)
    if x.dtype in FLOATS and dtype in COMPLEX:
        x = tf.where(tf.math.is_finite(x), x, tf.ones_like(x))
    return tf.cast(x, dtype)


@step(dtypes=INTEGERS, weight=2)
def reinterpret(g, x):
    dtype = g.choice([dtype for dtype in DTYPES if dtype in INTEGERS and dtype.size <= x.dtype.size])
    return tf.bitcast(x, dtype)


@step(dtypes=FLOATS, numbers=[Numbers.ROUNDED], weight=10)
def smooth(g, x):
    function = g.choice([*_SMOOTH, *_AROUND_ONE, *_OF_POSITIVES, *_OF_BOUNDED])
    if function in _OF_POSITIVES:
        x = g.rounded(abs(x) + 0.5)
    if function in _OF_BOUNDED:
        x = tf.maximum(tf.minimum(x, 1.25), -1.25)
    if function is tf.math.erf and x.dtype == tf.float64:  # See docs/compatibility.md.
        x = tf.clip_by_value(x, -1e100, 1e100)
    return g.rounded(function(x), lambda: float(function in (*_AROUND_ONE, tf.math.erfc, tf.sigmoid)))


@step(dtypes=FLOATS, numbers=[Numbers.ROUNDED])
def power(g, x):
    exponent = g.choice([2, 3, 0.5, -0.5, -1, 1.7, g.weights([], x.dtype)])
    return g.rounded(tf.pow(g.rounded(tf.minimum(abs(x), 4) + 0.5), exponent))


def _axes(g, x):
    axes = [axis for axis in range(x.shape.rank) if g.chance(0.5)]
    return g.choice([axes, axes, [-1]])


def _reduced(g, x, reduce):
    """Half the time, a reduction meets its operand again."""
    axes = _axes(g, x)
    if g.chance(0.5):
        return reduce(x, axes, g.chance(0.5))
    return tf.where(g.mask(x.shape[-1:]), x, reduce(x, axes, True))


def long_sum(g, function, x):
    """TensorFlow adds some terms one after another, so its error grows with the root of their number."""
    return g.rounded(function(x), lambda: function(abs(x)) * max(size_of(x.shape) ** 0.5 / 64, 1))


@step(range(1, 6), _SUMMED, sums=True, weight=6)
def total(g, x):
    reduce = tf.reduce_mean if g.numbers is Numbers.ROUNDED and g.chance(0.5) else tf.reduce_sum
    return _reduced(g, x, lambda x, axes, keep: long_sum(g, lambda x: reduce(x, axes, keep), x))


@step(range(1, 6), REALS | {tf.bool}, weight=4)
def largest(g, x):
    ways = [tf.reduce_any, tf.reduce_all] if x.dtype == tf.bool else [tf.reduce_max, tf.reduce_min]
    return _reduced(g, x, g.choice(ways + [tf.reduce_prod] * (x.dtype in SIGNED)))


@step(range(1, 6), REALS, EXACT)
def position_of_largest(g, x):
    axis = g.int(0, x.shape.rank - 1)
    return g.choice([tf.argmax, tf.argmin])(_without_nan(x), axis, tf.int32) if x.shape[axis] != 0 else None


@step(range(1, 6), _SUMMED, sums=True)
def running_total(g, x):
    options = g.int(0, x.shape.rank - 1), g.chance(0.5), g.chance(0.5)
    return long_sum(g, lambda x: tf.cumsum(x, *options), x)


@step(range(1, 6), REALS, weight=1)
def top_k(g, x):
    if not x.shape[-1]:
        return None
    values, positions = tf.math.top_k(_without_nan(x), g.choice([1, min(5, x.shape[-1]), g.int(0, x.shape[-1])]))
    return values if g.numbers is Numbers.ROUNDED or g.chance(0.5) else positions


@step(range(1, 5), WIDE_FLOATS | {tf.int32, tf.int64}, EXACT, weight=1)
def sort(g, x):
    options = g.int(0, x.shape.rank - 1), g.choice(["ASCENDING", "DESCENDING"])
    return tf.sort(_without_nan(x), *options)


@step(range(1, 5), WIDE_FLOATS | {tf.int32, tf.int64}, sums=True)
def segments(g, x):
    if x.shape[0] is None:
        return None
    count = g.size(33)
    owners = g.indices(x.shape[:1], count + 1) - 1  # a negative one drops its row
    return long_sum(g, lambda x: tf.math.unsorted_segment_sum(x, owners, count), x)


@step(dtypes=ALL - {tf.bool} - COMPLEX, sums=True, weight=1)
def add_many(g, x):
    return g.summed(lambda *terms: tf.add_n(terms), x, *(g.like(x) for _ in range(g.int(1, 9))))
