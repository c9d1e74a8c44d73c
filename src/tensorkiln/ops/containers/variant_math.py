"""Zeros and sums of lists, optionals and encoded ragged tensors, which their gradients need."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.containers import host_list_items
from tensorkiln.ops.containers.host_list_items import Items
from tensorkiln.ops.containers.host_lists import HostList
from tensorkiln.ops.containers.list_items import require_element_dtype
from tensorkiln.ops.containers.optionals import HostOptional
from tensorkiln.ops.host_arrays import elements, variants
from tensorkiln.ops.partial_shapes import merge_shapes
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.sparse.ragged import Ragged
from tensorkiln.support import memory


def _counted_zeros(x: Array) -> Array:
    """The executor does not count what lies inside a variant, whose elements may all have been one array."""
    zeros = memory.zeros(x.shape, x.dtype)
    memory.budget().count(zeros)
    return zeros


def _zeros_like(x: Any) -> Any:
    if isinstance(x, HostList):
        return replace(x, items=Items.of(map(_zeros_like, x.items)))
    if isinstance(x, HostOptional):
        return x if x.components is None else HostOptional(tuple(map(_zeros_like, x.components)))
    if isinstance(x, Ragged):
        return Ragged(x.splits, _zeros_like(x.values))
    if isinstance(x, np.ndarray):
        return _each_variant(_zeros_like, x) if x.dtype == dtypes.VARIANT else _counted_zeros(x)
    return x


def _each_variant(function: Callable[..., Any], *arrays: Array) -> Array:
    require(len({x.shape for x in arrays}) == 1, "the encoded tensors differ in number")
    return variants(map(function, *(elements(x["variant"]) for x in arrays))).reshape(arrays[0].shape)


def _add(a: Any, b: Any) -> Any:
    match a, b:
        case (None, x) | (x, None):
            return x
        case np.ndarray(), np.ndarray() if a.dtype == b.dtype:
            return _each_variant(_add, a, b) if a.dtype == dtypes.VARIANT else host_list_items.added(a, b)
        case Ragged(), Ragged():
            return Ragged(a.splits, _add(a.values, b.values))
        case HostList(), HostList():
            require_element_dtype(a.element_dtype, b.element_dtype)
            require(len(a.items) == len(b.items), f"cannot add lists of {len(a.items)} and {len(b.items)} elements")
            shape = merge_shapes(a.element_shape, b.element_shape)
            return replace(a, element_shape=shape, items=Items.of(map(_add, a.items, b.items)))
        case HostOptional(None), HostOptional(None):
            return a
        case HostOptional(tuple(left)), HostOptional(tuple(right)) if len(left) == len(right):
            return HostOptional(tuple(map(_add, left, right)))
    raise InvalidArgumentError("cannot add lists or optionals that differ in kind")


# What the ops that gradients use mean when their type is variant.
VARIANT_KERNELS: dict[str, Callable[..., Any]] = {
    "ZerosLike": _zeros_like,
    "AddN": lambda *terms: reduce(_add, terms, None),
}
