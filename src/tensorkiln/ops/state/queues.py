"""Queues: first in first out, shuffled, or by priority. No op waits: one that would have to raises instead."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tensorkiln.dtypes import I32, I64, Array, DType
from tensorkiln.errors import CancelledError, OutOfRangeError, UnimplementedError
from tensorkiln.hlo.sizes import fixed_shape
from tensorkiln.ops.containers.host_list_items import rows_of
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import boxed, count, scalar
from tensorkiln.ops.partial_shapes import PartialShape, is_complete, merge_shapes
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.random import SEEDS
from tensorkiln.ops.random.host_streams import Draws
from tensorkiln.ops.random.streams import initial_state
from tensorkiln.ops.registry import HostKernels, Implementation, Signature
from tensorkiln.ops.resources import HostValue, Store, resource_as
from tensorkiln.support import memory

host_op = HostKernels(__name__)

Element = tuple[Array, ...]

_HINT = "feed the queue's outputs instead"


def kept(x: HostValue) -> Array:
    """Copies a tensor that outlives its request, since a fed array is the caller's, who may change it."""
    return boxed(x).copy()


class Queue(Store):
    pads = False  # whether a batch may hold elements of different shapes
    reserve = 0  # how many elements stay while it is open

    def __init__(self, types: list[DType], shapes: list[PartialShape], capacity: int) -> None:
        super().__init__()
        require(len(shapes) in (0, len(types)), "there must be one shape for each component, or none")
        self.types, self.shapes, self.capacity, self.is_closed = types, shapes, capacity, False
        self._elements: deque[Element] = deque()

    @property
    def size(self) -> int:
        return len(self._elements)

    def _push(self, element: Element) -> None:
        self._elements.append(element)

    def _pop(self) -> Element:
        return self._elements.popleft()

    def _held(self) -> Iterable[Element]:
        return self._elements

    def contents(self) -> list[object]:
        return [self.is_closed, *(x for row in self._held() for x in row)] if self.size or self.is_closed else []

    def put(self, elements: list[Element]) -> None:
        for element in elements:
            require([x.dtype for x in element] == self.types, "the components' types differ from the queue's")
            for x, shape in zip(element, self.shapes):
                merge_shapes(shape, x.shape)
        with self.lock:
            if self.is_closed:
                raise CancelledError("the queue is closed")
            if 0 <= self.capacity < self.size + len(elements):
                raise UnimplementedError(f"cannot wait for room in a queue of {self.capacity} elements", hint=_HINT)
            for element in elements:
                self._push(tuple(map(kept, element)))

    def take(self, wanted: int, *, or_fewer: bool = False) -> list[Element]:
        with self.lock:
            held = self.size
            if wanted and held < wanted + self.reserve and not self.is_closed:
                needed = wanted + self.reserve
                raise UnimplementedError(f"cannot wait for {needed} elements in a queue that holds {held}", hint=_HINT)
            if held < wanted and not (held and or_fewer):
                raise OutOfRangeError(f"the queue is closed with {held} elements, but {wanted} are asked for")
            return [self._pop() for _ in range(min(wanted, held))]

    def take_batch(self, wanted: int, *, or_fewer: bool) -> list[Array]:
        known = all(shape is not None and (self.pads or is_complete(shape)) for shape in self.shapes)
        require(self.shapes and known, "a batch can be taken only from a queue with specified shapes")
        elements = self.take(wanted, or_fewer=or_fewer)
        return [
            _padded([element[index] for element in elements], fixed_shape(shape or ()), dtype)
            for index, (shape, dtype) in enumerate(zip(self.shapes, self.types))
        ]


class _PaddingQueue(Queue):
    pads = True


class _ShuffledQueue(Queue):
    def __init__(
        self, types: list[DType], shapes: list[PartialShape], capacity: int, reserve: int, draws: Draws
    ) -> None:
        super().__init__(types, shapes, capacity)
        require(
            reserve >= 0 and not 0 <= capacity <= reserve,
            f"min_after_dequeue is {reserve}, but must be in [0, capacity)",
        )
        self.reserve, self._draws = reserve, draws

    def _pop(self) -> Element:
        place = self._draws.word() % self.size
        self._elements[place], self._elements[-1] = self._elements[-1], self._elements[place]
        return self._elements.pop()


@dataclass(order=True)
class _Ranked:
    priority: int
    element: Element = field(compare=False)


class PriorityQueue(Queue):
    """Gives first the element whose first component, which `types` leaves out, is least."""

    def __init__(self, types: list[DType], shapes: list[PartialShape], capacity: int) -> None:
        super().__init__([I64, *types], shapes and [(), *shapes], capacity)
        self._heap: list[_Ranked] = []

    @property
    def size(self) -> int:
        return len(self._heap)

    def _push(self, element: Element) -> None:
        heapq.heappush(self._heap, _Ranked(scalar("the priority", element[0]), element))

    def _pop(self) -> Element:
        return heapq.heappop(self._heap).element

    def _held(self) -> Iterable[Element]:
        return (x.element for x in self._heap)


