"""Steps that only move elements."""

import math

from fuzz.graphs.builder import ALL, NUMBERS, WIDE_FLOATS, size_of, step, tf

_SOME = range(1, 6)
_COMMON = WIDE_FLOATS | {tf.int32, tf.int64}


def _fixed_axis(g, x):
    """An axis whose size is known and not 0, or None."""
    return g.choice([axis for axis, size in enumerate(x.shape) if size] or [None])


def sizes_of(x):
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


@step(weight=5)
def reshape(g, x):
    if not x.shape.is_fully_defined():
        sizes, axis = sizes_of(x), g.int(0, x.shape.rank - 1)
        merged = tf.reshape(x, [*sizes[:axis], math.prod(sizes[axis : axis + 2]), *sizes[axis + 2 :]])
        return g.choice([merged, tf.expand_dims(x, axis), tf.reshape(tf.reverse(merged, [-1]), sizes)])
    shape, rest = [], x.shape.num_elements()
    for size in [g.size() for _ in range(6)]:
        if rest % size == 0 and len(shape) < 3:
            shape, rest = [*shape, size], rest // size
    return tf.reshape(x, g.shuffled([*shape, rest]))


@step(range(2, 6), weight=5)
def transpose(g, x):
    return tf.transpose(x, g.shuffled(range(x.shape.rank)))


@step(range(4))
def repeat(g, x):
    if g.chance(0.5):
        return tf.tile(x, tf.constant([g.choice([1, 1, 2, 3]) for _ in x.shape], tf.int32))
    axis, sizes = g.int(0, x.shape.rank), sizes_of(x)
    return tf.broadcast_to(tf.expand_dims(x, axis), [*sizes[:axis], g.size(17), *sizes[axis:]])


