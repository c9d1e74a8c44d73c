"""Memory in which a step outside a buffer ends the process."""

import mmap
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from fuzz.processes import Process
from tensorkiln.codegen.schedule import Step, walk
from tensorkiln.hlo.sizes import Dim, round_up

_NO_ACCESS = 0

# A start and a size in bytes.
Span = tuple[Dim, Dim]


def _whole_pages(size: Dim) -> Dim:
    return round_up(size, mmap.PAGESIZE)


def spread(sizes: Iterable[Dim], at_end: bool) -> list[Span]:
    """Puts each buffer against the end or the start of its own pages, with an unused page on both sides."""
    spans, start = [], mmap.PAGESIZE
    for size in sizes:
        spans.append((start + (_whole_pages(size) - size if at_end else 0), size))
        start += _whole_pages(size) + mmap.PAGESIZE
    return spans


class GuardedMemory:
    """Buffers that start full of `filler`. No other page can be touched."""

    def __init__(self, process: Process, spans: Sequence[Span], filler: int) -> None:
        self._process, self._spans = process, spans
        self._size = _whole_pages(max((start + size for start, size in spans), default=0)) + mmap.PAGESIZE
        self.address = process.map(self._size, _NO_ACCESS)
        self.addresses = [self.address + start for start, _ in spans]
        for number, (start, size) in enumerate(spans):
            self._allow(number, mmap.PROT_READ | mmap.PROT_WRITE)
            process.do("memset", self.address + start, filler, size)

    def read(self, number: int) -> bytes:
        return self._process.read(self.addresses[number], self._spans[number][1])

    def write(self, number: int, data: bytes, *, stays_writable: bool) -> None:
        self._process.write(self.addresses[number], data)
        if not stays_writable:
            self._allow(number, mmap.PROT_READ)

    def close(self) -> None:
        self._process.do("munmap", self.address, self._size)

    def _allow(self, number: int, access: int) -> None:
        start, size = self._spans[number]
        slack = start % mmap.PAGESIZE
        self._process.do("mprotect", self.address + start - slack, _whole_pages(size + slack), access)


class SpreadArena:
    """Stands in for `codegen.arena`, and gives every temporary and every kernel's scratch memory its own pages."""

    def __init__(self, at_end: bool) -> None:
        self._at_end = at_end
        self.spans: list[Span] = []

    def lay_out(
        self, steps: Sequence[Step], touched: Callable[[Step], Iterable[Hashable]], size_of: Callable[[Any], Dim]
    ) -> tuple[dict[Hashable, Dim], Dim]:
        items = dict.fromkeys(item for step in walk(steps) for item in touched(step))
        self.spans = spread(map(size_of, items), self._at_end)
        return {item: start for item, (start, _) in zip(items, self.spans)}, 0
