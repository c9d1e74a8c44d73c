"""TF1's TensorArray and Stack in the executor. Each lasts for one request, and is changed in place."""

from __future__ import annotations

from dataclasses import field
from typing import TypeVar, cast

import numpy as np

import tensorkiln.ops.containers.tensor_arrays  # noqa: F401 - declares these ops
from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Shape
from tensorkiln.ops.containers import host_list_items
from tensorkiln.ops.containers.host_list_items import valid_index
from tensorkiln.ops.containers.list_items import require_element_dtype
from tensorkiln.ops.host_arrays import ARRAY_OVERHEAD, scalar
from tensorkiln.ops.partial_shapes import PartialShape, is_complete, merge_shapes, partial_shape
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import HostValue, Resource, Variant, resource_as
from tensorkiln.support import memory
from tensorkiln.support.records import dataclass

host_op = HostKernels(__name__)

_FLOW = np.zeros((), dtypes.F32)


@dataclass(eq=False)
class _Closable(Resource):
    element_dtype: DType
    is_closed: bool = field(default=False, kw_only=True)


_Kind = TypeVar("_Kind", bound=_Closable)


def _as(kind: type[_Kind], handle: HostValue, dtype: DType | None = None) -> _Kind:
    handle = resource_as(kind, handle)
    require(not handle.is_closed, "the resource has been closed")
    if dtype is not None:
        require_element_dtype(handle.element_dtype, dtype)
    return handle


@dataclass(eq=False)
class _Array(_Closable):
    size: int
    element_shape: PartialShape
    grows: bool = False
    clears: bool = False
    is_uniform: bool = False
    is_gradient: bool = False  # so writes add up
    values: dict[int, Array | Variant] = field(default_factory=dict)
    shapes: dict[int, Shape] = field(default_factory=dict)  # of what has been written or read, even if cleared since
    gradients: dict[str, _Array] = field(default_factory=dict)

    def write(self, index: int, x: Array | Variant) -> None:
        if self.grows:
            self.size = max(self.size, index + 1)
        valid_index(index, self.size)
        require_element_dtype(self.element_dtype, x.dtype)
        shape = merge_shapes(self.element_shape, x.shape)
        if self.is_uniform:
            self.element_shape = shape
        if not self.is_gradient:
            require(index not in self.shapes, f"element {index} has already been written or read")
        elif index in self.values:
            x = host_list_items.added(cast("Array", self.values[index]), cast("Array", x))
        self.values[index], self.shapes[index] = x, x.shape

    def read(self, index: int) -> Array | Variant:
        x = self.values.get(valid_index(index, self.size))
        if x is None:
            require(self.is_gradient or index not in self.shapes, f"element {index} was cleared when it was first read")
            x = host_list_items.unwritten(self.shapes.get(index, self.element_shape), self.element_dtype)
            self.values[index], self.shapes[index] = x, x.shape
        if self.clears:
            del self.values[index]
        return x


@host_op("TensorArrayV3")
def tensor_array(
    size: Array,
    *,
    dtype: DType,
    element_shape: PartialShape,
    dynamic_size: bool,
    clear_after_read: bool,
    identical_element_shapes: bool,
) -> tuple[_Array, Array]:
    count = scalar("size", size)
    require(count >= 0, f"size must not be negative, but is {count}")
    return _Array(dtype, count, element_shape, dynamic_size, clear_after_read, identical_element_shapes), _FLOW


def _gradient(handle: HostValue, source: str, leading: PartialShape) -> _Array:
    """Returns the array of a source's gradients, whose elements have the `leading` axes before the forward ones'."""
    forward = _as(_Array, handle)
    forward.grows = False
    if source not in forward.gradients:
        shape = None if leading is None or forward.element_shape is None else leading + forward.element_shape
        shapes = {index: leading + x for index, x in forward.shapes.items()} if is_complete(leading) else {}
        forward.gradients[source] = _Array(forward.element_dtype, forward.size, shape, is_gradient=True, shapes=shapes)
    return forward.gradients[source]


@host_op("TensorArrayGradV3")
def gradient(handle: HostValue, flow: Array, *, source: str) -> tuple[_Array, Array]:
    return _gradient(handle, source, ()), flow


