"""Transforms a block of signals in the thread's memory, one signal in each lane.

A point is a vector of real parts followed by one of imaginary parts. The stages decimate in time and work in place.
The digit reversal that this needs costs nothing, since tables tell where each input goes and each result lies.
"""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cpu.kernels.fft.butterflies import Complex, butterfly
from tensorkiln.codegen import loops as k
from tensorkiln.dtypes import I32, Array, DType
from tensorkiln.hlo.primitives import Fft, FftType
from tensorkiln.hlo.roots_of_unity import BACKWARD, FORWARD, root_table, roots

# Points that lie a multiple of this apart would share a few of the cache's sets.
_CONFLICTING_STRIDE = 16


def _radices(n: int) -> list[int]:
    twos = (n & -n).bit_length() - 1
    eights, rest = divmod(twos, 3)
    radices = [8] * (eights - 1) + [4, 4] if eights and rest == 1 else [8] * eights + [1 << rest] * (rest > 0)
    n, prime = n >> twos, 3
    while n > 1:
        while n % prime == 0:
            radices.append(prime)
            n //= prime
        prime += 2
    # The first stage has no twiddles, which spares the largest radix the most.
    return sorted(radices, reverse=True)


def _table(values: Array, dtype: DType) -> k.Pointer:
    return k.static_bytes(values.astype(dtype).tobytes()).cast(dtype)


class Block:
    """Give it each input with `put`, call `transform`, and `take` each result."""

    def __init__(self, it: Fft, lanes: int) -> None:
        self._it, self.lanes = it, lanes
        self._sign = BACKWARD if it.kind in (FftType.IFFT, FftType.IRFFT) else FORWARD
        self._stages: list[tuple[int, int]] = []  # a radix, and how far apart a butterfly's points are
        inputs, stride = np.zeros((), np.int64), 1
        for radix in _radices(it.points):
            self._stages.append((radix, stride * 2 * lanes))
            inputs = np.add.outer(inputs, np.arange(radix) * stride)
            stride = stride * radix + (stride * radix % _CONFLICTING_STRIDE == 0)
        self._memory = k.thread_array(it.dtype, (stride + 1) * 2 * lanes)
        # The spectrum of a real signal has one more frequency than there are points.
        self._before, self._after = (_table(np.append(x, stride) * 2 * lanes, I32) for x in (inputs, inputs.T))

    def _load(self, place: k.Number, offset: int = 0) -> Complex:
        return Complex(*((self._memory + place).load(offset + part, self.lanes) for part in (0, self.lanes)))

    def _store(self, place: k.Number, z: Complex, offset: int = 0) -> None:
        (self._memory + place).store(offset, z.real)
        (self._memory + place).store(offset + self.lanes, z.imag)

    def _zeros(self) -> k.Number:
        return k.constant(0, self._it.dtype, self.lanes)

    def put(self, point: k.Operand, part: int, value: k.Number) -> None:
        (self._memory + self._before[point]).store(part * self.lanes, k.splat(value, self.lanes))

    def take(self, point: k.Operand, part: int) -> k.Number:
        value = (self._memory + self._after[point]).load(part * self.lanes, self.lanes)
        return value * (1 / self._it.points) if self._sign == BACKWARD else value

    def transform(self) -> None:
        it = self._it
        if it.kind is FftType.IRFFT:
            # A frequency that is its own mirror image has no imaginary part.
            self.put(0, 1, self._zeros())
            if it.is_paired:
                self.put(it.points, 1, self._zeros())
                self._untangle(self._before)
            else:
                for i in k.loop(1, it.points // 2 + 1):
                    self._store(self._before[it.points - i], self._load(self._before[i]).conjugate())
        elif it.kind is FftType.RFFT and not it.is_paired:
            for i in k.loop(it.points):
                self.put(i, 1, self._zeros())
        span = 1
        for radix, stride in self._stages:
            self._stage(radix, stride, span)
            span *= radix
        if it.kind is FftType.RFFT and it.is_paired:
            self._store(self._after[it.points], self._load(self._after[0]))
            self._untangle(self._after)

    def _factors(self, values: Array) -> k.Pointer:
        return _table(np.stack([values.real, values.imag], -1), self._it.dtype)

    def _stage(self, radix: int, stride: int, span: int) -> None:
        """Joins each `radix` transforms of length `span` into one."""
        table = self._factors(root_table(span, radix, span * radix, self._sign)[:, 1:]) if span > 1 else None
        for first in k.loop(0, self._it.points, span * radix):
            for step in k.loop(span):
                place = self._after[first + step]
                xs = [self._load(place, i * stride) for i in range(radix)]
                if table:
                    twiddles = table + step * (2 * radix - 2)
                    xs[1:] = [x.times(twiddles[2 * i], twiddles[2 * i + 1]) for i, x in enumerate(xs[1:])]
                for i, z in enumerate(butterfly(xs, self._sign)):
                    self._store(place, z, i * stride)

    def _untangle(self, places: k.Pointer) -> None:
        """Converts between the spectrum of a real signal and that of its even samples plus i times its odd ones."""
        points, sign = self._it.points, self._sign
        turns = self._factors(sign * 0.5j * roots(np.arange(points // 2 + 1), 2 * points, sign))
        for i in k.loop(points // 2 + 1):
            here, there = places[i], places[points - i]
            own, mirror = self._load(here), self._load(there).conjugate()
            even, odd = (own + mirror).scaled(0.5), (own - mirror).times(turns[2 * i], turns[2 * i + 1])
            self._store(here, even + odd)
            self._store(there, (even - odd).conjugate())
