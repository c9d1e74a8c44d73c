"""Feature crosses: for each example, every combination of one value from each feature. The last varies fastest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32, I64, INDICES, STRING, U32, U64, DType
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.hash_functions import MURMUR_FACTOR
from tensorkiln.hlo.routines.formatting import FormatValues
from tensorkiln.hlo.routines.strings import JoinStrings
from tensorkiln.hlo.sizes import product
from tensorkiln.limits import MAX_LATE_SIZE
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.sparse.entries import Entries
from tensorkiln.ops.sparse.rows import Partition, count_rows
from tensorkiln.ops.sparse.tensors import sparse_arguments
from tensorkiln.ops.text.hashing import bucket, farmhash, siphash

op = Lowerings(__name__, cpu_only=True)

_FEATURE_TYPES = {I64, STRING}
_SPARSE_FEATURES = [
    "indices: N * int64",
    "values: list(sparse_types)",
    "shapes: N * int64",
    "dense_inputs: list(dense_types)",
]
_SEPARATOR = b"_X_"
_LIKELY_BATCH = 64


class _Feature(NamedTuple):
    values: Value  # a matrix if it is dense
    rows: Partition | None = None


class _Cross(NamedTuple):
    """The combinations of a batch."""

    values: Value
    rows: Partition
    places: Sequence[Value]  # of each value: its row, and its place in that

    def as_sparse(self) -> tuple[Value, Value, Value]:
        (width,) = hlo.reduce([self.rows.ends - self.rows.starts], [0], [0], hlo.maximum)
        return hlo.stack(self.places, 1), self.values, hlo.stack([hlo.constant(self.rows.height, I64), width])


def _features(
    context: LoweringContext,
    sparse: tuple[list[Value], list[Value], list[Value]],
    dense: list[Value],
    ragged: Sequence[tuple[Value, Value]] = (),
) -> dict[str, list[_Feature]]:
    """Checks the inputs, and gives those of each kind under its initial."""
    indices, values, shapes = sparse
    require(len(values) == len(indices), f"there are {len(values)} values for {len(indices)} sparse inputs")
    require(values or dense or ragged, "needs at least one feature")
    for x in (*values, *dense, *(x for x, _ in ragged)):
        require(x.dtype in _FEATURE_TYPES, f"cannot cross {dtypes.name(x.dtype)} features")
    for x in dense:
        require_rank("dense_input", x, 2)
    for shape in shapes:
        require_shape("shape", shape, [2])
    partitions = [Partition.checked("ragged_row_splits", splits) for _, splits in ragged]
    for (x, _), rows in zip(ragged, partitions):
        require_rank("ragged_values", x, 1)
        rows.check_total("ragged_row_splits", x.size)
    entries = list(map(Entries.checked, *sparse))
    heights = [*(x.shape[0] for x in dense), *(rows.height for rows in partitions)]
    batch = heights[0] if heights else entries[0].size(context, 0, _LIKELY_BATCH)
    for height in heights:
        require(height == batch, f"the inputs must have one batch size, but have {batch} and {height}")
    for stated in (x.sizes[0] for x in entries):
        hlo.check(hlo.equal(stated, batch), f"the inputs must have one batch size, but have {batch} and ", stated)
    return {
        "D": [_Feature(hlo.reshape(x, [batch, x.shape[1]])) for x in dense],
        "R": [
            _Feature(x, Partition(hlo.reshape(rows.splits, [batch + 1]))) for (x, _), rows in zip(ragged, partitions)
        ],
        "S": [_Feature(x.values, Partition.of_lengths(count_rows(x.columns[0], batch)[0])) for x in entries],
    }


def _even_rows(batch: Dim, width: Dim) -> Partition:
    return Partition(hlo.iota(I64, [batch + 1]) * width)


def _cross_dense(matrices: Sequence[Value], combine: Callable[[Sequence[Value]], Value]) -> _Cross:
    batch, widths = matrices[0].shape[0], [x.shape[1] for x in matrices]
    width, parts = product(widths), []
    for i, x in enumerate(matrices):
        repeated = hlo.broadcast(x, [batch, product(widths[:i]), widths[i], product(widths[i + 1 :])], [0, 2])
        parts.append(hlo.reshape(repeated, [batch * width]))
    places = [hlo.reshape(hlo.iota(I64, [batch, width], axis), [batch * width]) for axis in (0, 1)]
    return _Cross(combine(parts), _even_rows(batch, width), places)


def _cross(
    context: LoweringContext, features: Sequence[_Feature], combine: Callable[[Sequence[Value]], Value]
) -> _Cross:
    """`combine` gets a vector for each feature, with its part of every combination."""
    if not any(x.rows for x in features):
        return _cross_dense([x.values for x in features], combine)
    partitions = [x.rows or _even_rows(*x.values.shape) for x in features]
    # No product can wrap, and a total that has been capped is refused as a size.
    lengths = [hlo.minimum(x.ends - x.starts, MAX_LATE_SIZE + 1) for x in partitions]
    result = Partition.of_lengths(reduce(lambda a, b: hlo.minimum(a * b, MAX_LATE_SIZE + 1), lengths))
    rows, places = result.places(result.count(context, 4 * result.height))
    remaining, parts = hlo.convert(places, I32), []
    for (values, _), partition, length in reversed(list(zip(features, partitions, lengths))):
        count = hlo.convert(hlo.gather(length, [rows]), I32)
        chosen = hlo.gather(partition.splits, [rows]) + hlo.convert(hlo.remainder(remaining, count), I64)
        parts.append(hlo.gather(hlo.reshape(values, [values.size]), [chosen]))
        remaining = hlo.divide(remaining, count)
    return _Cross(combine(parts[::-1]), result, (rows, places))


def _encoded(features: Sequence[_Feature], encode: Callable[[Value], Value]) -> list[_Feature]:
    return [x._replace(values=encode(x.values)) for x in features]


def _as_text(values: Value) -> Value:
    return values if values.dtype == STRING else FormatValues((values,), "", 0, 0, "d")


def _as_hashes(values: Value) -> Value:
    return farmhash(values) if values.dtype == STRING else hlo.bitcast(values, U64)


def _concatenate_fingerprints(first: Value, second: Value) -> Value:
    """Computes TensorFlow's FingerprintCat64."""

    def mix(x: Value) -> Value:
        return x ^ x >> 47

    factor = hlo.constant(MURMUR_FACTOR, U64)
    return mix(mix((first ^ factor ^ mix(second * factor) * factor) * factor) * factor)


