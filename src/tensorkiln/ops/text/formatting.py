"""Numbers as text."""

from __future__ import annotations

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import ALL, BOOL, COMPLEX, I32, I64, INEXACT, STRING, U64
from tensorkiln.hlo import Value
from tensorkiln.hlo.routines.formatting import FLAGS, FormatValues
from tensorkiln.hlo.routines.strings import JoinStrings
from tensorkiln.ops.operands import widen
from tensorkiln.ops.preconditions import require
from tensorkiln.ops.registry import Lowerings

op = Lowerings(__name__, cpu_only=True)

_DEFAULT_PRECISION = 6


@op(
    "AsString",
    inputs=["input: T"],
    outputs=["output: string"],
    attrs={"precision": -1, "scientific": False, "shortest": False, "width": -1, "fill": ""},
    T=ALL,
)
def as_string(x: Value, *, precision: int, scientific: bool, shortest: bool, width: int, fill: str) -> Value:
    if x.dtype not in INEXACT:
        is_plain = not scientific and not shortest and precision < 0
        require(is_plain, f"{dtypes.name(x.dtype)} has no precision or exponent")
    require(not (scientific and shortest), "scientific and shortest exclude each other")
    require(fill in FLAGS, f"fill is {fill!r}, but must be empty or one of ' +-0#'")
    require(max(width, precision) <= dtypes.highest(I32), "width and precision must fit in an int32")

    def formatted(values: Value, conversion: str) -> Value:
        return FormatValues(
            (values,), fill, max(width, 0), _DEFAULT_PRECISION if precision < 0 else precision, conversion
        )

    if x.dtype == BOOL:
        return hlo.select(x, hlo.constant(b"true"), hlo.constant(b"false"))
    if x.dtype == STRING:
        return formatted(x, "s") if width > 0 else x
    if x.dtype not in INEXACT:
        return (
            formatted(hlo.convert(x, U64), "u") if x.dtype in dtypes.UNSIGNED else formatted(hlo.convert(x, I64), "d")
        )
    notation = "g" if shortest else "e" if scientific else "f"
    if x.dtype not in COMPLEX:
        return formatted(widen(x), notation)
    opening, comma, closing = map(hlo.constant, (b"(", b",", b")"))
    return JoinStrings((opening, formatted(hlo.real(x), notation), comma, formatted(hlo.imag(x), notation), closing))