def _padded(rows: list[Array], declared: tuple[int, ...], dtype: DType) -> Array:
    sizes = [max([size, 0, *(row.shape[axis] for row in rows)]) for axis, size in enumerate(declared)]
    batch = memory.zeros((len(rows), *sizes), dtype)
    for index, row in enumerate(rows):
        batch[index, ...][(*map(slice, row.shape),)] = row[()]
    return batch


def _both_forms(name: str, *shared: Signature, takes_handle: bool = True) -> Callable[[Implementation], Implementation]:
    """Registers an op's V2 form on resources, and its older one on references."""

    def register(function: Implementation) -> Implementation:
        for suffix, handle in (("V2", ["handle: resource"]), ("", ["handle: Ref(string)"])):
            signature = Signature(inputs=handle) if takes_handle else Signature(outputs=handle)
            host_op(name + suffix, signature, *shared, stateful=True)(function)
        return function

    return register


_QUEUE = Signature(attrs={"capacity": -1, "container": "", "shared_name": ""})
_ANY_SHAPES = Signature(_QUEUE, attrs={"shapes": []})


def _register_queue(name: str, kind: type[Queue], signature: Signature) -> None:
    @_both_forms(name, signature, takes_handle=False)
    def queue(
        *, component_types: list[DType], shapes: list[PartialShape], capacity: int, context: HostContext
    ) -> Queue:
        return context.resources.named_by(context.node, kind, partial(kind, component_types, shapes, capacity))


_register_queue("FIFOQueue", Queue, _ANY_SHAPES)
_register_queue("PaddingFIFOQueue", _PaddingQueue, _ANY_SHAPES)
_register_queue("PriorityQueue", PriorityQueue, Signature(_QUEUE, attrs={"component_types": []}))


@_both_forms("RandomShuffleQueue", _ANY_SHAPES, Signature(attrs={**SEEDS, "min_after_dequeue": 0}), takes_handle=False)
def shuffled_queue(
    *,
    component_types: list[DType],
    shapes: list[PartialShape],
    capacity: int,
    min_after_dequeue: int,
    seed: int,
    seed2: int,
    context: HostContext,
) -> Queue:
    def create() -> _ShuffledQueue:
        draws = Draws(*initial_state(seed, seed2).tolist())
        return _ShuffledQueue(component_types, shapes, capacity, min_after_dequeue, draws)

    return context.resources.named_by(context.node, _ShuffledQueue, create)


_PUTS = Signature(inputs=["components: list(Tcomponents)"], attrs={"timeout_ms": -1})
_TAKES = Signature(outputs=["components: list(component_types)"], attrs={"timeout_ms": -1})
_TAKES_BATCH = Signature(_TAKES, inputs=["n: int32"])


@_both_forms("QueueEnqueue", _PUTS)
def enqueue(handle: HostValue, components: list[Array]) -> None:
    resource_as(Queue, handle).put([tuple(components)])


@_both_forms("QueueEnqueueMany", _PUTS)
def enqueue_many(handle: HostValue, components: list[Array]) -> None:
    columns = list(map(rows_of, components))
    require(len(set(map(len, columns))) == 1, "the components must have the same number of rows")
    resource_as(Queue, handle).put(list(zip(*columns)))


@_both_forms("QueueDequeue", _TAKES)
def dequeue(handle: HostValue) -> Element:
    return resource_as(Queue, handle).take(1)[0]


@_both_forms("QueueDequeueMany", _TAKES_BATCH)
def dequeue_many(handle: HostValue, n: Array) -> list[Array]:
    return resource_as(Queue, handle).take_batch(count("n", n), or_fewer=False)


@_both_forms("QueueDequeueUpTo", _TAKES_BATCH)
def dequeue_up_to(handle: HostValue, n: Array) -> list[Array]:
    return resource_as(Queue, handle).take_batch(count("n", n), or_fewer=True)


@_both_forms("QueueClose", Signature(attrs={"cancel_pending_enqueues": False}))
def close(handle: HostValue) -> None:
    resource_as(Queue, handle).is_closed = True


@_both_forms("QueueIsClosed", Signature(outputs=["is_closed: bool"]))
def is_closed(handle: HostValue) -> Array:
    return np.array(resource_as(Queue, handle).is_closed)


@_both_forms("QueueSize", Signature(outputs=["size: int32"]))
def size(handle: HostValue) -> Array:
    return np.array(resource_as(Queue, handle).size, I32)
