"""Hash buckets, fingerprints and feature crosses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import I64, INDICES, STRING, U8, U64, Array, DType
from tensorkiln.ops.host_arrays import (
    as_sparse,
    column_ids,
    map_elements,
    require_splits,
    require_strings,
    row_ids,
    scalar,
    splits_of,
    total_length,
    vector,
)
from tensorkiln.ops.preconditions import require, require_min_rank, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.sparse.tensors import Sparse, sparse_arguments
from tensorkiln.ops.text.hash_functions import MASK, concatenate_fingerprints, farmhash, murmur, siphash
from tensorkiln.support import memory

host_op = HostKernels(__name__)

_FEATURE_TYPES = {I64, STRING}
_SPARSE_FEATURES = [
    "indices: N * int64",
    "values: list(sparse_types)",
    "shapes: N * int64",
    "dense_inputs: list(dense_types)",
]


def _bucket(hashes: Array, num_buckets: int) -> Array:
    require(num_buckets > 0, f"num_buckets is {num_buckets}, but must be positive")
    return np.asarray(hashes % num_buckets).astype(I64)


@host_op("StringToHashBucket", inputs=["string_tensor: string"], outputs=["output: int64"])
def string_to_hash_bucket(strings: Array, *, num_buckets: int) -> Array:
    return _bucket(map_elements(murmur, strings, dtype=U64), num_buckets)


@host_op("StringToHashBucketFast", inputs=["input: string"], outputs=["output: int64"])
def string_to_hash_bucket_fast(strings: Array, *, num_buckets: int) -> Array:
    return _bucket(farmhash(strings), num_buckets)


@host_op("StringToHashBucketStrong", inputs=["input: string"], outputs=["output: int64"])
def string_to_hash_bucket_strong(strings: Array, *, num_buckets: int, key: list[int]) -> Array:
    return _bucket(siphash(strings, key), num_buckets)


@host_op("Fingerprint", inputs=["data: T", "method: string"], outputs=["fingerprint: uint8"], T=dtypes.ALL)
def fingerprint(data: Array, method: Array) -> Array:
    require(scalar("method", method) == b"farmhash64", "method must be 'farmhash64'")
    require_min_rank("data", data, 1)
    rows = data.reshape(len(data), math.prod(data.shape[1:]))
    require_strings(len(rows), 0)
    hashes = farmhash(rows) if data.dtype == STRING else rows
    if data.dtype != STRING or rows.shape[1] != 1:
        hashes = farmhash(vector(row.tobytes() for row in hashes))
    return hashes.reshape(-1, 1).view(U8)


class _Column(NamedTuple):
    """The values of one feature, and how many of them each example has."""

    values: Array
    lengths: Array


def _sparse_columns(indices: list[Array], values: list[Array], shapes: list[Array]) -> Iterator[_Column]:
    require(len(values) == len(indices), f"there are {len(values)} values for {len(indices)} sparse inputs")
    for sparse in map(Sparse.checked, indices, values, shapes):
        require_shape("shape", sparse.shape, [2])
        memory.require_array((len(indices) + 2, sparse.shape[0]), I64)
        rows = sparse.indices[:, 0]
        yield _Column(sparse.values, np.diff(np.searchsorted(rows, np.arange(sparse.shape[0] + 1))))


def _dense_column(dense: Array) -> _Column:
    require_rank("dense_input", dense, 2)
    return _Column(dense.ravel(), np.broadcast_to(dense.shape[1], len(dense)))


def _ragged_column(values: Array, splits: Array) -> _Column:
    require_rank("ragged_values", values, 1)
    require_splits("ragged_row_splits", splits, len(values))
    return _Column(values, np.diff(splits).astype(I64))


def _cross(columns: Sequence[_Column], encode: Callable[[Array], Array]) -> tuple[list[Array], Array]:
    """Returns each column's part of every combination (the last varies fastest), and how many each example has."""
    sizes = {len(column.lengths) for column in columns}
    require(len(sizes) == 1, f"the inputs must have one batch size, but have {sorted(sizes)}")
    for column in columns:
        require(column.values.dtype in _FEATURE_TYPES, f"cannot cross {dtypes.name(column.values.dtype)} features")
    per_example = (2 * len(columns) + 3) * sizes.pop()
    memory.require_array([per_example], I64)
    combinations = np.prod([column.lengths for column in columns], axis=0, dtype=float).sum()
    # Beside each column's part, six vectors place or hash the combinations.
    memory.require_array([per_example + int(min(combinations, 2**63)) * (len(columns) + 6)], I64)
    lengths = np.prod([column.lengths for column in columns], axis=0)
    rows, remaining, parts = row_ids(lengths), column_ids(lengths), []
    for column in reversed(columns):
        remaining, place = np.divmod(remaining, column.lengths[rows])
        parts.append(encode(column.values)[splits_of(column.lengths)[rows] + place])
    return parts[::-1], lengths


def _cross_as_text(columns: Sequence[_Column], separator: bytes = b"_X_") -> tuple[Array, Array]:
    parts, lengths = _cross(
        columns, lambda values: values if values.dtype == STRING else map_elements(b"%d".__mod__, values)
    )
    number = len(parts[0])
    require_strings(
        number, sum(map(total_length, parts)) + number * len(parts) * (len(separator) + 2 * STRING.itemsize)
    )
    return map_elements(lambda *texts: separator.join(texts), *parts), lengths


