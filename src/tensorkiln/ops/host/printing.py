"""Tensors as text."""

from __future__ import annotations

import itertools
import logging
import math
import sys
from typing import Any

from tensorkiln import dtypes, memory
from tensorkiln.dtypes import ALL, BOOL, COMPLEX, F64, FLOATS, INEXACT, STRING, Array, DType
from tensorkiln.errors import PermissionDeniedError, escaped
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host.arrays import each, elements, raw, scalar, string
from tensorkiln.ops.preconditions import require, require_choice
from tensorkiln.ops.registry import host_op

_LOG_LEVELS = {"log(info)": logging.INFO, "log(warning)": logging.WARNING, "log(error)": logging.ERROR}
_ESCAPES = {code: f"\\{code:03o}" for code in [*range(32), 127]} | str.maketrans(
    {"\n": r"\n", "\r": r"\r", "\t": r"\t", '"': r"\"", "'": r"\'", "\\": r"\\"}
)


@host_op(
    "AsString",
    inputs=["input: T"],
    outputs=["output: string"],
    attrs={"precision": -1, "scientific": False, "shortest": False, "width": -1, "fill": ""},
    T=ALL,
)
def as_string(x: Array, *, precision: int, scientific: bool, shortest: bool, width: int, fill: str) -> Array:
    if x.dtype not in INEXACT:
        is_plain = not scientific and not shortest and precision < 0
        require(is_plain, f"{dtypes.name(x.dtype)} has no precision or exponent")
    require(not (scientific and shortest), "scientific and shortest exclude each other")
    require(fill in ("", *" +-0#"), f"fill is {fill!r}, but must be empty or one of ' +-0#'")
    memory.require(x.size * max(width, precision))
    if x.dtype == BOOL:
        return each(lambda flag: b"true" if flag else b"false", x)
    if x.dtype == STRING:
        return each(lambda text: text.ljust(width) if fill == "-" else text.rjust(width), x)
    if x.dtype in dtypes.UNSIGNED and fill in "+ ":
        fill = ""  # C gives an unsigned number no sign
    field = f"%{fill}{width if width > 0 else ''}"
    if x.dtype not in INEXACT:
        return each(f"{field}d".encode().__mod__, x)
    digits = f".{precision}" if precision >= 0 else ""
    notation = "g" if shortest else "e" if scientific else "f"
    layout = f"{field}{digits}{notation}".encode()

    def real(number: float) -> bytes:
        text = layout % number
        # C does not pad infinities and NaN with zeros.
        return text if math.isfinite(number) or fill != "0" else (b"%f" % number).rjust(width)

    return each((lambda z: b"(%s,%s)" % (real(z.real), real(z.imag))) if x.dtype in COMPLEX else real, x)


def _element(value: Any, dtype: DType, quote: str) -> str:
    if dtype == STRING:
        return quote + value.decode(errors="surrogateescape").translate(_ESCAPES) + quote
    if dtype in COMPLEX:
        return "?"
    if dtype not in FLOATS:
        return str(int(value))
    short, exact = (15, 17) if dtype == F64 else (6, 9)
    text = f"{value:.{short}g}"
    return text if (F64 if dtype == F64 else dtypes.F32).type(text) == value else f"{value:.{exact}g}"


def _summary(x: Array, limit: int) -> str:
    """The first `limit` elements, in one pair of brackets."""
    shown = x.ravel()[:limit] if limit >= 0 else x
    rest = "..." if shown.size < x.size else ""
    return f"[{' '.join(_element(value, x.dtype, '') for value in elements(shown))}{rest}]"


def _nested(x: Array, edge: int, depth: int = 0) -> str:
    """`x` in brackets, as NumPy would print it, with `edge` entries from each end of each axis."""
    if not x.ndim:
        return _element(x.item(), x.dtype, '"')

    def entries(places: range) -> list[str]:
        return [_nested(x[place, ...], edge, depth + 1) for place in places]

    size = len(x)
    is_cut = edge >= 0 and size > 2 * edge
    shown = [*entries(range(edge)), "...", *entries(range(size - edge, size))] if is_cut else entries(range(size))
    gap = "\n" * (x.ndim - 1) + " " * (depth + 1) if x.ndim > 1 else " "
    return f"[{gap.join(shown)}]"


@host_op(
    "StringFormat",
    inputs=["inputs: list(T)"],
    outputs=["output: string"],
    attrs={"template": "%s", "placeholder": "%s", "summarize": 3},
)
def string_format(inputs: list[Array], *, template: str, placeholder: str, summarize: int) -> Array:
    first, *rest = template.split(placeholder) if placeholder else list(template) or [""]
    require(len(rest) == len(inputs), f"the template has {len(rest)} placeholders for {len(inputs)} inputs")
    shown = [_summary(x, summarize) if x.dtype in COMPLEX else _nested(x, summarize) for x in inputs]
    return string(raw(first + "".join(value + text for value, text in zip(shown, rest))))


def _printable(text: bytes) -> str:
    return escaped(text.decode(errors="backslashreplace"), keep="\n\t")


@host_op(
    "Print",
    inputs=["input: T", "data: list(U)"],
    outputs=["output: T"],
    attrs={"message": "", "first_n": -1, "summarize": 3},
    stateful=True,
)
def print_tensors(
    passed: Array, data: list[Array], *, message: str, first_n: int, summarize: int, context: HostContext
) -> Array:
    if first_n < 0 or next(context.resources.get(("Print", context.node.name), itertools.count)) < first_n:
        print(_printable(raw(message + "".join(_summary(x, summarize) for x in data))), file=sys.stderr)
    return passed


@host_op("PrintV2", inputs=["input: string"], attrs={"output_stream": "stderr", "end": "\n"}, stateful=True)
def print_string(message: Array, *, output_stream: str, end: str) -> None:
    text = scalar("input", message)
    if output_stream.startswith("file://"):
        raise PermissionDeniedError(f"a model may not write to {output_stream!r}")
    if output_stream in _LOG_LEVELS:
        logging.getLogger("tensorkiln").log(_LOG_LEVELS[output_stream], "%s", _printable(text))
        return
    require_choice("output_stream", output_stream, ("stdout", "stderr"))
    print(_printable(text + raw(end)), end="", file=sys.stdout if output_stream == "stdout" else sys.stderr, flush=True)
