"""The principal square root and logarithm of a matrix."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32
from tensorkiln.hlo import Value
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.linalg.stacks import COLUMNS, ROWS, largest
from tensorkiln.ops.linalg.batches import TYPES, on_stacks, require_square
from tensorkiln.ops.linalg.lu import LuFactorization
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)

_MAX_STEPS = 100
# Within this distance of the identity, quadrature on so many nodes gives the logarithm to the type's precision.
_NEAR_IDENTITY, _NODES = 0.5, {dtypes.C64: 6, dtypes.C128: 12}


def _solve(a: Value, rhs: Value) -> Value:
    """Solves a complex system as a real one of twice the size, since only real matrices have kernels."""
    if a.dtype not in dtypes.COMPLEX:
        return LuFactorization(a).solve(rhs)
    real, imaginary, size = hlo.real(a), hlo.imag(a), a.shape[ROWS]
    halves = [hlo.concatenate([real, -imaginary], COLUMNS), hlo.concatenate([imaginary, real], COLUMNS)]
    parts = _solve(hlo.concatenate(halves, ROWS), hlo.concatenate([hlo.real(rhs), hlo.imag(rhs)], ROWS))
    return hlo.make_complex(*(hlo.slice_axis(parts, ROWS, start, start + size) for start in (0, size)))


def _square_root(a: Value) -> Value:
    """Iterates as Denman and Beavers do. Gives NaN where that does not settle, as when there is no real root."""
    require_square(a)
    (a, scale), one = stacks.normalized(a), stacks.identity(a.shape, a.dtype)
    # Convergence is quadratic, so a step this small leaves only rounding.
    tolerance = float(dtypes.finfo(a.dtype).eps) ** 0.5 / 8

    def step(steps: Value, unsettled: Value, root: Value, inverse: Value) -> list[Value]:
        better = (root + _solve(inverse, one)) / 2
        better_inverse = (inverse + _solve(root, one)) / 2
        moved = largest(abs(better - root)) > largest(abs(root)) * tolerance
        return [steps + 1, unsettled & moved, hlo.select(unsettled, better, root), better_inverse]

    start = [hlo.constant(0, I32), largest(abs(a)) > 0, a, one]
    _, unsettled, root, _ = hlo.while_loop(lambda n, going, *_: (n < _MAX_STEPS) & hlo.reduce_any(going), step, start)
    return hlo.select(unsettled, np.nan, root * hlo.convert(hlo.sqrt(scale), a.dtype))


def _logarithm(a: Value) -> Value:
    """Takes square roots until near the identity I. There, log(I + X) is the integral of X / (I + t X) from 0 to 1."""
    one = stacks.identity(a.shape, a.dtype)

    def is_far(root: Value) -> Value:
        return largest(stacks.total(abs(root - one), COLUMNS)) > _NEAR_IDENTITY

    def halve(steps: Value, root: Value, power: Value) -> list[Value]:
        far = is_far(root)
        return [steps + 1, hlo.select(far, _square_root(root), root), hlo.select(far, power * 2, power)]

    start = [hlo.constant(0, I32), a, hlo.full((a.shape[0], 1, 1), 1, a.dtype)]
    _, root, power = hlo.while_loop(lambda n, x, _: (n < _MAX_STEPS) & hlo.reduce_any(is_far(x)), halve, start)
    nodes, weights = (hlo.constant(table, a.dtype) for table in np.polynomial.legendre.leggauss(_NODES[a.dtype]))

    def add_node(k: Value, total: Value) -> Value:
        t = (hlo.gather(nodes, [k]) + 1) / 2
        return total + hlo.gather(weights, [k]) / 2 * _solve(one + t * (root - one), root - one)

    return hlo.for_loop(_NODES[a.dtype], add_node, [hlo.full_like(a, 0)])[0] * power


@op("MatrixSquareRoot", inputs=["input: T"], outputs=["output: T"], T=TYPES)
def matrix_square_root(matrices: Value) -> Value:
    return on_stacks(_square_root, matrices)[0]


@op("MatrixLogarithm", inputs=["input: T"], outputs=["output: T"], T=dtypes.COMPLEX)
def matrix_logarithm(matrices: Value) -> Value:
    return on_stacks(_logarithm, matrices)[0]
