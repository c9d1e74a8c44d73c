"""The elements of the executor's lists, and what TensorList and TensorArray ops alike do with them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ResourceExhaustedError, UnimplementedError
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.limits import MAX_LIST_LENGTH
from tensorkiln.ops.containers.list_items import piece_sizes
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, boxed
from tensorkiln.ops.partial_shapes import PartialShape, is_complete, merge_shapes, unknown_element_shape
from tensorkiln.ops.preconditions import require, require_min_rank, require_shape
from tensorkiln.ops.resources import HostValue
from tensorkiln.support import memory
from tensorkiln.support.records import dataclass

_CHUNK = 512
_BYTES_PER_SLOT = 16  # while the chunks are cut


@dataclass(frozen=True, slots=True)
class PersistentList:
    """An immutable sequence. A changed copy shares all but one chunk, so that a loop's writes stay cheap."""

    chunks: tuple[tuple[HostValue | None, ...], ...] = ()
    length: int = 0

    @classmethod
    def of(cls, items: Iterable[HostValue | None]) -> PersistentList:
        flat = tuple(items)
        return cls(tuple(flat[start : start + _CHUNK] for start in range(0, len(flat), _CHUNK)), len(flat))

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[HostValue | None]:
        return chain.from_iterable(self.chunks)

    def __getitem__(self, index: int) -> HostValue | None:
        return self.chunks[index // _CHUNK][index % _CHUNK]

    def with_item(self, index: int, item: HostValue | None) -> PersistentList:
        number, offset = divmod(index, _CHUNK)
        # As if each element had memory of its own, as it has in compiled code.
        if (size := (index + 1) * getattr(item, "nbytes", 0)) > (limit := memory.budget().limit):
            raise memory.limit_exceeded(size, limit)
        old = self.chunks[number]
        new = (*old[:offset], item, *old[offset + 1 :])
        return PersistentList((*self.chunks[:number], new, *self.chunks[number + 1 :]), self.length)

    def _require_room(self, length: int) -> None:
        if length > MAX_LIST_LENGTH:
            raise ResourceExhaustedError(f"a list may have {MAX_LIST_LENGTH} elements, but {length} are asked for")
        memory.require(_BYTES_PER_SLOT * (length - self.length))

    def joined(self, other: PersistentList) -> PersistentList:
        self._require_room(self.length + other.length)
        return PersistentList.of(chain(self, other))

    def resized(self, length: int) -> PersistentList:
        """Returns a copy of that length, whose new elements are None."""
        self._require_room(length)
        whole, kept = divmod(min(length, self.length), _CHUNK)
        tail = self.chunks[whole][:kept] if kept else ()
        rest = PersistentList.of(tail + (None,) * (length - self.length))
        return PersistentList(self.chunks[:whole] + rest.chunks, length)


def valid_index(index: int, length: int) -> int:
    require(0 <= index < length, f"index {index} is outside a list of {length} elements")
    return index


def common_shape(shape: PartialShape, items: Iterable[HostValue | None]) -> PartialShape:
    """Merges `shape` with the shapes of the written items."""
    for found in dict.fromkeys(getattr(item, "shape", ()) for item in items if item is not None):
        shape = merge_shapes(shape, found)
    return shape


def _complete(shape: PartialShape, dtype: DType) -> tuple[int, ...]:
    if not is_complete(shape) or dtype not in dtypes.ALL:
        raise unknown_element_shape()
    return fixed_shape(shape)


def zeros(shape: PartialShape, dtype: DType) -> Array:
    return memory.zeros(_complete(shape, dtype), dtype)


def unwritten(shape: PartialShape, dtype: DType) -> Array:
    """Returns zeros that take no memory, for an element that is about to be copied."""
    memory.require_array(sizes := _complete(shape, dtype), dtype)
    return np.broadcast_to(dtypes.zeros((), dtype), sizes)


def _require_tensors(dtype: DType) -> None:
    if dtype not in dtypes.ALL:
        raise UnimplementedError("a tensor cannot hold several lists, optionals or resources")


def stacked(items: Sequence[HostValue | None], shape: PartialShape, dtype: DType) -> Array:
    """Stacks the items into one tensor, with zeros for None."""
    if dtype == dtypes.VARIANT and len(boxes := [boxed(item) for item in items if item is not None]) == len(items):
        memory.require(sum(box.nbytes for box in boxes))
        return np.array(boxes, dtype).reshape(len(items), *(common_shape(shape, items) or ()))
    _require_tensors(dtype)
    shape = common_shape(shape, items)
    result = zeros(None if shape is None else (len(items), *shape), dtype)
    for index, item in enumerate(items):
        if item is not None:
            result[index, ...] = item
    return result


def trailing_shape(shape: PartialShape, items: Sequence[Array | None]) -> PartialShape:
    """Merges `shape` with the written items' shapes, all without their first axis."""
    for item in items:
        if item is not None:
            require(item.shape, "cannot concatenate scalars")
            shape = merge_shapes(shape, item.shape[1:])
    return shape


def concatenated(items: Sequence[Array], trailing: PartialShape, dtype: DType) -> tuple[Array, Array]:
    """Joins the items along their first axis. Also returns the length of each."""
    _require_tensors(dtype)
    trailing = trailing_shape(trailing, items)
    empty = zeros(None if trailing is None else (0, *trailing), dtype)
    memory.require(sum(item.nbytes for item in items))
    return np.concatenate([empty, *items]), np.array(list(map(len, items)), dtypes.I64)


def rows_of(x: Array) -> list[Array]:
    require_min_rank("the tensor", x, 1)
    memory.require(len(x) * ARRAY_OVERHEAD)
    return [x[index, ...] for index in range(len(x))]


def indexed_rows(x: Array, indices: Array) -> list[tuple[int, Array]]:
    rows = rows_of(x)
    require_shape("indices", indices, [len(rows)])
    return list(zip(indices.tolist(), rows))


def pieces_of(x: Array, lengths: Array) -> list[Array]:
    return np.split(x, np.cumsum(piece_sizes(x, lengths), dtype=int))[:-1]


def added(a: Array, b: Array) -> Array:
    require(a.shape == b.shape, f"cannot add elements of shapes {list(a.shape)} and {list(b.shape)}")
    return np.asarray(a + b, a.dtype)
