"""TensorList ops in the executor, where lists may be ragged and hold strings or other lists."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import numpy as np

import tensorkiln.ops.containers.lists  # noqa: F401 - declares these ops
from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.containers import host_list_items
from tensorkiln.ops.containers.host_list_items import PersistentList, valid_index
from tensorkiln.ops.containers.list_items import require_element_dtype
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, boxed, elements, scalar, variants
from tensorkiln.ops.partial_shapes import PartialShape, is_complete, merge_shapes, partial_shape
from tensorkiln.ops.preconditions import require, require_min_rank, require_shape
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import HostValue, Variant
from tensorkiln.support import memory
from tensorkiln.support.records import dataclass

host_op = HostKernels(__name__)


@dataclass(frozen=True)
class HostList(Variant):
    element_dtype: DType
    element_shape: PartialShape
    items: PersistentList  # None where nothing was written
    limit: int = -1

    def with_items(self, indexed: Iterable[tuple[int, HostValue]]) -> HostList:
        items = self.items
        for index, item in indexed:
            require_element_dtype(self.element_dtype, getattr(item, "dtype", dtypes.RESOURCE))
            merge_shapes(self.element_shape, getattr(item, "shape", ()))
            items = items.with_item(valid_index(index, len(items)), item)
        return replace(self, items=items)

    def resized(self, length: int) -> HostList:
        require(length >= 0, f"the length must not be negative, but is {length}")
        return replace(self, items=self.items.resized(length))

    def shape_with(self, element_shape: Array) -> PartialShape:
        return merge_shapes(self.element_shape, partial_shape(element_shape))


def _as_list(x: HostValue, dtype: DType | None = None) -> HostList:
    if not isinstance(x, HostList):
        raise InvalidArgumentError("the input is not a list")
    if dtype is not None:
        require_element_dtype(x.element_dtype, dtype)
    return x


@host_op("EmptyTensorList")
def empty_list(element_shape: Array, limit: Array, *, element_dtype: DType) -> HostList:
    return HostList(element_dtype, partial_shape(element_shape), PersistentList(), scalar("max_num_elements", limit))


@host_op("TensorListReserve")
def reserve(element_shape: Array, length: Array, *, element_dtype: DType) -> HostList:
    return HostList(element_dtype, partial_shape(element_shape), PersistentList()).resized(
        scalar("num_elements", length)
    )


@host_op("TensorListFromTensor")
def from_tensor(x: Array, element_shape: Array) -> HostList:
    rows, shape = host_list_items.rows_of(x), partial_shape(element_shape)
    merge_shapes(shape, x.shape[1:])
    return HostList(x.dtype, shape, PersistentList.of(rows))


@host_op("TensorListSplit")
def split(x: Array, element_shape: Array, lengths: Array) -> HostList:
    pieces, shape = host_list_items.pieces_of(x, lengths), partial_shape(element_shape)
    merge_shapes(shape and shape[1:], x.shape[1:])
    return HostList(x.dtype, shape, PersistentList.of(pieces))


@host_op("TensorListLength")
def length(list_: HostValue) -> Array:
    return np.array(len(_as_list(list_).items), dtypes.I32)


@host_op("TensorListElementShape")
def element_shape(list_: HostValue, *, shape_type: DType) -> Array:
    shape = _as_list(list_).element_shape
    return np.array(-1 if shape is None else shape, shape_type)


@host_op("TensorListResize")
def resize(list_: HostValue, size: Array) -> HostList:
    return _as_list(list_).resized(scalar("size", size))


@host_op("TensorListPushBack")
def push_back(list_: HostValue, x: HostValue) -> HostList:
    list_ = _as_list(list_)
    end = len(list_.items)
    require(list_.limit == -1 or end < list_.limit, f"the list is full: it may hold {list_.limit} elements")
    return list_.resized(end + 1).with_items([(end, x)])


@host_op(
    "TensorListPushBackBatch",
    inputs=["input_handles: variant", "tensor: element_dtype"],
    outputs=["output_handles: variant"],
)
def push_back_batch(lists: HostValue, rows: Array) -> Array:
    require_min_rank("tensor", rows, 1)
    require_shape("input_handles", batch := boxed(lists), rows.shape[:1])
    return variants(map(push_back, elements(batch["variant"]), host_list_items.rows_of(rows)))


@host_op("TensorListConcatLists", inputs=["input_a: variant", "input_b: variant"], outputs=["output: variant"])
def concat_lists(heads: HostValue, tails: HostValue, *, element_dtype: DType) -> Array:
    def joined(first: HostValue, second: HostValue) -> HostList:
        head, tail = _as_list(first, element_dtype), _as_list(second, element_dtype)
        require(head.element_shape == tail.element_shape, "the lists' element shapes differ")
        return replace(head, items=head.items.joined(tail.items))

    heads, tails = boxed(heads), boxed(tails)
    require_shape("input_b", tails, heads.shape)
    return variants(map(joined, elements(heads["variant"]), elements(tails["variant"]))).reshape(heads.shape)


@host_op("TensorListPopBack")
def pop_back(list_: HostValue, element_shape: Array, *, element_dtype: DType) -> tuple[HostList, HostValue]:
    list_ = _as_list(list_)
    last = len(list_.items) - 1
    require(last >= 0, "cannot pop from an empty list")
    return list_.resized(last), get_item(list_, np.array(last), element_shape, element_dtype=element_dtype)


@host_op("TensorListGetItem")
def get_item(list_: HostValue, index: Array, element_shape: Array, *, element_dtype: DType) -> HostValue:
    list_ = _as_list(list_, element_dtype)
    items = list_.items
    item = items[valid_index(scalar("index", index), len(items))]
    if item is not None:
        return item
    shape = list_.shape_with(element_shape)
    return host_list_items.zeros(
        shape if is_complete(shape) else host_list_items.common_shape(shape, items), element_dtype
    )


@host_op("TensorListSetItem")
def set_item(list_: HostValue, index: Array, x: HostValue, *, resize_if_index_out_of_bounds: bool) -> HostList:
    at = scalar("index", index)
    list_ = _as_list(list_)
    if at >= len(list_.items) and resize_if_index_out_of_bounds:
        list_ = list_.resized(at + 1)
    return list_.with_items([(at, x)])


@host_op("TensorListStack")
def stack(list_: HostValue, element_shape: Array, *, element_dtype: DType, num_elements: int) -> Array:
    list_ = _as_list(list_, element_dtype)
    items = list(list_.items)
    require(num_elements in (-1, len(items)), f"the list must have {num_elements} elements, but has {len(items)}")
    return host_list_items.stacked(items, list_.shape_with(element_shape), element_dtype)


@host_op("TensorListGather")
def gather(list_: HostValue, indices: Array, element_shape: Array, *, element_dtype: DType) -> Array:
    list_ = _as_list(list_, element_dtype)
    items = list_.items
    picked = [items[valid_index(index, len(items))] for index in indices.ravel().tolist()]
    return host_list_items.stacked(picked, list_.shape_with(element_shape), element_dtype)


def _concatenated(list_: HostList, shape: PartialShape, leading: list[int]) -> tuple[Array, Array]:
    """Joins the elements. An unwritten one has the length that `leading` gives it, else that of all the others."""
    memory.require(len(list_.items) * ARRAY_OVERHEAD)
    # HostValue other element counts as a scalar, which `trailing_shape` refuses.
    items, declared = cast("list[Array | None]", list(list_.items)), list_.element_shape
    require(shape != () and declared != (), "cannot concatenate scalars")
    trailing = host_list_items.trailing_shape(merge_shapes(shape and shape[1:], declared and declared[1:]), items)
    lengths = {x[0] for x in (shape, declared) if x and x[0] >= 0} or {len(x) for x in items if x is not None}
    for index, item in enumerate(items):
        if item is None:
            count = leading[index] if index < len(leading) else min(lengths) if len(lengths) == 1 else -1
            items[index] = host_list_items.unwritten(
                None if trailing is None else (count, *trailing), list_.element_dtype
            )
    return host_list_items.concatenated(cast("list[Array]", items), trailing, list_.element_dtype)


@host_op("TensorListConcat")
def concat(list_: HostValue, *, element_dtype: DType, element_shape: PartialShape) -> tuple[Array, Array]:
    return _concatenated(_as_list(list_, element_dtype), element_shape, [])


@host_op("TensorListConcatV2")
def concat_v2(
    list_: HostValue, element_shape: Array, leading_dims: Array, *, element_dtype: DType
) -> tuple[Array, Array]:
    return _concatenated(_as_list(list_, element_dtype), partial_shape(element_shape), leading_dims.ravel().tolist())


@host_op("TensorListScatterIntoExistingList")
def scatter_into(list_: HostValue, rows: Array, indices: Array) -> HostList:
    indexed = host_list_items.indexed_rows(rows, indices)
    end = int(indices.max(initial=-1)) + 1
    list_ = _as_list(list_)
    return list_.resized(max(len(list_.items), end)).with_items(indexed)


@host_op("TensorListScatter")
def scatter(rows: Array, indices: Array, element_shape: Array) -> HostList:
    return scatter_v2(rows, indices, element_shape, np.array(-1))


@host_op("TensorListScatterV2")
def scatter_v2(rows: Array, indices: Array, element_shape: Array, num_elements: Array) -> HostList:
    count = scalar("num_elements", num_elements)
    empty = HostList(rows.dtype, partial_shape(element_shape), PersistentList())
    if count == -1:
        return scatter_into(empty, rows, indices)
    return empty.resized(count).with_items(host_list_items.indexed_rows(rows, indices))
