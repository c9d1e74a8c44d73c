"""What host kernels share: checks of their arguments, arrays of strings, and rows of uneven length."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.dtypes import I64, STRING, VARIANT, Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.ops.preconditions import require, require_rank
from tensorkiln.ops.resources import HostValue, Variant
from tensorkiln.support import memory

# One element of an array as a Python object: a bool, a number, bytes or what a variant holds, as the dtype decides.
Scalar: TypeAlias = Any

# What Python and NumPy take for one small array, with its places in a list and an array.
ARRAY_OVERHEAD = 160


def require_below(name: str, array: Array, limit: int | Array) -> None:
    """Checks that every element is in [0, limit), where `limit` broadcasts."""
    outside = (array < 0) | (array >= limit)
    if outside.any():
        place = tuple(np.argwhere(outside)[0].tolist())
        bound = np.broadcast_to(limit, array.shape)[place]
        raise InvalidArgumentError(f"{name}{list(place)} is {array[place]}, which is not in [0, {bound})")


def require_splits(name: str, splits: Array, total: int) -> None:
    """Checks that `splits` cuts `total` values into rows."""
    require_rank(name, splits, 1)
    require(splits.size and splits[0] == 0, f"{name} must start with 0")
    require((splits[1:] >= splits[:-1]).all(), f"{name} must not decrease")
    require(splits[-1] == total, f"{name} ends with {splits[-1]}, but must end with the number of values, {total}")


def scalar(name: str, array: Array) -> Scalar:
    require_rank(name, array, 0)
    return array.item()


def count(name: str, array: Array) -> int:
    value = scalar(name, array)
    require(value >= 0, f"{name} is {value}, but must not be negative")
    return value


def attribute_bytes(attribute: str) -> bytes:
    """Returns the bytes of a string attribute."""
    return attribute.encode(errors="surrogateescape")


def elements(array: Array) -> list[Scalar]:
    return array.ravel().tolist()


def vector(items: Iterable[object], dtype: DType = STRING) -> Array:
    return np.fromiter(items, dtype)


def variants(items: Iterable[object]) -> Array:
    """Makes a vector of objects, such as encoded ragged or sparse tensors."""
    return vector(((item,) for item in items), VARIANT)


def boxed(x: HostValue) -> Array:
    """Makes a scalar array that holds a list, a map or a resource. An array stays as it is."""
    return x if isinstance(x, np.ndarray) else variants([x]).reshape(())


def unboxed(x: HostValue) -> HostValue:
    """Takes a list, a map or the like out of a scalar array, since ops take it bare."""
    item = x["variant"].item() if isinstance(x, np.ndarray) and x.dtype == VARIANT and not x.ndim else None
    return item if isinstance(item, Variant) else x


def string(text: bytes) -> Array:
    return np.array(text, STRING)


def map_elements(function: Callable[..., object], *arrays: Array, dtype: DType = STRING) -> Array:
    """Applies `function` to the elements of arrays of one shape."""
    return vector(map(function, *map(elements, arrays)), dtype).reshape(arrays[0].shape)


def splits_of(lengths: Array | Sequence[int], dtype: DType = I64) -> Array:
    splits = np.zeros(len(lengths) + 1, dtype)
    splits[1:] = np.cumsum(lengths)
    return splits


def row_ids(lengths: Array) -> Array:
    """Returns the row of each value."""
    memory.require_array([np.sum(lengths)], I64)
    return np.repeat(np.arange(len(lengths)), lengths)


def column_ids(lengths: Array) -> Array:
    """Returns the place of each value within its row."""
    splits = splits_of(lengths)
    return np.arange(splits[-1]) - np.repeat(splits[:-1], lengths)


def rows_of(values: Array, splits: Array) -> list[list[Scalar]]:
    items = values.tolist()
    return [items[start:stop] for start, stop in pairwise(splits.tolist())]


def as_sparse(values: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """Returns the indices, values and shape of the sparse matrix whose rows start with the given numbers of values."""
    indices = np.stack([row_ids(lengths), column_ids(lengths)], axis=1)
    return indices, values, np.array([len(lengths), lengths.max(initial=0)], I64)
