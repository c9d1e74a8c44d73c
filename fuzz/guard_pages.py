"""Memory in which a step outside a buffer ends the process."""

import mmap
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from fuzz.processes import Process
from tensorkiln.backends.cpu.runtime.string_heap import BYTES_OFFSET, LENGTH_OFFSET
from tensorkiln.codegen.schedule import Step, walk
from tensorkiln.hlo.sizes import Dim, round_up

_NO_ACCESS = 0
_MAX_STRING_BUFFERS = 2048  # The system limits how many mappings a process has.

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


class GuardedStrings:
    """Read-only strings, each against a guard page. Where there are very many, several share their pages."""

    def __init__(self, process: Process, strings: Iterable[bytes], at_end: bool, filler: int) -> None:
        distinct = list(dict.fromkeys(strings))
        groups = [distinct[i::_MAX_STRING_BUFFERS] for i in range(min(len(distinct), _MAX_STRING_BUFFERS))]
        records = [
            [struct.pack("q", len(x)).ljust(BYTES_OFFSET - LENGTH_OFFSET) + x for x in group] for group in groups
        ]
        self._memory = GuardedMemory(process, spread([sum(map(len, x)) for x in records], at_end), filler)
        self._handles: dict[bytes, int] = {}
        for number, address in enumerate(self._memory.addresses):
            self._memory.write(number, b"".join(records[number]), stays_writable=False)
            for string, record in zip(groups[number], records[number]):
                self._handles[string], address = address - LENGTH_OFFSET, address + len(record)

    def handles(self, strings: Iterable[bytes]) -> bytes:
        """The memory of a tensor of some of the strings."""
        return b"".join(struct.pack("Q", self._handles[x]) for x in strings)

    def close(self) -> None:
        self._memory.close()


def read_strings(process: Process, handles: bytes) -> list[bytes]:
    def read(handle: int) -> bytes:
        (length,) = struct.unpack("q", process.read(handle + LENGTH_OFFSET, 8))
        return process.read(handle + BYTES_OFFSET, length)

    return [read(handle) if handle else b"" for (handle,) in struct.iter_unpack("Q", handles)]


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
