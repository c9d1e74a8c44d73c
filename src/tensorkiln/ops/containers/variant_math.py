"""Zeros and sums of lists, maps, optionals and encoded ragged tensors, which their gradients need."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.containers import host_list_items
from tensorkiln.ops.containers.host_list_items import PersistentList
from tensorkiln.ops.containers.host_lists import HostList
from tensorkiln.ops.containers.list_items import require_element_dtype
from tensorkiln.ops.containers.maps import HostMap
from tensorkiln.ops.containers.optionals import HostOptional
from tensorkiln.ops.host_arrays import elements, unboxed, variants
from tensorkiln.ops.partial_shapes import merge_shapes
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.resources import HostValue
from tensorkiln.ops.sparse.ragged_variants import Ragged
from tensorkiln.support import memory

# An element of an array of variants.
_Element = HostValue | Ragged | None


def _counted_zeros(x: Array) -> Array:
    """Makes zeros like `x`, and counts their memory: the executor does not look inside a variant."""
    zeros = memory.zeros(x.shape, x.dtype)
    memory.budget().count(zeros)
    return zeros


def _zeros_like(x: HostValue) -> HostValue:
    if isinstance(x, HostList):
        return replace(x, items=PersistentList.of(None if item is None else _zeros_like(item) for item in x.items))
    if isinstance(x, HostMap):
        return HostMap({})
    if isinstance(x, HostOptional):
        return x if x.components is None else HostOptional(tuple(map(_zeros_like, x.components)))
    return _zeros_like_array(x) if isinstance(x, np.ndarray) else x


def _zeros_like_array(x: Array) -> Array:
    return _each_variant(_zeros_like_element, x) if x.dtype == dtypes.VARIANT else _counted_zeros(x)


def _zeros_like_element(x: _Element) -> _Element:
    if isinstance(x, Ragged):
        return Ragged(x.splits, _zeros_like_array(x.values))
    return None if x is None else _zeros_like(x)


def _each_variant(function: Callable[..., object], *arrays: Array) -> Array:
    require(len({x.shape for x in arrays}) == 1, "the encoded tensors differ in number")
    return variants(map(function, *(elements(x["variant"]) for x in arrays))).reshape(arrays[0].shape)


def _add_arrays(a: Array, b: Array) -> Array:
    if a.dtype != b.dtype:
        raise _different_kinds()
    return _each_variant(_add_elements, a, b) if a.dtype == dtypes.VARIANT else host_list_items.added(a, b)


def _add_elements(a: _Element, b: _Element) -> _Element:
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, Ragged) and isinstance(b, Ragged):
        return Ragged(a.splits, _add_arrays(a.values, b.values))
    if isinstance(a, Ragged) or isinstance(b, Ragged):
        raise _different_kinds()
    return _add(a, b)


def _add(a: HostValue, b: HostValue) -> HostValue:
    a, b = unboxed(a), unboxed(b)
    match a, b:
        case np.ndarray(), np.ndarray():
            return _add_arrays(a, b)
        case HostList(), HostList():
            require_element_dtype(a.element_dtype, b.element_dtype)
            require(len(a.items) == len(b.items), f"cannot add lists of {len(a.items)} and {len(b.items)} elements")
            shape = merge_shapes(a.element_shape, b.element_shape)
            sums = (y if x is None else x if y is None else _add(x, y) for x, y in zip(a.items, b.items))
            return replace(a, element_shape=shape, items=PersistentList.of(sums))
        case HostMap(), HostMap():
            shared = {
                name: (key, _add(x, b.entries[name][1])) for name, (key, x) in a.entries.items() if name in b.entries
            }
            return HostMap(a.entries | b.entries | shared)
        case HostOptional(None), HostOptional(None):
            return a
        case HostOptional(tuple(left)), HostOptional(tuple(right)) if len(left) == len(right):
            return HostOptional(tuple(map(_add, left, right)))
    raise _different_kinds()


def _different_kinds() -> InvalidArgumentError:
    return InvalidArgumentError("cannot add lists, maps or optionals that differ in kind")


# What the ops that gradients use mean when their type is variant.
VARIANT_KERNELS: dict[str, Callable[..., _Element]] = {
    "ZerosLike": _zeros_like,
    "AddN": lambda *terms: reduce(_add_elements, terms, None),
}