@host_op(
    "TensorArrayGradWithShape",
    inputs=["handle: resource", "flow_in: float32", "shape_to_prepend: int32"],
    outputs=["grad_handle: resource", "flow_out: float32"],
    stateful=True,
)
def batched_gradient(handle: HostValue, flow: Array, leading: Array, *, source: str) -> tuple[_Array, Array]:
    return _gradient(handle, source, partial_shape(leading)), flow


@host_op("TensorArraySizeV3")
def size(handle: HostValue, flow: Array) -> Array:
    return np.array(_as(_Array, handle).size, dtypes.I32)


@host_op("TensorArrayReadV3")
def read(handle: HostValue, index: Array, flow: Array, *, dtype: DType) -> HostValue:
    x = _as(_Array, handle, dtype).read(scalar("index", index))
    return x.copy() if isinstance(x, np.ndarray) and x.size and not any(x.strides) else x


@host_op("TensorArrayWriteV3")
def write(handle: HostValue, index: Array, x: Array | Variant, flow: Array) -> Array:
    _as(_Array, handle).write(scalar("index", index), x)
    return flow


def _require_known_if_empty(count: int, shape: PartialShape) -> None:
    if not count and not is_complete(shape):
        raise UnimplementedError("cannot make a tensor of no elements, since their shape is not known")


@host_op("TensorArrayGatherV3")
def gather(handle: HostValue, indices: Array, flow: Array, *, dtype: DType, element_shape: PartialShape) -> Array:
    array = _as(_Array, handle, dtype)
    require_rank("indices", indices, 1)
    array.element_shape = merge_shapes(array.element_shape, element_shape)
    _require_known_if_empty(indices.size, array.element_shape)
    return host_list_items.stacked(list(map(array.read, indices.tolist())), array.element_shape, dtype)


@host_op("TensorArrayScatterV3")
def scatter(handle: HostValue, indices: Array, rows: Array, flow: Array) -> Array:
    array = _as(_Array, handle, rows.dtype)
    for index, row in host_list_items.indexed_rows(rows, indices):
        array.write(index, row)
    return flow


@host_op("TensorArrayConcatV3")
def concat(handle: HostValue, flow: Array, *, dtype: DType, element_shape_except0: PartialShape) -> tuple[Array, Array]:
    array = _as(_Array, handle, dtype)
    _require_known_if_empty(array.size, element_shape_except0)
    memory.require(array.size * 2 * ARRAY_OVERHEAD)  # Reading an unwritten element records it.
    items = cast("list[Array]", list(map(array.read, range(array.size))))  # A variant is refused there.
    return host_list_items.concatenated(items, element_shape_except0, dtype)


@host_op("TensorArraySplitV3")
def split(handle: HostValue, x: Array, lengths: Array, flow: Array) -> Array:
    array, pieces = _as(_Array, handle, x.dtype), host_list_items.pieces_of(x, lengths)
    fits = array.size == len(pieces) or (array.grows and array.size < len(pieces))
    require(fits, f"cannot put {len(pieces)} pieces in an array of {array.size}")
    for index, piece in enumerate(pieces):
        array.write(index, piece)
    return flow


@host_op("TensorArrayCloseV3")
@host_op("StackCloseV2")
@host_op("StackClose")
def close(handle: HostValue) -> None:
    _as(_Closable, handle).is_closed = True


@dataclass(eq=False)
class _Stack(_Closable):
    limit: int = -1
    items: list[HostValue] = field(default_factory=list)


@host_op("StackV2")
def new_stack(limit: Array, *, elem_type: DType) -> _Stack:
    return _Stack(elem_type, scalar("max_size", limit))


@host_op("Stack")
def new_unbounded_stack(*, elem_type: DType) -> _Stack:
    return _Stack(elem_type)


@host_op("StackPushV2")
@host_op("StackPush")
def push(handle: HostValue, x: HostValue, *, T: DType) -> HostValue:
    stack = _as(_Stack, handle, T)
    require(not 0 <= stack.limit <= len(stack.items), f"the stack is full: it may hold {stack.limit} elements")
    stack.items.append(x)
    return x


@host_op("StackPopV2")
@host_op("StackPop")
def pop(handle: HostValue, *, elem_type: DType) -> HostValue:
    stack = _as(_Stack, handle, elem_type)
    require(stack.items, "cannot pop from an empty stack")
    return stack.items.pop()
