"""Sparse tensors as three strings or variants each, which is how input pipelines batch them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import ALL, I64, STRING, U8, VARIANT, Array, DType
from tensorkiln.formats import tensors
from tensorkiln.formats.wire import content_header
from tensorkiln.hlo import Value
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, elements, string, variants, vector
from tensorkiln.ops.io.parsing import parse_tensor, tensor_proto
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels, Lowerings, Signature
from tensorkiln.ops.shape_rules import (
    ResultShape,
    SparseShapes,
    Unknown,
    sparse_shapes,
)
from tensorkiln.ops.sparse.entries import check_parts
from tensorkiln.ops.sparse.tensors import Sparse, sparse_arguments
from tensorkiln.support import memory
from tensorkiln.support.encoding import varints

op = Lowerings(__name__, cpu_only=True)
host_op = HostKernels(__name__)

_SERIALIZE = Signature(
    inputs=sparse_arguments("sparse_"),
    outputs=["serialized_sparse: out_type"],
    attrs={"out_type": STRING},
    T=ALL,
    out_type={STRING, VARIANT},
)
_DESERIALIZED = sparse_arguments("sparse_", "dtype")


def _serialized(part: Array) -> bytes:
    """Writes a TensorProto that, unlike SerializeTensor's, holds even strings as plain content."""
    if part.dtype == STRING:
        texts = elements(part)
        content = varints(*map(len, texts)) + b"".join(texts)
    else:
        content = part.tobytes()
    return content_header(part.dtype, part.shape, len(content)) + content


def _serialized_runs(array: Array, splits: Array) -> list[bytes]:
    """Serialises the rows between each two splits."""
    if array.dtype == STRING:
        return [_serialized(array[start:stop]) for start, stop in pairwise(splits.tolist())]
    content, row_bytes, lengths = array.tobytes(), array[:1].nbytes, np.diff(splits).tolist()
    headers = {n: content_header(array.dtype, (n, *array.shape[1:]), n * row_bytes) for n in set(lengths)}
    return [headers[n] + content[at : at + n * row_bytes] for n, at in zip(lengths, (splits * row_bytes).tolist())]


def _held(item: object, dtype: DType) -> Array:
    require(isinstance(item, np.ndarray) and item.dtype == dtype, "the input holds no sparse tensor of this type")
    return np.asarray(item)


def _joined(parts: Iterable[Array]) -> tuple[list[tuple[int, ...]], Array]:
    shapes, flat, size, budget = [], [], 0, memory.budget()
    for part in parts:
        budget.require(2 * (size := size + part.nbytes))  # The parts, and their concatenation.
        shapes.append(part.shape)
        flat.append(part.ravel())
    return shapes, np.concatenate(flat)


