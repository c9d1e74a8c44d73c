"""Ways to go through a range: as the tasks of a phase, by vectors, by the bits of a mask, or by halves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tensorkiln.backends.cpu.kernels.kernel import Phase
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64
from tensorkiln.hlo.sizes import Dim

# Given the kernel's pointers, a row and which part of it.
Task = Callable[[Sequence[k.Pointer], k.Number, Bound], None]


def phase(task: Task, rows: Dim, parts: Dim, cycles: float, work: Dim) -> Phase:
    def emit(pointers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        for number in k.loop(begin, end):
            task(pointers, number // parts, number % parts if parts != 1 else 0)

    return Phase(rows * parts, cycles, emit, work)


def share(length: Dim, parts: Dim, part: Bound) -> tuple[Bound, Bound]:
    """Where one of a row's nearly equal parts begins and ends."""
    return part * length // parts, (part + 1) * length // parts


def strips(count: Bound, lanes: int) -> Iterator[tuple[k.Number, int]]:
    """Two loops up to `count`, by whole vectors and then by scalars. Yields the offset and the lanes."""
    whole = count & -lanes if isinstance(count, int) else k.as_number(count) & -lanes
    for at in k.loop(0, whole, lanes):
        yield at, lanes
    for at in k.loop(whole, count):
        yield at, 1


def unrolled(count: Bound) -> Iterator[list[k.Number]]:
    """Loops up to `count`, and yields a few offsets at a time."""
    for at, lanes in strips(count, 4):
        yield [at + lane for lane in range(lanes)]


def set_bits(bits: k.Number) -> Iterator[k.Number]:
    """A loop over the numbers of the bits that are set, lowest first."""
    pending = k.Variable(bits)
    with k.forever():
        k.leave_if(pending.value.eq(0))
        yield k.convert(k.trailing_zeros(pending.value), I64)
        pending.value &= pending.value - 1


def bisect(begin: Bound, end: Bound, holds: Callable[[k.Number], k.Number]) -> k.Number:
    """The first place from which on `holds` is true, or `end`. It lies in that range whatever `holds` does."""
    low, high = k.Variable(begin), k.Variable(end)
    with k.forever():
        k.leave_if(low.value >= high.value)
        probe = (low.value + high.value) >> 1
        found = holds(probe)
        low.value, high.value = k.select(found, low.value, probe + 1), k.select(found, probe, high.value)
    return low.value
