"""Least-squares solutions, of least norm where there are many."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.hlo import Value
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.linalg.stacks import COLUMNS
from tensorkiln.hlo.routines.linalg import Cholesky, Svd, solve_triangular
from tensorkiln.hlo.sizes import identical
from tensorkiln.ops.linalg.batches import TYPES, on_stacks, require_same_rows
from tensorkiln.ops.operands import is_zero
from tensorkiln.ops.preconditions import require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

_SIGNATURE = Signature(
    inputs=["matrix: T", "rhs: T", "l2_regularizer: float64"], outputs=["output: T"], attrs={"fast": True}
)


def _by_normal_equations(a: Value, rhs: Value, regularizer: Value) -> Value:
    def solve(gram: Value, b: Value) -> Value:
        factor, failed = Cholesky((gram + stacks.identity(gram.shape, a.dtype) * regularizer,)).results()
        problem = "the matrix is rank deficient; use fast=False or a larger l2_regularizer"
        hlo.check(~hlo.reduce_any(failed) | is_zero(rhs.size), problem)
        return solve_triangular(factor, solve_triangular(factor, b, lower=True), lower=True, adjoint=True)

    _, rows, columns = a.shape
    if rows >= columns:
        return solve(hlo.dot(hlo.adjoint(a), a), hlo.dot(hlo.adjoint(a), rhs))
    return hlo.dot(hlo.adjoint(a), solve(hlo.dot(a, hlo.adjoint(a)), rhs))


def _by_pseudoinverse(a: Value, rhs: Value) -> Value:
    values, u, v = Svd((a,), with_vectors=True, full=False).results()
    values = hlo.expand_dims(values, COLUMNS)
    noise = stacks.largest(values) * (hlo.constant(values.shape[1], values.dtype) * float(dtypes.finfo(a.dtype).eps))
    return hlo.dot(v, hlo.select(values <= noise, 0, stacks.divide_by_real(hlo.dot(hlo.adjoint(u), rhs), values)))


@op("BatchMatrixSolveLs", _SIGNATURE, T=TYPES)
@op("MatrixSolveLs", _SIGNATURE, T=TYPES)
def matrix_solve_ls(matrix: Value, rhs: Value, regularizer: Value, *, fast: bool) -> Value:
    require_shape("l2_regularizer", regularizer, ())
    hlo.check(regularizer >= 0, "l2_regularizer is ", regularizer, ", but must not be negative")

    def solve(a: Value, b: Value) -> Value:
        require_same_rows(a, b)
        if identical(a.size * b.size, 0):
            return hlo.zeros((a.shape[0], a.shape[COLUMNS], b.shape[COLUMNS]), a.dtype)
        return _by_normal_equations(a, b, hlo.convert(regularizer, a.dtype)) if fast else _by_pseudoinverse(a, b)

    return on_stacks(solve, matrix, rhs)[0]
