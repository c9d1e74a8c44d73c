"""Least-squares solutions, of least norm where there are many."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Value
from tensorkiln.hlo.sizes import identical
from tensorkiln.ops.linalg import stacks
from tensorkiln.ops.linalg.stacks import COLUMNS, TYPES
from tensorkiln.ops.linalg.svd import decompose
from tensorkiln.ops.linalg.triangular import cholesky_factor, solve_lower, solve_upper
from tensorkiln.ops.operands import adjoint_of, is_zero
from tensorkiln.ops.preconditions import require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

_SIGNATURE = Signature(
    inputs=["matrix: T", "rhs: T", "l2_regularizer: float64"], outputs=["output: T"], attrs={"fast": True}
)


def _by_normal_equations(a: Value, rhs: Value, regularizer: Value) -> Value:
    def solve(gram: Value, b: Value) -> Value:
        factor, failed = cholesky_factor(gram + stacks.identity(gram.shape, a.dtype) * regularizer)
        problem = "the matrix is rank deficient; use fast=False or a larger l2_regularizer"
        hlo.check(~hlo.reduce_any(failed) | is_zero(rhs.size), problem)
        return solve_upper(adjoint_of(factor), solve_lower(factor, b))

    _, rows, columns = a.shape
    if rows >= columns:
        return solve(hlo.dot(adjoint_of(a), a), hlo.dot(adjoint_of(a), rhs))
    return hlo.dot(adjoint_of(a), solve(hlo.dot(a, adjoint_of(a)), rhs))


def _by_pseudoinverse(a: Value, rhs: Value) -> Value:
    values, u, v = decompose(a)
    values = hlo.expand_dims(values, COLUMNS)
    noise = stacks.largest(values) * (hlo.constant(values.shape[1], values.dtype) * float(dtypes.finfo(a.dtype).eps))
    return hlo.dot(v, hlo.select(values <= noise, 0, stacks.divide_by_real(hlo.dot(adjoint_of(u), rhs), values)))


@op("BatchMatrixSolveLs", _SIGNATURE, T=TYPES)
@op("MatrixSolveLs", _SIGNATURE, T=TYPES)
def matrix_solve_ls(matrix: Value, rhs: Value, regularizer: Value, *, fast: bool) -> Value:
    require_shape("l2_regularizer", regularizer, ())
    hlo.check(regularizer >= 0, "l2_regularizer is ", regularizer, ", but must not be negative")

    def solve(a: Value, b: Value) -> Value:
        stacks.require_same_rows(a, b)
        if identical(a.size * b.size, 0):
            return hlo.zeros((a.shape[0], a.shape[COLUMNS], b.shape[COLUMNS]), a.dtype)
        return _by_normal_equations(a, b, hlo.convert(regularizer, a.dtype)) if fast else _by_pseudoinverse(a, b)

    return stacks.on_stacks(solve, matrix, rhs)[0]
