"""Expands the Fourier transforms that a backend has no kernel for, into shorter ones or small real matrix products.

A signal is a stack of planes, [parts, batch, n, width]: one part if it is real, two if it is complex. Transforms run
down the columns. Each stage then works on long contiguous rows, and the result comes out in order, as in Stockham's
algorithm. Only the length decides the stages, so the number of signals changes no result.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import I32, Array
from tensorkiln.hlo import Computation, Dim, Instruction, Value
from tensorkiln.hlo.passes.rewriting import Replacement, everywhere, rebuild
from tensorkiln.hlo.primitives import Fft, FftType
from tensorkiln.hlo.roots_of_unity import BACKWARD, FORWARD, root_table, roots
from tensorkiln.hlo.sizes import power_of_two, product

_BEST_RADIX = 16
_MAX_UNSPLIT = 32
_MAX_DIRECT_PRIME = 200  # beyond it, Bluestein's two longer transforms cost less


class FftLimits(NamedTuple):
    """The complex transforms that a backend's kernel takes."""

    longest: int
    largest_prime: int

    def can_factor(self, n: int) -> bool:
        for divisor in range(2, self.largest_prime + 1):
            while n % divisor == 0:
                n //= divisor
        return n == 1

    def allow(self, n: int) -> bool:
        return n <= self.longest and self.can_factor(n)


def _radix(n: int, limits: FftLimits | None) -> int:
    """Chooses the length of the first stage, which is `n` if it is not to be split."""
    divisors = [d for d in range(2, max(math.isqrt(n), _BEST_RADIX) + 1) if n % d == 0]
    if limits:
        return divisors[-1] if limits.can_factor(n) else n
    if n <= _MAX_UNSPLIT or not divisors:
        return n
    return max((d for d in divisors if d <= _BEST_RADIX), default=divisors[0])


def _dimensions(z: Value) -> tuple[int, Dim, int, Dim]:
    parts, batch, n, width = z.shape
    return int(parts), batch, int(n), width


def _resized(z: Value, rows: int) -> Value:
    return hlo.pad(z, 0, [0] * 4, [0, 0, rows - z.shape[2], 0])


def _complex(z: Value) -> Value:
    return hlo.pad(z, 0, [0] * 4, [2 - z.shape[0], 0, 0, 0])


def _times(z: Value, factors: Array, conjugated: bool = False) -> Value:
    """Multiplies each row of `z`, or of its conjugate, by a complex number."""
    real, imag, sign = factors.real[None, ..., None], factors.imag[None, ..., None], -1 if conjugated else 1
    return z * np.stack([real, sign * real]) + hlo.reverse(z, [0]) * np.stack([-sign * imag, imag])


def _by_product(z: Value, sign: int) -> Value:
    """Transforms a batch of one."""
    parts, _, n, width = _dimensions(z)
    table = root_table(n, n, n, sign)
    matrix = np.block([[table.real, -table.imag], [table.imag, table.real]])[:, : parts * n]
    return hlo.reshape(hlo.dot(hlo.constant(matrix, z.dtype), hlo.reshape(z, (parts * n, width))), (2, 1, n, width))


def _by_kernel(z: Value, sign: int) -> Value:
    # Swapping the parts before and after turns the direction round, and does not divide by the length.
    swapped = [0] if sign == BACKWARD else []
    spectrum = hlo.fft(hlo.unstack(hlo.reverse(_complex(z), swapped)), FftType.FFT, 1, z.shape[2])
    return hlo.reverse(hlo.move_axis(spectrum, 3, 0), swapped)


def _bluestein(z: Value, sign: int, limits: FftLimits | None) -> Value:
    """Transforms by a convolution with a chirp, which any longer transform can compute."""
    n = int(z.shape[2])
    length = power_of_two(2 * n - 1)
    chirp = roots(np.arange(n) ** 2, 2 * n, sign)
    response = np.concatenate([chirp, np.zeros(length - 2 * n + 1), chirp[:0:-1]]).conj()
    chirped = _resized(_times(_complex(z), chirp), length)
    spectrum = _times(_dft(chirped, FORWARD, limits), np.fft.fft(response) / length)
    return _times(_resized(_dft(spectrum, BACKWARD, limits), n), chirp)


