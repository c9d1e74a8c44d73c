"""Numbers and bytes out of strings: raw memory, numerals, CSV and compressed data."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator

import numpy as np

from tensorkiln import dtypes, hlo
from tensorkiln.dtypes import (
    BOOL,
    COMPLEX,
    F32,
    F64,
    I64,
    INDICES,
    NUMBERS,
    PLAIN,
    STRING,
    U8,
    U32,
    U64,
    Array,
    DType,
    real_part,
)
from tensorkiln.errors import DataLossError, ResourceExhaustedError
from tensorkiln.hlo import Dim, Value
from tensorkiln.hlo.routines.csv import Column, Fault, ParseCsv
from tensorkiln.hlo.routines.numerals import ParseNumbers
from tensorkiln.hlo.routines.raw import ReadRaw
from tensorkiln.hlo.routines.strings import MeasureStrings
from tensorkiln.limits import MAX_DECOMPRESSED_BYTES
from tensorkiln.ops.context import LoweringContext
from tensorkiln.ops.host_arrays import attribute_bytes, map_elements
from tensorkiln.ops.preconditions import require, require_choice, require_rank
from tensorkiln.ops.registry import HostKernels, Lowerings
from tensorkiln.ops.shape_rules import like_first
from tensorkiln.support import memory

op, host_op = Lowerings(__name__, cpu_only=True), HostKernels(__name__)

_LIKELY_COUNT = 256  # of the numbers in a raw string
_PIECE_BYTES = 2**16
_WINDOW_BITS = {"ZLIB": zlib.MAX_WBITS, "GZIP": zlib.MAX_WBITS + 16}


def _from_memory(strings: Value, count: Dim, dtype: DType, little_endian: bool) -> Value:
    if dtype == BOOL:
        return hlo.not_equal(ReadRaw((strings,), U8, count, False), 0)
    if dtype not in COMPLEX:
        return ReadRaw((strings,), dtype, count, not little_endian)
    pairs = hlo.reshape(_from_memory(strings, 2 * count, real_part(dtype), little_endian), [*strings.shape, count, 2])
    return hlo.make_complex(*hlo.unstack(pairs, pairs.rank - 1))


@op("DecodeRaw", inputs=["bytes: string"], outputs=["output: out_type"], attrs={"little_endian": True}, out_type=PLAIN)
def decode_raw(strings: Value, *, out_type: DType, little_endian: bool, context: LoweringContext) -> Value:
    lengths = hlo.convert(MeasureStrings((hlo.reshape(strings, [strings.size]),), False), I64)
    size, unit = hlo.gather(lengths, [hlo.constant(0)]), out_type.itemsize
    others = hlo.select(hlo.equal(lengths, size), strings.size, hlo.iota(I64, lengths.shape))
    other = hlo.reduce_min(others, [0])
    message = "the strings must have one length, but string 0 has ", size, " bytes and string ", other, " has "
    hlo.check(other >= strings.size, *message, hlo.gather(lengths, [other]))
    hlo.check(hlo.equal(size & (unit - 1), 0), size, f" bytes is not a multiple of the element size, {unit}")
    return _from_memory(strings, context.late_size(hlo.maximum(size, 0) / unit, _LIKELY_COUNT), out_type, little_endian)


@op(
    "DecodePaddedRaw",
    inputs=["input_bytes: string", "fixed_length: int32"],
    outputs=["output: out_type"],
    attrs={"little_endian": True},
    constants=["fixed_length"],
    sizes=["fixed_length"],
    out_type=NUMBERS,
)
def decode_padded_raw(strings: Value, fixed_length: Array, *, out_type: DType, little_endian: bool) -> Value:
    require_rank("fixed_length", fixed_length, 0)
    size, unit = fixed_length.item(), out_type.itemsize
    require(size > 0, f"fixed_length is {size}, but must be positive")
    require(size % unit == 0, f"{size} bytes is not a multiple of the element size, {unit}")
    return _from_memory(strings, size // unit, out_type, little_endian)


@op(
    "StringToNumber",
    inputs=["string_tensor: string"],
    outputs=["output: out_type"],
    attrs={"out_type": F32},
    out_type=INDICES | {F32, F64, U32, U64},
)
def string_to_number(strings: Value, *, out_type: DType) -> Value:
    numbers, first, text = ParseNumbers((strings,), out_type).unpack()
    hlo.check(first < 0, "string ", first, f" is not a valid {dtypes.name(out_type)}: '", text, "'")
    return numbers


def _inflated(text: bytes, compression_type: str) -> Iterator[bytes]:
    """Decompresses `text` in small pieces."""
    stream = zlib.decompressobj(_WINDOW_BITS[compression_type])
    try:
        for start in range(0, len(text), _PIECE_BYTES):
            rest = text[start : start + _PIECE_BYTES]
            while not stream.eof and (piece := stream.decompress(rest, _PIECE_BYTES)):
                rest = stream.unconsumed_tail
                yield piece
    except zlib.error as error:
        raise DataLossError(f"the input is not {compression_type} data: {error}") from None


@host_op("DecodeCompressed", inputs=["bytes: string"], outputs=["output: string"], attrs={"compression_type": ""})
def decode_compressed(strings: Array, *, compression_type: str) -> Array:
    if not compression_type:
        return strings
    require_choice("compression_type", compression_type, _WINDOW_BITS)

    budget, total = memory.budget(), 0

    def decompress(text: bytes) -> bytes:
        nonlocal total
        plain = io.BytesIO()
        for piece in _inflated(text, compression_type):
            if (total := total + len(piece)) > MAX_DECOMPRESSED_BYTES:
                raise ResourceExhaustedError(f"the input expands past the limit of {MAX_DECOMPRESSED_BYTES >> 30} GiB")
            budget.require(total + plain.tell() // 8)  # The buffer grows by eighths.
            plain.write(piece)
        return plain.getvalue()

    return map_elements(decompress, strings)


host_op.shapes("DecodeCompressed")(like_first)


def _check_csv(it: ParseCsv, fault: Value, record: Value, field: Value, text: Value) -> None:
    positions = hlo.constant([x.field for x in it.columns], I64)
    names = hlo.constant(np.array([dtypes.name(x.dtype).encode() for x in it.operands[1:]], STRING))
    name = hlo.gather(names, [hlo.reduce_sum(hlo.convert(positions < field, I64), [0])])
    subject = "field ", field, " of record ", record
    messages: dict[Fault, tuple[str | Value, ...]] = {
        Fault.STRAY_BYTE: (*subject, " has a stray quote or line break"),
        Fault.WRONG_COUNT: ("record ", record, " has ", field, f" fields, but needs {it.field_count}"),
        Fault.MISSING: (*subject, " is required but missing"),
        Fault.NOT_A_NUMBER: (*subject, " is not a valid ", name, ": '", text, "'"),
    }
    for kind, message in messages.items():
        hlo.check(hlo.not_equal(fault, int(kind)), *message)


@op(
    "DecodeCSV",
    inputs=["records: string", "record_defaults: list(OUT_TYPE)"],
    outputs=["output: list(OUT_TYPE)"],
    attrs={"field_delim": ",", "use_quote_delim": True, "na_value": "", "select_cols": []},
    host_memory=["record_defaults"],
    OUT_TYPE=INDICES | {F32, F64, STRING},
)
def decode_csv(
    records: Value,
    defaults: list[Value],
    *,
    field_delim: str,
    use_quote_delim: bool,
    na_value: str,
    select_cols: list[int],
) -> list[Value]:
    delimiter, fields = attribute_bytes(field_delim), select_cols or list(range(len(defaults)))
    require(defaults, "needs at least one column")
    require(len(delimiter) == 1, f"field_delim is {field_delim!r}, but must be one byte")
    require(len(fields) == len(defaults), f"{len(fields)} columns are selected for {len(defaults)} outputs")
    increase = fields == sorted(set(fields)) and fields[0] >= 0 and fields[-1] < 2**31
    require(increase, "select_cols must increase from 0 or more, and stay below 2**31")
    for field, default in zip(fields, defaults):
        require(default.rank <= 1 and default.size <= 1, f"the default of field {field} must be one value or none")
    columns = tuple(Column(field, default.size == 0) for field, default in zip(fields, defaults))
    scalars = (
        hlo.zeros([], x.dtype) if column.is_required else hlo.reshape(x, []) for column, x in zip(columns, defaults)
    )
    parsed = ParseCsv(
        (records, *scalars), columns, bool(select_cols), delimiter, use_quote_delim, attribute_bytes(na_value)
    )
    results = parsed.unpack()
    _check_csv(parsed, *results[len(columns) :])
    return results[: len(columns)]