def _cross_with_key(
    context: LoweringContext, features: Sequence[_Feature], dtype: DType, hash_key: int, num_buckets: int
) -> _Cross:
    if dtype == STRING:
        return _cross(context, _encoded(features, _as_text), lambda parts: JoinStrings(tuple(parts), _SEPARATOR))

    def combine(parts: Sequence[Value]) -> Value:
        hashes = reduce(_concatenate_fingerprints, parts, hlo.constant(np.array(hash_key, I64).astype(U64)))
        return bucket(hashes, num_buckets if num_buckets > 0 else dtypes.highest(I64))

    return _cross(context, _encoded(features, _as_hashes), combine)


@op("SparseCross", inputs=_SPARSE_FEATURES, outputs=sparse_arguments("output_", "out_type"), out_type=_FEATURE_TYPES)
def sparse_cross(
    indices: list[Value],
    values: list[Value],
    shapes: list[Value],
    dense: list[Value],
    *,
    num_buckets: int,
    hash_key: int,
    out_type: DType,
    context: LoweringContext,
) -> tuple[Value, Value, Value]:
    features = _features(context, (indices, values, shapes), dense)
    return _cross_with_key(context, features["S"] + features["D"], out_type, hash_key, num_buckets).as_sparse()


@op("SparseCrossV2", inputs=[*_SPARSE_FEATURES, "sep: string"], outputs=sparse_arguments("output_", "string"))
def sparse_cross_v2(
    indices: list[Value],
    values: list[Value],
    shapes: list[Value],
    dense: list[Value],
    sep: Value,
    *,
    context: LoweringContext,
) -> tuple[Value, Value, Value]:
    def combine(parts: Sequence[Value]) -> Value:
        return JoinStrings(tuple(x for part in parts for x in (sep, part))[1:])

    require_rank("sep", sep, 0)
    features = _features(context, (indices, values, shapes), dense)
    return _cross(context, _encoded(features["S"] + features["D"], _as_text), combine).as_sparse()


def _hash_low_bytes(hash_rows: Callable[[Value], Value], values: Value) -> Value:
    """Hashes strings, or the low four bytes of integers, which are all that TensorFlow reads."""
    if values.dtype == STRING:
        return hash_rows(values)
    return hlo.reshape(hash_rows(hlo.reshape(hlo.convert(values, U32), [values.size, 1])), values.shape)


@op(
    "SparseCrossHashed",
    inputs=[*_SPARSE_FEATURES, "num_buckets: int64", "strong_hash: bool", "salt: int64"],
    outputs=sparse_arguments("output_", "int64"),
)
def sparse_cross_hashed(
    indices: list[Value],
    values: list[Value],
    shapes: list[Value],
    dense: list[Value],
    num_buckets: Value,
    strong_hash: Value,
    salt: Value,
    *,
    context: LoweringContext,
) -> tuple[Value, Value, Value]:
    require_shape("salt", salt, [2])
    require_rank("strong_hash", strong_hash, 0)
    require_rank("num_buckets", num_buckets, 0)
    is_strong = context.known(strong_hash)

    def encode(weak: Callable[[Value], Value], x: Value) -> Value:
        strong = partial(_hash_low_bytes, partial(siphash, key=salt))
        if is_strong is None:
            return hlo.select(strong_hash, strong(x), weak(x))
        return strong(x) if is_strong else weak(x)

    def combine(parts: Sequence[Value]) -> Value:
        count = hlo.select(num_buckets > 0, num_buckets, dtypes.highest(I64))
        return bucket(reduce(_concatenate_fingerprints, parts), hlo.bitcast(count, U64))

    features = _features(context, (indices, values, shapes), dense)
    hashed = _encoded(features["S"], partial(encode, partial(_hash_low_bytes, farmhash)))
    return _cross(context, hashed + _encoded(features["D"], partial(encode, _as_hashes)), combine).as_sparse()


@op(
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
    ragged_values: list[Value],
    ragged_splits: list[Value],
    indices: list[Value],
    values: list[Value],
    shapes: list[Value],
    dense: list[Value],
    *,
    input_order: str,
    num_buckets: int,
    hash_key: int,
    out_values_type: DType,
    out_row_splits_type: DType,
    context: LoweringContext,
) -> tuple[Value, Value]:
    require(len(ragged_values) == len(ragged_splits), "each ragged input needs values and row splits")
    kinds = "D" * len(dense) + "R" * len(ragged_values) + "S" * len(indices)
    require(sorted(input_order) == list(kinds), f"input_order is {input_order!r}, but the inputs are {kinds!r}")
    features = _features(context, (indices, values, shapes), dense, list(zip(ragged_values, ragged_splits)))
    ordered = [features[kind].pop(0) for kind in input_order]
    cross = _cross_with_key(context, ordered, out_values_type, hash_key, num_buckets)
    return cross.values, hlo.convert(cross.rows.splits, out_row_splits_type)
