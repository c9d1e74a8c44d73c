"""Makes LLVM's pass builders without llvmlite's leak.

llvmlite allocates a PassInstrumentationCallbacks of 1.5 KB for each builder, and never frees it. Nor can a builder be
used twice, since a run leaves dangling callbacks in it. So we find the block by the builder's layout.
"""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from tensorkiln.support import libc

# Offsets in a PassBuilder: of its pointer to the callbacks, and of the first SmallVector after that.
# They differ between llvmlite's wheels for x86-64 and for AArch64.
_CALLBACKS, _FIRST_VECTOR = (96, 112) if platform.machine() == "x86_64" else (192, 208)


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _is_empty_vector(address: int, capacity: int) -> bool:
    """An empty SmallVector points to its own storage, which follows its 32-bit size and capacity."""
    return _word(address) == address + 16 and _word(address + 8) == capacity << 32


def _callbacks(builder: llvm.PassBuilder) -> int | None:
    """Finds the block of a new builder. With any other layout it gives None, and the block is left alone."""
    start = ctypes.addressof(builder._ptr.contents)
    if not _is_empty_vector(start + _FIRST_VECTOR, 2):
        return None
    callbacks = _word(start + _CALLBACKS)
    return callbacks if _is_empty_vector(callbacks, 4) else None


@contextmanager
def pass_builder(machine: llvm.TargetMachine) -> Iterator[llvm.PassBuilder]:
    """A builder for one run of passes."""
    with llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()) as builder:
        callbacks = _callbacks(builder)
        yield builder
    libc.free(callbacks)
