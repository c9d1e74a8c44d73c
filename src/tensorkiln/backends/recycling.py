"""Large host buffers that are used again once nothing refers to them.

Fresh memory costs a page fault and a page of zeros, which is as much as a fast kernel spends on filling it.
"""

from __future__ import annotations

import math
import weakref

import numpy as np

from tensorkiln.dtypes import U8, Array, DType
from tensorkiln.hlo.sizes import power_of_two, round_up
from tensorkiln.support.buffers import aligned_empty
from tensorkiln.support.locks import Lock

# Below this, malloc does as well.
MIN_RECYCLED_BYTES = 256 << 10
_MAX_BLOCKS = 16
_MAX_IDLE_BYTES = 128 << 20  # past this, a request for another size frees the idle blocks


class Recycler:
    def __init__(self) -> None:
        self._blocks: list[tuple[Array, weakref.ref[Array]]] = []  # each with the array that is using it
        self._lock = Lock()

    def trim(self) -> None:
        """Frees the idle blocks if they are large."""
        with self._lock:
            if sum(len(block) for block, user in self._blocks if user() is None) > _MAX_IDLE_BYTES:
                self._blocks = [entry for entry in self._blocks if entry[1]() is not None]

    def empty(self, shape: tuple[int, ...], dtype: DType, is_kept: bool = True) -> Array:
        """Allocates an array. One that is not kept past the call may lie in a block of any larger size."""
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_RECYCLED_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            idle = [i for i, (_, user) in enumerate(self._blocks) if user() is None]
            # A user may keep a result for long, so it must not hold much more memory than it needs.
            most = size + size // 4 if is_kept else math.inf
            fitting = [i for i in idle if size <= len(self._blocks[i][0]) <= most]
            if fitting:
                block = self._blocks.pop(fitting[-1])[0]
            else:
                if len(self._blocks) == _MAX_BLOCKS or sum(len(self._blocks[i][0]) for i in idle) > _MAX_IDLE_BYTES:
                    self._blocks = [entry for entry in self._blocks[1:] if entry[1]() is not None]
                block = aligned_empty(
                    (round_up(size, power_of_two(size) // 16),), U8
                )  # so that it serves nearby sizes too
            # NumPy makes every view refer to the last array before the memoryview, which is this one.
            user = np.frombuffer(block.data, U8)
            self._blocks.append((block, weakref.ref(user)))
        return np.ndarray(shape, dtype, user)
