"""TensorMap: an immutable map from tensors to tensors."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from tensorkiln.dtypes import I32, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.containers.host_list_items import stacked
from tensorkiln.ops.host_arrays import elements
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.resources import HostValue, Variant
from tensorkiln.support.records import dataclass

host_op = HostKernels(__name__)

_MAP, _KEY, _NEW_MAP = "input_handle: variant", "key: key_dtype", "output_handle: variant"


@dataclass(frozen=True)
class HostMap(Variant):
    entries: dict[Hashable, tuple[Array, HostValue]]


def _entries(x: HostValue) -> dict[Hashable, tuple[Array, HostValue]]:
    if not isinstance(x, HostMap):
        raise InvalidArgumentError("the input is not a map")
    return x.entries


def _hashable(key: Array) -> Hashable:
    return key.dtype, key.shape, *elements(key)


def _present(map_: HostValue, key: Array) -> Hashable:
    require(has_key(map_, key), f"the map has no key {key.tolist()!r:.80}")
    return _hashable(key)


@host_op("EmptyTensorMap", outputs=["handle: variant"])
def empty() -> HostMap:
    return HostMap({})


@host_op("TensorMapSize", inputs=[_MAP], outputs=["size: int32"])
def size(map_: HostValue) -> Array:
    return np.array(len(_entries(map_)), I32)


@host_op("TensorMapHasKey", inputs=[_MAP, _KEY], outputs=["has_key: bool"])
def has_key(map_: HostValue, key: Array) -> Array:
    return np.array(_hashable(key) in _entries(map_))


@host_op("TensorMapInsert", inputs=[_MAP, _KEY, "value: value_dtype"], outputs=[_NEW_MAP])
def insert(map_: HostValue, key: Array, value: HostValue) -> HostMap:
    return HostMap(_entries(map_) | {_hashable(key): (key, value)})


@host_op("TensorMapLookup", inputs=[_MAP, _KEY], outputs=["value: value_dtype"])
def look_up(map_: HostValue, key: Array) -> HostValue:
    return _entries(map_)[_present(map_, key)][1]


@host_op("TensorMapErase", inputs=[_MAP, _KEY], outputs=[_NEW_MAP])
def erase(map_: HostValue, key: Array) -> HostMap:
    erased = _present(map_, key)
    return HostMap({other: entry for other, entry in _entries(map_).items() if other != erased})


@host_op("TensorMapStackKeys", inputs=[_MAP], outputs=["keys: key_dtype"])
def stack_keys(map_: HostValue, *, key_dtype: DType) -> Array:
    keys = [key for key, _ in _entries(map_).values()]
    require(keys, "cannot stack the keys of an empty map")
    require(all(key.dtype == key_dtype for key in keys), "the map's keys have another type")
    return stacked(keys, None, key_dtype)