def _dft(z: Value, sign: int, limits: FftLimits | None) -> Value:
    """Transforms the columns, without dividing by the length in either direction."""
    parts, batch, n, width = _dimensions(z)
    if limits and limits.allow(n):
        return _by_kernel(z, sign)
    radix = _radix(n, limits)
    if radix == n:
        return _bluestein(z, sign, limits) if limits or n > _MAX_DIRECT_PRIME else _by_product(z, sign)
    rest = n // radix
    coarse = _dft(hlo.reshape(z, (parts, batch, radix, rest * width)), sign, limits)
    twiddled = _times(hlo.reshape(coarse, (2, batch, radix, rest, width)), root_table(radix, rest, n, sign))
    turned = hlo.reshape(hlo.transpose(twiddled, (0, 1, 3, 2, 4)), (2, batch, rest, radix * width))
    return hlo.reshape(_dft(turned, sign, limits), (2, batch, n, width))


def _untangle(z: Value, rows: Array, mirrored: Array, n: int, sign: int) -> Value:
    """Converts between the spectrum of a real signal and that of its even samples plus i times its odd ones."""
    turn = sign * 1j * roots(np.arange(len(rows)), n, sign)
    own, mirror = (hlo.gather(z, [hlo.constant(positions, I32)], 2) for positions in (rows, mirrored))
    return _times(own, (1 + turn) / 2) + _times(mirror, (1 - turn) / 2, conjugated=True)


def _real_dft(x: Value, limits: FftLimits | None) -> Value:
    """Computes the first n // 2 + 1 frequencies of n real samples."""
    _, batch, n, width = _dimensions(x)
    half = n // 2
    if n % 2 or n <= _MAX_UNSPLIT:
        return _resized(_dft(x, FORWARD, limits), half + 1)
    paired = _dft(hlo.move_axis(hlo.reshape(x, (batch, half, 2, width)), 2, 0), FORWARD, limits)
    bins = np.arange(half + 1)
    return _untangle(paired, bins % half, -bins % half, n, FORWARD)


def _inverse_real_dft(z: Value, n: int, limits: FftLimits | None) -> Value:
    """Computes the n real samples whose first n // 2 + 1 frequencies are `z`."""
    half = n // 2
    bins = np.arange(half + 1)
    # A frequency that is its own mirror image has no imaginary part.
    is_free = np.stack([np.ones(half + 1, bool), 2 * bins % n != 0])
    z = hlo.select(hlo.constant(is_free[:, None, :, None]), z, 0)
    if n % 2:
        # Each later frequency stands for its mirror image too.
        whole = _resized(z * (np.where(bins, 2, 1) / n)[:, None], n)
        return hlo.slice_axis(_dft(whole, BACKWARD, limits), 0, 0, 1)
    paired = _dft(_untangle(z, bins[:-1], bins[:0:-1], n, BACKWARD), BACKWARD, limits)
    return hlo.reshape(hlo.move_axis(paired, 0, 2), (1, z.shape[1], n, z.shape[3])) * (1 / half)


def _transformed(it: Fft, z: Value, limits: FftLimits | None) -> Value:
    match it.kind:
        case FftType.FFT:
            return _dft(z, FORWARD, limits)
        case FftType.IFFT:
            return _dft(z, BACKWARD, limits) * (1 / it.length)
        case FftType.RFFT:
            return _real_dft(z, limits)
    return _inverse_real_dft(z, it.length, limits)


def _expanded(it: Fft, limits: FftLimits | None) -> Value:
    shape, parts = it.operands[0].shape, len(it.operands)
    batch, n, width = product(shape[: it.axis]), shape[it.axis], product(shape[it.axis + 1 :])
    z = hlo.reshape(hlo.stack(it.operands), (parts, batch, n, width))
    if limits and it.points > _MAX_DIRECT_PRIME:
        z = _transformed(it, z, limits)
    else:
        # A product takes the whole batch as its columns.
        z = _transformed(it, hlo.reshape(hlo.move_axis(z, 1, 2), (parts, 1, n, batch * width)), None)
        z = hlo.move_axis(hlo.reshape(z, (z.shape[0], z.shape[2], batch, width)), 2, 1)
    if it.kind is FftType.IRFFT:
        return hlo.reshape(z, it.shape)
    # A stack, unlike a transpose, vanishes where its users take it apart again.
    return hlo.stack(hlo.unstack(hlo.reshape(z, (2, *it.shape[:-1]))), len(shape))


def expand_fft(entry: Computation, limits: FftLimits | None) -> Computation:
    """Leaves only the transforms within `limits`, and none if there are no limits."""

    def visit(it: Instruction) -> Replacement:
        if not isinstance(it, Fft) or (limits and limits.allow(it.points)):
            return None
        return _expanded(it, limits)

    return everywhere(lambda computation: rebuild(computation, visit))(entry)
