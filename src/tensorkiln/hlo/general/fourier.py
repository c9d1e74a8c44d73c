"""Fourier transforms of complex tensors, over their last few axes."""

from __future__ import annotations

from collections.abc import Iterable

from tensorkiln import hlo
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.primitives import FftType


def _complex(pairs: Value) -> Value:
    return hlo.make_complex(*hlo.unstack(pairs, pairs.rank - 1))


def transform(z: Value, axes: Iterable[int], kind: FftType) -> Value:
    """Transforms a complex tensor along `axes`, which count back from the end."""
    for axis in axes:
        z = _complex(hlo.fft([hlo.real(z), hlo.imag(z)], kind, z.rank + axis, z.shape[axis]))
    return z


def real_transform(x: Value, rank: int) -> Value:
    return transform(_complex(hlo.fft([x], FftType.RFFT, x.rank - 1, x.shape[-1])), range(-rank, -1), FftType.FFT)


def inverse_real_transform(z: Value, rank: int, length: Dim) -> Value:
    rows = transform(z, range(-rank, -1), FftType.IFFT)
    return hlo.fft([hlo.real(rows), hlo.imag(rows)], FftType.IRFFT, z.rank - 1, length)
