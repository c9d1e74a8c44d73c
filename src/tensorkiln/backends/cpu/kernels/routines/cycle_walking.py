"""Walks the cycles of the Simon cipher."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.backends.cpu.kernels import scanning, services
from tensorkiln.backends.cpu.kernels.kernel import Kernel
from tensorkiln.backends.cpu.kernels.routines import kernel
from tensorkiln.codegen import loops as k
from tensorkiln.codegen.indexing import Bound
from tensorkiln.dtypes import U64
from tensorkiln.hlo.routines.cycle_walking import KEY_WORDS, MAX_WIDTH, MIN_WIDTH, ROUND_BITS, WalkCycles
from tensorkiln.support.target import Target

_CYCLES_PER_ROUND = 16


class _Cipher:
    def __init__(self, seed: k.Pointer, width: k.Number, rounds: int) -> None:
        self._width, self._rounds, self._keys = width, rounds, k.thread_array(U64, rounds)
        self._mask = mask = (1 << width) - 1
        for word in range(KEY_WORDS):
            self._keys[word] = k.convert(seed[word], U64) & mask
        for number in k.loop(rounds - KEY_WORDS):
            newest = self._keys[number + KEY_WORDS - 1]
            mixed = self._rotated(newest, width - 3) ^ self._rotated(newest, width - 4)
            bit = (mask & ROUND_BITS) >> k.convert(k.minimum(number, MAX_WIDTH), U64) & 1
            self._keys[number + KEY_WORDS] = self._keys[number] ^ mixed ^ (mask - 3 | bit)

    def _rotated(self, x: k.Number, distance: k.Operand) -> k.Number:
        return (x << distance | x >> self._width - distance) & self._mask

    def encrypted(self, block: k.Number) -> k.Number:
        other, mixed = k.Variable(block >> self._width & self._mask), k.Variable(block & self._mask)
        for number in k.loop(self._rounds):
            x = mixed.value
            scrambled = self._rotated(x, 1) & self._rotated(x, 8) ^ self._rotated(x, 2)
            other.value, mixed.value = x, other.value ^ scrambled ^ self._keys[number]
        return other.value << self._width | mixed.value


@kernel(WalkCycles)
def walk_cycles(it: WalkCycles, target: Target) -> Kernel:
    def emit(buffers: Sequence[k.Pointer], begin: Bound, end: Bound) -> None:
        (indices, lasts, widths, keys, results), timeout = buffers[:5], services.Timeout()
        for i in k.loop(begin, end):
            cipher = _Cipher(keys + i * KEY_WORDS, k.minimum(k.maximum(widths[i], MIN_WIDTH), MAX_WIDTH), it.rounds)
            block = k.Variable(k.minimum(indices[i], lasts[i]))
            with k.forever():
                block.value = cipher.encrypted(block.value)
                timeout.spend(it.rounds)
                k.leave_if(block.value <= lasts[i])
            results[i] = block.value

    return scanning.row_kernel(it.size, _CYCLES_PER_ROUND * it.rounds, emit)
