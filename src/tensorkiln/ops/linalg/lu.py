"""The ops that rest on the LU factorisation."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32, DType
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.linalg import stacks
from tensorkiln.hlo.linalg.stacks import COLUMNS, ROWS
from tensorkiln.hlo.routines.linalg import Lu, solve_triangular
from tensorkiln.ops.array.diagonals import matrix_diag_part
from tensorkiln.ops.linalg.batches import TYPES, on_stacks, require_same_rows, require_square
from tensorkiln.ops.operands import is_zero
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

_UNARY = Signature(inputs=["input: T"], outputs=["output: T"])
_SOLVE = Signature(inputs=["matrix: T", "rhs: T"], outputs=["output: T"], attrs={"adjoint": False})


class LuFactorization:
    """`factors` holds L below its diagonal and U in the rest. L times U is the rows of the matrix in `order`."""

    def __init__(self, a: Value) -> None:
        require_square(a)
        self.factors, self.order, self.sign = Lu((a,)).results()
        self.pivots = matrix_diag_part(self.factors)

    def check_invertible(self, right_sides: Dim = 1) -> None:
        hlo.check(hlo.reduce_all(hlo.not_equal(self.pivots, 0)) | is_zero(right_sides), "the matrix is not invertible")

    def solve(self, rhs: Value) -> Value:
        rhs = stacks.pick(rhs, ROWS, hlo.expand_dims(self.order, COLUMNS))
        halfway = solve_triangular(self.factors, rhs, lower=True, unit_diagonal=True)
        return solve_triangular(self.factors, halfway, lower=False)

    def inverse(self) -> Value:
        return self.solve(stacks.identity(self.factors.shape, self.factors.dtype))


@op(
    "Lu",
    inputs=["input: T"],
    outputs=["lu: T", "p: output_idx_type"],
    attrs={"output_idx_type": I32},
    T=TYPES,
    output_idx_type=dtypes.INDICES,
)
def lu(matrices: Value, *, output_idx_type: DType) -> list[Value]:
    def factorize(a: Value) -> list[Value]:
        factorization = LuFactorization(a)
        factorization.check_invertible()
        return [factorization.factors, hlo.convert(factorization.order, output_idx_type)]

    return on_stacks(factorize, matrices)


@op("BatchMatrixSolve", _SOLVE, T=TYPES)
@op("MatrixSolve", _SOLVE, T=TYPES)
def matrix_solve(matrix: Value, rhs: Value, *, adjoint: bool) -> Value:
    def solve(a: Value, b: Value) -> Value:
        require_same_rows(a, b)
        factorization = LuFactorization(hlo.adjoint(a) if adjoint else a)
        factorization.check_invertible(b.shape[COLUMNS])
        return factorization.solve(b)

    return on_stacks(solve, matrix, rhs)[0]


@op("BatchMatrixInverse", _UNARY, attrs={"adjoint": False}, T=TYPES)
@op("MatrixInverse", _UNARY, attrs={"adjoint": False}, T=TYPES | {dtypes.F16})
def matrix_inverse(matrices: Value, *, adjoint: bool) -> Value:
    def invert(a: Value) -> Value:
        factorization = LuFactorization(hlo.adjoint(a) if adjoint else a)
        factorization.check_invertible()
        return factorization.inverse()

    return on_stacks(invert, matrices)[0]


@op("BatchMatrixDeterminant", _UNARY, T=TYPES)
@op("MatrixDeterminant", _UNARY, T=TYPES)
def matrix_determinant(matrices: Value) -> Value:
    def determinant(a: Value) -> Value:
        factorization = LuFactorization(a)
        return factorization.sign * hlo.reduce_product(factorization.pivots, [1])

    return on_stacks(determinant, matrices)[0]


@op("LogMatrixDeterminant", inputs=["input: T"], outputs=["sign: T", "log_abs_determinant: T"], T=TYPES)
def log_matrix_determinant(matrices: Value) -> list[Value]:
    def sign_and_logarithm(a: Value) -> list[Value]:
        factorization = LuFactorization(a)
        sizes = abs(factorization.pivots)
        signs = hlo.select(sizes > 0, stacks.phase(factorization.pivots), factorization.pivots)
        return [factorization.sign * hlo.reduce_product(signs, [1]), hlo.reduce_sum(hlo.log(sizes), [1])]

    return on_stacks(sign_and_logarithm, matrices)
