"""What a huge call has taken is returned, and does not count against a later call."""

import ctypes
import tracemalloc

import numpy as np
import pytest
from support.backend_testing import traced

from tensorkiln import hlo
from tensorkiln.backends import recycling
from tensorkiln.backends.cpu import CpuBackend
from tensorkiln.dtypes import F32
from tensorkiln.errors import ResourceExhaustedError
from tensorkiln.hlo import TensorType

MIB = 1 << 20


def test_a_call_has_its_whole_budget_after_one_that_grew_another_list():
    def two_lists(first, second):
        return [hlo.list_new(TensorType(F32, (256,)), length) for length in (first, second)]

    run = CpuBackend(1, memory_limit=4 * MIB).compile(traced(two_lists, "s32[]", "s32[]")).bind([], [])
    for lengths in (3000, 1), (1, 3000), (2, 2), (3000, 0):
        results = run([np.array(n, np.int32) for n in lengths], None)
        assert tuple(map(len, results)) == lengths


def test_a_small_call_returns_the_memory_of_a_huge_one(monkeypatch):
    monkeypatch.setattr(recycling, "_MAX_IDLE_BYTES", 2 * MIB)
    run = CpuBackend(1).compile(traced(lambda x: x + 1, "f32[n0]")).bind([], [])
    huge = np.zeros(2 * MIB, F32)
    tracemalloc.start()
    try:
        run([huge], None, (len(huge),))
        assert tracemalloc.get_traced_memory()[0] >= huge.nbytes
        run([huge[:9]], None, (9,))
        assert tracemalloc.get_traced_memory()[0] < MIB
    finally:
        tracemalloc.stop()


def test_an_arena_keeps_its_pages_when_it_grows():
    recycler = recycling.Recycler()
    arena = recycler.take_arena(MIB)
    ctypes.memset(arena.address, 7, MIB)
    assert recycler.take_arena(MIB) is not arena
    recycler.give_back(arena)
    assert recycler.take_arena(9 * MIB) is arena and arena.size >= 9 * MIB
    assert ctypes.string_at(arena.address + MIB - 1, 2) == b"\7\0"


def test_a_huge_idle_arena_is_freed():
    recycler = recycling.Recycler()
    recycler.give_back(recycler.take_arena(200 * MIB))
    recycler.trim()
    assert recycler.take_arena(MIB).size == MIB


def test_an_arena_that_cannot_be_had_is_an_error():
    with pytest.raises(ResourceExhaustedError, match="no memory for"):
        recycling.Recycler().take_arena(1 << 60)
