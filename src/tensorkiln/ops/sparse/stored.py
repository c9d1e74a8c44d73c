"""Sparse tensors that are put aside under integer handles, which is how TF1's queues carry them."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from tensorkiln.dtypes import ALL, I64, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, row_ids
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import Store
from tensorkiln.ops.shape_rules import ResultShape, SparseShapes, Unknown, a_scalar, sparse_shapes
from tensorkiln.ops.sparse.tensors import Sparse, sparse_arguments
from tensorkiln.support import memory

host_op = HostKernels(__name__)

_NAMED = Signature(attrs={"container": "", "shared_name": ""}, stateful=True)
_ADDS = Signature(_NAMED, inputs=sparse_arguments("sparse_"), T=ALL)


class _SparseMap(Store):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Sparse] = {}
        self.added = 0

    def contents(self) -> list[object]:
        return (
            [self.added, *self.tensors, *(x for sparse in self.tensors.values() for x in sparse)] if self.added else []
        )

    @classmethod
    def of(cls, context: HostContext) -> _SparseMap:
        return context.resources.named_by(context.node, cls, cls)

    def add(self, *parts: Array) -> int:
        with self.lock:
            self.tensors[self.added] = Sparse(*(x.copy() for x in parts))
            self.added += 1
            return self.added - 1


@host_op("AddSparseToTensorsMap", _ADDS, outputs=["sparse_handle: int64"])
def add(*parts: Array, context: HostContext) -> Array:
    return np.array(_SparseMap.of(context).add(*Sparse.checked(*parts)), I64)


@host_op("AddManySparseToTensorsMap", _ADDS, outputs=["sparse_handles: int64"])
def add_rows(indices: Array, values: Array, shape: Array, *, context: HostContext) -> Array:
    Sparse.bounded(indices, values, shape)
    require(shape.size >= 2, f"the input has rank {shape.size}, but needs at least 2")
    require((np.diff(indices[:, 0]) >= 0).all(), "the indices are out of order")
    memory.require(int(shape[0]) * (4 * ARRAY_OVERHEAD + shape.nbytes))
    splits = np.searchsorted(indices[:, 0], np.arange(shape[0] + 1))
    rows, handles, stored = [slice(*ends) for ends in pairwise(splits)], np.empty(shape[0], I64), _SparseMap.of(context)
    for row in np.argsort(np.diff(splits) == 0, kind="stable"):  # The empty rows get the last handles.
        handles[row] = stored.add(indices[rows[row], 1:], values[rows[row]], shape[1:])
    return handles


@host_op(
    "TakeManySparseFromTensorsMap",
    _NAMED,
    inputs=["sparse_handles: int64"],
    outputs=sparse_arguments("sparse_", "dtype"),
)
def take(handles: Array, *, dtype: DType, context: HostContext) -> Sparse:
    require_rank("sparse_handles", handles, 1)
    require(handles.size, "needs at least one handle")
    rows = []
    with (stored := _SparseMap.of(context)).lock:
        for handle in handles.tolist():
            require(handle in stored.tensors, f"the map has no sparse tensor with the handle {handle}")
            rows.append(stored.tensors.pop(handle))
    indices, values, shapes = zip(*rows)
    require(all(x.dtype == dtype for x in values), "the sparse tensors' type differs from dtype")
    require(len(set(map(len, shapes))) == 1, "the sparse tensors must have one rank")
    places = np.column_stack([row_ids(np.array(list(map(len, values)))), np.concatenate(indices)])
    return Sparse(places, np.concatenate(values), np.array([len(rows), *np.max(shapes, axis=0)], I64))


host_op.shapes("AddSparseToTensorsMap")(a_scalar)


@host_op.shapes("AddManySparseToTensorsMap")
def handles_shape(*parts: Value) -> ResultShape:
    return [Unknown()]


@host_op.shapes("TakeManySparseFromTensorsMap")
def batch_shapes(handles: Value) -> SparseShapes:
    return sparse_shapes(Unknown(2))
