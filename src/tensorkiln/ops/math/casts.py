"""Conversions between element types, and the parts of complex numbers."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import C64, COMPLEX, F32, F64, INEXACT, NUMBERS, DType
from tensorkiln.errors import UnimplementedError
from tensorkiln.hlo import Value
from tensorkiln.hlo.general import bits
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__)


def _drop_low_bits(x: Value, target: DType) -> Value:
    """Clears the bits of the significand that `target` has no room for."""
    if x.dtype in COMPLEX:
        return hlo.make_complex(_drop_low_bits(hlo.real(x), target), _drop_low_bits(hlo.imag(x), target))
    excess = int(dtypes.finfo(x.dtype).nmant - dtypes.finfo(target).nmant)
    if excess <= 0:
        return x
    kept = hlo.bitcast(x, dtypes.signed(x.dtype)) & -(1 << excess)
    return hlo.select(hlo.is_nan(x), x, hlo.bitcast(kept, x.dtype))


@op("Cast", inputs=["x: SrcT"], outputs=["y: DstT"], attrs={"Truncate": False})
def cast(x: Value, *, SrcT: DType, DstT: DType, Truncate: bool) -> Value:
    if SrcT == DstT:
        return x
    if not {SrcT, DstT} <= dtypes.PLAIN:
        raise UnimplementedError(f"cannot cast {dtypes.name(SrcT)} to {dtypes.name(DstT)}")
    if SrcT in COMPLEX and DstT not in COMPLEX:
        x = hlo.real(x)
    if (SrcT, DstT) == (dtypes.BF16, dtypes.BOOL):  # TensorFlow tests the bits, so a denormal is true.
        x = hlo.bitcast(x, dtypes.U16) & 0x7FFF
    # TensorFlow truncates to bfloat16 only from float32.
    if Truncate and {SrcT, DstT} <= INEXACT and (DstT != dtypes.BF16 or SrcT == F32):
        x = _drop_low_bits(x, dtypes.real_part(DstT))
    return hlo.convert(x, DstT)


@op("Bitcast", inputs=["input: T"], outputs=["output: type"], T=NUMBERS, type=NUMBERS)
def bitcast(x: Value, *, type: DType) -> Value:
    return bits.reinterpret(x, type)


@op(
    "Complex",
    inputs=["real: T", "imag: T"],
    outputs=["out: Tout"],
    broadcasts=True,
    attrs={"T": F32, "Tout": C64},
    T={F32, F64},
)
def complex_(real: Value, imag: Value, *, Tout: DType) -> Value:
    result = hlo.make_complex(real, imag)
    require(result.dtype == Tout, f"Tout is {dtypes.name(Tout)}, but must be {result.dtype} for {real.dtype} parts")
    return result


def _real_valued(name: str, function: Callable[[Value], Value], source: str = "input", result: str = "output") -> None:
    @op(name, inputs=[f"{source}: T"], outputs=[f"{result}: Tout"], attrs={"T": C64, "Tout": F32}, T=COMPLEX)
    def lower(z: Value, *, Tout: DType) -> Value:
        part = dtypes.real_part(z.dtype)
        require(part == Tout, f"Tout is {dtypes.name(Tout)}, but must be {part} for {z.dtype}")
        return function(z)


_real_valued("Real", hlo.real)
_real_valued("Imag", hlo.imag)
_real_valued("Angle", lambda z: hlo.atan2(hlo.imag(z), hlo.real(z)))
_real_valued("ComplexAbs", hlo.absolute, "x", "y")
op("Conj", inputs=["input: T"], outputs=["output: T"], attrs={"T": C64}, T=COMPLEX)(hlo.conjugate)
