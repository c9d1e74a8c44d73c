"""Links LLVM's ELF objects into one block of position-independent code.

The block is what the disk cache keeps, so a warm start never loads LLVM. Generated code has no writable data, and
calls the process through a table of addresses, so only a few kinds of relocation can occur.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from tensorkiln.backends.cpu.runtime.library import Linked

_HEADER = struct.Struct("<18xH20xQ12xH")  # the machine, and the place and number of the sections
_SECTION, _SYMBOL, _RELOCATION = struct.Struct("<4xIQ8xQQIIQ8x"), struct.Struct("<IBxHQ8x"), struct.Struct("<QIIq")
_SYMBOL_TABLE, _RELOCATIONS = 2, 4  # types of section
_WRITABLE, _LOADED = 1, 2  # flags of a section
_STUB_BYTES = 16


class _Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int


class _Relocation(NamedTuple):
    """How to write the distance to a target into the 32 bits at a place."""

    field: Callable[[int, int], int]  # of the target and the place; its bits are added to those that are there
    is_through_table: bool = False  # the target is the table's entry for the symbol


class _Machine(NamedTuple):
    relocations: dict[int, _Relocation]
    stub: bytes  # jumps to the address in an entry of the table
    stub_relocations: list[tuple[int, int, int]]  # offset, type, addend


def _distance(target: int, place: int) -> int:
    return target - place & 0xFFFFFFFF


def _pages(target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(scale: int) -> Callable[[int, int], int]:
    return lambda target, place: (target & 0xFFF) >> scale << 10


def _branch(target: int, place: int) -> int:
    assert abs(target - place) < 1 << 27, "a program is too large for AArch64's branches"
    return target - place >> 2 & 0x3FFFFFF


# By ELF's numbers, which the processors' ABI supplements define.
_MACHINES = {
    62: _Machine(  # x86-64
        dict.fromkeys((2, 4), _Relocation(_distance))  # PC32, PLT32
        | dict.fromkeys((9, 41, 42), _Relocation(_distance, True)),  # GOTPCREL, GOTPCRELX, REX_GOTPCRELX
        bytes.fromhex("ff2500000000"),  # jmp *entry(%rip)
        [(2, 9, -4)],
    ),
    183: _Machine(  # AArch64
        {
            261: _Relocation(_distance),  # PREL32
            275: _Relocation(_pages),  # ADR_PREL_PG_HI21
            277: _Relocation(_within_page(0)),  # ADD_ABS_LO12_NC
            282: _Relocation(_branch),  # JUMP26
            283: _Relocation(_branch),  # CALL26
            311: _Relocation(_pages, True),  # ADR_GOT_PAGE
            312: _Relocation(_within_page(3), True),  # LD64_GOT_LO12_NC
        }
        | {type: _Relocation(_within_page(i)) for i, type in enumerate((278, 284, 285, 286, 299))},  # LDSTn_ABS_LO12_NC
        bytes.fromhex("10000090 100240f9 00021fd6"),  # adrp x16, entry; ldr x16, [x16, entry]; br x16
        [(0, 311, 0), (4, 312, 0)],
    ),
}


class _Object:
    """An object whose code and constants have been appended to `block`."""

    def __init__(self, data: bytes, block: bytearray) -> None:
        number, start, count = _HEADER.unpack_from(data)
        self.machine, self._data = _MACHINES[number], data
        self._sections = [_Section(*_SECTION.unpack_from(data, start + i * _SECTION.size)) for i in range(count)]
        self._starts: dict[int, int] = {}
        for index, section in enumerate(self._sections):
            if section.flags & _LOADED:
                assert not section.flags & _WRITABLE, "generated code has no globals"
                self._starts[index] = _append(block, self._contents(section), section.alignment)

        self.exports: dict[str, int] = {}
        self._symbols: list[int | str] = []  # an offset in the block, or the name of what is defined elsewhere
        table = next(section for section in self._sections if section.type == _SYMBOL_TABLE)
        for name_offset, info, index, value in _SYMBOL.iter_unpack(self._contents(table)):
            first = self._sections[table.link].offset + name_offset
            name = data[first : data.index(0, first)].decode()
            self._symbols.append(self._starts[index] + value if index in self._starts else name)
            if index in self._starts and info >> 4:  # it is not local
                self.exports[name] = self._starts[index] + value

    def _contents(self, section: _Section) -> bytes:
        return self._data[section.offset : section.offset + section.size]

    def relocations(self) -> Iterator[tuple[int, int, int | str, int]]:
        """Each one's place, type, symbol and addend."""
        for section in self._sections:
            if section.type == _RELOCATIONS and section.info in self._starts:
                for offset, type, symbol, addend in _RELOCATION.iter_unpack(self._contents(section)):
                    yield self._starts[section.info] + offset, type, self._symbols[symbol], addend


def _append(block: bytearray, contents: bytes, alignment: int) -> int:
    block += bytes(-len(block) % max(alignment, 1)) + contents
    return len(block) - len(contents)


def link(codes: Iterable[bytes], exports: Collection[str]) -> Linked:
    block = bytearray()
    objects = [_Object(code, block) for code in codes]
    machine, defined = objects[0].machine, {name: at for x in objects for name, at in x.exports.items()}
    table: dict[int | str, int] = {}
    stubs: dict[str, int] = {}

    def relocate(place: int, type: int, symbol: int | str, addend: int) -> None:
        field, is_through_table = machine.relocations[type]
        target = defined.get(symbol, symbol) if isinstance(symbol, str) else symbol
        if is_through_table:
            if target not in table:
                table[target] = _append(block, bytes(8), 8)
            target = table[target]
        elif isinstance(target, str):
            target = stub(target)
        (bits,) = struct.unpack_from("<I", block, place)
        struct.pack_into("<I", block, place, bits | field(target + addend, place))

    def stub(name: str) -> int:
        if name not in stubs:
            stubs[name] = _append(block, machine.stub, _STUB_BYTES)
            for offset, type, addend in machine.stub_relocations:
                relocate(stubs[name] + offset, type, name, addend)
        return stubs[name]

    for x in objects:
        for relocation in x.relocations():
            relocate(*relocation)
    return bytes(block), {at: target for target, at in table.items()}, {name: defined[name] for name in exports}
