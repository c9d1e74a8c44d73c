"""The kernels of a schedule's own steps: copies, checks, and telling the host which way to go."""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.backends.checks import CheckMessage
from tensorkiln.backends.gpu.kernels.phases import Gate, Kernel, Pointers, Tasks, Threads
from tensorkiln.backends.gpu.memory_map import Record
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I64, DType


def widest_word(size: int) -> tuple[DType, int]:
    """Finds the unit in which to move that many bytes, and how many of it they are."""
    width = math.gcd(size, 8)
    return np.dtype(f"u{width}"), size // width


def copy_kernel(size: int) -> Kernel:
    word, count = widest_word(size)

    def emit(pointers: Pointers, threads: Threads) -> None:
        source, destination = (pointer.cast(word) for pointer in pointers)
        for at in threads.each(count):
            destination[at.emit()] = source[at.emit()]

    return Kernel([Tasks(count, 2, emit)])


def check_kernel(message: CheckMessage) -> Kernel:
    """Makes a gate, which takes the condition and the scalars that the message shows."""
    return Kernel([Gate(lambda pointers: pointers[0][0].ne(0), lambda pointers: [x[0] for x in pointers[1:]], message)])


def steering_kernel() -> Kernel:
    """Makes a kernel that copies a predicate or an index into the record."""

    def emit(pointers: Pointers, threads: Threads) -> None:
        for _ in threads.each(1):
            pointers[1][Record.STEER] = k.convert(pointers[0][0], I64)

    return Kernel([Tasks(1, 2, emit)])
