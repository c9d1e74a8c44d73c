"""Discrete Fourier transforms of any length in O(n log n), as small real matrix products.

A signal is a stack of planes, [parts, n, width]: one part if it is real, two if it is complex. Transforms run down
the columns. Each stage then works on long contiguous rows, and the result comes out in order, as in Stockham's
algorithm. The length decides the stages and their tables, so it is fixed. The width may be open.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import I32, Array
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.sizes import power_of_two

_BEST_RADIX = 16
_MAX_UNSPLIT = 32
_MAX_DIRECT_PRIME = 200  # beyond it, Bluestein's two longer transforms cost less
FORWARD, BACKWARD = -1, 1


def along_axis(planes: Value, axis: int, transform: Callable[[Value], Value]) -> Value:
    """Applies a transform of columns to one axis of planes of any rank."""
    moved = hlo.move_axis(planes, axis, 1)
    columns = transform(hlo.reshape(moved, (*moved.shape[:2], math.prod(moved.shape[2:]))))
    return hlo.move_axis(hlo.reshape(columns, columns.shape[:2] + moved.shape[2:]), 1, axis)


def _roots(powers: Array, n: int, sign: int) -> Array:
    """Returns powers of an nth root of unity, exact at the quarter turns."""
    powers = powers % n
    roots = np.exp(sign * 2j * np.pi * powers / n)
    return np.where(4 * powers % n == 0, np.round(roots), roots)


def _root_table(rows: int, columns: int, n: int, sign: int) -> Array:
    return _roots(np.outer(np.arange(rows), np.arange(columns)), n, sign)


def _radix(n: int) -> int:
    divisors = [d for d in range(2, max(math.isqrt(n), _BEST_RADIX) + 1) if n % d == 0]
    if n <= _MAX_UNSPLIT or not divisors:
        return n
    return max((d for d in divisors if d <= _BEST_RADIX), default=divisors[0])


def _dimensions(z: Value) -> tuple[int, int, Dim]:
    parts, n, width = z.shape
    return int(parts), int(n), width


def _resized(z: Value, rows: int) -> Value:
    return hlo.pad(z, 0, [0, 0, 0], [0, rows - z.shape[1], 0])


def _times(z: Value, factors: Array, conjugated: bool = False) -> Value:
    """Multiplies each row of `z`, or of its conjugate, by a complex number."""
    real, imag, sign = factors.real[..., None], factors.imag[..., None], -1 if conjugated else 1
    return z * np.stack([real, sign * real]) + hlo.reverse(z, [0]) * np.stack([-sign * imag, imag])


def _direct(z: Value, sign: int) -> Value:
    parts, n, width = _dimensions(z)
    roots = _root_table(n, n, n, sign)
    matrix = np.block([[roots.real, -roots.imag], [roots.imag, roots.real]])[:, : parts * n]
    return hlo.reshape(hlo.dot(hlo.constant(matrix, z.dtype), hlo.reshape(z, (parts * n, width))), (2, n, width))


def _bluestein(z: Value, sign: int) -> Value:
    """Transforms by a convolution with a chirp, which any longer transform can compute."""
    parts, n, _ = _dimensions(z)
    length = power_of_two(2 * n - 1)
    chirp = _roots(np.arange(n) ** 2, 2 * n, sign)
    response = np.concatenate([chirp, np.zeros(length - 2 * n + 1), chirp[:0:-1]]).conj()
    chirped = _times(hlo.pad(z, 0, [0, 0, 0], [2 - parts, 0, 0]), chirp)
    spectrum = _times(dft(_resized(chirped, length), FORWARD), np.fft.fft(response) / length)
    return _times(_resized(dft(spectrum, BACKWARD), n), chirp)


def dft(z: Value, sign: int) -> Value:
    """Transforms the columns, without dividing by the length in either direction."""
    parts, n, width = _dimensions(z)
    radix = _radix(n)
    if radix == n:
        return _bluestein(z, sign) if n > _MAX_DIRECT_PRIME else _direct(z, sign)
    rest = n // radix
    coarse = hlo.reshape(dft(hlo.reshape(z, (parts, radix, rest * width)), sign), (2, radix, rest, width))
    twiddled = _times(hlo.transpose(coarse, (0, 2, 1, 3)), _root_table(rest, radix, n, sign))
    return hlo.reshape(dft(hlo.reshape(twiddled, (2, rest, radix * width)), sign), (2, n, width))


def _untangle(z: Value, rows: Array, mirrored: Array, n: int, sign: int) -> Value:
    """Converts between the spectrum of a real signal and that of its even samples plus i times its odd ones."""
    turn = sign * 1j * _roots(np.arange(len(rows)), n, sign)
    own, mirror = (hlo.gather(z, [hlo.constant(positions, I32)], 1) for positions in (rows, mirrored))
    return _times(own, (1 + turn) / 2) + _times(mirror, (1 - turn) / 2, conjugated=True)


def real_dft(x: Value) -> Value:
    """Computes the first n // 2 + 1 frequencies of n real samples."""
    _, n, width = _dimensions(x)
    half = n // 2
    if n % 2 or n <= _MAX_UNSPLIT:
        return _resized(dft(x, FORWARD), half + 1)
    paired = dft(hlo.transpose(hlo.reshape(x, (half, 2, width)), (1, 0, 2)), FORWARD)
    bins = np.arange(half + 1)
    return _untangle(paired, bins % half, -bins % half, n, FORWARD)


def inverse_real_dft(z: Value, n: int) -> Value:
    """Computes the n real samples whose first n // 2 + 1 frequencies are `z`."""
    half = n // 2
    bins = np.arange(half + 1)
    # A frequency that is its own mirror image has no imaginary part.
    is_free = np.stack([np.ones(half + 1, bool), 2 * bins % n != 0])
    z = hlo.select(hlo.constant(is_free[..., None]), z, 0)
    if n % 2:
        # Each later frequency stands for its mirror image too.
        return hlo.slice_axis(dft(_resized(z * (np.where(bins, 2, 1) / n)[:, None], n), BACKWARD), 0, 0, 1)
    paired = dft(_untangle(z, bins[:-1], bins[:0:-1], n, BACKWARD), BACKWARD)
    return hlo.reshape(hlo.transpose(paired, (1, 0, 2)), (1, n, z.shape[2])) * (1 / half)
