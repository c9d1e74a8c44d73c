"""TF1's TensorArray and Stack in compiled code. Each is a ref to an HLO list.

The ref must be made where the resource is, but the shape of the elements shows only at the first write. So that is
noted among the node's facts, and the graph is traced again.
"""

from __future__ import annotations

from dataclasses import field

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import Array, DType
from tensorkiln.hlo import ListType, RefType, TensorType, Value
from tensorkiln.ops.containers import list_items
from tensorkiln.ops.context import TracingContext
from tensorkiln.ops.partial_shapes import PartialShape, is_complete, merge_shapes, unknown_element_shape
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import Lowerings, Signature
from tensorkiln.ops.resources import resource_as
from tensorkiln.ops.symbolic import NotCompilableError, RequestResource, Stacked
from tensorkiln.support.records import dataclass

op = Lowerings(__name__)

# What has happened to an element of a TensorArray.
_MARK = TensorType(dtypes.I8)
_EMPTY, _WRITTEN, _CLEARED = range(3)


@dataclass
class _Facts:
    element: TensorType | None = None
    gradients: list[str] = field(default_factory=list)  # the sources that ask for a gradient array
    grows_inside: bool = False  # in a branch or a loop
    varies: bool = False  # not every push gives the same constant


class _Storage:
    """A ref to a list of `dtype` elements, whose shape `facts` may not know yet."""

    def __init__(self, facts: _Facts, dtype: DType, length: Value) -> None:
        list_items.require_compilable(dtype)
        self.facts, self.dtype = facts, dtype
        self._ref = hlo.new_ref(hlo.list_new(facts.element, length)) if facts.element else None

    def ref(self, context: TracingContext, element: TensorType | None = None) -> Value:
        """Returns the ref, which is to hold `element` if that is given."""
        if element:
            list_items.require_element_dtype(self.dtype, element.dtype)
            self.facts.element = self.facts.element or element
            list_items.require_uniform(self.facts.element, element)
        if self.facts.element is None:
            raise unknown_element_shape()
        if self._ref is None:
            context.trace_again()
            self._ref = hlo.parameter(RefType(ListType(self.facts.element)))
        return self._ref


class _Array(RequestResource):
    """What a TensorArray and its gradients have in common."""

    storage: _Storage
    shape: PartialShape
    put = staticmethod(hlo.list_set)  # how a write goes into the list

    def size(self) -> Value:
        raise NotImplementedError

    def before_read(self, index: Value) -> None:
        list_items.check_index(index, self.size())

    def before_write(self, index: Value) -> None:
        list_items.check_index(index, self.size())

    def make_room(self, end: Value, ref: Value, context: TracingContext) -> None:
        """Lets the array have `end` elements, if it may grow."""

    def items(self, dtype: DType, context: TracingContext, shape: PartialShape = None) -> Value:
        shape, known = merge_shapes(self.shape, shape), self.storage.facts.element
        shape = merge_shapes(shape, known.shape if known else None)
        return hlo.load(self.storage.ref(context, TensorType(dtype, shape) if is_complete(shape) else None))

    def ref_for(self, element: TensorType, context: TracingContext) -> Value:
        merge_shapes(self.shape, element.shape)
        return self.storage.ref(context, element)


class _ForwardArray(_Array):
    def __init__(
        self, size: Value, dtype: DType, shape: PartialShape, grows: bool, clears: bool, context: TracingContext
    ) -> None:
        facts = context.facts(lambda: _Facts(TensorType(dtype, shape) if is_complete(shape) else None))
        self.storage, self.shape, self.grows = _Storage(facts, dtype, size), shape, grows
        self.gradients = {source: _GradientArray(self, size) for source in facts.gradients}
        self._size, self._clears, self._depth = size, clears, context.depth
        self._marks = hlo.new_ref(hlo.list_new(_MARK, size))

    def size(self) -> Value:
        return hlo.list_length(hlo.load(self._marks)) if self.storage.facts.grows_inside else self._size

    def before_read(self, index: Value) -> None:
        super().before_read(index)
        if self._clears:
            mark = hlo.list_get(hlo.load(self._marks), index)
            hlo.check(hlo.not_equal(mark, _CLEARED), "element ", index, " was cleared when it was first read")
            self._mark(index, _CLEARED)

    def before_write(self, index: Value) -> None:
        super().before_write(index)
        mark = hlo.list_get(hlo.load(self._marks), index)
        hlo.check(hlo.equal(mark, _EMPTY), "element ", index, " has already been written or read")
        self._mark(index, _WRITTEN)

    def _mark(self, index: Value, mark: int) -> None:
        hlo.store(self._marks, hlo.list_set(hlo.load(self._marks), index, hlo.constant(mark, _MARK.dtype)))

    def make_room(self, end: Value, ref: Value, context: TracingContext) -> None:
        if not self.grows:
            return
        if context.depth != self._depth and not self.storage.facts.grows_inside:
            self.storage.facts.grows_inside = True
            context.trace_again()
        self._size = hlo.maximum(self.size(), end)
        for grown in (ref, self._marks):
            hlo.store(grown, hlo.list_resize(hlo.load(grown), self._size))


