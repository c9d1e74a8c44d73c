"""Triangular and banded systems, and Cholesky's factorisation."""

from __future__ import annotations

from tensorkiln import hlo
from tensorkiln.dtypes import I32
from tensorkiln.hlo import Value
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.linalg.stacks import COLUMNS, ROWS, line, with_line
from tensorkiln.hlo.routines.linalg import Cholesky, solve_triangular
from tensorkiln.hlo.sizes import identical, natural
from tensorkiln.ops.linalg.batches import TYPES, on_stacks, require_same_rows, require_square
from tensorkiln.ops.operands import is_zero
from tensorkiln.ops.preconditions import require, require_min_rank
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)

_SYSTEM = ["matrix: T", "rhs: T"]
_ATTRS = {"lower": True, "adjoint": False}


def _solve(a: Value, rhs: Value, lower: bool, adjoint: bool) -> Value:
    require_square(a)
    require_same_rows(a, rhs)
    return solve_triangular(a, rhs, lower=lower, adjoint=adjoint)


def _with_one_batch(*operands: Value) -> list[Value]:
    for x in operands:
        require_min_rank("each input", x, 2)
    batch = hlo.broadcast_shapes(*(x.shape[:-2] for x in operands))
    return [hlo.broadcast_to(x, batch + x.shape[-2:]) for x in operands]


@op("BatchMatrixTriangularSolve", inputs=_SYSTEM, outputs=["output: T"], attrs=_ATTRS, T=TYPES)
@op("MatrixTriangularSolve", inputs=_SYSTEM, outputs=["output: T"], attrs=_ATTRS, T=TYPES)
def triangular_solve(matrix: Value, rhs: Value, *, lower: bool, adjoint: bool) -> Value:
    return on_stacks(lambda a, b: _solve(a, b, lower, adjoint), *_with_one_batch(matrix, rhs))[0]


def _solve_lower_bands(bands: Value, rhs: Value) -> Value:
    """Solves a banded lower system. Element [d, i] of `bands` lies in row i, d places left of the diagonal."""
    batch, count, size = bands.shape
    bands = hlo.select(stacks.positions(bands, ROWS) <= stacks.positions(bands, COLUMNS), bands, 0)
    rows = hlo.swap_last_axes(hlo.reverse(bands, [ROWS]))
    earlier = natural(count - 1)

    def substitute(k: Value, x: Value) -> Value:
        row = line(rows, ROWS, k)
        known = hlo.dot(hlo.slice_axis(row, COLUMNS, 0, earlier), line(x, ROWS, k, earlier))
        return with_line(x, ROWS, k + earlier, (line(rhs, ROWS, k) - known) / line(row, COLUMNS, earlier))

    (x,) = stacks.repeat(size, substitute, [hlo.zeros((batch, earlier + size, rhs.shape[COLUMNS]), rhs.dtype)])
    return hlo.slice_axis(x, ROWS, earlier, earlier + size)


def _reversed_adjoint(bands: Value) -> Value:
    """Returns the lower bands of the adjoint, with its rows and columns in reverse order."""
    _, count, size = bands.shape
    band, row = (hlo.iota(I32, (count, size), axis) for axis in (0, 1))
    return hlo.conjugate(hlo.gather(bands, [band, size - 1 - row + band], ROWS))


@op("BandedTriangularSolve", inputs=_SYSTEM, outputs=["output: T"], attrs=_ATTRS, T=TYPES)
def banded_triangular_solve(matrix: Value, rhs: Value, *, lower: bool, adjoint: bool) -> Value:
    def solve(bands: Value, b: Value) -> Value:
        _, count, size = bands.shape
        require(0 < count <= size, f"the matrix has {count} bands, but must have from 1 to its size, {size}")
        require(size == b.shape[ROWS], f"the matrix has {size} rows, but rhs has {b.shape[ROWS]}")
        if identical(b.size, 0):
            return b
        # With its rows and columns in reverse order, an upper triangle is a lower one.
        bands = bands if lower else hlo.reverse(bands, [ROWS, COLUMNS])
        # TensorFlow checks only the first matrix of a batch. The others divide by zero.
        diagonal = line(line(bands, 0, 0), ROWS, 0)
        hlo.check(hlo.reduce_all(hlo.not_equal(diagonal, 0)) | is_zero(b.size), "the matrix is not invertible")
        bands = _reversed_adjoint(bands) if adjoint else bands
        if lower != adjoint:
            return _solve_lower_bands(bands, b)
        return hlo.reverse(_solve_lower_bands(bands, hlo.reverse(b, [ROWS])), [ROWS])

    return on_stacks(solve, *_with_one_batch(matrix, rhs))[0]


@op("BatchCholesky", inputs=["input: T"], outputs=["output: T"], T=TYPES)
@op("Cholesky", inputs=["input: T"], outputs=["output: T"], T=TYPES)
def cholesky(matrices: Value) -> Value:
    def factor_or_nan(a: Value) -> Value:
        require_square(a)
        return Cholesky((a,)).results()[0]

    return on_stacks(factor_or_nan, matrices)[0]
