"""TensorFlow's CSR matrices: a sparse matrix, or a batch of them, as one variant."""

from __future__ import annotations

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import COMPLEX, F32, F64, I32, I64, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, column_ids, require_below, row_ids, rows_of, scalar
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import HostValue, Variant
from tensorkiln.ops.sparse.minimum_degree import minimum_degree_order
from tensorkiln.ops.sparse.tensors import Sparse
from tensorkiln.support import deadlines, memory
from tensorkiln.support.records import dataclass

host_op = HostKernels(__name__)

_TYPES = COMPLEX | {F32, F64}
_TRANSPOSITIONS = dict.fromkeys(["transpose_a", "transpose_b", "adjoint_a", "adjoint_b"], False)
_PRODUCTS_AT_ONCE = 1 << 16


@dataclass(frozen=True, eq=False)
class _Matrices(Variant):
    """The entries of a batch, in the order of their matrices and rows. A lone matrix is a batch of one."""

    places: Array  # the matrix, row and column of each entry
    values: Array
    dense_shape: tuple[int, ...]

    @classmethod
    def of(cls, sparse: Sparse) -> _Matrices:
        shape = tuple(sparse.shape.tolist())
        require(len(shape) in (2, 3), f"a sparse matrix must have rank 2 or 3, but has shape {list(shape)}")
        require(max(shape) < 2**31, f"a sparse matrix of shape {list(shape)} is too large")
        places = np.pad(sparse.indices, [(0, 0), (3 - len(shape), 0)])
        order = np.lexsort([places[:, 1], places[:, 0]])
        return cls(places[order], sparse.values[order], shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        return (1, *self.dense_shape)[-3:]

    @property
    def row_numbers(self) -> Array:
        """Numbers each entry's row through the whole batch."""
        return self.places[:, 0] * self.sizes[1] + self.places[:, 1]

    def dense(self) -> Array:
        result = memory.zeros(self.sizes, self.values.dtype)
        result[*self.places.T] = self.values
        return result

    def transposed(self, *, conjugate: bool) -> _Matrices:
        *batch, rows, columns = self.dense_shape
        order = np.lexsort([self.places[:, 2], self.places[:, 0]])
        values = self.values.conj() if conjugate else self.values
        return _Matrices(self.places[order][:, [0, 2, 1]], values[order], (*batch, columns, rows))

    def repeated(self, count: int) -> _Matrices:
        """Broadcasts a batch of one."""
        if self.sizes[0] == count:
            return self
        memory.require(count * (self.places.nbytes + self.values.nbytes))
        places = np.tile(self.places, (count, 1))
        places[:, 0] = np.arange(len(places)) // max(len(self.values), 1)
        return _Matrices(places, np.tile(self.values, count), (count, *self.sizes[1:]))


def _as_matrices(x: HostValue, dtype: DType | None = None) -> _Matrices:
    if not isinstance(x, _Matrices):
        raise InvalidArgumentError("the input is not a CSR matrix")
    found = x.values.dtype
    if dtype is not None and found != dtype:
        raise InvalidArgumentError(f"the matrix holds {dtypes.name(found)}, not {dtypes.name(dtype)}")
    return x


@host_op(
    "SparseTensorToCSRSparseMatrix",
    inputs=["indices: int64", "values: T", "dense_shape: int64"],
    outputs=["sparse_matrix: variant"],
    T=_TYPES,
)
def from_sparse(*parts: Array) -> _Matrices:
    return _Matrices.of(Sparse.bounded(*parts))


@host_op(
    "DenseToCSRSparseMatrix", inputs=["dense_input: T", "indices: int64"], outputs=["sparse_output: variant"], T=_TYPES
)
def from_dense(x: Array, indices: Array) -> _Matrices:
    require_rank("dense_input", x, 2, 3)
    require_shape("indices", indices, (*indices.shape[:1], x.ndim))
    require_rank("indices", indices, 2)
    require_below("indices", indices, shape := np.array(x.shape, I64))
    return _Matrices.of(Sparse(indices, x[*indices.T], shape))


@host_op(
    "CSRSparseMatrixToSparseTensor",
    inputs=["sparse_matrix: variant"],
    outputs=["indices: int64", "values: type", "dense_shape: int64"],
    type=_TYPES,
)
def to_sparse(x: HostValue, *, type: DType) -> Sparse:
    a = _as_matrices(x, type)
    return Sparse(a.places[:, -len(a.dense_shape) :].copy(), a.values, np.array(a.dense_shape, I64))


@host_op("CSRSparseMatrixToDense", inputs=["sparse_input: variant"], outputs=["dense_output: type"], type=_TYPES)
def to_dense(x: HostValue, *, type: DType) -> Array:
    a = _as_matrices(x, type)
    return a.dense().reshape(a.dense_shape)


@host_op(
    "CSRSparseMatrixComponents",
    inputs=["csr_sparse_matrix: variant", "index: int32"],
    outputs=["row_ptrs: int32", "col_inds: int32", "values: type"],
    type=_TYPES,
)
def components(x: HostValue, index: Array, *, type: DType) -> tuple[Array, Array, Array]:
    a, number = _as_matrices(x, type), scalar("index", index)
    require_below("index", index, a.sizes[0])
    memory.require_array([3, a.sizes[1]], I64)
    _, rows, columns = a.places[own := a.places[:, 0] == number].T
    return rows.searchsorted(np.arange(a.sizes[1] + 1)).astype(I32), columns.astype(I32), a.values[own]


@host_op("SparseMatrixNNZ", inputs=["sparse_matrix: variant"], outputs=["nnz: int32"])
def count_entries(x: HostValue) -> Array:
    a = _as_matrices(x)
    memory.require_array([2, a.sizes[0]], I64)
    return np.bincount(a.places[:, 0], minlength=a.sizes[0]).astype(I32).reshape(a.dense_shape[:-2])


@host_op(
    "SparseMatrixTranspose",
    inputs=["input: variant"],
    outputs=["output: variant"],
    attrs={"conjugate": False},
    type=_TYPES,
)
def transpose(x: HostValue, *, conjugate: bool, type: DType) -> _Matrices:
    return _as_matrices(x, type).transposed(conjugate=conjugate)


def _is_flipped(side: str, transposes: bool, adjoins: bool) -> bool:
    require(not (transposes and adjoins), f"transpose_{side} and adjoint_{side} cannot both be true")
    return transposes or adjoins


def _oriented(a: _Matrices, side: str, transposes: bool, adjoins: bool) -> _Matrices:
    return a.transposed(conjugate=adjoins) if _is_flipped(side, transposes, adjoins) else a


def _product_shape(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
    batches = {*left[:-2], *right[:-2]} - {1}
    fits = left[-1] == right[-2] and len(batches) <= 1
    require(fits, f"cannot multiply matrices of shapes {list(left)} and {list(right)}")
    return (*(tuple(batches) or max(left[:-2], right[:-2])), left[-2], right[-1])


@host_op(
    "SparseMatrixMatMul",
    inputs=["a: variant", "b: T"],
    outputs=["output: T"],
    attrs={**_TRANSPOSITIONS, "transpose_output": False, "conjugate_output": False},
    T=_TYPES,
)
def multiply_dense(
    x: HostValue,
    b: Array,
    *,
    transpose_a: bool,
    transpose_b: bool,
    adjoint_a: bool,
    adjoint_b: bool,
    transpose_output: bool,
    conjugate_output: bool,
) -> Array:
    a = _oriented(_as_matrices(x, b.dtype), "a", transpose_a, adjoint_a)
    require_rank("b", b, len(a.dense_shape))
    if _is_flipped("b", transpose_b, adjoint_b):
        b = b.conj().mT if adjoint_b else b.mT
    shape = _product_shape(a.dense_shape, b.shape)
    result = memory.zeros((1, *shape)[-3:], b.dtype)
    a, b = a.repeated(len(result)), np.broadcast_to(b, (len(result), *b.shape[-2:]))
    step = max(_PRODUCTS_AT_ONCE // max(shape[-1], 1), 1)
    for start in range(0, len(a.values), step):
        deadlines.check()
        batch, rows, columns = a.places[start : start + step].T
        np.add.at(result, (batch, rows), a.values[start : start + step, None] * b[batch, columns])
    result = (result.conj() if conjugate_output else result).reshape(shape)
    return result.mT.copy() if transpose_output else result


@host_op(
    "SparseMatrixSparseMatMul",
    inputs=["a: variant", "b: variant"],
    outputs=["c: variant"],
    attrs=_TRANSPOSITIONS,
    type=_TYPES,
)
def multiply_sparse(
    x: HostValue, y: HostValue, *, type: DType, transpose_a: bool, transpose_b: bool, adjoint_a: bool, adjoint_b: bool
) -> _Matrices:
    a = _oriented(_as_matrices(x, type), "a", transpose_a, adjoint_a)
    b = _oriented(_as_matrices(y, type), "b", transpose_b, adjoint_b)
    shape = _product_shape(a.dense_shape, b.dense_shape)
    a, b = (side.repeated((1, *shape)[-3]) for side in (a, b))
    # Each entry of `a` meets the entries in one row of `b`.
    rows, wanted = b.row_numbers, a.places[:, 0] * b.sizes[1] + a.places[:, 2]
    starts = rows.searchsorted(wanted)
    lengths = rows.searchsorted(wanted, "right") - starts
    memory.require_array([16, lengths.sum()], I64)
    left = row_ids(lengths)
    right = starts[left] + column_ids(lengths)
    places, sums = np.unique(np.column_stack([a.places[left, :2], b.places[right, 2]]), axis=0, return_inverse=True)
    values = np.zeros(len(places), type)
    np.add.at(values, sums.ravel(), a.values[left] * b.values[right])
    return _Matrices(places[values != 0], values[values != 0], shape)


def _require_square(a: _Matrices) -> None:
    require(a.sizes[1] == a.sizes[2], f"the matrices must be square, but have shape {list(a.dense_shape)}")


@host_op("SparseMatrixOrderingAMD", inputs=["input: variant"], outputs=["output: int32"])
def ordering(x: HostValue) -> Array:
    """Reads only the lower triangles."""
    _require_square(a := _as_matrices(x))
    count, size, _ = a.sizes
    memory.require((size * 4 + len(a.places)) * ARRAY_OVERHEAD)
    orders = memory.zeros((count, size), I32)
    lower = a.places[a.places[:, 1] >= a.places[:, 2]]
    places = np.unique(np.concatenate([lower, lower[:, [0, 2, 1]]]), axis=0)
    for number in range(count if size else 0):
        _, rows, columns = places[slice(*places[:, 0].searchsorted([number, number + 1]))].T
        orders[number] = minimum_degree_order(rows_of(columns, rows.searchsorted(np.arange(size + 1))))
    return orders.reshape(a.dense_shape[:-1])


def _filled(pattern: Array) -> Array:
    """Finds where the Cholesky factor of a matrix with these entries has its own."""
    pattern = np.tril(pattern) | np.eye(len(pattern), dtype=bool)
    for column in range(len(pattern)):
        below = np.flatnonzero(pattern[:, column])[1:]
        pattern[below, below[:1]] = True
    return pattern


@host_op(
    "SparseMatrixSparseCholesky",
    inputs=["input: variant", "permutation: int32"],
    outputs=["output: variant"],
    type=_TYPES,
)
def cholesky(x: HostValue, permutation: Array, *, type: DType) -> _Matrices:
    """Factors each matrix as a dense one."""
    a = _as_matrices(x, type)
    _require_square(a)
    count, size, _ = a.sizes
    require_shape("permutation", permutation, a.dense_shape[:-1])
    require((np.sort(permutation) == np.arange(size)).all(), "permutation must hold each row's number once")
    memory.require_array([count + 4, size, size], type)
    factors, patterns = a.dense(), _Matrices(a.places, np.ones(len(a.values), bool), a.dense_shape).dense()
    for number, order in enumerate(permutation.reshape(count, size)):
        deadlines.check()
        lower, present, permuted = np.tril(factors[number]), np.tril(patterns[number]), np.ix_(order, order)
        try:
            factors[number] = np.linalg.cholesky((lower + np.tril(lower, -1).conj().T)[permuted])
        except np.linalg.LinAlgError:
            raise InvalidArgumentError(f"matrix {number} is not positive definite") from None
        patterns[number] = _filled((present | present.T)[permuted])
    memory.require_array([4, np.count_nonzero(patterns)], I64)
    return _Matrices(np.argwhere(patterns), factors[patterns], a.dense_shape)