class _GradientArray(_Array):
    """Adds up what is written to it."""

    put = staticmethod(list_items.accumulate)

    def __init__(self, forward: _ForwardArray, size: Value) -> None:
        self.storage = _Storage(forward.storage.facts, forward.storage.dtype, size)
        self.shape, self._forward = forward.shape, forward

    def size(self) -> Value:
        return self._forward.size()


_HANDLE, _FLOW = "handle: resource", "flow_in: float32"
_WRITES = Signature(outputs=["flow_out: float32"], stateful=True)
_READS = Signature(outputs=["value: dtype"], stateful=True)


@op(
    "TensorArrayV3",
    inputs=["size: int32"],
    outputs=[_HANDLE, "flow: float32"],
    attrs={
        "element_shape": None,
        "dynamic_size": False,
        "clear_after_read": True,
        "identical_element_shapes": False,
        "tensor_array_name": "",
    },
    stateful=True,
)
def tensor_array(
    size: Value,
    *,
    dtype: DType,
    element_shape: PartialShape,
    dynamic_size: bool,
    clear_after_read: bool,
    context: TracingContext,
) -> tuple[_Array, Value]:
    require_rank("size", size, 0)
    hlo.check(size >= 0, "size must not be negative, but is ", size)
    return _ForwardArray(size, dtype, element_shape, dynamic_size, clear_after_read, context), hlo.constant(
        0, dtypes.F32
    )


@op("TensorArrayGradV3", inputs=[_HANDLE, _FLOW], outputs=["grad_handle: resource", "flow_out: float32"], stateful=True)
def gradient(handle: RequestResource, flow: Value, *, source: str, context: TracingContext) -> tuple[_Array, Value]:
    if isinstance(handle, _GradientArray):
        raise NotCompilableError("cannot compile the gradient of a TensorArray's gradient")
    forward = resource_as(_ForwardArray, handle)
    if source not in forward.gradients:
        forward.storage.facts.gradients.append(source)
        context.trace_again()
        forward.gradients[source] = _GradientArray(forward, forward.size())
    array = forward.gradients[source]
    if forward.grows and array.storage.facts.element:
        ref = array.storage.ref(context)
        hlo.store(ref, hlo.list_resize(hlo.load(ref), forward.size()))
    return array, flow


@op("TensorArraySizeV3", inputs=[_HANDLE, _FLOW], outputs=["size: int32"], host_memory=["size"], stateful=True)
def size(handle: RequestResource, flow: Value) -> Value:
    return resource_as(_Array, handle).size()


@op("TensorArrayReadV3", _READS, inputs=[_HANDLE, "index: int32", _FLOW])
def read(handle: RequestResource, index: Value, flow: Value, *, dtype: DType, context: TracingContext) -> Value:
    array = resource_as(_Array, handle)
    array.before_read(index)
    return hlo.list_get(array.items(dtype, context), index)


@op("TensorArrayWriteV3", _WRITES, inputs=[_HANDLE, "index: int32", "value: T", _FLOW])
def write(handle: RequestResource, index: Value, x: Value, flow: Value, *, context: TracingContext) -> Value:
    array = resource_as(_Array, handle)
    ref = array.ref_for(x.tensor, context)
    require_rank("index", index, 0)
    array.make_room(index + 1, ref, context)
    array.before_write(index)
    hlo.store(ref, array.put(hlo.load(ref), index, x))
    return flow


@op("TensorArrayGatherV3", _READS, inputs=[_HANDLE, "indices: int32", _FLOW], attrs={"element_shape": None})
def gather(
    handle: RequestResource,
    indices: Value,
    flow: Value,
    *,
    dtype: DType,
    element_shape: PartialShape,
    context: TracingContext,
) -> Value:
    array = resource_as(_Array, handle)
    require_rank("indices", indices, 1)
    list_items.for_each(indices, array.before_read)
    return list_items.gather(array.items(dtype, context, element_shape), indices, context)


@op("_TensorArrayStack", _READS, inputs=[_HANDLE, _FLOW])
def stack(
    handle: RequestResource, flow: Value, *, dtype: DType, element_shape: PartialShape, context: TracingContext
) -> Value | Stacked:
    """Gathers every element. The bridge puts this op in place of such a gather."""
    array = resource_as(_Array, handle)
    list_items.repeat(array.size(), array.before_read)
    return list_items.stacked(array.items(dtype, context, element_shape), array.size(), context)


