"""First-in, first-out queues. No op waits: one that would have to raises instead."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tensorkiln.dtypes import I32, Array, DType
from tensorkiln.errors import CancelledError, OutOfRangeError, UnimplementedError
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.ops.containers.host_list_items import rows_of
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import count
from tensorkiln.ops.partial_shapes import PartialShape, is_complete, merge_shapes
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import HostValue, Resource, resource_as
from tensorkiln.support import memory
from tensorkiln.support.locks import Lock

host_op = HostKernels(__name__)

Element = tuple[Array, ...]

_HINT = "feed the queue's outputs instead"


@dataclass(eq=False)
class Queue(Resource):
    types: list[DType]
    shapes: list[PartialShape]
    capacity: int
    pads: bool
    is_closed: bool = False
    elements: deque[Element] = field(default_factory=deque)
    lock: Lock = field(default_factory=Lock)

    def put(self, elements: list[Element]) -> None:
        for element in elements:
            require([x.dtype for x in element] == self.types, "the components' types differ from the queue's")
            for x, shape in zip(element, self.shapes):
                merge_shapes(shape, x.shape)
        with self.lock:
            if self.is_closed:
                raise CancelledError("the queue is closed")
            if 0 <= self.capacity < len(self.elements) + len(elements):
                raise UnimplementedError(f"cannot wait for room in a queue of {self.capacity} elements", hint=_HINT)
            # A fed array is the caller's, who may change it.
            self.elements.extend(tuple(x.copy() for x in element) for element in elements)

    def take(self, wanted: int, *, or_fewer: bool = False) -> list[Element]:
        with self.lock:
            held = len(self.elements)
            if held < wanted and not self.is_closed:
                raise UnimplementedError(f"cannot wait for {wanted} elements in a queue that holds {held}", hint=_HINT)
            if held < wanted and not (held and or_fewer):
                raise OutOfRangeError(f"the queue is closed with {held} elements, but {wanted} are asked for")
            return [self.elements.popleft() for _ in range(min(wanted, held))]

    def take_batch(self, wanted: int, *, or_fewer: bool) -> list[Array]:
        known = all(shape is not None and (self.pads or is_complete(shape)) for shape in self.shapes)
        require(self.shapes and known, "a batch can be taken only from a queue with specified shapes")
        elements = self.take(wanted, or_fewer=or_fewer)
        return [
            _padded([element[index] for element in elements], fixed_shape(shape or ()), dtype)
            for index, (shape, dtype) in enumerate(zip(self.shapes, self.types))
        ]


def _padded(rows: list[Array], declared: tuple[int, ...], dtype: DType) -> Array:
    sizes = [max([size, 0, *(row.shape[axis] for row in rows)]) for axis, size in enumerate(declared)]
    batch = memory.zeros((len(rows), *sizes), dtype)
    for index, row in enumerate(rows):
        batch[index, ...][(*map(slice, row.shape),)] = row[()]
    return batch


def _register_queue(name: str, *, pads: bool) -> None:
    attrs = {"shapes": [], "capacity": -1, "container": "", "shared_name": ""}

    @host_op(name, outputs=["handle: resource"], attrs=attrs, stateful=True)
    def queue(
        *, component_types: list[DType], shapes: list[PartialShape], capacity: int, context: HostContext
    ) -> Queue:
        require(len(shapes) in (0, len(component_types)), "there must be one shape for each component, or none")
        create = partial(Queue, component_types, shapes, capacity, pads)
        return context.resources.named_by(context.node, Queue, create)


_register_queue("FIFOQueueV2", pads=False)
_register_queue("PaddingFIFOQueueV2", pads=True)

_HANDLE = "handle: resource"
_WAITS = Signature(attrs={"timeout_ms": -1}, stateful=True)
_PUTS = Signature(_WAITS, inputs=[_HANDLE, "components: list(Tcomponents)"])
_TAKES = Signature(_WAITS, outputs=["components: list(component_types)"])


@host_op("QueueEnqueueV2", _PUTS)
def enqueue(handle: HostValue, components: list[Array]) -> None:
    resource_as(Queue, handle).put([tuple(components)])


@host_op("QueueEnqueueManyV2", _PUTS)
def enqueue_many(handle: HostValue, components: list[Array]) -> None:
    columns = list(map(rows_of, components))
    require(len(set(map(len, columns))) == 1, "the components must have the same number of rows")
    resource_as(Queue, handle).put(list(zip(*columns)))


@host_op("QueueDequeueV2", _TAKES, inputs=[_HANDLE])
def dequeue(handle: HostValue) -> Element:
    return resource_as(Queue, handle).take(1)[0]


@host_op("QueueDequeueManyV2", _TAKES, inputs=[_HANDLE, "n: int32"])
def dequeue_many(handle: HostValue, n: Array) -> list[Array]:
    return resource_as(Queue, handle).take_batch(count("n", n), or_fewer=False)


@host_op("QueueDequeueUpToV2", _TAKES, inputs=[_HANDLE, "n: int32"])
def dequeue_up_to(handle: HostValue, n: Array) -> list[Array]:
    return resource_as(Queue, handle).take_batch(count("n", n), or_fewer=True)


@host_op("QueueCloseV2", inputs=[_HANDLE], attrs={"cancel_pending_enqueues": False}, stateful=True)
def close(handle: HostValue) -> None:
    resource_as(Queue, handle).is_closed = True


@host_op("QueueIsClosedV2", inputs=[_HANDLE], outputs=["is_closed: bool"], stateful=True)
def is_closed(handle: HostValue) -> Array:
    return np.array(resource_as(Queue, handle).is_closed)


@host_op("QueueSizeV2", inputs=[_HANDLE], outputs=["size: int32"], stateful=True)
def size(handle: HostValue) -> Array:
    return np.array(len(resource_as(Queue, handle).elements), I32)
