"""The routines of dense linear algebra. Each works on stacks of matrices, [count, rows, columns]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import BOOL, F32, F64, I32, Array
from tensorkiln.hlo.ir import Value, need
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.linalg.eigen import eigenpairs
from tensorkiln.hlo.linalg.householder import qr_factors
from tensorkiln.hlo.linalg.lu import lu_factors
from tensorkiln.hlo.linalg.svd import singular_triplets
from tensorkiln.hlo.linalg.triangular import cholesky_factor, solve_lower, solve_upper
from tensorkiln.hlo.routines import PortableRoutine
from tensorkiln.hlo.sizes import Dim, agree, at_most, minimum
from tensorkiln.hlo.types import TensorType, TupleType, Type

_FEW_MATRICES = 32


class MatrixRoutine(PortableRoutine):
    """Has a kernel for real matrices, and an expansion that defines it."""

    least_side: ClassVar[int] = 5  # from which the kernel is the faster on many matrices

    def evaluate(self, *operands: Array) -> Array | Sequence[Array]:
        computation = hlo.trace(self.expansion, *(x.type for x in self.operands))
        results = hlo.evaluate(computation, operands)
        return results if isinstance(self.type, TupleType) else results[0]

    def results(self) -> list[Value]:
        """Gives what a lowering should use, which is the expansion if the kernel is not fit for these matrices."""
        a = self.operands[0]
        # The expansion takes each step for all the matrices at once, so it has less overhead for each.
        are_tiny = not at_most(a.shape[0], _FEW_MATRICES) and all(at_most(x + 1, self.least_side) for x in a.shape[1:])
        return self.expansion(*self.operands) if a.dtype in dtypes.COMPLEX or are_tiny else self.unpack()

    def dimensions(self, is_square: bool = False) -> tuple[Dim, ...]:
        """Checks the first operand, and gives its shape."""
        a = self.operands[0]
        valid = a.rank == 3 and a.dtype in dtypes.COMPLEX | {F32, F64} and (not is_square or agree(*a.shape[1:]))
        need(valid, "{} cannot take {}", self.opcode, a.type)
        return a.shape

    def like_operand(self, *shape: Dim) -> TensorType:
        return TensorType(self.operands[0].dtype, shape)


class Cholesky(MatrixRoutine):
    """(a) -> (the lower factor, failed). Reads the lower triangle. One that is not positive definite becomes NaN."""

    def infer(self) -> Type:
        count, size, _ = self.dimensions(is_square=True)
        return TupleType((self.like_operand(count, size, size), TensorType(BOOL, (count,))))

    def expansion(self, *operands: Value) -> list[Value]:
        factor, failed = cholesky_factor(*operands)
        return [stacks.lower_triangle(hlo.select(failed, np.nan, factor)), hlo.reshape(failed, failed.shape[:1])]


class TriangularSolve(MatrixRoutine):
    """(a, rhs). Solves with one triangle of `a`, or with that triangle's adjoint."""

    lower: bool
    adjoint: bool
    unit_diagonal: bool

    def infer(self) -> Type:
        (count, size, _), (a, rhs) = self.dimensions(is_square=True), self.operands
        self.need_operands((a.dtype, a.shape), (a.dtype, (count, size, *rhs.shape[-1:])))
        return rhs.type

    def expansion(self, *operands: Value) -> list[Value]:
        a, rhs = operands
        if self.unit_diagonal:
            a = hlo.select(hlo.equal(stacks.positions(a, stacks.ROWS), stacks.positions(a, stacks.COLUMNS)), 1, a)
        solve = solve_lower if self.lower != self.adjoint else solve_upper
        return [solve(hlo.adjoint(a) if self.adjoint else a, rhs)]


def solve_triangular(a: Value, rhs: Value, *, lower: bool, adjoint: bool = False, unit_diagonal: bool = False) -> Value:
    return TriangularSolve((a, rhs), lower, adjoint, unit_diagonal).results()[0]


class Lu(MatrixRoutine):
    """(a) -> (factors, order, sign), by partial pivoting.

    L lies below the diagonal and U in the rest. Their product is the rows of `a` in that order, which has that sign.
    """

    def infer(self) -> Type:
        count, size, _ = self.dimensions(is_square=True)
        factors, sign = self.like_operand(count, size, size), self.like_operand(count)
        return TupleType((factors, TensorType(I32, (count, size)), sign))

    def expansion(self, *operands: Value) -> list[Value]:
        return lu_factors(*operands)


class Qr(MatrixRoutine):
    """(a) -> (Q, R), by Householder reflections. A full Q is square."""

    full: bool

    def infer(self) -> Type:
        count, rows, columns = self.dimensions()
        inner = rows if self.full else minimum(rows, columns)
        return TupleType((self.like_operand(count, rows, inner), self.like_operand(count, inner, columns)))

    def expansion(self, *operands: Value) -> list[Value]:
        return [*qr_factors(operands[0], self.full)[:2]]


class Eigh(MatrixRoutine):
    """(a) -> (ascending eigenvalues, their vectors as columns, converged). Reads the lower triangle.

    Without vectors, that result has no rows.
    """

    with_vectors: bool

    def infer(self) -> Type:
        count, size, _ = self.dimensions(is_square=True)
        values = TensorType(dtypes.real_part(self.operands[0].dtype), (count, size))
        vectors = self.like_operand(count, size if self.with_vectors else 0, size)
        return TupleType((values, vectors, TensorType(BOOL, (count,))))

    def expansion(self, *operands: Value) -> list[Value]:
        return eigenpairs(operands[0], self.with_vectors)


class Svd(MatrixRoutine):
    """(a) -> descending singular values, and with vectors also U and V, which are square if they are full.

    A matrix that is not finite gives only NaN. The vectors' signs are defined only up to `MAX_SEQUENTIAL` values.
    """

    with_vectors: bool
    full: bool

    least_side = 0

    def infer(self) -> Type:
        count, *sides = self.dimensions()
        rank = minimum(*sides)
        values = TensorType(dtypes.real_part(self.operands[0].dtype), (count, rank))
        bases = (self.like_operand(count, side, side if self.full else rank) for side in sides)
        return TupleType((values, *bases)) if self.with_vectors else values

    def expansion(self, *operands: Value) -> list[Value]:
        return singular_triplets(operands[0], self.with_vectors, self.full)
