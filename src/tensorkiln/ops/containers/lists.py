"""TensorList ops in compiled code, where a list's elements all have one shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import TensorType, Value
from tensorkiln.hlo.structure import ListNew, ListSet
from tensorkiln.ops.containers import list_items
from tensorkiln.ops.context import TracingContext
from tensorkiln.ops.partial_shapes import PartialShape, is_complete, merge_shapes, partial_shape, unknown_element_shape
from tensorkiln.ops.preconditions import require_min_rank, require_rank
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.symbolic import UNSET, NotCompilableError, Stacked, TensorList, Traced, common_element

op = Lowerings(__name__)

_LIST = "input_handle: variant"
_GIVES_LIST = Signature(outputs=["output_handle: variant"])
_SHAPE = "element_shape: shape_type"


def _new(dtype: DType, shape: PartialShape, length: Value) -> TensorList:
    list_items.require_compilable(dtype)
    items = hlo.list_new(TensorType(dtype, shape), length) if is_complete(shape) else UNSET
    return TensorList(dtype, shape, length, hlo.constant(-1, dtypes.I32), items)


def _as_list(x: Traced, dtype: DType | None = None) -> TensorList:
    if not isinstance(x, TensorList):
        raise InvalidArgumentError("the input is not a list")
    if dtype is not None:
        list_items.require_element_dtype(x.dtype, dtype)
    return x


def _items_for(list_: TensorList, element: TensorType) -> Value:
    """Returns the HLO list into which to put such an element."""
    merge_shapes(_as_list(list_, element.dtype).declared_shape, element.shape)
    if list_.items is UNSET:
        return hlo.list_new(element, list_.length)
    list_items.require_uniform(list_.items.element, element)
    return list_.items


def _items(list_: TensorList, dtype: DType, element_shape: Value, context: TracingContext) -> Value:
    """Returns the HLO list from which to read.

    `element_shape` says what the zeros of an unwritten element look like.
    """
    list_ = _as_list(list_, dtype)
    if list_.items is not UNSET:
        return list_.items
    shape = merge_shapes(list_.declared_shape, partial_shape(context.constant(element_shape, may_be_open=True)))
    if not is_complete(shape):
        raise unknown_element_shape()
    return hlo.list_new(TensorType(dtype, shape), list_.length)


def _resized(list_: TensorList, length: Value) -> TensorList:
    items = UNSET if list_.items is UNSET else hlo.list_resize(list_.items, length)
    return replace(list_, length=length, items=items, repeated=None)


def _length(name: str, length: Value) -> Value:
    require_rank(name, length, 0)
    hlo.check(length >= 0, f"{name} must not be negative, but is ", length)
    return length


@op(
    "EmptyTensorList",
    inputs=[_SHAPE, "max_num_elements: int32"],
    outputs=["handle: variant"],
    constants=["element_shape"],
    sizes=["element_shape"],
)
def empty_list(element_shape: Array, limit: Value, *, element_dtype: DType) -> TensorList:
    require_rank("max_num_elements", limit, 0)
    empty = _new(element_dtype, partial_shape(element_shape), hlo.constant(0, dtypes.I32))
    return replace(empty, limit=limit, repeated=UNSET)


@op(
    "TensorListReserve",
    inputs=[_SHAPE, "num_elements: int32"],
    outputs=["handle: variant"],
    constants=["element_shape"],
    sizes=["element_shape"],
)
def reserve(element_shape: Array, length: Value, *, element_dtype: DType) -> TensorList:
    return _new(element_dtype, partial_shape(element_shape), _length("num_elements", length))


@op(
    "TensorListFromTensor",
    _GIVES_LIST,
    inputs=["tensor: element_dtype", _SHAPE],
    constants=["element_shape"],
    sizes=["element_shape"],
)
def from_tensor(rows: Value, element_shape: Array) -> TensorList:
    require_min_rank("tensor", rows, 1)
    empty = _new(rows.dtype, partial_shape(element_shape), hlo.constant(rows.shape[0], dtypes.I32))
    merge_shapes(empty.declared_shape, rows.shape[1:])
    return replace(empty, items=hlo.list_from_tensor(rows))


@op(
    "TensorListSplit",
    _GIVES_LIST,
    inputs=["tensor: element_dtype", _SHAPE, "lengths: int64"],
    constants=["element_shape", "lengths"],
    sizes=["element_shape"],
)
def split(x: Value, element_shape: Array, lengths: Array) -> TensorList:
    rows, shape = list_items.split_evenly(x, lengths), partial_shape(element_shape)
    # The first size of element_shape is not held against the pieces.
    merge_shapes(shape and shape[1:], x.shape[1:])
    return replace(from_tensor(rows, np.array(-1)), declared_shape=shape)


@op("TensorListLength", inputs=[_LIST], outputs=["length: int32"], host_memory=["length"])
def length(list_: TensorList) -> Value:
    return _as_list(list_).length


@op("TensorListElementShape", inputs=[_LIST], outputs=[_SHAPE], host_memory=["element_shape"])
def element_shape(list_: TensorList, *, shape_type: DType) -> Value:
    shape = _as_list(list_).declared_shape
    return hlo.constant(-1 if shape is None else shape, shape_type)


@op("TensorListResize", _GIVES_LIST, inputs=[_LIST, "size: int32"])
def resize(list_: TensorList, size: Value) -> TensorList:
    return _resized(_as_list(list_), _length("size", size))


@op("TensorListPushBack", _GIVES_LIST, inputs=[_LIST, "tensor: element_dtype"])
def push_back(list_: TensorList, x: Value, *, context: TracingContext) -> TensorList:
    items, end, limit = _items_for(list_, x.tensor), list_.length, list_.limit
    hlo.check(hlo.equal(limit, -1) | (end < limit), "the list is full: it may hold ", limit, " elements")
    items = hlo.list_set(hlo.list_resize(items, end + 1), end, x)
    repeated = common_element(list_.repeated, context.shared_constant(x))
    return replace(list_, length=end + 1, items=items, repeated=repeated)


@op(
    "TensorListPopBack",
    inputs=[_LIST, "element_shape: int32"],
    outputs=["output_handle: variant", "tensor: element_dtype"],
)
def pop_back(
    list_: TensorList, element_shape: Value, *, element_dtype: DType, context: TracingContext
) -> tuple[TensorList, Value]:
    hlo.check(_as_list(list_).length > 0, "cannot pop from an empty list")
    items, last = _items(list_, element_dtype, element_shape, context), list_.length - 1
    top = list_.repeated if isinstance(list_.repeated, Value) else hlo.list_get(items, last)
    return replace(_resized(list_, last), repeated=list_.repeated), top


@op(
    "TensorListGetItem",
    inputs=[_LIST, "index: int32", "element_shape: Tshape"],
    outputs=["item: element_dtype"],
    attrs={"Tshape": dtypes.I32},
)
def get_item(
    list_: TensorList, index: Value, element_shape: Value, *, element_dtype: DType, context: TracingContext
) -> Value:
    list_items.check_index(index, _as_list(list_).length)
    return hlo.list_get(_items(list_, element_dtype, element_shape, context), index)


@op(
    "TensorListSetItem",
    _GIVES_LIST,
    inputs=[_LIST, "index: int32", "item: element_dtype"],
    attrs={"resize_if_index_out_of_bounds": False},
)
def set_item(list_: TensorList, index: Value, x: Value, *, resize_if_index_out_of_bounds: bool) -> TensorList:
    if resize_if_index_out_of_bounds:
        require_rank("index", index, 0)
        list_ = _resized(list_, hlo.maximum(_as_list(list_).length, index + 1))
    items = _items_for(list_, x.tensor)
    list_items.check_index(index, list_.length)
    return replace(list_, items=hlo.list_set(items, index, x), repeated=None)


@op(
    "TensorListStack",
    inputs=[_LIST, "element_shape: int32"],
    outputs=["tensor: element_dtype"],
    attrs={"num_elements": -1},
)
def stack(
    list_: TensorList, element_shape: Value, *, element_dtype: DType, num_elements: int, context: TracingContext
) -> Value | Stacked:
    items, length = _items(list_, element_dtype, element_shape, context), list_.length
    if (asked := context.known(element_shape, may_be_open=True)) is not None:
        shape = merge_shapes(list_.declared_shape, partial_shape(asked))
        merge_shapes(shape, items.element.shape)
        if not is_complete(shape):
            hlo.check(length > 0, "cannot stack an empty list, since the shape of its elements is not known")
    if num_elements < 0:
        return list_items.stacked(items, length, context)
    hlo.check(hlo.equal(length, num_elements), f"the list must have {num_elements} elements, but has ", length)
    return hlo.list_to_tensor(items, num_elements)


_CONCAT_OUTPUTS = ["tensor: element_dtype", "lengths: int64"]


@op("TensorListConcat", inputs=[_LIST], outputs=_CONCAT_OUTPUTS, attrs={"element_shape": None})
def concat(list_: TensorList, *, element_dtype: DType, context: TracingContext) -> tuple[Value, Value]:
    list_ = _as_list(list_, element_dtype)
    if list_.items is UNSET:
        raise NotCompilableError("cannot compile the concatenation of a list to which nothing was written")
    return list_items.concatenated(context.tensor(Stacked(list_.items, list_.length)))


@op(
    "TensorListConcatV2",
    inputs=[_LIST, _SHAPE, "leading_dims: int64"],
    outputs=_CONCAT_OUTPUTS,
    constants=["leading_dims"],
    sizes=["leading_dims"],
)
def concat_v2(
    list_: TensorList, element_shape: Value, leading_dims: Array, *, element_dtype: DType, context: TracingContext
) -> tuple[Value, Value]:
    joined, lengths = concat(list_, element_dtype=element_dtype, context=context)
    if any(size * lengths.size != joined.shape[0] for size in leading_dims.ravel().tolist()):
        raise NotCompilableError("cannot compile a concatenation whose unwritten elements have sizes of their own")
    return joined, lengths


@op("TensorListGather", inputs=[_LIST, "indices: int32", "element_shape: int32"], outputs=["values: element_dtype"])
def gather(
    list_: TensorList, indices: Value, element_shape: Value, *, element_dtype: DType, context: TracingContext
) -> Value:
    indices = hlo.reshape(indices, [indices.size])
    list_items.for_each(indices, lambda index: list_items.check_index(index, _as_list(list_).length))
    return list_items.gather(_items(list_, element_dtype, element_shape, context), indices, context)


@op("TensorListScatterIntoExistingList", _GIVES_LIST, inputs=[_LIST, "tensor: element_dtype", "indices: int32"])
def scatter_into(list_: TensorList, rows: Value, indices: Value, *, context: TracingContext) -> TensorList:
    element = list_items.row_type(rows, indices)
    _length("an index", hlo.reduce_min(indices))
    list_ = _resized(list_, hlo.maximum(_as_list(list_).length, list_items.end_of(indices)))
    items = list_items.scatter(_items_for(list_, element), list_.length, indices, rows, context)
    return replace(list_, items=items, repeated=None)


_SCATTER_INPUTS = ["tensor: element_dtype", "indices: int32", _SHAPE]


@op("TensorListScatter", _GIVES_LIST, inputs=_SCATTER_INPUTS, constants=["element_shape"], sizes=["element_shape"])
def scatter(rows: Value, indices: Value, element_shape: Array, *, context: TracingContext) -> TensorList:
    return scatter_v2(rows, indices, element_shape, hlo.constant(-1, dtypes.I32), context=context)


@op(
    "TensorListScatterV2",
    _GIVES_LIST,
    inputs=[*_SCATTER_INPUTS, "num_elements: int32"],
    constants=["element_shape"],
    sizes=["element_shape"],
)
def scatter_v2(
    rows: Value, indices: Value, element_shape: Array, count: Value, *, context: TracingContext
) -> TensorList:
    require_rank("num_elements", count, 0)
    hlo.check(count >= -1, "num_elements must be -1 or more, but is ", count)
    highest = hlo.reduce_max(indices)
    hlo.check((count < 0) | (highest < count), "index ", highest, " is outside a list of ", count, " elements")
    empty = _new(rows.dtype, partial_shape(element_shape), hlo.maximum(count, 0))
    return scatter_into(empty, rows, indices, context=context)


def _compiled_list(x: Traced) -> TensorList:
    if not isinstance(x, TensorList):
        raise NotCompilableError("cannot compile this op for optionals")
    return x


def _zeros_like(context: TracingContext, x: Traced) -> TensorList:
    list_ = _compiled_list(x)
    items = UNSET if list_.items is UNSET else hlo.list_new(list_.items.element, list_.length)
    return replace(list_, items=items, repeated=None)


def _add(a: TensorList, b: TensorList) -> TensorList:
    hlo.check(hlo.equal(a.length, b.length), "cannot add lists of ", a.length, " and ", b.length, " elements")
    shape = merge_shapes(a.declared_shape, _as_list(b, a.dtype).declared_shape)
    total = replace(a, declared_shape=shape, repeated=None)
    if a.items is UNSET or b.items is UNSET:
        return replace(total, items=b.items if a.items is UNSET else a.items)
    list_items.require_uniform(a.items.element, b.items.element)
    # The gradient of one read is a list of zeros but for one element. A loop adds up as many as the list is long.
    for dense, sparse in ((a.items, b.items), (b.items, a.items)):
        if isinstance(sparse, ListSet) and isinstance(sparse.operands[0], ListNew):
            return replace(total, items=list_items.accumulate(dense, *sparse.operands[1:]))
    addend = b.items
    (items,) = hlo.for_loop(
        a.length, lambda i, sums: list_items.accumulate(sums, i, hlo.list_get(addend, i)), [a.items]
    )
    return replace(total, items=items)


# What the ops that gradients use mean when their type is variant. Each takes the context, then the inputs.
VARIANT_LOWERINGS: dict[str, Callable[..., TensorList]] = {
    "ZerosLike": _zeros_like,
    "AddN": lambda context, *lists: reduce(_add, map(_compiled_list, lists)),
}
