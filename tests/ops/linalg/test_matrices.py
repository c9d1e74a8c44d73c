import numpy as np
import pytest
from support.differential import Row, floats, integers, lower, rejected, table

from tensorkiln import hlo
from tensorkiln.dtypes import C64, C128, F16, F32, F64, I64
from tensorkiln.graph.nodes import Node

TOLERANCES = {F32: 2e-4, F64: 1e-10, C64: 2e-4, C128: 1e-10}
SQUARES = [((2, 3, 4, 4), dtype) for dtype in TOLERANCES]
SQUARES += [(shape, F64) for shape in [(1, 1), (2, 2), (70, 70), (0, 3, 3), (2, 0, 0), (33, 2, 2)]]
SINGULAR = np.array([[1, 2, 3], [2, 4, 6], [1, 0, 1]], F32)
FLAGS = [False, True]
PERTURBED = {"perturb_singular": True}


def row(op, first, *others, **attrs):
    return Row(op, first, *others, tolerance=TOLERANCES[first.dtype], **attrs)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def dominant(shape, dtype):
    """Both of its triangles are well conditioned."""
    return floats(*shape, dtype=dtype) + np.eye(shape[-1], dtype=dtype) * (shape[-1] + 2)


def positive_definite(shape, dtype):
    """With NaN in the upper triangle, which nothing may read."""
    a = dominant(shape, dtype)
    return np.where(np.tri(shape[-1], dtype=bool), a @ adjoint(a), np.nan).astype(dtype)


def right_side(shape, dtype):
    return floats(*shape[:-1], 3, dtype=dtype)


test_triangular = table(
    *(row("Cholesky", positive_definite(*square)) for square in SQUARES),
    *(row("MatrixTriangularSolve", positive_definite(*square), right_side(*square)) for square in SQUARES),
    *(
        row(op, dominant((2, 4, 4), C64)[:, :rows] + 3, floats(3, 1, 4, 2, dtype=C64), lower=lower, adjoint=adjoint)
        for op, rows in [("MatrixTriangularSolve", 4), ("BandedTriangularSolve", 3)]
        for lower in FLAGS
        for adjoint in FLAGS
    ),
    Row("MatrixTriangularSolve", [[1.0, 2], [2, 0]], [[1.0], [1]]),
    rejected("Cholesky", floats(2, 3)),
    rejected("Cholesky", floats(3)),
    rejected("MatrixTriangularSolve", floats(3, 3), floats(2, 1)),
    rejected("MatrixTriangularSolve", floats(2, 3, 3), floats(3, 3, 1)),
)

ELIMINATIONS = ["MatrixInverse", "MatrixDeterminant", "LogMatrixDeterminant", "Lu"]

test_elimination = table(
    *(row(op, floats(*shape, dtype=dtype)) for op in ELIMINATIONS for shape, dtype in SQUARES),
    *(row("MatrixSolve", floats(*shape, dtype=dtype), right_side(shape, dtype)) for shape, dtype in SQUARES),
    row("MatrixSolve", floats(3, 3, dtype=C64), floats(3, 2, dtype=C64), adjoint=True),
    row("MatrixInverse", floats(3, 3, dtype=C64), adjoint=True),
    Row("MatrixInverse", dominant((3, 3), F16)),
    Row("Lu", floats(3, 3), output_idx_type=I64),
    *(Row(op, SINGULAR) for op in ("MatrixDeterminant", "LogMatrixDeterminant")),
    *(Row(op, [[1, np.nan], [2, 4]]) for op in ELIMINATIONS),
    *(rejected(op, SINGULAR) for op in ("MatrixInverse", "Lu")),
    *(rejected(op, floats(2, 3)) for op in ELIMINATIONS),
    rejected("MatrixSolve", SINGULAR, floats(3, 1)),
    rejected("MatrixSolve", floats(2, 3, 3), floats(3, 1)),
)

RECTANGLES = [(1, 1), (2, 2), (4, 3, 3), (2, 6, 3), (2, 3, 6), (9, 9), (5, 1), (1, 5), (0, 2, 3), (3, 0), (0, 3)]

test_qr = table(
    *(row("Qr", floats(*shape, dtype=F64), full_matrices=full) for shape in RECTANGLES for full in FLAGS),
    *(row("Qr", floats(2, 5, 4, dtype=dtype), full_matrices=True) for dtype in TOLERANCES),
    row("Qr", np.triu(floats(3, 3))),
    row("Qr", np.zeros((3, 2), F32)),
)

# Their eigenvalues come in the same order by any method.
ORDERED = [
    floats(3, 2, 2),
    np.triu(floats(2, 3, 5, 5)),
    floats(1, 1),
    floats(0, 3, 3),
    floats(2, 0, 0),
    np.zeros((4, 4)),
]

