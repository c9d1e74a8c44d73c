"""Encodes and decodes base64, a vector at a time. A group is three bytes, or four digits."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import scanning, text
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64, U8, U32
from tensorkiln.hlo.routines.base64 import DecodeBase64, EncodeBase64
from tensorkiln.support.target import Target

_GROUPS = 8  # in a vector
_PAD = ord("=")
# The first and the last digit of each run, and the value of the first.
_ALPHABET = (*b"AZ", 0), (*b"az", 26), (*b"09", 52), (*b"--", 62), (*b"__", 63)


def _digits_of(block: k.Number) -> k.Number:
    order = [3 * group + place for group in range(_GROUPS) for place in (2, 1, 0, 0)]
    words = k.bitcast(k.shuffle(block, block, order), U32)
    values = k.bitcast(words >> 18 & 0x3F | words >> 4 & 0x3F00 | words << 10 & 0x3F0000 | words << 24 & 0x3F000000, U8)
    shift = k.constant(0, U8)
    for first, _, value in _ALPHABET:
        shift = k.select(values >= value, k.constant((first - value) % 256, U8), shift)
    return values + shift


def _bytes_of(digits: k.Number) -> tuple[k.Number, k.Number]:
    """Also tells whether all the digits are in the alphabet."""
    values = k.constant(0xFF, U8)
    for first, last, value in _ALPHABET:
        values = k.select(scanning.is_between(digits, first, last), digits - first + value, values)
    words = k.bitcast(values, U32)
    packed = k.bitcast((words & 0x3F) << 18 | (words & 0x3F00) << 4 | (words & 0x3F0000) >> 10 | words >> 24, U8)
    order = [4 * group + place for group in range(_GROUPS) for place in (2, 1, 0)]
    return k.shuffle(packed, packed, order), ~k.any_lane(values.eq(0xFF))


@kernel(EncodeBase64)
def encode(it: EncodeBase64, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        heap = text.Heap()
        for i, string in scanning.each_string(buffers[0], begin, end):
            length = (4 * string.length + 2) // 3
            room = heap.reserve(length + 4 * _GROUPS)
            out = k.Variable(room)
            for _, block in scanning.blocks(string, 3 * _GROUPS):
                out.value.store(0, _digits_of(block))
                out.value = out.value + 4 * _GROUPS
            if it.pads:
                room.store(length, k.constant(_PAD, U8, 2))
            buffers[1][i] = heap.finish(length + 3 & -4 if it.pads else length)

    return scanning.row_kernel(it.size, 100, emit)


@kernel(DecodeBase64)
def decode(it: DecodeBase64, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        strings, results, flags, _ = buffers
        heap = text.Heap()
        for i, string in scanning.each_string(strings, begin, end):
            count = k.Variable(string.length)
            with k.when((count.value > 0) & (count.value & 3).eq(0)):
                for _ in range(2):
                    count.value = count.value - k.convert(string.data[count.value - 1].eq(_PAD), I64)
            length, is_valid = 3 * count.value >> 2, k.Variable((count.value & 3).ne(1))
            out = k.Variable(heap.reserve(length + 3 * _GROUPS))
            for _, digits in scanning.blocks(string.part(0, count.value), 4 * _GROUPS, ord("A")):
                decoded, are_digits = _bytes_of(digits)
                out.value.store(0, decoded)
                out.value, is_valid.value = out.value + 3 * _GROUPS, is_valid.value & are_digits
            results[i], flags[i] = heap.finish(k.select(is_valid.value, length, 0)), k.convert(is_valid.value, U8)

    return scanning.row_kernel(it.operands[0].size, 100, emit)
