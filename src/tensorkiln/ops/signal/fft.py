"""The FFT ops, over the last one, two or three axes."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import C64, COMPLEX, F32, F64, Array, DType
from tensorkiln.hlo import Shape, Value
from tensorkiln.hlo.general import fourier
from tensorkiln.hlo.primitives import FftType
from tensorkiln.hlo.sizes import at_most, fixed_shape, identical
from tensorkiln.ops.preconditions import require, require_min_rank, require_shape
from tensorkiln.ops.registry import Lowerings, Signature

op = Lowerings(__name__)

_COMPLEX = Signature(
    inputs=["input: Tcomplex"], outputs=["output: Tcomplex"], attrs={"Tcomplex": C64}, Tcomplex=COMPLEX
)
_REAL = Signature(attrs={"Treal": F32, "Tcomplex": C64}, constants=["fft_length"], Treal={F32, F64}, Tcomplex=COMPLEX)


def _shapes(x: Value, rank: int, lengths: Array, real: DType, complex: DType) -> tuple[Shape, Shape]:
    """Returns the shapes of the real signal and of its spectrum."""
    require(dtypes.real_part(complex) == real, f"Treal is {real}, which does not go with Tcomplex {complex}")
    require_min_rank("the input", x, rank)
    require_shape("fft_length", lengths, (rank,))
    require(lengths.min() >= 0, f"fft_length must not be negative, but is {lengths.tolist()}")
    signal = (*x.shape[:-rank], *lengths.tolist())
    return signal, (*signal[:-1], signal[-1] and signal[-1] // 2 + 1)


def _cropped(x: Value, shape: Shape) -> Value:
    """Crops `x` to `shape`. An empty axis is filled with zeros."""
    fits = all(found * (found - needed) >= 0 for found, needed in zip(x.shape, shape))
    require(fits, f"fft_length needs an input of at least shape {list(shape)}, but it has shape {list(x.shape)}")
    if all(map(at_most, shape, x.shape)):
        return hlo.slice(x, [0] * x.rank, shape)
    return hlo.pad(x, 0, [0] * x.rank, [needed - found for found, needed in zip(x.shape, shape)])


def _register(suffix: str, rank: int) -> None:
    def complex_transform(x: Value, kind: FftType) -> Value:
        require_min_rank("the input", x, rank)
        x = hlo.reshape(x, x.shape[:-rank] + fixed_shape(x.shape[-rank:]))
        return x if identical(x.size, 0) else fourier.transform(x, range(-rank, 0), kind)

    op(f"FFT{suffix}", _COMPLEX)(lambda x: complex_transform(x, FftType.FFT))
    op(f"IFFT{suffix}", _COMPLEX)(lambda x: complex_transform(x, FftType.IFFT))

    @op(f"RFFT{suffix}", _REAL, inputs=["input: Treal", "fft_length: int32"], outputs=["output: Tcomplex"])
    def rfft(x: Value, lengths: Array, *, Tcomplex: DType) -> Value:
        signal, spectrum = _shapes(x, rank, lengths, x.dtype, Tcomplex)
        cropped = _cropped(x, signal)
        if identical(x.size * cropped.size, 0):
            return hlo.zeros(spectrum, Tcomplex)
        return fourier.real_transform(cropped, rank)

    @op(f"IRFFT{suffix}", _REAL, inputs=["input: Tcomplex", "fft_length: int32"], outputs=["output: Treal"])
    def irfft(x: Value, lengths: Array, *, Treal: DType) -> Value:
        signal, spectrum = _shapes(x, rank, lengths, Treal, x.dtype)
        cropped = _cropped(x, spectrum)
        if identical(x.size * cropped.size, 0):
            return hlo.zeros(signal, Treal)
        return fourier.inverse_real_transform(cropped, rank, signal[-1])


for _rank, _suffix in enumerate(["", "2D", "3D"], 1):
    _register(_suffix, _rank)