def _cross_bucket(hashes: Array, num_buckets: int) -> Array:
    return _bucket(hashes, num_buckets if num_buckets > 0 else dtypes.highest(I64))


def _cross_as_hash(columns: Sequence[_Column], hash_key: int, num_buckets: int) -> tuple[Array, Array]:
    parts, lengths = _cross(columns, lambda values: farmhash(values) if values.dtype == STRING else values.astype(U64))
    hashes = reduce(concatenate_fingerprints, parts, np.array([hash_key & MASK], U64))
    return _cross_bucket(hashes, num_buckets), lengths


@host_op(
    "SparseCross", inputs=_SPARSE_FEATURES, outputs=sparse_arguments("output_", "out_type"), out_type=_FEATURE_TYPES
)
def sparse_cross(
    indices: list[Array],
    values: list[Array],
    shapes: list[Array],
    dense: list[Array],
    *,
    num_buckets: int,
    hash_key: int,
    out_type: DType,
) -> tuple[Array, Array, Array]:
    columns = [*_sparse_columns(indices, values, shapes), *map(_dense_column, dense)]
    return as_sparse(*_cross_as_text(columns) if out_type == STRING else _cross_as_hash(columns, hash_key, num_buckets))


@host_op("SparseCrossV2", inputs=[*_SPARSE_FEATURES, "sep: string"], outputs=sparse_arguments("output_", "string"))
def sparse_cross_v2(
    indices: list[Array], values: list[Array], shapes: list[Array], dense: list[Array], sep: Array
) -> tuple[Array, Array, Array]:
    columns = [*_sparse_columns(indices, values, shapes), *map(_dense_column, dense)]
    return as_sparse(*_cross_as_text(columns, scalar("sep", sep)))


@host_op(
    "SparseCrossHashed",
    inputs=[*_SPARSE_FEATURES, "num_buckets: int64", "strong_hash: bool", "salt: int64"],
    outputs=sparse_arguments("output_", "int64"),
)
def sparse_cross_hashed(
    indices: list[Array],
    values: list[Array],
    shapes: list[Array],
    dense: list[Array],
    num_buckets: Array,
    strong_hash: Array,
    salt: Array,
) -> tuple[Array, Array, Array]:
    require_shape("salt", salt, [2])
    is_strong = scalar("strong_hash", strong_hash)

    def as_bytes(column: _Column) -> _Column:
        """Turns integers into their low four bytes, which are all that TensorFlow hashes."""
        if column.values.dtype != I64:
            return column
        return column._replace(
            values=map_elements(lambda number: (number & 0xFFFFFFFF).to_bytes(4, "little"), column.values)
        )

    def encode(features: Array) -> Array:
        if features.dtype != STRING:
            return features.astype(U64)
        return siphash(features, salt.tolist()) if is_strong else farmhash(features)

    dense_columns = map(_dense_column, dense)
    columns = [
        *map(as_bytes, _sparse_columns(indices, values, shapes)),
        *(map(as_bytes, dense_columns) if is_strong else dense_columns),
    ]
    parts, lengths = _cross(columns, encode)
    hashes = reduce(concatenate_fingerprints, parts)
    return as_sparse(_cross_bucket(hashes, scalar("num_buckets", num_buckets)), lengths)


@host_op(
    "RaggedCross",
    inputs=[
        "ragged_values: list(ragged_values_types)",
        "ragged_row_splits: list(ragged_splits_types)",
        "sparse_indices: Nsparse * int64",
        "sparse_values: list(sparse_values_types)",
        "sparse_shape: Nsparse * int64",
        "dense_inputs: list(dense_types)",
    ],
    outputs=["output_values: out_values_type", "output_row_splits: out_row_splits_type"],
    out_values_type=_FEATURE_TYPES,
    out_row_splits_type=INDICES,
)
def ragged_cross(
    ragged_values: list[Array],
    ragged_splits: list[Array],
    indices: list[Array],
    values: list[Array],
    shapes: list[Array],
    dense: list[Array],
    *,
    input_order: str,
    num_buckets: int,
    hash_key: int,
    out_values_type: DType,
    out_row_splits_type: DType,
) -> tuple[Array, Array]:
    require(len(ragged_values) == len(ragged_splits), "each ragged input needs values and row splits")
    kinds = "D" * len(dense) + "R" * len(ragged_values) + "S" * len(indices)
    require(sorted(input_order) == list(kinds), f"input_order is {input_order!r}, but the inputs are {kinds!r}")
    sources = {
        "D": map(_dense_column, dense),
        "R": map(_ragged_column, ragged_values, ragged_splits),
        "S": _sparse_columns(indices, values, shapes),
    }
    columns = [next(sources[kind]) for kind in input_order]
    is_text = out_values_type == STRING
    crosses, lengths = _cross_as_text(columns) if is_text else _cross_as_hash(columns, hash_key, num_buckets)
    return crosses, splits_of(lengths, out_row_splits_type)
