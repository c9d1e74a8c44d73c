"""Formats numbers. The C library writes only the floats that cannot be scaled to an integer exactly."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import scanning, services, text
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import BOOL, F32, F64, I32, I64, STRING, U8, U64
from tensorkiln.hlo.routines.formatting import FormatValues
from tensorkiln.support.target import Target

_DIGITS_BYTES = 24  # enough for 64 bits and a point
_MAX_EXACT_DECIMALS = 12  # An f32 times that power of ten still fits in the 53 bits of an f64.
_FLOAT_BYTES = 320  # enough for any f64, but for its decimals


def _padded(it: FormatValues, heap: text.Heap, is_negative: k.Number, body: Text) -> k.Number:
    sign = Text(k.select(is_negative, k.text("-"), k.text(it.plus)), k.select(is_negative, 1, len(it.plus)))
    length = k.maximum(sign.length + body.length, it.width)
    room = heap.reserve(length + 1)
    gap = length - sign.length - body.length
    has_zeros = it.flag == "0" and it.conversion != "s"
    for i in k.loop(length if it.width else 0):
        room[i] = ord("0" if has_zeros else " ")
    with k.when(sign.length > 0):
        room[0 if has_zeros or it.flag == "-" else gap] = sign.data[0]
    k.copy_bytes(room + sign.length + (0 if it.flag == "-" else gap), *body)
    return heap.finish(length)


def _digits(magnitude: k.Number, decimals: int = 0, has_point: bool = False) -> Text:
    """Writes a u64, with a point before its last `decimals` digits."""
    buffer, at, rest = k.stack_array(U8, _DIGITS_BYTES), k.Variable(_DIGITS_BYTES), k.Variable(magnitude)

    def prepend_digit() -> None:
        at.value = at.value - 1
        buffer[at.value], rest.value = k.convert(rest.value % 10, U8) + ord("0"), rest.value // 10

    for _ in k.loop(decimals):
        prepend_digit()
    if has_point:
        at.value = at.value - 1
        buffer[at.value] = ord(".")
    with k.forever():
        prepend_digit()
        k.leave_if(rest.value.eq(0))
    return Text(buffer + at.value, _DIGITS_BYTES - at.value)


def _printed(it: FormatValues, heap: text.Heap, value: k.Number) -> k.Number:
    size = k.constant(max(it.width + 1, it.precision + _FLOAT_BYTES))
    room, address = heap.reserve(size), k.pointer_to(U8)
    room[0] = 0
    # The "C" locale is a static object. It holds for this thread alone.
    locale = k.call("newlocale", k.constant(0, I32), k.text("C"), k.null(), returns=address)
    previous = k.call("uselocale", locale, returns=address)
    k.format_text(room, size, it.template, value)
    k.call("uselocale", previous, returns=address)
    return heap.finish(k.call("strnlen", room, size, returns=I64))


def _of_float(it: FormatValues, heap: text.Heap, value: k.Number) -> k.Number:
    wide = k.convert(value, F64)
    if value.dtype != F32 or it.conversion != "f" or it.precision > _MAX_EXACT_DECIMALS:
        return _printed(it, heap, wide)
    scaled, result = k.round_even(k.absolute(wide) * 10.0**it.precision), k.Variable(k.constant(0, U64))
    with k.when(scaled < 2.0**63):
        digits = _digits(k.convert(k.convert(scaled, I64), U64), it.precision, it.precision > 0 or it.flag == "#")
        result.value = _padded(it, heap, k.bitcast(value, I32) < 0, digits)
    with k.otherwise():
        result.value = _printed(it, heap, wide)
    return result.value


@kernel(FormatValues)
def format_values(it: FormatValues, target: Target) -> Kernel:
    dtype = it.operands[0].dtype

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        values, results, _ = buffers
        heap, timeout = text.Heap(), services.Timeout()
        for i in k.loop(begin, end):
            if dtype == STRING:
                results[i] = _padded(it, heap, k.constant(False, BOOL), text.read(values, i))
            elif dtype in (I64, U64):
                is_negative = values[i] < 0
                magnitude = k.convert(k.select(is_negative, -values[i], values[i]), U64)
                results[i] = _padded(it, heap, is_negative, _digits(magnitude))
            else:
                results[i] = _of_float(it, heap, values[i])
                timeout.spend(it.precision + _FLOAT_BYTES)

    return scanning.row_kernel(it.size, 600 if dtype == F64 else 80, emit)
