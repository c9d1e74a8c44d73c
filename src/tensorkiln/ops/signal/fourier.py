"""Discrete Fourier transforms of any length in O(n log n), as small matrix products.

They run down the columns of a matrix. Each stage then works on long contiguous rows, and the result comes out in
order, as in Stockham's algorithm.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import I32, Array, DType
from tensorkiln.hlo import Value
from tensorkiln.ops.operands import conjugate

_BEST_RADIX = 16
_LONGEST_UNSPLIT = 32
_LARGEST_DIRECT_PRIME = 200  # beyond it, Bluestein's two longer transforms cost less
FORWARD, BACKWARD = -1, 1


def along_axis(x: Value, axis: int, transform: Callable[[Value], Value]) -> Value:
    """Applies a transform of columns to one axis of `x`."""
    moved = hlo.move_axis(x, axis, 0)
    columns = transform(hlo.reshape(moved, (moved.shape[0], math.prod(moved.shape[1:]))))
    return hlo.move_axis(hlo.reshape(columns, (columns.shape[0], *moved.shape[1:])), 0, axis)


def _roots(powers: Array, n: int, sign: int) -> Array:
    """Powers of an nth root of unity, exact at the quarter turns."""
    powers = powers % n
    roots = np.exp(sign * 2j * np.pi * powers / n)
    return np.where(4 * powers % n == 0, np.round(roots), roots)


def _root_table(rows: int, columns: int, n: int, sign: int) -> Array:
    return _roots(np.outer(np.arange(rows), np.arange(columns)), n, sign)


def _radix(n: int) -> int:
    divisors = [d for d in range(2, max(math.isqrt(n), _BEST_RADIX) + 1) if n % d == 0]
    if n <= _LONGEST_UNSPLIT or not divisors:
        return n
    return max((d for d in divisors if d <= _BEST_RADIX), default=divisors[0])


def _resized(x: Value, rows: int) -> Value:
    return hlo.pad(x, 0, [0, 0], [rows - x.shape[0], 0])


def _bluestein(x: Value, sign: int) -> Value:
    """The transform as a convolution with a chirp, which any longer transform can compute."""
    n = x.shape[0]
    length = 1 << (2 * n - 2).bit_length()
    chirp = _roots(np.arange(n) ** 2, 2 * n, sign)[:, None]
    response = np.concatenate([chirp, np.zeros((length - 2 * n + 1, 1)), chirp[:0:-1]]).conj()
    spectrum = complex_dft(_resized(x * chirp, length), FORWARD) * (np.fft.fft(response, axis=0) / length)
    return _resized(complex_dft(spectrum, BACKWARD), n) * chirp


def complex_dft(x: Value, sign: int) -> Value:
    """Not divided by the length, in either direction."""
    n, width = x.shape
    radix = _radix(n)
    if radix == n > _LARGEST_DIRECT_PRIME:
        return _bluestein(x, sign)
    if radix == n:
        return hlo.dot(hlo.constant(_root_table(n, n, n, sign), x.dtype), x)
    rest = n // radix
    coarse = hlo.reshape(complex_dft(hlo.reshape(x, (radix, rest * width)), sign), (radix, rest, width))
    twiddled = hlo.transpose(coarse, (1, 0, 2)) * _root_table(rest, radix, n, sign)[..., None]
    return hlo.reshape(complex_dft(hlo.reshape(twiddled, (rest, radix * width)), sign), (n, width))


def _rows(x: Value, positions: Array) -> Value:
    return hlo.gather(x, [hlo.constant(positions, I32)])


def _untangle(z: Value, mirrored: Value, n: int, sign: int) -> Value:
    """Between the spectrum of a real signal and that of its even samples plus i times its odd ones."""
    turn = sign * 1j * _roots(np.arange(z.shape[0]), n, sign)[:, None]
    return z * ((1 + turn) / 2) + conjugate(mirrored) * ((1 - turn) / 2)


def complex_type(dtype: DType) -> DType:
    return np.result_type(dtype, dtypes.C64)


def real_dft(x: Value) -> Value:
    """The first n // 2 + 1 frequencies of n real samples."""
    n, half = x.shape[0], x.shape[0] // 2
    if n % 2:
        return _resized(complex_dft(hlo.convert(x, complex_type(x.dtype)), FORWARD), half + 1)
    paired = complex_dft(hlo.make_complex(*(hlo.slice_axis(x, 0, start, n, 2) for start in (0, 1))), FORWARD)
    bins = np.arange(half + 1)
    return _untangle(_rows(paired, bins % half), _rows(paired, -bins % half), n, FORWARD)


def inverse_real_dft(z: Value, n: int) -> Value:
    """The n real samples whose first n // 2 + 1 frequencies are `z`."""
    half = n // 2
    bins = np.arange(half + 1)[:, None]
    is_real = hlo.constant(2 * bins % n == 0)
    z = hlo.make_complex(hlo.real(z), hlo.select(is_real, 0, hlo.imag(z)))
    if n % 2:
        # Each later frequency stands for its mirror image too.
        return hlo.real(complex_dft(_resized(z * (np.where(bins, 2, 1) / n), n), BACKWARD))
    spectrum = _untangle(_resized(z, half), _resized(hlo.reverse(z, [0]), half), n, BACKWARD)
    paired = complex_dft(spectrum, BACKWARD)
    return hlo.reshape(hlo.stack([hlo.real(paired), hlo.imag(paired)], 1), (n, z.shape[1])) / half