@op("TensorArrayScatterV3", _WRITES, inputs=[_HANDLE, "indices: int32", "value: T", _FLOW])
def scatter(handle: RequestResource, indices: Value, rows: Value, flow: Value, *, context: TracingContext) -> Value:
    array = resource_as(_Array, handle)
    ref = array.ref_for(list_items.row_type(rows, indices), context)
    array.make_room(list_items.end_of(indices), ref, context)
    list_items.for_each(indices, array.before_write)
    hlo.store(ref, list_items.scatter(hlo.load(ref), array.size(), indices, rows, context, array.put))
    return flow


@op(
    "TensorArrayConcatV3",
    inputs=[_HANDLE, _FLOW],
    outputs=["value: dtype", "lengths: int64"],
    attrs={"element_shape_except0": None},
    stateful=True,
)
def concat(handle: RequestResource, flow: Value, *, dtype: DType, context: TracingContext) -> tuple[Value, Value]:
    if resource_as(_Array, handle).storage.facts.element is None:
        raise NotCompilableError("cannot compile the concatenation of a list to which nothing was written")
    rows = stack(handle, flow, dtype=dtype, element_shape=None, context=context)
    return list_items.concatenated(context.tensor(rows))


@op("TensorArraySplitV3", _WRITES, inputs=[_HANDLE, "value: T", "lengths: int64", _FLOW], constants=["lengths"])
def split(handle: RequestResource, x: Value, lengths: Array, flow: Value, *, context: TracingContext) -> Value:
    rows, count = list_items.split_evenly(x, lengths), len(lengths)
    flow = scatter(handle, hlo.iota(dtypes.I32, [count]), rows, flow, context=context)
    found = size(handle, flow)
    hlo.check(hlo.equal(found, count), f"cannot put {count} pieces in an array of ", found)
    return flow


@op("TensorArrayCloseV3", inputs=[_HANDLE], stateful=True)
@op("StackCloseV2", inputs=[_HANDLE], stateful=True)
@op("StackClose", inputs=["handle: Ref(string)"])
def close(handle: RequestResource) -> None:
    """Does nothing, since the program frees its lists when it ends."""


@dataclass(eq=False)
class _Stack(RequestResource):
    storage: _Storage
    limit: Value
    repeated: Value | None = None


@op("StackV2", inputs=["max_size: int32"], outputs=[_HANDLE], attrs={"stack_name": ""}, stateful=True)
def new_stack(limit: Value, *, elem_type: DType, context: TracingContext) -> _Stack:
    require_rank("max_size", limit, 0)
    return _Stack(_Storage(context.facts(_Facts), elem_type, hlo.constant(0, dtypes.I32)), limit)


@op("Stack", outputs=["handle: Ref(string)"], attrs={"stack_name": ""}, stateful=True)
def new_unbounded_stack(*, elem_type: DType, context: TracingContext) -> _Stack:
    return new_stack(hlo.constant(-1, dtypes.I32), elem_type=elem_type, context=context)


_PUSH = Signature(outputs=["output: T"], attrs={"swap_memory": False})


@op("StackPushV2", _PUSH, inputs=[_HANDLE, "elem: T"], stateful=True)
@op("StackPush", _PUSH, inputs=["handle: Ref(string)", "elem: T"])
def push(handle: RequestResource, x: Value, *, context: TracingContext) -> Value:
    stack = resource_as(_Stack, handle)
    ref, facts = stack.storage.ref(context, x.tensor), stack.storage.facts
    constant = context.shared_constant(x)
    stack.repeated = stack.repeated or constant
    if not facts.varies and (constant is None or constant is not stack.repeated):
        facts.varies = True
        context.trace_again()
    items = hlo.load(ref)
    end = hlo.list_length(items)
    hlo.check((stack.limit < 0) | (end < stack.limit), "the stack is full: it may hold ", stack.limit, " elements")
    hlo.store(ref, hlo.list_set(hlo.list_resize(items, end + 1), end, x))
    return x


@op("StackPopV2", inputs=[_HANDLE], outputs=["elem: elem_type"], stateful=True)
@op("StackPop", inputs=["handle: Ref(string)"], outputs=["elem: elem_type"])
def pop(handle: RequestResource, *, context: TracingContext) -> Value:
    stack = resource_as(_Stack, handle)
    require(stack.storage.facts.element, "cannot pop from an empty stack")
    ref = stack.storage.ref(context)
    items = hlo.load(ref)
    last = hlo.list_length(items) - 1
    hlo.check(last >= 0, "cannot pop from an empty stack")
    hlo.store(ref, hlo.list_resize(items, last))
    # Gradients keep the shapes of a loop's tensors on stacks, and need them back as constants.
    return stack.repeated if stack.repeated and not stack.storage.facts.varies else hlo.list_get(items, last)
