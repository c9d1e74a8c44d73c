"""Sparse tensors, and the ops that move their entries about."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import ALL, I64, NUMBERS, Array
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, require_below, scalar
from tensorkiln.ops.operands import normalize_axis
from tensorkiln.ops.preconditions import require, require_rank, require_shape
from tensorkiln.ops.registry import HostKernels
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
        require_below("indices", indices, shape)
        return sparse

    def take(self, entries: Array) -> Sparse:
        return Sparse(self.indices[entries], self.values[entries], self.shape)

    def ordered(self) -> Sparse:
        """Sorts the entries into row-major order."""
        return self.take(np.lexsort(self.indices.T[::-1])) if self.shape.size else self

    def window(self, start: Array, size: Array) -> Sparse:
        inside = self.take(np.flatnonzero(((self.indices >= start) & (self.indices - start < size)).all(axis=1)))
        return Sparse(inside.indices - start, inside.values, np.minimum(size, self.shape - start).clip(0))


def sparse_arguments(prefix: str, values: str = "T", count: str = "") -> list[str]:
    """Returns the three inputs or outputs that make up a sparse tensor, or `count` of them."""
    many = f"{count} * " if count else ""
    return [f"{prefix}indices: {many}int64", f"{prefix}values: {many}{values}", f"{prefix}shape: {many}int64"]


@host_op("SparseReorder", inputs=sparse_arguments("input_"), outputs=sparse_arguments("output_")[:2], T=ALL)
def sparse_reorder(indices: Array, values: Array, shape: Array) -> tuple[Array, Array]:
    return Sparse.checked(indices, values, shape).ordered()[:2]


@host_op(
    "SparseReshape",
    inputs=["input_indices: int64", "input_shape: int64", "new_shape: int64"],
    outputs=["output_indices: int64", "output_shape: int64"],
)
def sparse_reshape(indices: Array, shape: Array, new_shape: Array) -> tuple[Array, Array]:
    require_rank("input_indices", indices, 2)
    require_rank("new_shape", new_shape, 1)
    require_shape("input_shape", shape, indices.shape[1:])
    old, new = shape.tolist(), new_shape.tolist()
    mismatch, total = f"cannot reshape a sparse tensor of shape {old} to {new}", math.prod(old)
    if new.count(-1) == 1:
        require(0 not in new, mismatch)
        new[new.index(-1)] = total // -math.prod(new)
    require(min(old + new, default=0) >= 0 and math.prod(new) == total <= dtypes.highest(I64), mismatch)
    if new == old:
        return indices, shape
    require(total or not len(indices), f"a sparse tensor of shape {old} cannot have entries")
    memory.require_array((len(indices), len(new) + 3), I64)
    flat, reshaped = np.zeros(len(indices), I64), np.empty((len(indices), len(new)), I64)
    for axis, size in enumerate(old):
        flat = flat * size + indices[:, axis]
    for axis in reversed(range(len(new))):
        reshaped[:, axis] = np.fmod(flat, new[axis]) if axis else flat  # A negative index rounds as in C.
        flat = (flat - reshaped[:, axis]) // max(new[axis], 1)
    return reshaped, np.array(new, I64)


@host_op(
    "SparseConcat",
    inputs=["indices: N * int64", "values: N * T", "shapes: N * int64"],
    outputs=sparse_arguments("output_"),
    T=ALL,
)
def sparse_concat(indices: list[Array], values: list[Array], shapes: list[Array], *, concat_dim: int) -> Sparse:
    require(shapes, "needs at least one input")
    axis = normalize_axis(concat_dim, shapes[0].size)
    along, offset, moved = np.arange(shapes[0].size) == axis, 0, []
    for part in map(Sparse.checked, indices, values, shapes):
        fits = part.shape.size == along.size and ((part.shape == shapes[0]) | along).all()
        require(fits, f"shapes {shapes[0].tolist()} and {part.shape.tolist()} differ beyond axis {axis}")
        moved.append(part.indices + offset * along)
        offset += part.shape[axis]
    return Sparse(np.concatenate(moved), np.concatenate(values), np.where(along, offset, shapes[0])).ordered()


@host_op(
    "SparseSlice",
    inputs=[*sparse_arguments(""), "start: int64", "size: int64"],
    outputs=sparse_arguments("output_"),
    T=ALL,
)
def sparse_slice(indices: Array, values: Array, shape: Array, start: Array, size: Array) -> Sparse:
    require_shape("start", start, shape.shape)
    require_shape("size", size, shape.shape)
    require((size >= 0).all(), f"size is {size.tolist()}, but must not be negative")
    return Sparse.checked(indices, values, shape).window(start, size)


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
    along, (size, longer) = np.arange(shape.size) == axis, divmod(shape[axis], num_split)
    parts = [
        sparse.window((part * size + min(part, longer)) * along, np.where(along, size + (part < longer), shape))
        for part in range(num_split)
    ]
    return tuple(zip(*parts))


def fill_empty_rows(indices: Array, values: Array, height: int, default: Array) -> tuple[Array, Array, Array, Array]:
    """Gives each empty row one entry. Also returns which rows were empty, and where each old entry went."""
    require_rank("default_value", default, 0)
    require_below("rows", indices[:, 0], height)
    # Three copies of the indices, three vectors that sort them, and two copies of the values.
    memory.require((int(height) + len(values)) * (3 * (indices.shape[1] + 1) * I64.itemsize + 2 * values.itemsize + 1))
    is_empty = np.bincount(indices[:, 0], minlength=height) == 0
    added = np.zeros((is_empty.sum(), indices.shape[1]), I64)
    added[:, 0] = np.flatnonzero(is_empty)
    filled = np.concatenate([indices, added])
    order = np.argsort(filled[:, 0], kind="stable")
    filled_values = np.concatenate([values, default.repeat(len(added))])
    return filled[order], filled_values[order], is_empty, np.argsort(order)[: len(values)]


@host_op(
    "SparseFillEmptyRows",
    inputs=["indices: int64", "values: T", "dense_shape: int64", "default_value: T"],
    outputs=["output_indices: int64", "output_values: T", "empty_row_indicator: bool", "reverse_index_map: int64"],
    T=ALL,
)
def sparse_fill_empty_rows(indices: Array, values: Array, shape: Array, default: Array) -> tuple[Array, ...]:
    Sparse.checked(indices, values, shape)
    require(shape.size, "dense_shape must not be empty")
    return fill_empty_rows(indices, values, shape[0], default)


def fill_empty_rows_grad(reverse_index_map: Array, grad_values: Array) -> tuple[Array, Array]:
    require_rank("reverse_index_map", reverse_index_map, 1)
    require_rank("grad_values", grad_values, 1)
    require_below("reverse_index_map", reverse_index_map, len(grad_values))
    return grad_values[reverse_index_map], np.array(np.delete(grad_values, reverse_index_map).sum(), grad_values.dtype)


for _name in ("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad"):
    host_op(
        _name,
        inputs=["reverse_index_map: int64", "grad_values: T"],
        outputs=["d_values: T", "d_default_value: T"],
        T=NUMBERS,
    )(fill_empty_rows_grad)
