"""Barriers, which collect each key's components and give out the complete elements, oldest first. No op waits."""

from __future__ import annotations

import numpy as np

from tensorkiln.dtypes import I32, I64, STRING, Array, DType
from tensorkiln.errors import CancelledError, OutOfRangeError
from tensorkiln.ops.containers.host_list_items import rows_of, stacked
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import count, string
from tensorkiln.ops.partial_shapes import PartialShape, merge_shapes
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import HostValue, Store, resource_as
from tensorkiln.ops.state.queues import PriorityQueue, kept
from tensorkiln.support.records import dataclass

host_op = HostKernels(__name__)

_FIRST_INDEX = -(2**63)


@dataclass
class _Incomplete:
    index: int
    components: dict[int, Array]


class _Barrier(Store):
    def __init__(self, types: list[DType], shapes: list[PartialShape]) -> None:
        super().__init__()
        self.types, self.shapes = types, shapes
        self.ready = PriorityQueue([STRING, *types], shapes and [(), *shapes], -1)
        self.incomplete: dict[bytes, _Incomplete] = {}
        self.is_closed, self.next_index = False, _FIRST_INDEX

    def contents(self) -> list[object]:
        if self.next_index == _FIRST_INDEX and not self.is_closed:
            return []
        waiting = (
            x for key, entry in self.incomplete.items() for part in entry.components.items() for x in (key, *part)
        )
        return [self.next_index, self.is_closed, *self.ready.contents(), *waiting]


@host_op(
    "Barrier",
    outputs=["handle: Ref(string)"],
    attrs={"shapes": [], "capacity": -1, "container": "", "shared_name": ""},
    stateful=True,
)
def barrier(*, component_types: list[DType], shapes: list[PartialShape], context: HostContext) -> _Barrier:
    return context.resources.named_by(context.node, _Barrier, lambda: _Barrier(component_types, shapes))


_USES = Signature(inputs=["handle: Ref(string)"], stateful=True)


@host_op("BarrierInsertMany", _USES, inputs=["keys: string", "values: T"])
def insert_many(handle: HostValue, keys: Array, values: Array, *, component_index: int) -> None:
    barrier, rows = resource_as(_Barrier, handle), rows_of(values)
    width = len(barrier.types)
    require(0 <= component_index < width, f"component_index is {component_index}, but must be in [0, {width})")
    require(values.dtype == barrier.types[component_index], "the values' type differs from the component's")
    require_rank("keys", keys, 1)
    require(len(keys) == len(rows), f"there are {len(keys)} keys, but {len(rows)} values")
    require(values.size or not rows, "a barrier cannot hold an empty tensor")
    merge_shapes(barrier.shapes[component_index] if barrier.shapes else None, values.shape[1:])
    with barrier.lock:
        has_new_key = not barrier.incomplete.keys() >= set(keys.tolist())
        if barrier.is_closed and (has_new_key or not barrier.incomplete):
            raise CancelledError("the barrier is closed")
        index = barrier.next_index
        barrier.next_index += has_new_key
        for key, row in zip(keys.tolist(), rows):
            entry = barrier.incomplete.setdefault(key, _Incomplete(index, {}))
            require(component_index not in entry.components, f"the key {key!r:.80} has this component already")
            entry.components[component_index] = kept(row)
            if len(entry.components) == width:
                del barrier.incomplete[key]
                barrier.ready.put(
                    [(np.array(entry.index, I64), string(key), *map(entry.components.__getitem__, range(width)))]
                )


@host_op(
    "BarrierTakeMany",
    _USES,
    inputs=["num_elements: int32"],
    outputs=["indices: int64", "keys: string", "values: list(component_types)"],
    attrs={"allow_small_batch": False, "wait_for_incomplete": False, "timeout_ms": -1},
)
def take_many(handle: HostValue, num_elements: Array, *, allow_small_batch: bool) -> tuple[Array, Array, list[Array]]:
    barrier, wanted = resource_as(_Barrier, handle), count("num_elements", num_elements)
    with barrier.lock:
        if barrier.is_closed:
            available = barrier.ready.size + (0 if allow_small_batch else len(barrier.incomplete))
            if available < (1 if allow_small_batch else max(wanted, 1)):
                raise OutOfRangeError(f"the barrier is closed with {available} elements, but {wanted} are asked for")
            wanted = min(wanted, available)
        elements = barrier.ready.take(wanted)
    shapes = [(), (), *(barrier.shapes or [None] * len(barrier.types))]
    indices, keys, *values = (
        stacked([element[place] for element in elements], shape, dtype)
        for place, (shape, dtype) in enumerate(zip(shapes, barrier.ready.types))
    )
    return indices, keys, values


@host_op("BarrierClose", _USES, attrs={"cancel_pending_enqueues": False})
def close(handle: HostValue, *, cancel_pending_enqueues: bool) -> None:
    barrier = resource_as(_Barrier, handle)
    with barrier.lock:
        barrier.is_closed = True
        if cancel_pending_enqueues:
            barrier.incomplete.clear()


@host_op("BarrierReadySize", _USES, outputs=["size: int32"])
def ready_size(handle: HostValue) -> Array:
    return np.array(resource_as(_Barrier, handle).ready.size, I32)


@host_op("BarrierIncompleteSize", _USES, outputs=["size: int32"])
def incomplete_size(handle: HostValue) -> Array:
    return np.array(len(resource_as(_Barrier, handle).incomplete), I32)
