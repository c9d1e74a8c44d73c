"""Numbers and bytes out of strings: raw memory, numerals, CSV and compressed data."""

from __future__ import annotations

import io
import re
import zlib
from collections.abc import Iterator
from functools import cache

import numpy as np

from tensorkiln.dtypes import BOOL, F32, F64, INDICES, NUMBERS, PLAIN, STRING, U8, U32, U64, Array, DType
from tensorkiln.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError
from tensorkiln.limits import MAX_DECOMPRESSED_BYTES
from tensorkiln.ops.host_arrays import attribute_bytes, elements, map_elements, scalar
from tensorkiln.ops.preconditions import require, require_choice
from tensorkiln.ops.registry import HostKernels
from tensorkiln.ops.shape_rules import like_first
from tensorkiln.ops.text.numerals import parse_numbers
from tensorkiln.support import memory

host_op = HostKernels(__name__)

_PIECE_BYTES = 2**16
_WINDOW_BITS = {"ZLIB": zlib.MAX_WBITS, "GZIP": zlib.MAX_WBITS + 16}


def _from_memory(records: list[bytes], size: int, shape: tuple[int, ...], dtype: DType, little_endian: bool) -> Array:
    require(size % dtype.itemsize == 0, f"{size} bytes is not a multiple of the element size, {dtype.itemsize}")
    memory.require(len(records) * size * (2 if dtype == BOOL else 1))
    raw_bytes = np.array(records, f"S{size}").view(U8) if size else np.empty(0, U8)  # NumPy cuts or pads each record.
    values = raw_bytes != 0 if dtype == BOOL else raw_bytes.view(dtype)
    return (values if little_endian else values.byteswap(inplace=True)).reshape(*shape, size // dtype.itemsize)


@host_op(
    "DecodeRaw", inputs=["bytes: string"], outputs=["output: out_type"], attrs={"little_endian": True}, out_type=PLAIN
)
def decode_raw(strings: Array, *, out_type: DType, little_endian: bool) -> Array:
    records = elements(strings)
    sizes = set(map(len, records))
    require(len(sizes) <= 1, f"the strings must have one length, but have {sorted(sizes)}")
    return _from_memory(records, max(sizes, default=0), strings.shape, out_type, little_endian)


@host_op(
    "DecodePaddedRaw",
    inputs=["input_bytes: string", "fixed_length: int32"],
    outputs=["output: out_type"],
    attrs={"little_endian": True},
    out_type=NUMBERS,
)
def decode_padded_raw(strings: Array, fixed_length: Array, *, out_type: DType, little_endian: bool) -> Array:
    size = scalar("fixed_length", fixed_length)
    require(size > 0, f"fixed_length is {size}, but must be positive")
    return _from_memory(elements(strings), size, strings.shape, out_type, little_endian)


@host_op(
    "StringToNumber",
    inputs=["string_tensor: string"],
    outputs=["output: out_type"],
    attrs={"out_type": F32},
    out_type=INDICES | {F32, F64, U32, U64},
)
def string_to_number(strings: Array, *, out_type: DType) -> Array:
    return parse_numbers(elements(strings), out_type).reshape(strings.shape)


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


@cache
def _field_pattern(delimiter: bytes, use_quotes: bool) -> re.Pattern[bytes]:
    """Matches a field and the delimiter after it. The groups are its text in quotes, and its text without."""
    stop = re.escape(delimiter)
    quoted, plain = (rb'"((?:[^"]|"")*+)"', rb'[^"\n\r%s]*') if use_quotes else (rb"(?!)()", rb"[^\n\r%s]*")
    return re.compile(rb"(?:%s|(%s))(?:%s|\Z)" % (quoted, plain % stop, stop))


def _fields(record: bytes, delimiter: bytes, use_quotes: bool, limit: float) -> list[bytes]:
    pattern, start = _field_pattern(delimiter, use_quotes), 0
    fields: list[bytes] = []
    while start < len(record) and len(fields) < limit:
        if record[start] in b"\r\n":
            start += 1
        elif match := pattern.match(record, start):
            fields.append(match[2] if match[1] is None else match[1].replace(b'""', b'"'))
            start = match.end()
        else:
            raise InvalidArgumentError(f"field {len(fields)} of {record[:100]!r} has a stray quote or line break")
    return [*fields, b""] if record.endswith(delimiter) else fields


@host_op(
    "DecodeCSV",
    inputs=["records: string", "record_defaults: list(OUT_TYPE)"],
    outputs=["output: list(OUT_TYPE)"],
    attrs={"field_delim": ",", "use_quote_delim": True, "na_value": "", "select_cols": []},
    OUT_TYPE=INDICES | {F32, F64, STRING},
)
def decode_csv(
    records: Array,
    defaults: list[Array],
    *,
    field_delim: str,
    use_quote_delim: bool,
    na_value: str,
    select_cols: list[int],
) -> list[Array]:
    delimiter, columns = attribute_bytes(field_delim), select_cols or list(range(len(defaults)))
    require(len(delimiter) == 1, f"field_delim is {field_delim!r}, but must be one byte")
    require(len(columns) == len(defaults), f"{len(columns)} columns are selected for {len(defaults)} outputs")
    increase = columns == sorted(set(columns)) and min(columns, default=0) >= 0
    require(increase, "select_cols must increase from 0 or more")
    width = max(columns, default=-1) + 1
    rows = [_fields(text, delimiter, use_quote_delim, width if select_cols else np.inf) for text in elements(records)]
    for number, row in enumerate(rows):
        if len(row) < width or (len(row) > width and not select_cols):
            raise InvalidArgumentError(f"record {number} has {len(row)} fields, but needs {width}")

    absent = {b"", attribute_bytes(na_value)}

    def parse_column(column: int, default: Array) -> Array:
        require(default.ndim <= 1 and default.size <= 1, f"the default of field {column} must be one value or none")
        texts = np.array([row[column] for row in rows], STRING)
        given = map_elements(lambda text: text not in absent, texts, dtype=BOOL)
        values = np.empty(len(rows), default.dtype)
        values[given] = parse_numbers(texts[given], default.dtype)
        if not given.all():
            require(default.size, f"field {column} is required, but record {given.argmin()} lacks it")
            values[~given] = default
        return values.reshape(records.shape)

    return list(map(parse_column, columns, defaults))
