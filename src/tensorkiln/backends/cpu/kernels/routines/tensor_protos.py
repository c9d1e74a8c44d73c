"""Writes a TensorProto straight into a new string."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import costs, text
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import I64, STRING, U8
from tensorkiln.hlo.routines.tensor_protos import Tag, WriteTensor
from tensorkiln.hlo.sizes import hint
from tensorkiln.support.target import Target

_MAX_FIELD_BYTES = 10  # for a tag and a number that is not negative


def _varint_bytes(number: k.Number) -> k.Number:
    return k.as_number(sum((k.convert(number >= 1 << bits, I64) for bits in range(7, 63, 7)), 1))


class _Writer:
    def __init__(self, start: k.Pointer) -> None:
        self._start, self.length = start, k.Variable(0)

    def byte(self, value: k.Operand) -> None:
        self._start[self.length.value] = k.convert(k.as_number(value), U8)
        self.length.value = self.length.value + 1

    def varint(self, number: k.Operand) -> None:
        left = k.Variable(number)
        with k.forever():
            k.leave_if(left.value < 0x80)
            self.byte(left.value | 0x80)
            left.value = left.value >> 7
        self.byte(left.value)

    def field(self, tag: Tag, number: k.Operand) -> None:
        self.byte(int(tag))
        self.varint(number)

    def copy(self, piece: text.Text) -> None:
        k.copy_bytes(self._start + self.length.value, piece.data, piece.length)
        self.length.value = self.length.value + piece.length

    def shape(self, sizes: Sequence[k.Number]) -> None:
        lengths = [k.select(size > 0, 1 + _varint_bytes(size), 0) for size in sizes]
        self.field(Tag.SHAPE, sum(2 + length for length in lengths))
        for size, length in zip(sizes, lengths):
            self.field(Tag.AXIS, length)
            with k.when(size > 0):
                self.field(Tag.SIZE, size)


@kernel(WriteTensor)
def write_tensor(it: WriteTensor, target: Target) -> Kernel:
    (x,) = it.operands
    is_listed = x.dtype == STRING and it.lists_strings

    def body_bytes(elements: k.Pointer) -> k.Number:
        if x.dtype != STRING:
            return k.as_number(x.nbytes)
        total = k.Variable(0)
        for i in k.loop(x.size):
            length = text.read(elements, i).length
            total.value = total.value + int(is_listed) + _varint_bytes(length) + length
        return total.value

    def write_strings(out: _Writer, strings: k.Pointer) -> None:
        for i in k.loop(0 if is_listed else x.size):
            out.varint(text.read(strings, i).length)
        for i in k.loop(x.size):
            string = text.read(strings, i)
            if is_listed:
                out.field(Tag.STRING, string.length)
            out.copy(string)

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        heap, size = text.Heap(), body_bytes(buffers[0])
        out = _Writer(heap.reserve(size + _MAX_FIELD_BYTES * (3 + 2 * it.axes)))
        out.field(Tag.DTYPE, it.dtype_number)
        out.shape([k.as_number(length) for length in x.shape[: it.axes]])
        with k.when(size > 0):
            if not is_listed:
                out.field(Tag.CONTENT, size)
            if x.dtype == STRING:
                write_strings(out, buffers[0])
            else:
                out.copy(text.Text(buffers[0].cast(U8), size))
        buffers[1][0] = heap.finish(out.length.value)

    return Kernel([Phase(1, hint(x.nbytes) / costs.BYTES_PER_CYCLE, emit, x.nbytes)])
