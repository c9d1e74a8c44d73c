"""Steps with effects: variables, checks and random numbers."""

from dataclasses import dataclass

import numpy as np

from fuzz.graphs import inputs
from fuzz.graphs.builder import FLOATS, WIDE_FLOATS, raw, size_of, step, tf
from fuzz.graphs.inputs import Numbers
from fuzz.graphs.movement import points

_STORED = FLOATS | {tf.int32, tf.int64}


@dataclass(frozen=True)
class Variable:
    handle: tf.Tensor
    dtype: tf.DType
    shape: tuple[int, ...]

    def read(self) -> tf.Tensor:
        return tf.ensure_shape(raw.ReadVariableOp(resource=self.handle, dtype=self.dtype), self.shape)

    def assign(self, value: tf.Tensor) -> tf.Operation:
        return raw.AssignVariableOp(resource=self.handle, value=value)


def _variable(g, x) -> Variable:
    """Mostly one that there is, so that steps meet in it."""
    shape = tuple(g.size(9) if size is None else size for size in x.shape)
    if g.variables and g.chance(0.7):
        return g.choice(list(g.variables.values()))
    key, generator = (x.dtype, shape, g.int(0, 1)), np.random.default_rng(g.random.getrandbits(32))
    if key not in g.variables:
        value = np.asarray(inputs.elements(g.numbers, x.dtype.as_numpy_dtype, 0)(generator, shape))
        with g.outermost():
            g.variables[key] = Variable(g.handle(value.astype(x.dtype.as_numpy_dtype)), x.dtype, shape)
    return g.variables[key]


def _settled(g, variable: Variable, magnitude=lambda: 0) -> tf.Tensor:
    """After arithmetic in a variable: keeps whole numbers small, and marks fractions as rounded."""
    value = g.effect(variable.read)
    settled = g.small(g.rounded(value, magnitude))
    if settled is not value:
        g.effect(lambda: variable.assign(settled))
    return tf.identity(settled)


@step(dtypes=_STORED, weight=3)
def exchange(g, x):
    variable = _variable(g, x)
    old = g.effect(variable.read)
    g.values.append(old)
    other = g.operand(variable.shape, variable.dtype)
    new = g.choice([other, tf.maximum(old, other), tf.reshape(tf.transpose(old), tf.shape(old))])
    g.effect(lambda: variable.assign(new))
    return g.choice([old, g.effect(variable.read)])


@step(dtypes=_STORED)
def accumulate(g, x):
    variable, op = _variable(g, x), g.choice([raw.AssignAddVariableOp, raw.AssignSubVariableOp])
    value = g.operand(variable.shape, variable.dtype)
    g.effect(lambda: op(resource=variable.handle, value=value))
    return _settled(g, variable)


@step(range(1, 5), WIDE_FLOATS | {tf.int32}, sums=True, weight=3)
def update_rows(g, x):
    variable = _variable(g, x)
    if not (variable.shape and size_of(variable.shape)) or variable.dtype != x.dtype:
        return None
    if g.chance(0.5):
        g.values.append(g.effect(variable.read))
    if g.chance(0.5):
        indices, shape = points(g, tf.TensorSpec(variable.shape))
        op, key = g.choice([raw.ResourceScatterNdAdd, raw.ResourceScatterNdUpdate]), "ref"
    else:
        shape = [g.size(g.element_limit // size_of(variable.shape[1:])), *variable.shape[1:]]
        indices, op, key = g.indices(shape[:1], variable.shape[0]), raw.ResourceScatterAdd, "resource"
    updates = g.operand(shape, x.dtype)
    g.effect(lambda: op(**{key: variable.handle}, indices=indices, updates=updates))
    _settled(g, variable, lambda: tf.reduce_max(abs(updates)) * shape[0] ** 0.5)
    rows = g.indices([g.size(9)], variable.shape[0])
    gathered = g.effect(lambda: raw.ResourceGather(resource=variable.handle, indices=rows, dtype=x.dtype))
    return tf.ensure_shape(gathered, [*rows.shape, *variable.shape[1:]])


@step(dtypes=WIDE_FLOATS, sums=True, weight=1)
def momentum(g, x):
    weights, velocity = _variable(g, x), _variable(g, x)
    if weights is velocity or (weights.dtype, weights.shape) != (x.dtype, velocity.shape) or velocity.dtype != x.dtype:
        return None
    rate, decay, gradient = g.weights([], x.dtype), g.weights([], x.dtype), g.operand(weights.shape, x.dtype)
    operands = {"var": weights.handle, "accum": velocity.handle, "lr": rate, "grad": gradient, "momentum": decay}
    g.effect(lambda: raw.ResourceApplyMomentum(**operands, use_nesterov=g.chance(0.5)))
    speed = _settled(g, velocity, lambda: abs(gradient))
    return _settled(g, weights, lambda: (abs(speed) + abs(gradient)) * abs(rate) * (abs(decay) + 1))


@step(weight=1)
def check(g, x):
    holds = g.indices([], 6, tf.int32) > 0
    g.effect(lambda: raw.Assert(condition=holds, data=[0]))


@step(dtypes=WIDE_FLOATS | {tf.int32, tf.int64})
def noise(g, x):
    shape, seeds = tf.shape(x), {"seed": g.int(1, 99), "seed2": g.int(0, 99)}
    # TensorFlow keeps the state of a generator in a function only as long as it happens to cache the kernel.
    is_stateless = g.chance(0.5) or (g.depth and g.is_functional)
    key = g.indices([2], 1000, tf.int64)
    if x.dtype in WIDE_FLOATS and g.numbers is not Numbers.WHOLE:
        stateless, stateful = raw.StatelessRandomUniform, raw.RandomUniform
        if g.numbers is Numbers.ROUNDED and g.chance(0.5):
            stateless, stateful = raw.StatelessRandomNormal, raw.RandomStandardNormal
        options = {"shape": shape, "dtype": x.dtype}
    else:
        stateless, stateful = raw.StatelessRandomUniformInt, raw.RandomUniformInt
        options = {"shape": shape, "minval": -3, "maxval": 4}
    drawn = stateless(**options, seed=key) if is_stateless else g.effect(lambda: stateful(**options, **seeds))
    return tf.maximum(x, g.rounded(tf.ensure_shape(tf.cast(drawn, x.dtype), x.shape), lambda: 8))
