"""Finds equal rows with a hash table of their positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln.backends.cpu.kernels import services, text
from tensorkiln.backends.cpu.kernels.hash_keys import Rows, Secret, keyed_hash
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import FLOATS, I32, I64, STRING, U32, U64
from tensorkiln.hlo.routines.unique import NumberRows
from tensorkiln.hlo.sizes import hint
from tensorkiln.support.target import Target

_CYCLES_PER_ROW = 20
_SLOTS_PER_ROW = 2
_AHEAD = 16  # how many rows in advance a slot is fetched


def _if_different(rows: Rows, a: k.Number, b: k.Number, then: Callable[[], object]) -> None:
    distance = (b - a) * rows.width
    for place in rows.places(a):
        if rows.dtype == STRING:
            with k.when(rows.data[place].ne(rows.data[place + distance])):
                x, y = text.read(rows.data, place), text.read(rows.data, place + distance)
                with k.when(x.length.ne(y.length)):
                    then()
                with k.when(text.compare(x, y).ne(0)):
                    then()
        else:
            with k.when(rows.number(place).ne(rows.number(place + distance))):
                then()


@kernel(NumberRows)
def number_rows(it: NumberRows, target: Target) -> Kernel:
    (x,) = it.operands
    count, width = x.shape
    size = _SLOTS_PER_ROW * count

    def find_homes(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        rows, homes, secret = Rows(buffers[0], x.dtype, width), buffers[1].cast(U32), Secret(*services.hash_secret())
        for i in k.loop(begin, end):
            homes[i] = k.convert(((keyed_hash(secret, partial(rows.each_word, i)) >> 32) * size) >> 32, U32)

    def number(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        rows, (numbers, firsts, total) = Rows(buffers[0], x.dtype, width), buffers[1:4]
        # A slot holds one more than the position of a row. Each row's home lies where its number will.
        homes, slots, found = numbers.cast(U32), buffers[4].cast(I32), k.Variable(0)
        k.zero_bytes(slots, I32.itemsize * size)
        for i in k.loop(count):
            slots.prefetch(k.convert(homes[k.minimum(i + _AHEAD, count - 1)], U64))
            at = k.Variable(k.convert(homes[i], I64))
            with k.escapable() as next_row:
                with k.escapable() as is_new:
                    if x.dtype in FLOATS:  # NaNs stay out of the table, where they would all collide.
                        _if_different(rows, i, i, is_new)
                    with k.forever():
                        other = k.convert(slots[at.value], I64) - 1
                        k.leave_if(other < 0)
                        with k.escapable() as go_on:
                            _if_different(rows, i, other, go_on)
                            numbers[i] = numbers[other]
                            next_row()
                        at.value = k.select(at.value.eq(size - 1), 0, at.value + 1)
                    slots[at.value] = k.convert(i + 1, I32)
                numbers[i], firsts[found.value] = k.convert(found.value, I32), k.convert(i, I32)
                found.value = found.value + 1
        k.zero_bytes(firsts + found.value, I32.itemsize * (k.as_number(count) - found.value))
        total[0] = k.convert(found.value, I32)

    work = count * (width + 1)
    cycles = _CYCLES_PER_ROW * hint(work) / 2
    hashing = Phase(count, cycles if x.dtype == STRING else cycles / 4, find_homes, work)
    return Kernel([hashing, Phase(1, cycles, number, work)], I32.itemsize * size)
