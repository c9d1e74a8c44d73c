"""A priority queue of scores that is built at the speed of a copy, for when only the best few will be taken."""

from __future__ import annotations

import math

from tensorkiln.backends.cpu.kernels.vectors import largest_lane
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import F32, I32, I64
from tensorkiln.hlo.sizes import Dim

ABSENT = -math.inf
_GROUP_BITS = 5
_GROUP = 1 << _GROUP_BITS
_MAX_LEVELS = 13  # for any length


class Tournament:
    """A tree in the thread's memory. Each level holds the maxima of groups in the one below, and none holds a NaN."""

    def __init__(self, length: Dim) -> None:
        self.leaves = k.thread_array(F32, length + length // (_GROUP - 1) + 2 * _GROUP * _MAX_LEVELS)
        self.best_score = k.Variable(k.constant(ABSENT, F32))
        self._length = length
        self._starts, self._levels = k.stack_array(I64, _MAX_LEVELS), k.Variable(0)

    def build(self) -> None:
        """Call it after writing to `leaves`."""
        start, length = k.Variable(0), k.Variable(k.maximum(self._length, 1))
        self._levels.value = 0
        self.leaves[self._length] = k.constant(ABSENT, F32, _GROUP)
        with k.forever():
            self._starts[self._levels.value] = start.value
            self._levels.value += 1
            level, groups = self.leaves + start.value, (length.value + (_GROUP - 1)) >> _GROUP_BITS
            above = level + groups * _GROUP
            for group in k.loop(groups):
                above[group] = largest_lane(level.load(group * _GROUP, _GROUP))
            above[groups] = k.constant(ABSENT, F32, _GROUP)
            self.best_score.value = above[0]
            k.leave_if(groups.eq(1))
            start.value, length.value = start.value + groups * _GROUP, groups

    def best(self) -> k.Number:
        """Finds the first leaf that holds `best_score`."""
        at = k.Variable(0)
        for depth in k.loop(self._levels.value):
            first = at.value * _GROUP
            group = self.leaves.load(self._starts[self._levels.value - 1 - depth] + first, _GROUP)
            at.value = first + k.convert(k.trailing_zeros(k.lane_bits(group.eq(self.best_score.value))), I64)
        return at.value

    def replace(self, leaf: k.Number, score: k.Operand) -> None:
        self.best_score.value = score
        for level in k.loop(self._levels.value):
            at = leaf >> (level * _GROUP_BITS)
            place = self.leaves + (self._starts[level] + (at & -_GROUP))
            # Storing the whole group spares the next load a wait for a narrower store.
            is_replaced = k.lane_ids(_GROUP, I32).eq(k.convert(at & (_GROUP - 1), I32))
            place[0] = group = k.select(is_replaced, self.best_score.value, place.load(0, _GROUP))
            self.best_score.value = largest_lane(group)
