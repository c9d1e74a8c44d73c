"""Large host buffers that are used again once nothing refers to them.

Fresh memory costs a page fault and a page of zeros, which is as much as a fast kernel spends on filling it.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import weakref
from contextlib import suppress

import numpy as np

from tensorkiln.dtypes import U8, Array, DType
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.hlo.sizes import power_of_two, round_up
from tensorkiln.support.buffers import aligned_empty
from tensorkiln.support.locks import Lock

# Below this, malloc does as well.
MIN_RECYCLED_BYTES = 256 << 10
_MAX_BLOCKS = 16
_MAX_IDLE_BYTES = 128 << 20  # past this, a request for another size frees the idle blocks
_HUGE_PAGE = 2 << 20


class Arena:
    """Scratch memory for one call at a time. It keeps its pages when it grows, so only the new ones fault."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self.size = self.address = 0

    def grow(self, size: int) -> None:
        # Linux aligns a mapping for huge pages if it is a multiple of them.
        size = round_up(size, _HUGE_PAGE) if size > _HUGE_PAGE else power_of_two(size)
        try:
            if self._memory is None:
                self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            else:
                self._memory.resize(size)
        except (OSError, OverflowError):
            raise ResourceExhaustedError(f"there is no memory for {size:,} bytes of temporaries") from None
        self.size, self.address = size, ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        if size > _HUGE_PAGE:
            with suppress(OSError):  # where the kernel has no huge pages
                self._memory.madvise(mmap.MADV_HUGEPAGE)


class Recycler:
    def __init__(self) -> None:
        self._blocks: list[tuple[Array, weakref.ref[Array]]] = []  # each with the array that is using it
        self._idle_arenas: list[Arena] = []
        self._lock = Lock()

    def trim(self) -> None:
        """Frees the idle blocks and arenas if they are large."""
        with self._lock:
            idle = sum(len(block) for block, user in self._blocks if user() is None)
            if idle + sum(x.size for x in self._idle_arenas.copy()) > _MAX_IDLE_BYTES:
                self._blocks = [entry for entry in self._blocks if entry[1]() is not None]
                self._idle_arenas.clear()

    def take_arena(self, size: int) -> Arena:
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = Arena()
        if arena.size < size:
            arena.grow(size)
        return arena

    def give_back(self, arena: Arena) -> None:
        if len(self._idle_arenas) < _MAX_BLOCKS:
            self._idle_arenas.append(arena)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < MIN_RECYCLED_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            idle = [i for i, (_, user) in enumerate(self._blocks) if user() is None]
            # A user may keep a result for long, so it must not hold much more memory than it needs.
            fitting = [i for i in idle if size <= len(self._blocks[i][0]) <= size + size // 4]
            if fitting:
                block = self._blocks.pop(fitting[-1])[0]
            else:
                if len(self._blocks) == _MAX_BLOCKS or sum(len(self._blocks[i][0]) for i in idle) > _MAX_IDLE_BYTES:
                    self._blocks = [entry for entry in self._blocks[1:] if entry[1]() is not None]
                # Rounded up, so that it serves nearby sizes too.
                block = aligned_empty((round_up(size, power_of_two(size) // 16),), U8)
            # NumPy makes every view refer to the last array before the memoryview, which is this one.
            user = np.frombuffer(block.data, U8)
            self._blocks.append((block, weakref.ref(user)))
        return np.ndarray(shape, dtype, user)