def _deserialized(column: Array, dtype: DType) -> tuple[list[tuple[int, ...]], Array]:
    """Gives the shape of each tensor in a vector, and all their elements in turn."""
    if column.dtype != STRING:
        return _joined(_held(item, dtype) for item in column["variant"])
    records = column.tolist()
    memory.require(2 * sum(map(len, records)))
    if dtype != STRING:
        # Records of one length mostly start alike, and then only one of them needs parsing.
        shapes, headers = {}, {}
        for length, record in {len(record): record for record in records}.items():
            part = parse_tensor(string(record), out_type=dtype)
            header = content_header(dtype, part.shape, part.nbytes)
            if len(header) + part.nbytes != length:
                break
            shapes[length], headers[length] = part.shape, header
        else:
            if all(record.startswith(headers[len(record)]) for record in records):
                content = np.frombuffer(bytearray().join([x[len(headers[len(x)]) :] for x in records]), U8)
                flat = tensors.from_content(content, dtype, (len(content) // dtype.itemsize,))
                return [shapes[len(record)] for record in records], flat
    return _joined(parse_tensor(string(record), out_type=dtype) for record in records)


@op("SerializeSparse", _SERIALIZE)
def serialized_parts(*parts: Value) -> Value:
    check_parts(*parts)
    return hlo.stack([tensor_proto(part, lists_strings=False) for part in parts])


@host_op("SerializeSparse")
def serialize_sparse(*parts: Array, out_type: DType = STRING) -> Array:
    sparse = Sparse.checked(*parts)
    return variants(sparse) if out_type == VARIANT else vector(map(_serialized, sparse))


@host_op("SerializeManySparse", _SERIALIZE)
def serialize_many_sparse(indices: Array, values: Array, shape: Array, *, out_type: DType = STRING) -> Array:
    Sparse.bounded(indices, values, shape)
    require(shape.size >= 2, f"the input has rank {shape.size}, but needs at least 2")
    require((np.diff(indices[:, 0]) >= 0).all(), "the indices are out of order")
    memory.require(int(shape[0]) * (3 * ARRAY_OVERHEAD + shape.nbytes))
    serialized = np.empty((shape[0], 3), out_type)
    splits = np.searchsorted(indices[:, 0], np.arange(shape[0] + 1))
    if out_type == VARIANT:
        for row, entries in enumerate(map(slice, splits, splits[1:])):
            serialized[row] = variants([indices[entries, 1:], values[entries], shape[1:]])
    else:
        serialized[:, 0] = vector(_serialized_runs(indices[:, 1:], splits))
        serialized[:, 1] = vector(_serialized_runs(values, splits))
        serialized[:, 2] = string(_serialized(shape[1:]))
    return serialized


@host_op(
    "DeserializeSparse",
    inputs=["serialized_sparse: Tserialized"],
    outputs=_DESERIALIZED,
    attrs={"Tserialized": STRING},
    Tserialized={STRING, VARIANT},
)
def deserialize_sparse(serialized: Array, *, dtype: DType) -> Sparse:
    require(serialized.shape[-1:] == (3,) and serialized.size, "serialized_sparse must hold triples")
    batch, columns = serialized.shape[:-1], serialized.reshape(-1, 3).T
    layouts, (indices, values, shapes) = zip(*map(_deserialized, columns, [I64, dtype, I64]))
    for of_indices, of_values, of_shape in dict.fromkeys(zip(*layouts)):
        fits = len(of_values) == len(of_shape) == 1 and of_indices == of_values + of_shape
        require(
            fits, f"parts of shapes {list(of_indices)}, {list(of_values)} and {list(of_shape)} are no sparse tensor"
        )
    require(len(set(layouts[2])) == 1, "the sparse tensors must have one rank")
    require((shapes >= 0).all(), "a sparse tensor has a negative size")
    lengths, (rank,) = [length for (length,) in layouts[1]], layouts[2][0]
    memory.require_array((2, len(values), len(batch) + rank), I64)
    places = np.indices(batch, I64).reshape(len(batch), len(lengths)).T.repeat(lengths, 0)
    shape = np.array([*batch, *shapes.reshape(len(lengths), rank).max(0)], I64)
    return Sparse(np.hstack([places, indices.reshape(len(values), rank)]), values, shape)


@host_op("DeserializeManySparse", inputs=["serialized_sparse: string"], outputs=_DESERIALIZED)
def deserialize_many_sparse(serialized: Array, *, dtype: DType) -> Sparse:
    require_rank("serialized_sparse", serialized, 2)
    return deserialize_sparse(serialized, dtype=dtype)


@host_op.shapes("SerializeSparse", when=lambda attrs: attrs["out_type"] == VARIANT)
def triple_shape(*parts: Value) -> ResultShape:
    return (3,)


@host_op.shapes("SerializeManySparse")
def triples_shape(*parts: Value) -> ResultShape:
    return Unknown(), 3


@host_op.shapes("DeserializeSparse", "DeserializeManySparse")
def deserialized_shapes(serialized: Value) -> SparseShapes:
    return sparse_shapes(Unknown(2))
