"""A merge sort for any comparator.

Only counts end its loops, and each step takes one element that no other step takes. So the result is a permutation
even if the comparator is no ordering.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.sorting.items import bit_length
from tensorkiln.backends.cpu.kernels.sorting.ranges import bisect, phase
from tensorkiln.codegen import elementwise, storage
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.arena import aligned
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64, U64
from tensorkiln.hlo.primitives import Sort
from tensorkiln.hlo.sizes import Dim, hint, is_fixed, product
from tensorkiln.support.records import dataclass

_WANTED_TASKS = 16
_MIN_PART_LENGTH = 1 << 11
_STEP_CYCLES = 12

_Row = Sequence[k.Pointer]  # for each operand


@dataclass(frozen=True)
class _Run:
    begin: k.Number
    end: k.Number


def kernel(sort: Sort) -> Kernel:
    return _MergeSort(sort).kernel()


class _MergeSort:
    """Level n merges runs of 2^n elements. Levels go back and forth between the scratch memory and the results.

    A row is cut into parts of a power of two. One task does all the levels within a part; each later level is a phase,
    in which a task writes one part. A row of open length is one part.
    """

    def __init__(self, sort: Sort) -> None:
        self.sort, self.length, self.size = sort, sort.operands[0].shape[-1], sort.operands[0].size
        self.rows = product(sort.operands[0].shape[:-1])
        self.levels = self.part_levels = max((hint(self.length) - 1).bit_length(), 1)
        while (
            is_fixed(self.length)
            and hint(self.rows * self.parts) < _WANTED_TASKS
            and 1 << self.part_levels > _MIN_PART_LENGTH
        ):
            self.part_levels -= 1
        self.offsets: list[Dim] = [0]
        for operand in sort.operands:
            self.offsets.append(self.offsets[-1] + aligned(self.size * operand.dtype.itemsize))

    @property
    def parts(self) -> int:
        return -(-self.length >> self.part_levels) if isinstance(self.length, int) else 1

    def kernel(self) -> Kernel:
        cycles = _STEP_CYCLES * hint(self.size)
        phases = [phase(self._sort_part, self.rows, self.parts, cycles * self.part_levels, self.size)]
        for level in range(self.part_levels, self.levels):
            phases.append(phase(partial(self._merge_part, level), self.rows, self.parts, cycles, self.size))
        return Kernel(phases, self.offsets[-1])

    def _written_by(self, level: int, levels: Bound, pointers: Sequence[k.Pointer], row: k.Number) -> _Row:
        """The last of the levels writes the results."""
        count, is_result = len(self.sort.operands), (k.as_number(levels - level) & 1).ne(0)
        return [
            k.select(is_result, result, (pointers[-1] + offset).cast(result.dtype)) + row * self.length
            for offset, result in zip(self.offsets, pointers[count : 2 * count])
        ]

    def _sort_part(self, pointers: Sequence[k.Pointer], row: k.Number, part: Bound) -> None:
        levels: Bound = self.levels
        part_levels = k.constant(self.part_levels)
        if not is_fixed(self.length):
            levels = part_levels = k.maximum(bit_length(k.as_number(self.length - 1, U64)), 1)
        begin = k.as_number(part) << part_levels
        end = k.minimum(begin + (1 << part_levels), self.length)
        operands = [pointer + row * self.length for pointer in pointers[: len(self.sort.operands)]]
        evens, odds = (self._written_by(level, levels, pointers, row) for level in (0, 1))
        for level in k.loop(part_levels):
            odd, width = (level & 1).ne(0), 1 << level
            source = [k.select(level.eq(0), x, k.select(odd, a, b)) for x, a, b in zip(operands, evens, odds)]
            destination = [k.select(odd, b, a) for a, b in zip(evens, odds)]
            for pair in k.loop((end - begin + 2 * width - 1) >> (level + 1)):
                first = begin + pair * 2 * width
                middle, last = k.minimum(first + width, end), k.minimum(first + 2 * width, end)
                self._merge(source, _Run(first, middle), _Run(middle, last), destination, first)

    def _merge_part(self, level: int, pointers: Sequence[k.Pointer], row: k.Number, part: Bound) -> None:
        """Halves the merge until what is left is this part's. Tasks that share a cut find it in the same way."""
        source, destination = (self._written_by(at, self.levels, pointers, row) for at in (level - 1, level))
        begin = k.as_number(part) << self.part_levels
        first = begin & -(2 << level)
        middle, last = (k.minimum(first + (runs << level), self.length) for runs in (1, 2))
        bounds = [k.Variable(x) for x in (first, middle, middle, last)]
        for depth in k.loop(level + 1 - self.part_levels):
            half = k.constant(1 << level) >> depth
            left, right = _Run(bounds[0].value, bounds[1].value), _Run(bounds[2].value, bounds[3].value)
            left_cut, right_cut = self._cut(source, left, right, half)
            halves = (left.begin, left_cut, right.begin, right_cut), (left_cut, left.end, right_cut, right.end)
            for bound, lower, upper in zip(bounds, *halves):
                bound.value = k.select((begin & half).eq(0), lower, upper)
        left, right = _Run(bounds[0].value, bounds[1].value), _Run(bounds[2].value, bounds[3].value)
        self._merge(source, left, right, destination, begin)

    def _precedes(self, source: _Row, a: k.Number, b: k.Number) -> k.Number:
        arguments = [storage.decode(row[at], x.dtype) for row, x in zip(source, self.sort.operands) for at in (a, b)]
        return elementwise.apply_function(self.sort.comparator, arguments)[0]

    def _cut(self, source: _Row, left: _Run, right: _Run, count: k.Number) -> tuple[k.Number, k.Number]:
        """Where in each run their merge stands after `count` steps, or at its end."""
        total = k.minimum(left.begin + right.begin + count, left.end + right.end)  # of the two cuts
        low, high = k.maximum(left.begin, total - right.end), k.minimum(left.end, total - right.begin)
        cut = bisect(low, high, lambda at: self._precedes(source, total - at - 1, at))
        return cut, total - cut

    def _merge(self, source: _Row, left: _Run, right: _Run, destination: _Row, begin: k.Number) -> None:
        """Takes each element without a branch, since no processor could predict one."""
        lefts, rights = k.Variable(left.begin), k.Variable(right.begin)
        for at in k.loop(begin, begin + (left.end - left.begin) + (right.end - right.begin)):
            i, j = lefts.value, rights.value
            overtakes = self._precedes(source, k.minimum(j, right.end - 1), k.minimum(i, self.length - 1))
            from_right = k.convert((j < right.end) & (overtakes | (i >= left.end)), I64)
            for old, new in zip(source, destination):
                new[at] = old[i + ((j - i) & -from_right)]
            lefts.value, rights.value = i + 1 - from_right, j + from_right