@step(_SOME, weight=5)
def cut(g, x):
    def piece(size):
        if g.chance(0.5):
            return slice(None)
        if size and g.chance(0.15):
            return g.int(-size, size - 1)
        start, stop = g.int(0, (size or 4) // 3), -g.int(0, (size or 4) // 3) or None
        stride = g.choice([1, 1, 1, 2, 3, 5])
        return slice(start, stop, stride) if g.chance(0.75) else slice(stop, start or None, -stride)

    return x[tuple(map(piece, x.shape))]


@step(_SOME, weight=1)
def reverse(g, x):
    return tf.reverse(x, tf.constant([axis for axis in range(x.shape.rank) if g.chance(0.5)], tf.int32))


@step(_SOME, _COMMON, weight=1)
def roll(g, x):
    shift = g.int(-9, 9) if g.chance(0.5) else g.indices([], 40, tf.int32)
    return tf.roll(x, shift, g.int(0, x.shape.rank - 1)) if size_of(x.shape) else None


@step(_SOME, NUMBERS, weight=3)
def pad(g, x):
    mode = g.choice(["CONSTANT", "CONSTANT", "CONSTANT", "REFLECT", "SYMMETRIC"])
    most = [9 if mode == "CONSTANT" else max((size or 0) - 1, 0) for size in x.shape]
    edges = [[min(g.choice([0, 0, 0, 1, 2, 9]), limit) for _ in range(2)] for limit in most]
    if mode != "CONSTANT":
        return tf.pad(x, edges, mode) if x.shape.num_elements() else None
    return tf.pad(x, edges, constant_values=g.choice([0, g.fresh([], x.dtype)]))


@step(_SOME, weight=4)
def concatenate(g, x):
    axis = g.int(0, x.shape.rank - 1)

    def other():
        shape = x.shape.as_list()
        shape[axis] = g.choice([0, 1, g.size(33), g.size(33)])
        return g.like(x) if None in shape or size_of(shape) > g.element_limit else g.operand(shape, x.dtype)

    return tf.concat(g.shuffled([x, *(other() for _ in range(g.choice([1, 1, 2, 7])))]), axis)


@step(range(5))
def stack(g, x):
    return tf.stack([x, *(g.like(x) for _ in range(g.int(1, 3)))], g.choice([0, -1, g.int(0, x.shape.rank)]))


@step(_SOME)
def split(g, x):
    if (axis := _fixed_axis(g, x)) is None:
        return None
    first = g.int(0, x.shape[axis])
    g.values.append((pieces := tf.split(x, [first, x.shape[axis] - first], axis))[0])
    return pieces[1]


@step(_SOME)
def window(g, x):
    if not x.shape.is_fully_defined():
        return None
    sizes = [g.int(size // 2, size) for size in x.shape]
    starts = [g.indices([], whole - size + 1, tf.int32) for whole, size in zip(x.shape, sizes)]
    return tf.ensure_shape(tf.slice(x, starts, sizes), sizes)


@step(_SOME, weight=4)
def gather(g, x):
    if (axis := _fixed_axis(g, x)) is None:
        return None
    shared = g.int(0, axis) if x.shape[:axis].num_elements() and g.chance(0.3) else 0
    shape = [*x.shape[:shared], *(g.size(33) for _ in range(g.choice([0, 1, 1, 2])))]
    if not shared and g.symbols and g.chance(0.5):
        shape = g.symbols
    if size_of(shape[shared:]) * size_of(x.shape) > 4 * g.element_limit * x.shape[axis]:
        return None
    return tf.gather(x, g.indices(shape, x.shape[axis] + g.chance(0.02)), axis=axis, batch_dims=shared)


def points(g, x):
    """Positions along the leading axes of `x`, and the shape of what lies there."""
    depth, count = g.int(1, min(x.shape.rank, 3)), g.choice([g.size(33), g.limited(1100)])
    count = min(count, max(g.element_limit // max(size_of(x.shape[depth:]), 1), 1))
    columns = [g.indices([count], size, tf.int32) for size in x.shape[:depth]]
    return tf.stack(columns, 1), [count, *x.shape[depth:]]


@step(_SOME, ALL - {tf.uint16, tf.uint32, tf.uint64})
def gather_points(g, x):
    return tf.gather_nd(x, points(g, x)[0]) if x.shape.num_elements() else None


@step(_SOME, _COMMON, sums=True, weight=3)
def scatter(g, x):
    if not x.shape.num_elements():
        return None
    indices, shape = points(g, x)
    updates = g.operand(shape, x.dtype)
    if g.chance(0.4):
        return tf.tensor_scatter_nd_update(x, indices, updates)
    return g.summed(lambda x, updates: tf.tensor_scatter_nd_add(x, indices, updates), x, updates)


@step(range(3), _COMMON, weight=1)
def one_hot(g, x):
    depth, shape = g.size(33), [g.size(9) for _ in x.shape]
    on, off = (g.fresh([], x.dtype) for _ in range(2))
    return tf.one_hot(g.indices(shape, depth + 2) - 1, depth, on, off, g.int(0, len(shape)))


@step(range(2, 5), _COMMON, weight=1)
def band(g, x):
    most = [min(size or 0, 3) for size in x.shape[-2:]]
    return tf.linalg.band_part(x, *(g.int(-1, limit) for limit in most))


@step(range(2, 5), _COMMON, weight=1)
def reverse_sequences(g, x):
    if not (x.shape[0] and x.shape[1]):
        return None
    return tf.reverse_sequence(x, g.indices(x.shape[:1], x.shape[1] + 1), 1, 0)


@step(range(4, 5), _COMMON, weight=1)
def shuffle_pixels(g, x):
    _, height, width, channels = x.shape
    if channels and channels % 4 == 0:
        return tf.nn.depth_to_space(x, 2)
    return tf.nn.space_to_depth(x[:, height % 2 :, width % 2 :], 2) if height and width and channels else None


@step(_SOME, _COMMON, weight=2)
def positions(g, x):
    axis = g.int(0, x.shape.rank - 1)
    counter = tf.reshape(tf.range(tf.shape(x)[axis]) % 7, [-1] + [1] * (x.shape.rank - 1 - axis))
    return tf.ensure_shape(tf.where(counter < 3, tf.cast(counter, x.dtype), x), x.shape)
