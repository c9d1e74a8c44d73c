"""Decodes UTF-8, and encodes code points."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorkiln.backends.cpu.kernels import scanning, text, utf8
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import BOOL, I32, I64, U8
from tensorkiln.hlo.routines.unicode import (
    DROP,
    LAST_CODE_POINT,
    LAST_CONTROL,
    SURROGATES,
    CountCodePoints,
    DecodeUtf8,
    EncodeCodePoints,
    Utf8Decoding,
)
from tensorkiln.support.target import Target

_FIRST_LOW_SURROGATE, _FIRST_PAIRED = 0xDC00, 0x10000


def _characters(it: Utf8Decoding, string: text.Text) -> Iterator[tuple[k.Number, k.Number, k.Number]]:
    """Loops over each character's offset, its code point or the replacement, and whether it is wanted."""
    for start, _, point in utf8.characters(string):
        is_wanted = point > (LAST_CONTROL if it.rejects_controls else -1)
        yield start, k.select(is_wanted, point, it.replacement), is_wanted


@kernel(CountCodePoints)
def count_code_points(it: CountCodePoints, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        strings, counts, flags, _ = buffers
        for row, string in scanning.each_string(strings, begin, end):
            count, is_clean = k.Variable(0), k.Variable(k.constant(True, BOOL))
            for _, point, is_wanted in _characters(it, string):
                count.value, is_clean.value = count.value + k.convert(point.ne(DROP), I64), is_clean.value & is_wanted
            counts[row], flags[row] = count.value, k.convert(is_clean.value, U8)

    return scanning.row_kernel(it.operands[0].size, 300, emit)


@kernel(DecodeUtf8)
def decode(it: DecodeUtf8, target: Target) -> Kernel:
    rows = it.operands[0].size

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        strings, splits, points, offsets, _ = buffers
        for row, string in scanning.each_string(strings, begin, end):
            places = scanning.RaggedRow(splits, row, rows, it.count)
            for offset, point, _ in _characters(it, string):
                with k.when(point.ne(DROP)), places.next_place() as place:
                    points[place], offsets[place] = k.convert(point, I32), offset
            places.clear_rest([points, offsets])

    return scanning.row_kernel(rows, 400, emit)


def _write_big_endian(out: k.Pointer, unit: k.Number, size: int) -> k.Pointer:
    for i in range(size):
        out[i] = k.convert(unit >> 8 * (size - 1 - i), U8)
    return out + size


def _write(out: k.Pointer, point: k.Number, encoding: str) -> k.Pointer:
    if encoding == "UTF-8":
        return utf8.write(out, point)
    if encoding == "UTF-32-BE":
        return _write_big_endian(out, point, 4)
    is_pair, excess = point >= _FIRST_PAIRED, point - _FIRST_PAIRED
    middle = _write_big_endian(out, k.select(is_pair, SURROGATES.start + (excess >> 10), point), 2)
    return k.select(is_pair, _write_big_endian(middle, _FIRST_LOW_SURROGATE + (excess & 0x3FF), 2), middle)


@kernel(EncodeCodePoints)
def encode(it: EncodeCodePoints, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        points, splits, results, _ = buffers
        heap = text.Heap()
        for row in k.loop(begin, end):
            start, stop = scanning.row_bounds(splits, row, it.operands[0].size)
            room = heap.reserve(utf8.MAX_BYTES * (stop - start))
            out = k.Variable(room)
            for i in k.loop(start, stop):
                point = k.convert(points[i], I64)
                is_surrogate = (point >= SURROGATES.start) & (point < SURROGATES.stop)
                point = k.select((point < 0) | (point > LAST_CODE_POINT) | is_surrogate, it.replacement, point)
                with k.when(point.ne(DROP)):
                    out.value = _write(out.value, point, it.encoding)
            results[row] = heap.finish(out.value.as_integer() - room.as_integer())

    return scanning.row_kernel(it.size, 300, emit)
