"""Normalises strings: decomposes their characters, orders the marks, and perhaps composes them again."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import normal_tables, scanning, services, text, utf8
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.normal_tables import (
    CLASS_SHIFT,
    JOINS,
    LEADS,
    POINT_MASK,
    SYLLABLES,
    TRAILS,
    VOWELS,
    is_among,
)
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.backends.cpu.kernels.text import Text
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import BOOL, I64, U8, U32
from tensorkiln.hlo import code_points
from tensorkiln.hlo.routines.normalization import Normalize
from tensorkiln.support.target import Target

_MALFORMED = code_points.COUNT  # plus the byte


def _measure(it: Normalize, string: Text) -> tuple[k.Number, k.Number]:
    """Gives a bound on the number of items, and whether anything may change."""
    bound, may_change = k.Variable(string.length), k.Variable(k.constant(False, BOOL))
    for _, _, point in utf8.characters(string):
        _, count = normal_tables.decomposition(k.maximum(point, 0), it.is_compatible, it.folds)
        bound.value, may_change.value = bound.value + count + 1, may_change.value | (count >= 0)
        if not it.composes:
            may_change.value = may_change.value | is_among(point, SYLLABLES)
    return bound.value, may_change.value


def _decompose(it: Normalize, string: Text, items: k.Pointer, timeout: services.Timeout) -> k.Number:
    size = k.Variable(0)

    def append(item: k.Number) -> None:
        items[size.value], size.value = k.convert(item, U32), size.value + 1

    def insert(item: k.Number) -> None:
        at = k.Variable(size.value)
        with k.when((order := item >> CLASS_SHIFT).ne(0)), k.forever():
            k.leave_if(at.value.eq(0))
            k.leave_if(items[at.value - 1] >> CLASS_SHIFT <= order)
            items[at.value], at.value = items[at.value - 1], at.value - 1
            timeout.spend(1)
        items[at.value], size.value = item, size.value + 1

    for start, stop, point in utf8.characters(string):
        with k.escapable() as next_character:
            with k.when(point < 0, likely=False):
                for at in k.loop(start, stop):
                    append(scanning.byte_at(string, at) + _MALFORMED)
                next_character()
            if not it.composes:
                with k.when(is_among(point, SYLLABLES)):
                    pair, trail = (point - SYLLABLES.start) // len(TRAILS), (point - SYLLABLES.start) % len(TRAILS)
                    append(LEADS.start + pair // len(VOWELS))
                    append(VOWELS.start + pair % len(VOWELS))
                    with k.when(trail > 0):
                        append(TRAILS.start + trail)
                    next_character()
            parts, count = normal_tables.decomposition(point, it.is_compatible, it.folds)
            with k.when(count < 0, likely=True):
                append(point)
            with k.otherwise():
                for i in k.loop(count):
                    insert(parts[i])
    return size.value


def _compose(items: k.Pointer, count: k.Number) -> k.Number:
    size, starter, last_order = k.Variable(0), k.Variable(-1), k.Variable(-1)
    for i in k.loop(count):
        item, joined = k.convert(items[i], I64), k.Variable(0)
        order = item >> CLASS_SHIFT
        with k.when((item & JOINS).ne(0) & (starter.value >= 0) & (last_order.value < order), likely=False):
            first = k.convert(items[starter.value], I64) & POINT_MASK
            joined.value = normal_tables.composition(first, item & POINT_MASK)
        with k.when(joined.value.ne(0)):
            items[starter.value] = k.convert(joined.value, U32)
        with k.otherwise():
            starter.value = k.select(order.eq(0), size.value, starter.value)
            last_order.value = k.select(order.eq(0), -1, order)
            items[size.value], size.value = items[i], size.value + 1
    return size.value


def _encode(heap: text.Heap, items: k.Pointer, count: k.Number) -> k.Number:
    room = heap.reserve(utf8.MAX_BYTES * count)
    out = k.Variable(room)
    for i in k.loop(count):
        with k.when((point := k.convert(items[i], I64) & POINT_MASK) < _MALFORMED, likely=True):
            out.value = utf8.write(out.value, point)
        with k.otherwise():
            out.value[0], out.value = k.convert(point, U8), out.value + 1
    return heap.finish(out.value.as_integer() - room.as_integer())


@kernel(Normalize)
def normalize(it: Normalize, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        strings, results, _ = buffers
        heap, scratch, timeout = text.Heap(), text.Heap(), services.Timeout()
        for row, string in scanning.each_string(strings, begin, end):
            is_ascii, results[row] = k.Variable(k.constant(True, BOOL)), strings[row]
            lower = heap.reserve(string.length + scanning.BLOCK_BYTES) if it.folds else None
            for at, block in scanning.blocks(string):
                is_ascii.value = ~k.any_lane(block > 0x7F)
                k.leave_if(~is_ascii.value)
                if lower is not None:
                    lower.store(at, k.select(scanning.is_between(block, *b"AZ"), block ^ 0x20, block))
            with k.when(~is_ascii.value):
                bound, may_change = _measure(it, string)
                with k.when(may_change):
                    items = scratch.reserve(U32.itemsize * bound).cast(U32)
                    count = _decompose(it, string, items, timeout)
                    results[row] = _encode(heap, items, _compose(items, count) if it.composes else count)
            if it.folds:
                with k.otherwise():
                    results[row] = heap.finish(string.length)

    return scanning.row_kernel(it.size, 600, emit)
