"""Grows a random HLO program, step by step.

Values are small integers in every dtype, and are folded back into a small range after they grow. So all
arithmetic is exact in any order, and native code must equal the evaluator.

An open size is a symbol, or a multiple of one plus a constant. The program is valid whatever its symbols' values.
"""

import math

import numpy as np

from fuzz.recipes import MAX_DEPTH, Choices, Recipe
from tensorkiln import dtypes, hlo
from tensorkiln.hlo.primitives import Convolution
from tensorkiln.hlo.sizes import DEFAULT_HINT, exact_quotient, is_fixed, minimum, natural, symbol, value_of

DTYPES = [dtypes.F32] * 6 + [dtypes.I32, dtypes.I32, dtypes.F64, dtypes.I64, dtypes.I8, dtypes.U16]
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 8, 13, 16, 17, 24, 33, 64, 70]
# Past a tile's, a panel's and a block's edge.
_FEATURES = [1, 2, 3, 7, 10, 15, 16, 17, 24, 31, 32, 33, 40, 47, 48, 49, 63, 64, 65, 80, 96, 100, 129, 200, 257, 520]
_MAX_PRODUCTS = 40_000_000
_STEP_COUNTS = range(2, 11)
_MAX_SYMBOLS = 6
_MIXED_CALLS = 5


