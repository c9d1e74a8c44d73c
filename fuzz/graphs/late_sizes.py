"""Steps whose results have sizes that come from data. The masks and ids are inputs, so rounding never moves them."""

from functools import wraps

from fuzz.graphs.builder import ALL, WIDE_FLOATS, size_of, step, tf, tf1

_COMMON = WIDE_FLOATS | {tf.int32, tf.int64}
_LISTED = ALL - {tf.uint16, tf.uint32, tf.uint64}
_PERIOD = 11


def _late_step(dtypes, **options):
    def register(function):
        @step(range(1, 5), dtypes, **options)
        @wraps(function)
        def build(g, x):
            # Later steps take an unknown size for a small one.
            if size_of(x.shape[:1]) > 70:
                return None
            g.has_late_sizes = True
            return function(g, x)

    return register


def _numbers(g, x, limit):
    """A number below `limit` for each row."""
    return tf.gather(g.indices([_PERIOD], limit, tf.int32), tf.range(tf.shape(x)[0]) % _PERIOD)


@_late_step(_LISTED, weight=5)
def mask_rows(g, x):
    # Now all rows are kept, now one, and now none.
    keep = _numbers(g, x, 6) < g.indices([], 8, tf.int32)
    keep.set_shape(x.shape[:1])
    return tf.boolean_mask(x, keep)


@_late_step(_LISTED, weight=2)
def cut_by_data(g, x):
    start, stop = (g.choice([None, g.indices([], 9, tf.int32) - 4]) for _ in range(2))
    return x[start : stop : g.choice([1, 1, 2, -1])]


@_late_step(_LISTED, weight=1)
def partition(g, x):
    first, second, _ = tf.dynamic_partition(x, _numbers(g, x, 3), 3)
    g.values.append(first)
    return second


@_late_step(_COMMON, sums=True, weight=2)
def sum_segments(g, x):
    ids = tf.cumsum(_numbers(g, x, 4) // 3 * 2)
    if g.chance(0.5):
        return g.summed(lambda x: tf.math.segment_sum(x, ids), x)
    picks = _numbers(g, x, 70) % tf.maximum(tf.shape(x)[0], 1)
    return g.summed(lambda x: tf.sparse.segment_sum(x, picks, ids), x)


@_late_step(ALL, weight=3)
def grow_in_a_loop(g, x):
    trips, tail, skipped = g.indices([], 4, tf.int32), g.int(1, 3), g.choice([0, 0, 1])
    shapes = [tf.TensorShape([]), tf.TensorShape([None, *x.shape[1:]])]

    def body(i, rows):
        return i + 1, tf.concat([rows[skipped:], g.like(x)[-tail:]], 0)

    return tf1.while_loop(lambda i, _: i < trips, body, [0, x], shapes)[1]
