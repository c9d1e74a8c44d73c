"""Host memory for buffers that kernels read in whole cache lines."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.dtypes import Array, DType
from tensorkiln.kernels.arena import ALIGNMENT


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size].view(dtype).reshape(shape)


def aligned(array: Array) -> Array:
    """`array` itself if it is contiguous and starts on a cache line, or else a copy that is."""
    if array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
