"""The optimisers' update ops. A rule takes the values of its variables and its other inputs, and returns new ones."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I64, DType
from tensorkiln.graph.nodes import Node
from tensorkiln.hlo import Value
from tensorkiln.hlo.passes.patterns import known_scalar
from tensorkiln.ops.attribute_kinds import OpFunction
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.math.elementwise import sign
from tensorkiln.ops.operands import check_indices
from tensorkiln.ops.preconditions import require_min_rank, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.state.variables import read_variable
from tensorkiln.ops.symbolic import VariableHandle

op = Lowerings(__name__)

Rule = TypeVar("Rule", bound=Callable[..., Sequence[Value]])
Values = tuple[Value, ...]

_GRADIENTS = ("grad", "delta")


def _for_each_repeat(indices: Value, step: Callable[..., Sequence[Value]], state: Sequence[Value]) -> list[Value]:
    """Runs `state = step(position, *state)` for each index that equals the one before it. None may be negative."""
    count = indices.size
    repeats = hlo.select(hlo.equal(indices, hlo.pad(indices, -1, [1], [-1])), hlo.iota(I64, [count]), count)
    following = hlo.scan(hlo.pad(repeats, count, [0], [1]), 0, hlo.minimum, reverse=True)
    return hlo.while_loop(
        lambda at, *_: at < count,
        lambda at, *values: [hlo.gather(following, [at + 1]), *step(at, *values)],
        [hlo.index_axis(following, 0, 0), *state],
    )[1:]


class _Optimizer:
    """A rule whose positional parameters are an op's inputs, of which the first `variables` are updated.

    Its keyword-only parameters are the attributes.
    """

    def __init__(self, rule: Callable[..., Sequence[Value]], variables: int) -> None:
        self._rule, self._variables = rule, variables
        self._names, self.options = inspect.getfullargspec(rule).args, rule.__kwdefaults__ or {}
        self._gradient = next(position for position, name in enumerate(self._names) if name in _GRADIENTS)

    def inputs(self, variable_type: str, is_sparse: bool) -> list[str]:
        types = {**dict.fromkeys(self._names[: self._variables], variable_type), "global_step": "int64"}
        inputs = [f"{name}: {types.get(name, 'T')}" for name in self._names]
        if is_sparse:
            inputs[self._gradient : self._gradient + 1] = ["grad: T", "indices: Tindices"]
        return inputs

    def _updated(self, values: Sequence[Value], node: Node) -> Sequence[Value]:
        for position, (name, value) in enumerate(zip(self._names, values)):
            require_shape(name, value, values[0].shape if position < self._variables or name in _GRADIENTS else ())
        return self._rule(*values, **{option: node.attrs[option] for option in self.options})

    def _updated_rows(self, values: Sequence[Value], node: Node) -> Sequence[Value]:
        """Updates a row once for each time that its index comes.

        It works on a copy of the rows, so all that can fail or be stopped comes before the scatters, which can then
        write to the variables' own memory.
        """
        tables, before = values[: self._variables], values[self._variables : self._gradient]
        grad, indices, *after = values[self._gradient :]
        require_min_rank("var", tables[0], 1)
        require_rank("indices", indices, 1)
        require_shape("grad", grad, indices.shape + tables[0].shape[1:])
        for name, table in zip(self._names, tables):
            require_shape(name, table, tables[0].shape)
        check_indices(indices, tables[0].shape[0])

        indices, order = hlo.sort([indices, hlo.iota(I64, indices.shape)], lambda left, right, *_: left < right)

        def updated(rows: Sequence[Value], positions: Value) -> Sequence[Value]:
            return self._updated([*rows, *before, hlo.gather(grad, [positions]), *after], node)

        def update_again(at: Value, *rows: Value) -> list[Value]:
            new = updated([hlo.gather(x, [at - 1]) for x in rows], hlo.gather(order, [at]))
            return [hlo.scatter(x, [at], row) for x, row in zip(rows, new)]

        old = [hlo.gather(table, [indices]) for table in tables]
        new = updated(old, order)
        rows = _for_each_repeat(indices, update_again, new)
        # Of the rows with one index, the last stays.
        return [table if y is x else hlo.scatter(table, [indices], z) for table, x, y, z in zip(tables, old, new, rows)]

    def lowering(self, is_sparse: bool, is_reference: bool) -> OpFunction:
        def lower(*inputs: Any, T: DType, context: LoweringContext) -> VariableHandle | None:
            old = [read_variable(variable, dtype=T) for variable in inputs[: self._variables]]
            update = self._updated_rows if is_sparse else self._updated
            for variable, value, new in zip(inputs, old, update([*old, *inputs[self._variables :]], context.node)):
                if new is not value:
                    variable.write(new)
            return inputs[0] if is_reference else None

        return lower


def optimizer(
    name: str, variables: int, types: Collection[DType] = dtypes.INEXACT, *, sparse: bool = True, reference: bool = True
) -> Callable[[Rule], Rule]:
    """Registers `ResourceApply<name>`, with its forms for sparse gradients and for reference variables."""

    def register(rule: Rule) -> Rule:
        made = _Optimizer(rule, variables)
        for is_sparse, is_reference in itertools.product({False, sparse}, {False, reference}):
            op(
                f"{'' if is_reference else 'Resource'}{'Sparse' if is_sparse else ''}Apply{name}",
                inputs=made.inputs("Ref(T)" if is_reference else "resource", is_sparse),
                outputs=["out: Ref(T)"] if is_reference else [],
                attrs={"use_locking": False, **made.options},
                stateful=not is_reference,
                T=types,
            )(made.lowering(is_sparse, is_reference))
        return rule

    return register


def _moving_average(average: Value, x: Value, decay: Value) -> Value:
    return average + (x - average) * (1 - decay)


def _shrunk(x: Value, amount: Value) -> Value:
    """Moves `x` towards zero by `amount`, if that is positive."""
    return hlo.select(amount > 0, sign(x) * hlo.maximum(abs(x) - amount, 0), x)


@optimizer("GradientDescent", 1, sparse=False)
def gradient_descent(var: Value, alpha: Value, delta: Value) -> Values:
    return (var - delta * alpha,)


@optimizer("ProximalGradientDescent", 1, dtypes.FLOATS)
def proximal_gradient_descent(var: Value, alpha: Value, l1: Value, l2: Value, delta: Value) -> Values:
    return (_shrunk(var - delta * alpha, alpha * l1) / (1 + l2 * alpha),)


@optimizer("Momentum", 2)
def momentum(
    var: Value, accum: Value, lr: Value, grad: Value, momentum: Value, *, use_nesterov: bool = False
) -> Values:
    accum = accum * momentum + grad
    return var - (grad * lr + accum * momentum * lr if use_nesterov else accum * lr), accum


@optimizer("KerasMomentum", 2, reference=False)
def keras_momentum(
    var: Value, accum: Value, lr: Value, grad: Value, momentum: Value, *, use_nesterov: bool = False
) -> Values:
    accum = accum * momentum - grad * lr
    return var + (accum * momentum - grad * lr if use_nesterov else accum), accum


@optimizer("Adagrad", 2)
def adagrad(var: Value, accum: Value, lr: Value, grad: Value, *, update_slots: bool = True) -> Values:
    accum = accum + grad * grad if update_slots else accum
    return var - grad * lr * hlo.rsqrt(accum), accum


@optimizer("AdagradV2", 2)
def adagrad_v2(
    var: Value, accum: Value, lr: Value, epsilon: Value, grad: Value, *, update_slots: bool = True
) -> Values:
    accum = accum + grad * grad if update_slots else accum
    return var - grad / (hlo.sqrt(accum) + epsilon) * lr, accum


@optimizer("ProximalAdagrad", 2, dtypes.FLOATS)
def proximal_adagrad(var: Value, accum: Value, lr: Value, l1: Value, l2: Value, grad: Value) -> Values:
    hlo.check(lr > 0, "lr must be positive, but is ", lr)
    hlo.check((l1 >= 0) & (l2 >= 0), "l1 and l2 must not be negative, but are ", l1, " and ", l2)
    accum = accum + grad * grad
    return *proximal_gradient_descent(var, lr * hlo.rsqrt(accum), l1, l2, grad), accum


@optimizer("AdagradDA", 3, dtypes.FLOATS)
def adagrad_dual_averaging(
    var: Value,
    gradient_accumulator: Value,
    gradient_squared_accumulator: Value,
    grad: Value,
    lr: Value,
    l1: Value,
    l2: Value,
    global_step: Value,
) -> Values:
    total, squares = gradient_accumulator + grad, gradient_squared_accumulator + grad * grad
    steps = hlo.convert(global_step, var.dtype)
    return -lr * _shrunk(total, steps * l1) / (l2 * steps * lr + hlo.sqrt(squares)), total, squares


@optimizer("Adadelta", 3)
def adadelta(
    var: Value, accum: Value, accum_update: Value, lr: Value, rho: Value, epsilon: Value, grad: Value
) -> Values:
    accum = accum * rho + grad * grad * (1 - rho)
    update = hlo.sqrt(accum_update + epsilon) * hlo.rsqrt(accum + epsilon) * grad
    return var - update * lr, accum, accum_update * rho + update * update * (1 - rho)


@optimizer("RMSProp", 3)
def rms_prop(
    var: Value, ms: Value, mom: Value, lr: Value, rho: Value, momentum: Value, epsilon: Value, grad: Value
) -> Values:
    ms = _moving_average(ms, grad * grad, rho)
    mom = mom * momentum + grad * lr / hlo.sqrt(ms + epsilon)
    return var - mom, ms, mom


@optimizer("CenteredRMSProp", 4)
def centered_rms_prop(
    var: Value, mg: Value, ms: Value, mom: Value, lr: Value, rho: Value, momentum: Value, epsilon: Value, grad: Value
) -> Values:
    mg, ms = _moving_average(mg, grad, rho), _moving_average(ms, grad * grad, rho)
    mom = mom * momentum + grad * lr / hlo.sqrt(ms - mg * mg + epsilon)
    return var - mom, mg, ms, mom


@optimizer("Adam", 3, sparse=False)
def adam(
    var: Value,
    m: Value,
    v: Value,
    beta1_power: Value,
    beta2_power: Value,
    lr: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    grad: Value,
    *,
    use_nesterov: bool = False,
) -> Values:
    m, v = _moving_average(m, grad, beta1), _moving_average(v, grad * grad, beta2)
    direction = grad * (1 - beta1) + beta1 * m if use_nesterov else m
    return var - direction * _adam_rate(lr, beta1_power, beta2_power) / (hlo.sqrt(v) + epsilon), m, v


def _adam_rate(lr: Value, beta1_power: Value, beta2_power: Value) -> Value:
    return lr * hlo.sqrt(1 - beta2_power) / (1 - beta1_power)


@optimizer("AdamWithAmsgrad", 4, dtypes.FLOATS, sparse=False, reference=False)
def amsgrad(
    var: Value,
    m: Value,
    v: Value,
    vhat: Value,
    beta1_power: Value,
    beta2_power: Value,
    lr: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    grad: Value,
) -> Values:
    m, v = _moving_average(m, grad, beta1), _moving_average(v, grad * grad, beta2)
    vhat = hlo.maximum(vhat, v)
    return var - m * _adam_rate(lr, beta1_power, beta2_power) / (hlo.sqrt(vhat) + epsilon), m, v, vhat


@optimizer("AdaMax", 3, dtypes.FLOATS, sparse=False)
def adamax(
    var: Value,
    m: Value,
    v: Value,
    beta1_power: Value,
    lr: Value,
    beta1: Value,
    beta2: Value,
    epsilon: Value,
    grad: Value,
) -> Values:
    m, v = _moving_average(m, grad, beta1), hlo.maximum(beta2 * v, abs(grad))
    return var - lr / (1 - beta1_power) * (m / (v + epsilon)), m, v


@optimizer("AddSign", 2, dtypes.FLOATS, sparse=False)
def add_sign(var: Value, m: Value, lr: Value, alpha: Value, sign_decay: Value, beta: Value, grad: Value) -> Values:
    m = m * beta + grad * (1 - beta)
    return var - lr * (alpha + sign_decay * sign(grad) * sign(m)) * grad, m


@optimizer("PowerSign", 2, dtypes.FLOATS, sparse=False)
def power_sign(var: Value, m: Value, lr: Value, logbase: Value, sign_decay: Value, beta: Value, grad: Value) -> Values:
    m = m * beta + grad * (1 - beta)
    return var - lr * hlo.exp(logbase * sign_decay * sign(grad) * sign(m)) * grad, m


@optimizer("FtrlV2", 3, dtypes.FLOATS)
def ftrl_v2(
    var: Value,
    accum: Value,
    linear: Value,
    grad: Value,
    lr: Value,
    l1: Value,
    l2: Value,
    l2_shrinkage: Value,
    lr_power: Value,
    *,
    multiply_linear_by_lr: bool = False,
) -> Values:
    new_accum = accum + grad * grad
    # TensorFlow too takes square roots for the default power.
    is_root = known_scalar(lr_power) == -0.5
    old, new = (hlo.sqrt(x) if is_root else hlo.power(x, -lr_power) for x in (accum, new_accum))
    grad = grad + 2 * l2_shrinkage * var
    if multiply_linear_by_lr:
        linear, threshold, scale = linear + (grad * lr - (new - old) * var), l1 * lr, new + 2 * l2 * lr
    else:
        linear, threshold, scale = linear + (grad - (new - old) / lr * var), l1, new / lr + 2 * l2
    return hlo.select(abs(linear) > threshold, (threshold * sign(linear) - linear) / scale, 0), new_accum, linear


@optimizer("Ftrl", 3, dtypes.FLOATS)
def ftrl(
    var: Value,
    accum: Value,
    linear: Value,
    grad: Value,
    lr: Value,
    l1: Value,
    l2: Value,
    lr_power: Value,
    *,
    multiply_linear_by_lr: bool = False,
) -> Values:
    rates = lr, l1, l2, hlo.zeros((), var.dtype), lr_power
    return ftrl_v2(var, accum, linear, grad, *rates, multiply_linear_by_lr=multiply_linear_by_lr)