class Program(Choices):
    def __init__(self, recipe: Recipe, is_open: bool = False):
        super().__init__(recipe)
        self.symbols, self.largest = [], []  # and the largest value that a call gives each
        self.share_open = self.choice([0.3, 0.6, 1]) if is_open else 0
        self.dtype = self.choice(DTYPES)
        self.large_results = []  # too large for further steps
        self.parameters, self.refs, self.element_limit = [], [], self.choice([30_000] * 7 + [400_000])
        with hlo.scope() as scope:
            self.values = [self.fresh(self.shape())]
            self.refs = [self.parameter(hlo.RefType(self.values[0].type)) for _ in range(self.int(0, 2))]
            self.grow()
            results = [self.values[-1], *(self.pick() for _ in range(self.int(0, 2))), *self.large_results]
        self.computation = hlo.Computation(self.parameters, results, scope.token)

    def calls(self):
        """Lists the symbols' values for each call."""
        choose = Choices(self.recipe)
        mixed = [
            tuple(choose.choice([0, 1, most, *[choose.int(1, most)] * (2 + 3 * call)]) for most in self.largest)
            for call in range(_MIXED_CALLS)
        ]
        return list(dict.fromkeys([tuple(self.largest), *((size,) * len(self.largest) for size in (0, 1)), *mixed]))

    def arguments(self, sizes=None):
        """Draws an array for each parameter. The sizes do not change a weight's."""
        arrays, values = [], self.largest if sizes is None else sizes
        for number, x in enumerate(self.parameters):
            type, generator = getattr(x.type, "content", x.type), np.random.default_rng([self.recipe.seed, number])
            arrays.append(np.asarray(generator.integers(0, 6, [value_of(n, values) for n in type.shape]), type.dtype))
        return arrays

    def most(self, size):
        """Gives the value of a size in the largest call."""
        return value_of(size, self.largest)

    def opened(self, size, chance=1):
        """Gives `size`, or an open size that is at most that."""
        size = self.limited(size)
        if not (self.share_open and size and self.chance(self.share_open * chance)):
            return size
        factor, offset = self.choice([(1, 0)] * 8 + [(1, 1), (1, 3), (2, 0), (2, 1), (3, 2), (8, 0), (16, 5), (24, 0)])
        factor, offset = (factor, offset) if factor + offset <= size else (1, 0)
        most = (size - offset) // factor
        fitting = [x for x, largest in zip(self.symbols, self.largest) if most // 4 < largest <= most]
        if fitting and (self.chance(0.4) or len(self.symbols) == _MAX_SYMBOLS):
            return self.choice(fitting) * factor + offset
        if len(self.symbols) == _MAX_SYMBOLS:
            return size
        self.symbols.append(symbol(len(self.symbols), self.choice([DEFAULT_HINT, DEFAULT_HINT, most, most, 2, 5000])))
        self.largest.append(most)
        return self.symbols[-1] * factor + offset

    def part(self, size, least):
        """Draws a size that never exceeds `size`. Of a fixed one it is at least `least`."""
        if is_fixed(size):
            return self.int(least, size)
        return self.choice([size, size // 2, natural(size - self.int(1, 3)), minimum(size, self.size())])

    def size(self):
        return self.opened(self.choice(SIZES))

    def features(self, most=520):
        return self.limited(self.choice([size for size in _FEATURES if size <= max(most, 1)]))

    def shape(self):
        while True:
            shape = [self.limited(self.choice(SIZES)) for _ in range(self.choice([0, 1, 1, 2, 2, 2, 3, 3, 4]))]
            if shape and self.chance(0.1):
                shape[self.int(0, len(shape) - 1)] = self.limited(self.choice([129, 257, 1000, 4099, 16411, 70001]))
            if shape and self.int(0, 40) == 0:
                shape[self.int(0, len(shape) - 1)] = 0
            if math.prod(shape) <= self.element_limit:
                return [self.opened(size) for size in shape]

    def parameter(self, type, weight=False):
        self.parameters.append(hlo.parameter(type, weight=weight))
        return self.parameters[-1]

    def fresh(self, shape, weight=None):
        is_weight = self.chance(0.25) if weight is None else weight
        return self.parameter(hlo.TensorType(self.dtype, tuple(shape)), is_weight and is_fixed(*shape))

    def pick(self):
        return self.choice(self.values[-self.choice([1, 2, 4, 99]) :])

    def like(self, shape):
        """A value of that shape, reusing one where possible."""
        same = [x for x in self.values if x.size == math.prod(shape)]
        if same and self.int(0, 3):
            return hlo.reshape(self.choice(same), shape)
        return hlo.broadcast_to(self.fresh([size if self.int(0, 3) else 1 for size in shape]), shape)

    def small(self, x):
        return hlo.convert((hlo.convert(x, dtypes.I32) & 7) - 2 * (self.dtype != dtypes.U16), self.dtype)

    def index(self, shape=()):
        return hlo.convert(self.like(shape), dtypes.I32)

    def grow(self):
        for is_replaced in self.steps(_STEP_COUNTS):
            x, step = self.pick(), self.choice(STEPS)
            if (
                x.rank >= step.rank
                and (result := step(self, x)) is not None
                and self.most(result.size) <= self.element_limit
            ):
                self.values.append(self.fresh(result.shape) if is_replaced else result)

    def block(self, arguments, shapes):
        outer = self.values
        self.values, self.depth = [*outer, *arguments], self.depth + 1
        self.grow()
        results = [self.like(shape) for shape in shapes]
        self.values, self.depth = outer, self.depth - 1
        return results


STEPS = []


def step(rank=0, weight=1):
    def register(function):
        function.rank = rank
        STEPS.extend([function] * weight)

    return register


@step(weight=5)
def arithmetic(p, x):
    y = p.like(x.shape)
    return p.choice([hlo.maximum(x, y), p.small(x + y), p.small(x * y), hlo.select(x < y, y, p.like(x.shape))])


@step(weight=2)
def reshape(p, x):
    shape, rest = [], x.size
    for size in [*p.random.sample(SIZES, 5), *(n for n in x.shape if not is_fixed(n) and p.chance(0.6))]:
        if (quotient := exact_quotient(rest, size)) is not None and natural(quotient) == quotient and len(shape) < 3:
            shape, rest = [*shape, size], quotient
    return hlo.reshape(x, p.random.sample([*shape, rest], len(shape) + 1))


@step(2, weight=2)
def transpose(p, x):
    return hlo.transpose(x, p.random.sample(range(x.rank), x.rank))


@step()
def broadcast(p, x):
    axis = p.int(0, x.rank)
    shape = [*x.shape[:axis], p.opened(p.choice(SIZES[:9])), *x.shape[axis:]]
    return hlo.broadcast(x, shape, [i for i in range(len(shape)) if i != axis]) if x.rank < 4 else None


@step(1)
def count(p, x):
    return p.small(x + hlo.iota(p.dtype, x.shape, p.int(0, x.rank - 1))) if max(map(p.most, x.shape)) < 100 else None


@step(1, weight=2)
def cut(p, x):
    axis = p.int(0, x.rank - 1)
    size = x.shape[axis]
    start = p.int(0, size // 3) if is_fixed(size) else p.choice([0, 0, 1, 2, size // 3])
    x = hlo.slice_axis(x, axis, start, p.part(size, size - size // 3), p.choice([1, 1, 2, 3, 5]))
    return hlo.reverse(x, [axis]) if p.int(0, 3) == 0 else x


@step(1)
def pad(p, x):
    def edge(size):
        if is_fixed(size):
            return p.choice([0, 0, 0, 1, 2, p.opened(9), -(size > 2)])
        return p.choice([0, 0, 0, 1, 2, p.opened(9), -(size // 3), -size % 4])

    edges = [[*map(edge, x.shape)] for _ in range(2)]
    return hlo.pad(x, p.like(()), *edges, [p.int(0, 5) == 0 for _ in x.shape])


@step(1, weight=2)
def join(p, x):
    axis = p.int(0, x.rank - 1)
    if p.int(0, 2) == 0 and x.rank < 4:
        return hlo.stack([x, *(p.like(x.shape) for _ in range(p.int(1, 3)))], x.rank)
    others = [p.like([*x.shape[:axis], p.size(), *x.shape[axis + 1 :]]) for _ in range(p.int(1, 2))]
    return hlo.concatenate(p.random.sample([x, *others], len(others) + 1), axis)


@step(1)
def window(p, x):
    sizes, starts = [p.part(size, size // 2) for size in x.shape], [p.index() for _ in x.shape]
    return hlo.dynamic_slice(x, starts, sizes) if p.int(0, 1) else hlo.dynamic_update_slice(x, p.like(sizes), starts)


@step(1)
def gather(p, x):
    axis, shape = p.int(0, x.rank - 1), p.shape()[:1]
    return hlo.gather(x, [p.index(shape) for _ in range(p.int(1, x.rank - axis))], axis)


@step(1)
def scatter(p, x):
    shape, depth = p.shape()[:1], p.int(1, x.rank)
    indices, updates = [p.index(shape) for _ in range(depth)], p.like([*shape, *x.shape[depth:]])
    return hlo.scatter(x, indices, updates, p.choice([None, hlo.maximum]))


@step(1, weight=3)
def reduce(p, x):
    axes = sorted(p.random.sample(range(x.rank), p.int(1, x.rank))) if p.int(0, 1) else [x.rank - 1]
    total = p.small(hlo.reduce_sum(x, axes)) if p.int(0, 1) or not x.size else hlo.reduce_max(x, axes)
    total = total if is_fixed(x.size) else hlo.maximum(total, 0)  # The largest of no elements is no small number.
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return total if p.int(0, 1) else p.small(x - hlo.broadcast(total, x.shape, kept))


@step(1)
def pool(p, x):
    window, strides = ([p.choice([1, 1, 2, 3]) for _ in x.shape] for _ in range(2))
    padding = [(p.int(0, size - 1), p.int(0, size - 1)) for size in window]
    window = [p.opened(size - 1, 0.2) + 1 for size in window]
    return p.small(hlo.reduce_window([x], [0], hlo.add, window, strides, padding)[0])


@step(1)
def scan(p, x):
    return p.small(hlo.scan(x, p.int(0, x.rank - 1), hlo.add, bool(p.int(0, 1))))


@step(1)
def sort(p, x):
    if p.int(0, 3):
        return None  # the sorts are large to compile
    return hlo.sort([x], lambda a, b: a < b)[0] if p.int(0, 1) else hlo.top_k(x, p.part(x.shape[-1], 0))[0]


@step(2, weight=3)
def dot(p, x):
    shape = [*x.shape[:-2], x.shape[-1], p.size()]
    if p.most(math.prod(shape)) > 10 * p.element_limit:
        return None
    if p.int(0, 2):
        return p.small(hlo.dot(x, p.like(shape)))
    return p.small(hlo.dot(x, hlo.move_axis(p.like([*shape[:-2], shape[-1], shape[-2]]), x.rank - 2, x.rank - 1)))


@step(3, weight=3)
def convolve(p, x):
    channels, space = x.shape[-1], range(x.rank - 2)
    groups = p.choice([n for n in (1, 1, 2, channels) if is_fixed(n) and n and channels % n == 0])
    outputs = groups * p.opened(p.choice(SIZES if groups < 3 else [1, 1, 2]), 0.3)
    window = [p.opened(p.choice([0, 1, 2, 2, 2, 4]), 0.2) + 1 for _ in space]
    strides, dilation, spread = ([p.choice([1, 1, 1, 1, 2, 3]) for _ in space] for _ in range(3))
    padding = [(p.int(-1, 2), p.int(-1, 3)) for _ in space]
    padding = [tuple(p.opened(edge, 0.3) if edge > 0 else edge for edge in pair) for pair in padding]
    shape = [*window, channels // groups, outputs]
    if p.most(math.prod(shape) * x.size) * math.prod(spread) > _MAX_PRODUCTS * p.most(channels):
        return None
    return finished(p, hlo.convolution(x, p.like(shape), strides, padding, dilation, spread, groups))


def shifted(p, x):
    """Moves the elements by one along an axis, so that reading them needs a test of the position."""
    axis, way = p.int(0, x.rank - 1), p.choice([1, -1])
    edges = [way * (i == axis) for i in range(x.rank)]
    return hlo.pad(x, 1, edges, [-edge for edge in edges])


def finished(p, y):
    """A product with some of the work that follows one in a network."""
    if isinstance(y, Convolution) and p.dtype == dtypes.F32:
        y = hlo.floor(y + 0.5)  # Winograd's sums are only nearly whole.
    for _ in range(p.int(0, 2)):
        other = p.like(y.shape) if p.chance(0.3) else hlo.broadcast_to(p.fresh(y.shape[-1:]), y.shape)
        other = shifted(p, other) if p.share_open and p.chance(0.3) else other
        y = p.choice([hlo.add, hlo.add, hlo.maximum, hlo.multiply])(y, other)
    return p.small(y)


@step(weight=2)
def dense_layer(p, x):
    if x.rank < 2 or p.chance(0.6):
        rows = p.choice([p.int(1, 30), p.features()])
        depth = p.limited(p.int(1300, 4200)) if p.chance(0.15) else p.features()
        x = p.fresh([*p.choice([[], [], [p.opened(p.int(2, 4))]]), p.opened(rows), p.opened(depth, 0.3)])
        x = hlo.move_axis(x, x.rank - 2, x.rank - 1) if p.chance(0.2) else x
    size, rows, depth = map(p.most, (x.size, *x.shape[-2:]))
    if not 0 < size < _MAX_PRODUCTS or depth > 5000:
        return None
    columns = p.opened(p.features(min(_MAX_PRODUCTS, p.element_limit * depth, 400_000 * rows) // size), 0.3)
    return finished(p, hlo.dot(x, p.fresh([*x.shape[:-2], x.shape[-1], columns], weight=p.chance(0.6))))


def _has_channels(x, least, most):
    return is_fixed(x.shape[-1]) and least <= x.shape[-1] <= most


@step(weight=2)
def image_layer(p, x):
    """The convolutions that networks have, which have kernels of their own."""
    if x.rank != 4 or not _has_channels(x, 1, 200):
        x = p.fresh([*map(p.opened, (p.int(1, 2), p.int(1, 20), p.int(1, 30))), p.features(129)])
    channels, pixels = x.shape[-1], max(p.most(x.size) // x.shape[-1], 1)
    taps, stride = p.choice([(1, 1), (1, 2), (3, 1), (3, 1), (3, 1), (3, 2), (5, 1), (5, 2), (7, 2)])
    most = min(_MAX_PRODUCTS // (taps * taps * channels), p.element_limit, 129 * pixels) // pixels
    groups, outputs = (channels, channels) if p.chance(0.35) else (1, max(p.features(most), p.features(most)))
    padding = [p.choice([((taps - 1) // 2, taps // 2)] * 3 + [(0, 0), (p.int(0, taps), p.int(0, taps))])] * 2
    if not is_fixed(*x.shape[1:3]) and stride > 1 and p.chance(0.5):  # as TensorFlow's SAME
        totals = [natural(taps - 1 - (size - 1) % stride) for size in x.shape[1:3]]
        padding = [(total // 2, total - total // 2) for total in totals]
    kernel = p.fresh([taps, taps, channels // groups, outputs], weight=p.chance(0.8))
    return finished(p, hlo.convolution(x, kernel, (stride, stride), padding, groups=groups))


@step()
def separable(p, x):
    """A depthwise convolution between products, which tiny caches make into one kernel."""

    def layer(x, taps, outputs, groups=1):
        window = p.choice([(taps, taps)] * 3 + [(taps, p.int(1, taps)), (p.int(1, taps), taps)])
        strides, gaps = ([p.choice([1, 1, 1, 2]) if taps > 1 else 1] * 2 for _ in range(2))
        padding = [p.choice([((size - 1) // 2, size // 2), (p.int(0, size), p.int(0, size))]) for size in window]
        kernel = p.fresh([*window, x.shape[-1] // groups, outputs], weight=p.chance(0.9))
        return finished(p, hlo.convolution(x, kernel, strides, padding if taps > 1 else None, gaps, groups=groups))

    if x.rank != 4 or not _has_channels(x, 1, 16) or p.chance(0.7):
        x = p.fresh([*map(p.opened, (p.int(1, 3), p.int(5, 30), p.int(12, 26))), p.limited(p.int(1, 12))])
    wide = p.limited(p.int(4, 33))
    x = layer(layer(x, p.choice([1, 1, 1, 3]), wide), p.choice([2, 3, 3, 3, 5]), wide, wide)
    return layer(x, 1, p.features(17)) if p.chance(0.8) else x


@step()
def winograd(p, x):
    if p.dtype != dtypes.F32 or p.chance(0.3):
        return None
    if x.rank != 4 or not _has_channels(x, 24, 70):
        sides = (30, 50) if p.chance(0.2) and not p.depth else (1, 17)  # large images go block by block
        x = p.fresh([p.opened(p.int(1, 2)), *(p.opened(p.int(*sides)) for _ in range(2)), p.limited(p.int(24, 70))])
    kernel = p.fresh([3, 3, x.shape[-1], p.limited(p.choice([32, 48, 64, p.int(24, 70)]))], weight=True)
    padding = [p.choice([(1, 1), (1, 1), (p.int(0, 2), p.int(0, 2))]) for _ in range(2)]
    y = finished(p, hlo.convolution(x, kernel, (1, 1), padding))
    if p.most(y.size) > p.element_limit and not p.depth:
        p.large_results.append(y)
    return y


@step()
def row_chain(p, x):
    """Products with work on whole rows between them, as in attention, which tiny caches make into one kernel."""
    batch = p.choice([[], [], [p.int(2, 4)], [p.int(8, 12)], [2, 5]])
    rows = p.opened(p.int(200, 800) // math.prod(batch), 0.5)
    batch = [p.opened(size) for size in batch]
    x = p.fresh([*batch, rows, p.features(24)])
    start, last = x, x.rank - 1
    for left in reversed(range(p.choice([2, 2, 2, 3]))):
        columns = p.opened(p.int(40, 260), 0.3) if left else p.choice([start.shape[-1], p.features(24)])
        x = finished(p, hlo.dot(x, p.fresh([*batch, x.shape[-1], columns])))
        if p.chance(0.5 if left else 0.1):
            for reduce in (hlo.reduce_max, hlo.reduce_sum):
                x = p.small(x - hlo.broadcast(reduce(x, [last]), x.shape, range(last)))
    return p.small(x + start) if x.shape == start.shape else x


@step(weight=2)
def loop(p, x):
    if p.depth == MAX_DEPTH:
        return None
    state = [x, *(p.pick() for _ in range(p.int(0, 2)))]
    shapes = [value.shape for value in state]
    *others, last = hlo.for_loop(
        p.index() & 3 if p.int(0, 3) else p.int(0, 3), lambda i, *values: p.block(values, shapes), state
    )
    p.values += others
    return last


@step(weight=2)
def branch(p, x):
    if p.depth == MAX_DEPTH:
        return None
    shapes = [x.shape, p.pick().shape]
    first, second = hlo.switch(p.index() & 3, [lambda: p.block([x], shapes)] * p.int(1, 3))
    p.values.append(first)
    return second


@step(weight=3)
def use_ref(p, x):
    if not p.refs:
        return None
    ref = p.choice(p.refs)
    if p.int(0, 1):
        hlo.store(ref, p.like(ref.type.content.shape))
    return hlo.load(ref)


@step()
def use_list(p, x):
    old = hlo.list_set(hlo.list_new(x.type, 3), p.index(), x)
    new = hlo.list_set(hlo.list_resize(old, p.index()), p.index(), p.like(x.shape))
    return hlo.maximum(hlo.list_get(p.choice([old, new]), p.index()), hlo.list_get(new, 1))
