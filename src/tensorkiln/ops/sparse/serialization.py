"""Sparse tensors as three strings or variants each, which is how input pipelines batch them."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import ALL, I64, STRING, VARIANT, Array, DType
from tensorkiln.formats import tensors
from tensorkiln.formats.encoding import varints
from tensorkiln.hlo import Value
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, variants, vector
from tensorkiln.ops.io.parsing import parse_tensor
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.shape_rules import (
    ResultShape,
    SparseShapes,
    Unknown,
    sparse_shapes,
)
from tensorkiln.ops.sparse.tensors import Sparse, sparse_arguments
from tensorkiln.support import memory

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
    proto = tensors.from_array(part)
    if texts := list(proto.string_val):
        proto.tensor_content = varints(*map(len, texts)) + b"".join(texts)
        proto.ClearField("string_val")
    return proto.SerializeToString()


def _deserialized(part: Array, dtype: DType) -> Array:
    if part.dtype == STRING:
        return parse_tensor(part, out_type=dtype)
    held = part["variant"].item()
    require(isinstance(held, np.ndarray) and held.dtype == dtype, "the input holds no sparse tensor of this type")
    return held


@host_op("SerializeSparse", _SERIALIZE)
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
    for row, entries in enumerate(map(slice, splits, splits[1:])):
        serialized[row] = serialize_sparse(indices[entries, 1:], values[entries], shape[1:], out_type=out_type)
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
    batch, parts, size = serialized.shape[:-1], list[Sparse](), 0
    for place in np.ndindex(batch):
        triple = (_deserialized(serialized[*place, n, ...], t) for n, t in enumerate([I64, dtype, I64]))
        part = Sparse.checked(*triple)
        size += len(part.values) * (len(batch) + len(part.shape)) * I64.itemsize + part.values.nbytes
        memory.require(2 * size)  # The parts, and their concatenation.
        prefix = np.tile(np.array(place, I64), (len(part.values), 1))
        parts.append(Sparse(np.hstack([prefix, part.indices]), part.values, np.array([*batch, *part.shape], I64)))
    indices, values, shapes = zip(*parts)
    require(len(set(map(len, shapes))) == 1, "the sparse tensors must have one rank")
    return Sparse(np.concatenate(indices), np.concatenate(values), np.max(shapes, axis=0))


@host_op("DeserializeManySparse", inputs=["serialized_sparse: string"], outputs=_DESERIALIZED)
def deserialize_many_sparse(serialized: Array, *, dtype: DType) -> Sparse:
    require_rank("serialized_sparse", serialized, 2)
    return deserialize_sparse(serialized, dtype=dtype)


@host_op.shapes("SerializeSparse")
def triple_shape(*parts: Value) -> ResultShape:
    return (3,)


@host_op.shapes("SerializeManySparse")
def triples_shape(*parts: Value) -> ResultShape:
    return Unknown(), 3


@host_op.shapes("DeserializeSparse", "DeserializeManySparse")
def deserialized_shapes(serialized: Value) -> SparseShapes:
    return sparse_shapes(Unknown(2))
