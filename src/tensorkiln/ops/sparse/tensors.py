"""Sparse tensors as host kernels see them."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tensorkiln.dtypes import ALL, U64, Array
from tensorkiln.hlo import Value
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, require_below, scalar
from tensorkiln.ops.operands import normalize_axis
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import (
    ResultShape,
    sparse_shapes,
)
from tensorkiln.ops.sparse.grouping import index_keys
from tensorkiln.support import memory

host_op = HostKernels(__name__)


class Sparse(NamedTuple):
    indices: Array
    values: Array
    shape: Array

    @classmethod
    def checked(cls, indices: Array, values: Array, shape: Array) -> Sparse:
        """Checks that the parts fit together, but not where the entries lie."""
        require_rank("values", values, 1)
        require_rank("shape", shape, 1)
        require_shape("indices", indices, [len(values), len(shape)])
        require((shape >= 0).all(), f"the shape {shape.tolist()} has a negative size")
        return cls(indices, values, shape)

    @classmethod
    def bounded(cls, indices: Array, values: Array, shape: Array) -> Sparse:
        """Checks that the parts fit together, and that every entry lies within the shape."""
        sparse = cls.checked(indices, values, shape)
        # NumPy is slow along short rows, so this looks at whole columns first.
        if any(column.view(U64).max(initial=0) >= size for column, size in zip(indices.T, shape.tolist())):
            require_below("indices", indices, shape)
        return sparse

    def take(self, entries: Array) -> Sparse:
        return Sparse(self.indices.take(entries, 0), self.values[entries], self.shape)

    def ordered(self) -> Sparse:
        """Sorts the entries into row-major order."""
        return self.take(np.argsort(index_keys(self.indices), kind="stable"))

    def between(self, axis: int, start: int, stop: int) -> Sparse:
        """Cuts out a range of an axis."""
        column, shape = self.indices[:, axis], self.shape.copy()
        indices, values, _ = self.take(np.flatnonzero((column >= start) & (column < stop)))
        indices[:, axis] -= start
        shape[axis] = stop - start
        return Sparse(indices, values, shape)


def sparse_arguments(prefix: str, values: str = "T", count: str = "") -> list[str]:
    """Returns the three inputs or outputs that make up a sparse tensor, or `count` of them."""
    many = f"{count} * " if count else ""
    return [f"{prefix}indices: {many}int64", f"{prefix}values: {many}{values}", f"{prefix}shape: {many}int64"]


@host_op(
    "SparseSplit",
    inputs=["split_dim: int64", *sparse_arguments("")],
    outputs=sparse_arguments("output_", count="num_split"),
    T=ALL,
)
def sparse_split(
    split_dim: Array, indices: Array, values: Array, shape: Array, *, num_split: int
) -> tuple[tuple[Array, ...], ...]:
    sparse, axis = Sparse.bounded(indices, values, shape), normalize_axis(scalar("split_dim", split_dim), shape.size)
    require(1 <= num_split <= shape[axis], f"cannot split a size of {shape[axis]} into {num_split} parts")
    memory.require(num_split * (3 * ARRAY_OVERHEAD + shape.nbytes))
    size, longer = divmod(int(shape[axis]), num_split)
    cuts = [part * size + min(part, longer) for part in range(num_split + 1)]
    parts = [sparse.between(axis, *ends) for ends in pairwise(cuts)]
    return tuple(zip(*parts))


@host_op.shapes("SparseSplit")
def part_shapes(axis: Value, indices: Value, values: Value, shape: Value, *, num_split: int) -> list[list[ResultShape]]:
    parts = [sparse_shapes(shape.size, values.size) for _ in range(num_split)]
    return [[part[output] for part in parts] for output in range(3)]
