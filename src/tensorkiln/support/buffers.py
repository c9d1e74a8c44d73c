"""Allocates arrays that start on a cache line."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.errors import ResourceExhaustedError

ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """Allocates an uninitialised array. It starts on a cache line, unless it is smaller than one or holds objects."""
    size = math.prod(shape) * dtype.itemsize
    try:
        if dtype.hasobject or size < ALIGNMENT:
            return np.empty(shape, dtype)
        memory = np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise ResourceExhaustedError(f"there is no memory for a tensor of shape {shape} ({size} bytes)") from None
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
