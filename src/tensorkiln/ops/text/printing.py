"""Tensors as text."""

from __future__ import annotations

import itertools
import logging
import math
import sys

from tensorkiln import dtypes
from tensorkiln.dtypes import BOOL, COMPLEX, F64, FLOATS, STRING, Array, DType
from tensorkiln.errors import PermissionDeniedError, escaped
from tensorkiln.ops.context import HostContext
from tensorkiln.ops.host_arrays import Scalar, attribute_bytes, elements, scalar, string
from tensorkiln.ops.preconditions import require, require_choice
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import a_scalar, like_first, no_results
from tensorkiln.support import memory

host_op = HostKernels(__name__)

_LOG_LEVELS = {"log(info)": logging.INFO, "log(warning)": logging.WARNING, "log(error)": logging.ERROR}
_ESCAPES = {code: f"\\{code:03o}" for code in [*range(32), 127]} | str.maketrans(
    {"\n": r"\n", "\r": r"\r", "\t": r"\t", '"': r"\"", "'": r"\'", "\\": r"\\"}
)


def _not_finite(number: float) -> str:
    """Formats infinity or NaN as C does. Python drops a NaN's sign."""
    return f"{'-' if math.copysign(1, number) < 0 else ''}{abs(number)}"


def _element(value: Scalar, dtype: DType, quote: str) -> str:
    if dtype == STRING:
        return quote + value.decode(errors="surrogateescape").translate(_ESCAPES) + quote
    if dtype in COMPLEX:
        return "?"
    if dtype not in FLOATS:
        return str(int(value))
    if not math.isfinite(value):
        return _not_finite(value)
    short, exact = (15, 17) if dtype == F64 else (6, 9)
    text = f"{value:.{short}g}"
    return text if (F64 if dtype == F64 else dtypes.F32).type(text) == value else f"{value:.{exact}g}"


def _first_elements(x: Array, limit: int) -> str:
    """Formats the first `limit` elements, with each row in brackets."""
    if x.ndim == 1:
        return " ".join(_element(value, x.dtype, "") for value in elements(x[:limit]))
    rows = []
    for row, left in zip(x, range(limit, 0, -max(math.prod(x.shape[1:]), 1))):
        rows.append(f"[{_first_elements(row, left)}{'...' if row.ndim == 1 and left < row.size else ''}]")
    return "".join(rows)


def _edges(x: Array, edge: int, depth: int = 0) -> str:
    """Formats `x` in brackets, as NumPy would print it, with `edge` entries from each end of each axis."""
    if not x.ndim:
        return _element(x.item(), x.dtype, '"')

    def entries(start: int, stop: int) -> str:
        return gap.join(_edges(x[place, ...], edge, depth + 1) for place in range(start, stop))

    size, gap = len(x), "\n" * (x.ndim - 1) + " " * (depth + 1) if x.ndim > 1 else " "
    if size <= 2 * edge:
        return f"[{entries(0, size)}]"
    return f"[{entries(0, edge)}{gap}...{gap if edge else ''}{entries(size - edge, size)}]"


def _summary(x: Array, summarize: int, *, like_numpy: bool) -> str:
    """Formats a tensor as TensorFlow shows it. A negative `summarize` shows every element."""
    limit = x.size if summarize < 0 else min(summarize, x.size)
    if x.dtype == BOOL and not limit:
        return ""
    is_flat = x.dtype in COMPLEX or not (x.ndim or (like_numpy and limit))
    if like_numpy and not is_flat:
        memory.require_strings(math.prod(min(size, 2 * limit) for size in x.shape), 0)
        return _edges(x, limit)
    memory.require_strings(limit, 0)
    text = _first_elements(x.reshape(-1) if is_flat else x, limit) + ("..." if limit < x.size else "")
    return f"[{text}]" if like_numpy and x.ndim else text


@host_op(
    "StringFormat",
    inputs=["inputs: list(T)"],
    outputs=["output: string"],
    attrs={"template": "%s", "placeholder": "%s", "summarize": 3},
)
def string_format(inputs: list[Array], *, template: str, placeholder: str, summarize: int) -> Array:
    first, *rest = template.split(placeholder) if placeholder else list(template) or [""]
    require(len(rest) == len(inputs), f"the template has {len(rest)} placeholders for {len(inputs)} inputs")
    shown = [_summary(x, summarize, like_numpy=True) for x in inputs]
    return string(attribute_bytes(first + "".join(value + text for value, text in zip(shown, rest))))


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
        print(
            _printable(
                attribute_bytes(message + "".join(f"[{_summary(x, summarize, like_numpy=False)}]" for x in data))
            ),
            file=sys.stderr,
        )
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
    print(
        _printable(text + attribute_bytes(end)),
        end="",
        file=sys.stdout if output_stream == "stdout" else sys.stderr,
        flush=True,
    )


host_op.shapes("StringFormat")(a_scalar)
host_op.shapes("Print")(like_first)
host_op.shapes("PrintV2")(no_results)
