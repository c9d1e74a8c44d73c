"""Replaces the characters of a class."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import scanning, text, utf8
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64
from tensorkiln.hlo.routines.replacing import CharacterClass, ReplaceCharacters
from tensorkiln.support.target import Target

_CYCLES_PER_STRING = 400


def _widths(characters: CharacterClass) -> bytes:
    """Gives, for each byte, the length of a member that starts with it, or 0."""
    wide = bytes(0xC2 - 0x80) + b"\2" * (0xE0 - 0xC2) + b"\3" * (0xF0 - 0xE0) + b"\4" * (0xF5 - 0xF0)
    return (bytes(code in characters.members for code in range(0x80)) + wide * characters.has_wide).ljust(256, b"\0")


def _member_at(characters: CharacterClass, string: text.Text, at: k.Number) -> k.Number:
    """Gives the length of the member that starts there, or 0."""
    width = k.Variable(k.convert(k.static_bytes(_widths(characters))[k.convert(string.data[at], I64)], I64))
    if characters.has_wide:
        width.value = k.select(at + width.value <= string.length, width.value, 0)
        for i in k.loop(1, width.value):
            width.value = k.select((string.data[at + i] & 0xC0).eq(0x80), width.value, 0)
    elif characters.some_wide:
        with k.when(string.data[at] >= 0xC2):
            point, size = utf8.read(string, at)
            width.value = size * utf8.look_up(characters.some_wide, point)
    return width.value


def _replace(it: ReplaceCharacters, string: text.Text, output: k.Pointer | None) -> k.Number:
    """Gives the length of the result, which it writes if there is an `output`."""
    at, length, last_end = k.Variable(0), k.Variable(0), k.Variable(-1)
    with k.forever():
        k.leave_if(at.value >= string.length)
        width = _member_at(it.characters, string, at.value)
        goes_on = last_end.value.eq(at.value if it.characters.repeats else -2)
        matches = width.ne(0) if it.everywhere else width.ne(0) & (goes_on | (last_end.value < 0))
        with k.when(matches, likely=False):
            with k.when(~goes_on):
                if output is not None and it.replacement:
                    k.copy_bytes(output + length.value, k.static_bytes(it.replacement), len(it.replacement))
                length.value = length.value + len(it.replacement)
            at.value = last_end.value = at.value + width
        with k.otherwise():
            if output is not None:
                output[length.value] = string.data[at.value]
            at.value, length.value = at.value + 1, length.value + 1
    return length.value


@kernel(ReplaceCharacters)
def replace_characters(it: ReplaceCharacters, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        heap = text.Heap()
        for i in k.loop(begin, end):
            string = text.read(buffers[0], i)
            most = string.length if len(it.replacement) <= 1 else _replace(it, string, None)
            buffers[1][i] = heap.finish(_replace(it, string, heap.reserve(most)))

    return scanning.row_kernel(it.size, _CYCLES_PER_STRING, emit)