test_spectra = table(
    *(row("Svd", floats(*shape, dtype=F64), full_matrices=full) for shape in RECTANGLES for full in FLAGS),
    *(row("Svd", floats(*shape)) for shape in [(3, 4, 4), (7, 3)]),
    *(row("Svd", floats(2, 5, 4, dtype=dtype), compute_uv=False, compare=[0]) for dtype in TOLERANCES),
    row("Svd", floats(20, 17, dtype=F64), compare=[0]),
    Row("Svd", [[1, np.inf], [2, 4]]),
    *(row("SelfAdjointEigV2", floats(4, n, n, dtype=F64)) for n in (0, 1, 2, 3, 4, 7)),
    *(row("SelfAdjointEigV2", positive_definite((2, 3, 3), dtype)) for dtype in (F32, C128)),
    *(row("SelfAdjointEigV2", positive_definite((9, 9), t), compute_v=False, compare=[0]) for t in TOLERANCES),
    row("SelfAdjointEigV2", np.diag([3.0, 1, 2])),
    rejected("SelfAdjointEigV2", floats(2, 3)),
    rejected("SelfAdjointEigV2", np.diag([1, np.nan, 2, 3])),
    Row("SelfAdjointEigV2", [[np.nan]]),
    *(row("Eig", floats(*shape, dtype=C128), Tout=C128, compare=[0]) for shape in [(2, 5, 5), (0, 0)]),
    row("Eig", np.triu(floats(3, 3)), Tout=C64, compute_v=False, compare=[0]),
    *(
        row("Eig", a.astype(real), Tout=complex_, compute_v=False, compare=[0])
        for a in ORDERED
        for real, complex_ in [(F32, C64), (F64, C128)]
    ),
    row("Eig", floats(3, 3, dtype=C64), Tout=C64, compute_v=False, compare=[0]),
    rejected("Eig", np.diag([1, np.nan, 2]).astype(F32), Tout=C64, compute_v=False),
    *(rejected("Eig", floats(*shape), Tout=C64, compute_v=flag) for shape in [(2, 3), (3,)] for flag in FLAGS),
)

test_functions = table(
    *(row("MatrixSquareRoot", dominant(*square)) for square in SQUARES),
    *(row(op, floats(3, 4, 4, dtype=t)) for op in ("MatrixSquareRoot", "MatrixLogarithm") for t in (C64, C128)),
    row("MatrixLogarithm", floats(0, 0, dtype=C64)),
    *(row("MatrixLogarithm", dominant(shape, t)) for shape in [(1, 1), (40, 2, 2), (2, 19, 19)] for t in (C64, C128)),
    row("MatrixLogarithm", np.diag([0.5, 1.5, 1 + 0.5j]).astype(C64)),
    *(rejected(op, floats(2, 3, dtype=C64)) for op in ("MatrixSquareRoot", "MatrixLogarithm")),
    rejected("MatrixSquareRoot", floats(2, 3)),
)

test_least_squares = table(
    *(
        row("MatrixSolveLs", floats(*shape, dtype=dtype), right_side(shape, dtype), 0.5, fast=fast)
        for shape, dtype in [((2, 6, 3), F32), ((2, 3, 6), C128), ((4, 4), F64), ((0, 3, 2), F32)]
        for fast in FLAGS
    ),
    row("MatrixSolveLs", SINGULAR.astype(F64), floats(3, 2, dtype=F64), 0.0, fast=False),
    rejected("MatrixSolveLs", np.ones((4, 2), F32), floats(4, 1), 0.0),
    rejected("MatrixSolveLs", floats(3, 2), floats(3, 1), -1.0),
)

GAPPED = np.array([[1, 0, 2], [3, 4, 5]], F32)
test_banded = table(
    *(
        row("BandedTriangularSolve", floats(2, n, 9, dtype=t, low=1), floats(9, 2, dtype=t), lower=low, adjoint=adjoint)
        for n, t in [(1, F32), (2, C64), (9, F64)]
        for low in FLAGS
        for adjoint in FLAGS
    ),
    *(rejected("BandedTriangularSolve", GAPPED.astype(t), floats(3, 1, dtype=t)) for t in TOLERANCES),
    *(rejected("BandedTriangularSolve", GAPPED[::-1], floats(3, 1), lower=False, adjoint=a) for a in FLAGS),
    rejected("BandedTriangularSolve", np.stack([GAPPED, GAPPED + 1]), floats(3, 1)),
    row("BandedTriangularSolve", np.stack([GAPPED + 1, GAPPED]), floats(3, 1)),
    row("BandedTriangularSolve", GAPPED, floats(3, 1), lower=False),
    row("BandedTriangularSolve", np.array([[1, np.nan, 2]], F32), floats(3, 1)),
    row("BandedTriangularSolve", GAPPED + 1, np.array([[np.inf], [1], [1]], F32)),
)

