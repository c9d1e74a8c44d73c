"""Grows a random TensorFlow graph, step by step."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from support.differential import tensorflow

from fuzz.graphs import inputs
from fuzz.graphs.inputs import Numbers
from fuzz.recipes import Choices, Recipe

tf = tensorflow()
tf1, raw = tf.compat.v1, tf.raw_ops

WIDE_FLOATS = {tf.float32, tf.float64}
FLOATS = WIDE_FLOATS | {tf.float16, tf.bfloat16}
COMPLEX = {tf.complex64, tf.complex128}
SIGNED = {tf.int8, tf.int16, tf.int32, tf.int64}
INTEGERS = SIGNED | {tf.uint8, tf.uint16, tf.uint32, tf.uint64}
REALS = FLOATS | INTEGERS
NUMBERS = REALS | COMPLEX
ALL = NUMBERS | {tf.bool}
DTYPES = sorted(ALL, key=str)

EXACT = (Numbers.WHOLE, Numbers.EXTREME)

# On both sides of the widths of vectors and tiles, and of the lengths at which reductions and sorts change method.
_SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 70, 96, 129]
_LONG_SIZES = [200, 255, 257, 513, 1000, 1025, 4096, 4099, 16384, 16411, 70001, 1_048_583]
_ELEMENT_LIMITS = [300] * 30 + [4000] * 40 + [30_000] * 22 + [150_000] * 7 + [1_100_000]
_STEP_COUNTS = [1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 10]
# The sizes that change from call to call, and the most that they can be.
SYMBOLS = {"batch": 9, "length": 37}
# The error that one op may have, in units of the last place.
ULPS = 8


@dataclass(frozen=True)
class Step:
    build: Callable
    ranks: range
    dtypes: Collection
    numbers: Collection[Numbers]  # what floats must be like; integers are exact in any case
    sums: bool


STEPS: dict[str, Step] = {}
_LOTS: list[str] = []


def step(ranks=range(6), dtypes=ALL, numbers=tuple(Numbers), *, sums=False, weight=2):
    """Registers `function(graph, x)`, which gives a new value or None. One that `sums` may add in any order."""

    def register(function):
        STEPS[function.__name__] = Step(function, ranks, dtypes, numbers, sums)
        _LOTS.extend([function.__name__] * weight)
        return function

    return register


def size_of(shape: Sequence[int | str | None]) -> int:
    """The most elements that the shape can have."""
    return math.prod(size if isinstance(size, int) else SYMBOLS.get(size, 20) for size in shape)


class RandomGraph(Choices):
    """With `disturbed`, each rounded result is moved at random, as far as that op's rounding could move it."""

    def __init__(self, recipe: Recipe, disturbed: bool = False) -> None:
        super().__init__(recipe)
        self.disturbed, self.graph = disturbed, tf.Graph()
        self.numbers = self.choice([Numbers.WHOLE] * 5 + [Numbers.ROUNDED] * 3 + [Numbers.EXTREME] * 2)
        self.share_not_finite = self.choice([0, 0, 0, 0.002, 0.05])
        self.element_limit = self.choice(_ELEMENT_LIMITS)
        self.symbols = self.choice([[]] * 4 + [["batch"], ["length"], *[["batch", "length"]] * 2])
        self.is_functional, self.has_late_sizes = self.chance(0.5), False
        usual = [tf.float32] * 30 + [tf.float64] * 3
        usual += sorted(FLOATS, key=str) if self.numbers is Numbers.ROUNDED else [tf.int32] * 3 + DTYPES
        self.dtype = self.choice(usual[28:] if self.numbers is Numbers.EXTREME else usual)
        self.feeds: dict[str, Callable] = {}  # from a generator and the symbols' values to an array
        self.initializers, self.variables, self.names = [], {}, []
        (tf1.enable_control_flow_v2 if self.is_functional else tf1.disable_control_flow_v2)()
        try:
            with self.graph.as_default():
                self._build()
        finally:
            tf1.enable_control_flow_v2()

    def _build(self) -> None:
        self.token = tf.constant(0)  # orders the effects
        self.noise_seed, self._disturbances = tf1.placeholder(tf.int32, [], "noise_seed"), 0
        self.values = [self.start(self.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 4]), self.dtype)]
        self.grow()
        results = [x for x in self.values if self.chance(0.1) or not x.consumers()] or self.values[-1:]
        self.fetches = [tf.identity(x, "result").name for x in results]
        self.fetches += [self.token.name] * (self.token.op.type != "Const")
        self.state = [variable.read().name for variable in self.variables.values()]

    def size(self, most: int = 129) -> int:
        return self.limited(self.choice([size for size in _SIZES if size <= max(most, 1)]))

    def shape(self, rank: int) -> list[int]:
        shape, room = [], self.element_limit
        for _ in range(rank):
            long = [size for size in _LONG_SIZES if size <= room][-4:]
            size = self.size(room)
            shape.append(self.limited(self.choice(long)) if long and self.chance(0.4 / rank) else size)
            room //= shape[-1]
        if shape and self.chance(0.02):
            shape[0] = 0
        return self.shuffled(shape)

    def start(self, rank: int, dtype) -> tf.Tensor:
        shape = self.shape(rank)
        for axis, symbol in enumerate(SYMBOLS):
            if symbol in self.symbols and axis < rank - (rank > 2):
                shape[axis] = symbol
        return self.fresh(shape, dtype, "input" if self.chance(0.8) else None)

    @contextmanager
    def outermost(self) -> Iterator[None]:
        with self.graph.as_default(), self.graph.control_dependencies(None):
            yield

    def fresh(self, shape: Sequence[int | str], dtype, kind: str | None = None, draw: Callable | None = None):
        """An input, a constant or a variable that is only read. `draw(generator, shape)` gives its elements."""
        kind, seed = kind or self.choice(["input", "input", "constant", "variable"]), self.random.getrandbits(32)
        draw = draw or inputs.elements(self.numbers, dtype.as_numpy_dtype, self.share_not_finite * (kind == "input"))

        def value(call: int = 0, sizes: dict[str, int] = SYMBOLS) -> np.ndarray:
            generator = np.random.default_rng([seed, call])
            return np.asarray(draw(generator, [sizes.get(size, size) for size in shape])).astype(dtype.as_numpy_dtype)

        with self.outermost():
            if kind == "input" or any(size in SYMBOLS for size in shape):
                x = tf1.placeholder(dtype, [None if size in SYMBOLS else size for size in shape])
                self.feeds[x.name] = value
                return x
            if kind == "constant":
                return tf.constant(value())
            return raw.ReadVariableOp(resource=self.handle(value()), dtype=dtype)

    def handle(self, value: np.ndarray) -> tf.Tensor:
        handle = raw.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=f"v{len(self.initializers)}")
        self.initializers.append(raw.AssignVariableOp(resource=handle, value=tf.constant(value)).name)
        return handle

    def weights(self, shape: Sequence[int], dtype, terms: int = 1) -> tf.Tensor:
        """Finite factors, of which a sum of so many terms stays near 1."""
        kind = self.choice(["constant", "constant", "variable", "variable", "input"])
        draw = inputs.elements(self.numbers, dtype.as_numpy_dtype, 0, scale=max(terms, 1) ** -0.5)
        return self.fresh(shape, dtype, kind, draw)

    def indices(self, shape: Sequence[int], count: int, dtype=None) -> tf.Tensor:
        dtype = dtype or self.choice([tf.int32, tf.int32, tf.int64])
        return self.fresh(shape, dtype, None, lambda generator, sizes: generator.integers(0, max(count, 1), sizes))

    def mask(self, shape: Sequence[int | None]) -> tf.Tensor:
        return self.fresh([1 if size is None else size for size in shape], tf.bool)

    def pick(self) -> tf.Tensor:
        return self.choice(self.values[-self.choice([1, 1, 1, 2, 4, 99]) :])

    def operand(self, shape: Sequence[int], dtype) -> tf.Tensor:
        """A value of that fixed shape, which is an earlier one where possible."""
        alike = [x for x in self.values if x.dtype == dtype and x.shape.num_elements() == math.prod(shape)]
        if not alike or self.chance(0.3):
            return self.fresh(shape, dtype)
        x = self.choice(alike)
        return x if x.shape == shape else tf.reshape(x, tf.constant(list(shape), tf.int32))

    def partner(self, x: tf.Tensor) -> tf.Tensor:
        """A value that broadcasts to the shape of `x`."""
        if self.chance(0.5):
            return self.like(x)
        shape = [1 if size is None or self.chance(0.4) else size for size in x.shape]
        return self.fresh(shape[self.int(0, len(shape)) :], x.dtype)

    def like(self, x: tf.Tensor) -> tf.Tensor:
        """A value of just the shape of `x`."""
        if x.shape.is_fully_defined():
            return self.operand(x.shape.as_list(), x.dtype)
        other = self.fresh([1 if size is None else size for size in x.shape], x.dtype)
        return tf.where(self.mask(x.shape), x, other)

    def rounded(self, y: tf.Tensor, magnitude: Callable[[], tf.Tensor | float] = lambda: 0) -> tf.Tensor:
        """Marks a result that has a rounding error, relative to itself and to the `magnitude` of its terms."""
        if not (self.disturbed and y.dtype.is_floating):
            return y
        wide = tf.cast(y, tf.float64)
        bound = (abs(wide) + tf.cast(magnitude(), tf.float64)) * (ULPS * inputs.epsilon(y.dtype.as_numpy_dtype))
        self._disturbances += 1
        noise = bound * tf.random.stateless_uniform(
            tf.shape(y), [self.noise_seed, self._disturbances], -1, 1, tf.float64
        )
        return tf.ensure_shape(tf.cast(wide + tf.where(tf.math.is_finite(noise), noise, 0), y.dtype), y.shape)

    def summed(self, function: Callable, *operands: tf.Tensor) -> tf.Tensor:
        """Applies a function that sums products of its operands' elements."""
        return self.rounded(function(*operands), lambda: function(*map(abs, operands)))

    def small(self, y: tf.Tensor) -> tf.Tensor:
        """Brings whole numbers back into the range in which the next sum is exact."""
        if self.numbers is not Numbers.WHOLE or y.dtype not in FLOATS | COMPLEX:
            return y
        if y.dtype in COMPLEX:
            return tf.complex(self.small(tf.math.real(y)), self.small(tf.math.imag(y)))
        if self.chance(0.3):
            return tf.maximum(tf.minimum(y, 8), -8)
        return y - tf.floor(y * 0.125) * 8 - 3

    def suits(self, step: Step, dtype) -> bool:
        if dtype not in step.dtypes or dtype not in FLOATS | COMPLEX:
            return dtype in step.dtypes
        if step.sums and (self.numbers is Numbers.EXTREME or (self.numbers is Numbers.WHOLE and dtype.size == 2)):
            return False
        return self.numbers in step.numbers

    def grow(self) -> None:
        for is_replaced in self.steps(_STEP_COUNTS):
            x = self.pick()
            name = next((name for name in self.shuffled(_LOTS) if self.suits(STEPS[name], x.dtype)), None)
            step = STEPS[name]
            if x.shape.rank not in step.ranks:
                x = self.start(self.choice(step.ranks[:3]), x.dtype)
            with tf.name_scope(name):
                y = step.build(self, x)
                if y is None or y.shape.rank not in range(6) or size_of(y.shape) > 4 * self.element_limit:
                    continue
                y = self.small(y) if step.sums else y
                y = tf.identity(y) if y is x else y  # x has a consumer, whether or not y is disturbed
            self.names.append(name)
            is_replaced = is_replaced and y.shape.is_fully_defined()
            self.values.append(self.fresh(y.shape.as_list(), y.dtype, "input") if is_replaced else y)
            if is_replaced:
                self.values[:-1] = [x for x in self.values[:-1] if x.consumers()]

    def block(self, arguments: Sequence[tf.Tensor], token: tf.Tensor) -> list[tf.Tensor]:
        """The body of a loop or a branch: a new value for each argument, and then the token."""
        outer = self.values, self.token
        self.values, self.token, self.depth = [*self.values, *arguments], token, self.depth + 1
        self.grow()
        results = [*(self._digest(x, self.values[len(outer[0]) :]) for x in arguments), tf.identity(self.token)]
        (self.values, self.token), self.depth = outer, self.depth - 1
        return results

    def _digest(self, x: tf.Tensor, values: Sequence[tf.Tensor]) -> tf.Tensor:
        """A value of the type of `x`, made from one of the latest values."""
        y = self.choice([y for y in values if y.dtype == x.dtype][-2:] or [x])
        if not y.shape.num_elements():
            return tf.identity(x)
        if not x.shape.is_fully_defined():
            return tf.where(self.mask(x.shape), x, tf.reshape(y, [-1])[-1])
        if y.shape == x.shape:
            return tf.identity(y)
        count = x.shape.num_elements()
        repeated = tf.tile(tf.reshape(y, [-1]), [-(-count // y.shape.num_elements())])
        return tf.reshape(repeated[:count], tf.constant(x.shape.as_list(), tf.int32))

    def effect(self, build: Callable):
        """Runs an op after all earlier effects, and before all later ones."""
        with tf.control_dependencies([self.token]):
            result = build()
        with tf.control_dependencies([result]):
            self.token = tf.identity(self.token)
        return result
