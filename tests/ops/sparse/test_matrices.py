"""CSR matrices, and the map of sparse tensors."""

import itertools

import numpy as np
import pytest
from support.differential import floats
from support.engine_testing import Engines
from support.twins import raw, tf, tf1, twins

from tensorkiln.dtypes import C64, F32


@pytest.fixture(autouse=True)
def graph():
    with twins():
        yield


def thinned(*shape, dtype=F32, seed=0):
    return floats(*shape, dtype=dtype, seed=seed) * (floats(*shape, seed=seed + 1) > 0.5)


def csr(x):
    return raw.DenseToCSRSparseMatrix(dense_input=x, indices=np.argwhere(x))


def entries(matrix, dtype=F32):
    return raw.CSRSparseMatrixToSparseTensor(sparse_matrix=matrix, type=dtype)


def hidden(x):
    return tf1.placeholder_with_default(x, None)


@pytest.mark.parametrize("shape", [(4, 5), (3, 4, 5), (0, 2)])
def test_conversions(shape):
    x = thinned(*shape, dtype=C64)
    matrix = raw.SparseTensorToCSRSparseMatrix(indices=np.argwhere(x), values=x[x != 0], dense_shape=shape)
    fetches = [
        entries(csr(x), C64),
        raw.CSRSparseMatrixToDense(sparse_input=matrix, type=C64),
        raw.SparseMatrixNNZ(sparse_matrix=matrix),
        raw.CSRSparseMatrixComponents(csr_sparse_matrix=matrix, index=len(shape) - 2, type=C64),
        entries(raw.SparseMatrixTranspose(input=matrix, conjugate=True, type=C64), C64),
    ]
    Engines(["auto"]).agree(fetches)


@pytest.mark.parametrize(("left", "right"), [((), ()), ((3,), (3,)), ((1,), (3,)), ((3,), (1,))])
def test_products(left, right):
    a, b, fetches = thinned(*left, 5, 5, dtype=C64), thinned(*right, 5, 5, dtype=C64, seed=4), []
    for flips in itertools.product(*([{}, {f"transpose_{x}": True}, {f"adjoint_{x}": True}] for x in "ab")):
        flips = flips[0] | flips[1]
        fetches += entries(raw.SparseMatrixSparseMatMul(a=csr(a), b=csr(b), type=C64, **flips), C64)
        if left == right:
            outputs = {"transpose_output": len(flips) == 1, "conjugate_output": "adjoint_a" in flips}
            fetches.append(raw.SparseMatrixMatMul(a=csr(a), b=b, **flips, **outputs))
    Engines(["auto"]).agree(fetches)


@pytest.mark.parametrize("dtype", [F32, C64])
def test_a_cholesky_factor_has_tensorflows_entries(dtype):
    x = np.tril(thinned(2, 7, 7, dtype=dtype), -1) + 9 * np.eye(7, dtype=dtype)
    factor = raw.SparseMatrixSparseCholesky(input=csr(x), permutation=[[3, 0, 6, 1, 2, 5, 4], [*range(7)]], type=dtype)
    fetches = entries(factor, dtype)
    Engines(["auto"]).agree(fetches)


def test_the_minimum_degree_order_is_tensorflows():
    def pattern(size, density):
        is_entry = floats(6, size, size, low=0, high=1) < density
        return (is_entry | np.eye(size, dtype=bool) & (floats(6, size, 1) > -1.8)).astype(F32)

    patterns = [pattern(size, density) for size in (1, 2, 6, 15, 60) for density in (0.03, 0.1, 0.3, 0.8)]
    fetches = [raw.SparseMatrixOrderingAMD(input=csr(x)) for x in (*patterns, patterns[-3][0])]
    Engines(["auto"]).agree(fetches)


def test_matrices_that_do_not_fit():
    matrix, square = csr(thinned(4, 5)), csr(-np.eye(2, dtype=F32))
    oblong = raw.DenseToCSRSparseMatrix(
        dense_input=tf1.placeholder_with_default(floats(2, 3), [None, None]), indices=[[0, 1]]
    )
    failing = [
        raw.SparseTensorToCSRSparseMatrix(indices=[[0, 5]], values=[1.0], dense_shape=[4, 5], name="bad").op,
        raw.SparseMatrixOrderingAMD(input=oblong, name="bad"),
        raw.SparseMatrixMatMul(a=matrix, b=hidden(floats(4, 2)), name="bad"),
        raw.CSRSparseMatrixComponents(csr_sparse_matrix=matrix, index=1, type=F32, name="bad"),
        raw.SparseMatrixSparseCholesky(input=square, permutation=[0, 1], type=F32, name="bad").op,
    ]
    engines = Engines(["auto"])
    for step in failing:
        engines.all_fail(step, at="bad")


def test_sparse_tensors_are_kept_under_handles():
    parts = {"sparse_indices": [[1, 0], [1, 2], [3, 1]], "sparse_values": ["a", "b", "c"], "sparse_shape": [4, 3]}
    rows = raw.AddManySparseToTensorsMap(**parts, name="map")
    one = raw.AddSparseToTensorsMap(sparse_indices=[[6]], sparse_values=["d"], sparse_shape=[7], shared_name="map")
    handles = np.array([4, 2, 0, 1])
    taken = raw.TakeManySparseFromTensorsMap(sparse_handles=handles, dtype=tf.string, shared_name="map", name="take")
    engines = Engines(["auto", "dataflow"])
    for step in (rows, one, taken):
        engines.agree(step)
    engines.all_fail(taken, at="take")