test_tridiagonal = table(
    *(
        row("TridiagonalMatMul", *(floats(2, 1, n, dtype=t, seed=k) for k in range(3)), floats(2, n, 3, dtype=t))
        for n, t in [(1, F32), (2, F64), (5, C64)]
    ),
    *(
        row("TridiagonalSolve", floats(2, 3, n, dtype=t), floats(2, n, 2, dtype=t), partial_pivoting=pivoting)
        for n, t in [(0, F32), (1, F32), (2, F32), (9, F64), (5, C128)]
        for pivoting in FLAGS
    ),
    Row("TridiagonalSolve", [[1.0, 1, 0], [1, 1, 0], [0, 1, 0]], floats(3, 1)),
    row("TridiagonalSolve", floats(3, 5), floats(5, 2), perturb_singular=True),
    *(  # Small whole numbers make many of these matrices singular.
        row("TridiagonalSolve", integers(40, 3, n, dtype=t, low=-1, high=2), floats(40, n, 2, dtype=t), **PERTURBED)
        for n, t in [(1, F32), (2, F32), (3, F64), (4, F64), (3, C64)]
    ),
    row("TridiagonalSolve", np.array([[0, 0], [1e-20, 1e-30], [0, 0]], F32), np.ones((2, 1), F32), **PERTURBED),
    row("TridiagonalSolve", np.array([[0, 0], [-1e-30, 1], [0, 0]], F32), np.full((2, 1), 1e20, F32), **PERTURBED),
    rejected("TridiagonalSolve", floats(2, 4), floats(4, 1)),
    rejected("TridiagonalMatMul", *[floats(1, 3)] * 3, floats(4, 1)),
)


def run(op, a, **attrs):
    return hlo.evaluate(*lower(Node("tested", op, attrs={"T": a.dtype, **attrs}), [a]))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=np.abs(expected).max() * 200 * np.finfo(found.dtype).eps)


def test_cholesky_of_an_indefinite_matrix_is_nan_and_spares_the_others():
    (factors,) = run("Cholesky", np.array([[[1, 2], [2, 1]], [[4, 0], [0, 1]]], F32))
    np.testing.assert_array_equal(factors, [[[np.nan, 0], [np.nan, np.nan]], [[2, 0], [0, 1]]])


AWKWARD = {
    "large": floats(21, 18),
    "complex": floats(6, 5, dtype=C128),
    "large complex": floats(17, 17, dtype=C64),
    "rank one": np.ones((5, 7)),
    "zero": np.zeros((3, 3), F32),
    "equal values": np.linalg.qr(floats(6, 6, dtype=F64))[0],
    "graded": floats(8, 8, dtype=F64) * np.geomspace(1, 1e-30, 8),
    "huge": floats(4, 4) * 1e30,
}


@pytest.mark.parametrize("a", AWKWARD.values(), ids=AWKWARD)
def test_singular_vectors_are_unitary_and_rebuild_the_matrix(a):
    values, u, v = run("XlaSvd", a)
    rank = len(values)
    assert_close((u[:, :rank] * values) @ adjoint(v[:, :rank]), a)
    assert_close(values, np.linalg.svd(a, compute_uv=False))
    for basis in (u, v):
        assert_close(adjoint(basis) @ basis, np.eye(len(basis)))


@pytest.mark.parametrize("a", AWKWARD.values(), ids=AWKWARD)
def test_eigenvectors_are_unitary_and_rebuild_the_matrix(a):
    square = a[: min(a.shape), : min(a.shape)]
    a = square + adjoint(square)
    values, vectors = run("XlaSelfAdjointEig", np.triu(a), lower=False)
    assert_close((vectors * values) @ adjoint(vectors), a)
    assert_close(values, np.linalg.eigvalsh(a))
    assert_close(adjoint(vectors) @ vectors, np.eye(len(a)))


SQUARE, SYMMETRIC = dominant((2, 3, 3), F64), positive_definite((2, 3, 3), F64)
test_other_names = table(
    *(
        row(f"Batch{op}", *inputs, like=Row(op, *inputs))
        for op, *inputs in [
            ("Cholesky", SYMMETRIC),
            ("SelfAdjointEigV2", SYMMETRIC),
            ("MatrixDeterminant", SQUARE),
            ("MatrixInverse", SQUARE),
            ("Svd", SQUARE),
            ("MatrixSolve", SQUARE, SQUARE + 1),
            ("MatrixTriangularSolve", SQUARE, SQUARE + 1),
            ("MatrixSolveLs", SQUARE, SQUARE + 1, 0.5),
        ]
    ),
    row("XlaSvd", SQUARE, like=Row("Svd", SQUARE, full_matrices=True)),
    row("XlaSelfAdjointEig", SYMMETRIC, lower=True, like=Row("SelfAdjointEigV2", SYMMETRIC)),
)
