"""Hashes strings and rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.backends.cpu.kernels import text
from tensorkiln.backends.cpu.kernels.kernel import Kernel, Phase
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import STRING, U8, U32, U64
from tensorkiln.hlo.routines.hashing import Hash
from tensorkiln.hlo.sizes import hint
from tensorkiln.support.target import Target

_CYCLES_PER_HASH = 25
_UNSIGNED = {1: U8, 4: U32, 8: U64}


class _Message:
    def __init__(self, contents: text.Text) -> None:
        self._data, self._length = contents
        self.length = k.convert(contents.length, U64)

    def at(self, offset: int, size: int = 8) -> k.Number:
        start = self._data + (self._length + offset if offset < 0 else offset)
        return k.convert(start.cast(_UNSIGNED[size])[0], U64)

    def middle_byte(self) -> k.Number:
        return k.convert(self._data[self._length >> 1], U64)

    def tail(self) -> k.Number:
        word = k.Variable(k.constant(0, U64))
        for i in k.loop(self._length & 7):
            word.value = (word.value << 8) | k.convert(self._data[self._length - 1 - i], U64)
        return word.value

    def fold(
        self,
        step: Callable[[Sequence[k.Number], Callable[[int], k.Number]], Sequence[k.Number]],
        state: Sequence[k.Number],
        size: int,
        spared: int,
    ) -> Sequence[k.Number]:
        variables = [k.Variable(x) for x in state]
        for start in k.loop(0, self._length - (spared + size - 1), size):
            block = _Message(text.Text(self._data + start, k.constant(size)))
            for variable, x in zip(variables, step([x.value for x in variables], block.at)):
                variable.value = x
        return [x.value for x in variables]

    def by_length(
        self, cases: Sequence[tuple[int, Callable[[], k.Number]]], otherwise: Callable[[], k.Number]
    ) -> k.Number:
        result = k.Variable(self.length)
        with k.escapable() as finish:
            for most, case in cases:
                with k.when(self._length <= most):
                    result.value = case()
                    finish()
            result.value = otherwise()
        return result.value


@kernel(Hash)
def hash_each(it: Hash, target: Target) -> Kernel:
    x = it.operands[0]
    row_bytes = 0 if x.dtype == STRING else x.shape[1] * x.dtype.itemsize

    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        data, *keys, hashes, _ = buffers
        key = [part[i] for part in keys for i in range(2)]
        for i in k.loop(begin, end):
            if x.dtype == STRING:
                contents = text.read(data, i)
            else:
                contents = text.Text(data.cast(U8) + i * row_bytes, k.as_number(row_bytes))
            hashes[i] = it.of(_Message(contents), key)

    work = it.size * (_CYCLES_PER_HASH + row_bytes // 4)
    return Kernel([Phase(it.size, hint(work), emit, work)])
