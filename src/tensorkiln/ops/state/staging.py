"""Staging areas, which hold tensors from one request to another, in order or by key. No op waits."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable

import numpy as np

from tensorkiln.dtypes import I32, I64, Array, DType
from tensorkiln.errors import ResourceExhaustedError, UnimplementedError
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import count, elements
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels, Signature
from tensorkiln.ops.resources import Store
from tensorkiln.ops.state.queues import kept

host_op = HostKernels(__name__)

_AREA = Signature(attrs={"capacity": 0, "memory_limit": 0, "container": "", "shared_name": ""}, stateful=True)
_VALUES, _SIZE = "values: list(dtypes)", ["size: int32"]


def _require_room(held: Collection[Iterable[Array]], values: list[Array], context: HostContext) -> None:
    capacity, limit = context.node.attrs["capacity"], context.node.attrs["memory_limit"]
    if 0 < limit < (size := sum(x.nbytes for x in values)):
        raise ResourceExhaustedError(f"cannot stage {size} bytes in an area whose memory_limit is {limit}")
    if 0 < capacity <= len(held) or (limit > 0 and size + sum(x.nbytes for row in held for x in row) > limit):
        raise UnimplementedError("cannot wait for room in a staging area")


def _require_present(is_present: object) -> None:
    if not is_present:
        raise UnimplementedError("cannot wait for an element that has not been staged")


class _Area(Store):
    def __init__(self) -> None:
        super().__init__()
        self.rows: deque[list[Array]] = deque()

    def contents(self) -> list[object]:
        return [x for row in self.rows for x in row]

    @classmethod
    def of(cls, context: HostContext) -> _Area:
        return context.resources.named_by(context.node, cls, cls)


@host_op("Stage", _AREA, inputs=[_VALUES])
def stage(values: list[Array], *, context: HostContext) -> None:
    area, values = _Area.of(context), list(map(kept, values))
    with area.lock:
        _require_room(area.rows, values, context)
        area.rows.append(values)


@host_op("Unstage", _AREA, outputs=[_VALUES])
def unstage(*, context: HostContext) -> list[Array]:
    with (area := _Area.of(context)).lock:
        _require_present(area.rows)
        return area.rows.popleft()


@host_op("StagePeek", _AREA, inputs=["index: int32"], outputs=[_VALUES])
def peek(index: Array, *, context: HostContext) -> list[Array]:
    with (area := _Area.of(context)).lock:
        _require_present(count("index", index) < len(area.rows))
        return area.rows[index.item()]


@host_op("StageSize", _AREA, outputs=_SIZE)
def size(*, context: HostContext) -> Array:
    return np.array(len(_Area.of(context).rows), I32)


@host_op("StageClear", _AREA)
def clear(*, context: HostContext) -> None:
    with (area := _Area.of(context)).lock:
        area.rows.clear()


class _KeyedArea(Store):
    """An element's components may come, and go, a few at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.complete: dict[int, dict[int, Array]] = {}
        self.incomplete: dict[int, dict[int, Array]] = {}

    def contents(self) -> list[object]:
        rows = [*self.complete.items(), *self.incomplete.items()]
        return [x for key, row in rows for part in row.items() for x in (key, *part)]

    @classmethod
    def of(cls, context: HostContext) -> _KeyedArea:
        return context.resources.named_by(context.node, cls, cls)

    def get(self, key: int, indices: Array, *, removes: bool) -> list[Array]:
        places = elements(indices)
        require(places == sorted(set(places)), f"the indices {places} must increase")
        with self.lock:
            _require_present(key in self.complete)
            row = self.complete[key]
            require(row.keys() >= set(places), f"the key {key} does not have all of the components {places}")
            values = list(map(row.pop if removes else row.__getitem__, places))
            if not row:
                del self.complete[key]
        return values


def _key(key: Array) -> int:
    require(key.size == 1, f"key must be a scalar, but has shape {list(key.shape)}")
    return int(key.item())


def _register_keyed(prefix: str, *, is_ordered: bool) -> None:
    by_key = ["key: int64", "indices: int32"]

    @host_op(f"{prefix}Stage", _AREA, inputs=[*by_key, "values: list(fake_dtypes)"])
    def stage(key: Array, indices: Array, values: list[Array], *, dtypes: list[DType], context: HostContext) -> None:
        area, number, parts = _KeyedArea.of(context), _key(key), dict(zip(elements(indices), map(kept, values)))
        fits = indices.size == len(values) == len(parts) and all(0 <= place < len(dtypes) for place in parts)
        require(fits, f"the indices must be {len(values)} different numbers in [0, {len(dtypes)})")
        require(all(x.dtype == dtypes[place] for place, x in parts.items()), "the values' types differ from the area's")
        with area.lock:
            _require_room([row.values() for row in area.complete.values()], [*parts.values()], context)
            if len(parts) < len(dtypes):
                earlier = area.incomplete.setdefault(number, {})
                require(earlier.keys().isdisjoint(parts), f"the key {number} has one of these components already")
                earlier |= parts
                if len(earlier) < len(dtypes):
                    return
                parts = area.incomplete.pop(number)
            area.complete.setdefault(number, parts)

    @host_op(f"{prefix}Peek", _AREA, inputs=by_key, outputs=[_VALUES])
    def peek(key: Array, indices: Array, *, context: HostContext) -> list[Array]:
        return _KeyedArea.of(context).get(_key(key), indices, removes=False)

    @host_op(f"{prefix}Unstage", _AREA, inputs=by_key, outputs=[_VALUES])
    def unstage(key: Array, indices: Array, *, context: HostContext) -> list[Array]:
        return _KeyedArea.of(context).get(_key(key), indices, removes=True)

    @host_op(f"{prefix}UnstageNoKey", _AREA, inputs=["indices: int32"], outputs=["key: int64", _VALUES])
    def unstage_any(indices: Array, *, context: HostContext) -> tuple[Array, list[Array]]:
        with (area := _KeyedArea.of(context)).lock:
            _require_present(area.complete)
            key = min(area.complete) if is_ordered else next(reversed(area.complete))
            return np.array(key, I64), area.get(key, indices, removes=True)

    @host_op(f"{prefix}Size", _AREA, outputs=_SIZE)
    def size(*, context: HostContext) -> Array:
        return np.array(len(_KeyedArea.of(context).complete), I32)

    @host_op(f"{prefix}IncompleteSize", _AREA, outputs=_SIZE)
    def incomplete_size(*, context: HostContext) -> Array:
        return np.array(len(_KeyedArea.of(context).incomplete), I32)

    @host_op(f"{prefix}Clear", _AREA)
    def clear(*, context: HostContext) -> None:
        with (area := _KeyedArea.of(context)).lock:
            area.complete.clear()
            area.incomplete.clear()


_register_keyed("Map", is_ordered=False)
_register_keyed("OrderedMap", is_ordered=True)
