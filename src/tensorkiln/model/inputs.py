"""Turns values as people give them into the arrays that programs take."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TypeGuard

import numpy as np

from tensorkiln import dtypes
from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.frontends.specs import TensorSpec, shape_text
from tensorkiln.hlo.types import fits
from tensorkiln.model.literals import Literal

_EXACT = dtypes.INTEGERS | {dtypes.BOOL}


def is_ready(value: object, spec: TensorSpec) -> TypeGuard[Array]:
    """Tells quickly whether `value` needs no conversion."""
    if type(value) is not np.ndarray or (dtype := value.dtype) != spec.dtype or not fits(value.shape, spec.shape):
        return False
    flags = value.flags
    is_plain = _bytes_test()(value) if dtype.kind == "O" else spec.dtype in dtypes.PLAIN
    return is_plain and flags.c_contiguous and flags.aligned


def convert(value: object, spec: TensorSpec, what: str) -> Array:
    """Converts `value` to a native, aligned, C-contiguous array that fits `spec`. It copies only if it must."""
    if spec.dtype is not None and spec.dtype not in dtypes.ALL:
        raise InvalidArgumentError(f"{what} has the dtype {dtypes.name(spec.dtype)}, so it cannot be given a value")
    if isinstance(value, Literal):
        rank = None if spec.shape is None else len(spec.shape)
        value = value.strings(rank) if spec.dtype == dtypes.STRING else value.value()
    try:
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            value = np.from_dlpack(value)
        dtype = _natural_dtype(value) if spec.dtype is None else spec.dtype
        array = _strings(value) if dtype == dtypes.STRING else _numbers(value, dtype)
    except (ValueError, TypeError, OverflowError, BufferError, RuntimeError) as error:
        needed = "an array" if spec.dtype is None else dtypes.name(spec.dtype)
        raise InvalidArgumentError(f"{what} must be {needed}, but {error}") from None
    if not fits(array.shape, spec.shape):
        raise InvalidArgumentError(
            f"{what} has shape {shape_text(array.shape)}, but must have {shape_text(spec.shape)}"
        )
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _natural_dtype(value: object) -> DType:
    dtype = np.asarray(value).dtype
    return dtypes.STRING if dtype.kind in "OSUT" else dtype if dtype.isnative else dtype.newbyteorder()


@cache
def _bytes_test() -> Callable[[Array], bool]:
    from tensorkiln.backends.cpu.runtime.host import holds_only_bytes  # A model that is only inspected needs none.

    return holds_only_bytes


def _strings(value: object) -> Array:
    # Not by way of NumPy's own strings, which drop trailing zero bytes.
    array = np.asarray(value, object)
    if _bytes_test()(array):
        return array
    return np.fromiter(map(_to_bytes, array.flat), object, array.size).reshape(array.shape)


def _to_bytes(item: object) -> bytes:
    if isinstance(item, np.ndarray) and item.ndim == 0:
        item = item.item()
    if not isinstance(item, str | bytes | bytearray):
        raise TypeError(f"it holds values of type {type(item).__name__}")
    return item.encode(errors="surrogateescape") if isinstance(item, str) else bytes(item)


def _numbers(value: object, dtype: DType) -> Array:
    try:
        given = np.asarray(value)
        if given.dtype == dtype:
            return given
        given = np.array(given.tolist()) if given.dtype == object and given.size else given
    except ValueError as error:
        raise ValueError(f"it is no rectangular array: {error}") from None
    if dtype in _EXACT and given.dtype.kind == "f" and isinstance(value, list | tuple):
        given = np.array(value, object)  # NumPy rounds a list that has integers on both sides of 2**63.
    elif given.dtype.kind == "O":
        if not all(isinstance(item, int | float) for item in given.flat):
            raise TypeError("it holds values that are no numbers")
    elif given.size and not np.can_cast(given.dtype, dtypes.C128, "same_kind"):
        raise TypeError("it holds strings" if given.dtype.kind in "SUT" else f"it is {given.dtype}")
    if given.dtype.kind == "c" and dtype not in dtypes.COMPLEX:
        raise TypeError(f"it is {given.dtype}")
    with np.errstate(all="ignore"):
        array = given.astype(dtype, order="C")
        if dtype in _EXACT or given.dtype.kind in "iu":
            _require_same_values(given, array)
    return array


def _require_same_values(given: Array, cast: Array) -> None:
    if given.dtype.kind in "iub" and cast.dtype in _EXACT:
        changed = given != cast
    else:
        # Comparing rounds large integers to floats, and casting back wraps them, but no value escapes both.
        changed = (given != cast) | (given != cast.real.astype(given.dtype))
    if np.any(changed):
        raise ValueError(f"it holds {given[changed][0]}, which {dtypes.name(cast.dtype)} cannot represent")
